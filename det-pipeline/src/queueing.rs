//! How an exchange becomes calls of a library like HCCL, whose batches serve one peer at a time.
//!
//! Such a library may run a batch in *lockstep*: it sorts the sends and the receives by their peers'
//! distance around the ring of ranks, and finishes the first of each before it starts the second.
//! A batch with several peers can then wait in a circle. One with a single distance never does.

use alloc::vec::Vec;

use crate::lowered::{Action, Direction, Step, Streams, Transfer};
use crate::{Lowered, LoweredListing, Region, Shape};

/// How exchanges are handed to the library. None of these changes a bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Queueing {
    /// The library's own all-to-all or all-gather wherever every member of a [`Team`] has data for
    /// every other, since that uses all links at once. The rest goes by distance.
    #[default]
    Collectives,
    /// One batch for each distance around the ring of ranks.
    ByDistance,
    /// One batch for each exchange. It makes the fewest calls, and may deadlock in lockstep.
    OneBatch,
}

impl Queueing {
    /// Every way.
    pub const ALL: &[Self] = &[Self::Collectives, Self::ByDistance, Self::OneBatch];

    /// The lower-case name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Collectives => "collectives",
            Self::ByDistance => "by-distance",
            Self::OneBatch => "one-batch",
        }
    }
}

/// Ranks that call one of the library's collectives together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Team {
    /// All ranks of the job.
    World,
    /// The ranks of one server.
    Server,
    /// The ranks that have one place in their servers, where all servers are equal.
    Rail,
}

impl Team {
    /// The team that `rank` is in, in ascending order. It is empty if there is no such team, or if
    /// it would be too small for a collective to beat a batch, or would be the world.
    pub fn members(self, shape: &Shape<'_>, rank: u32) -> Vec<u32> {
        let Some(server) = shape.server_of(rank) else {
            return Vec::new();
        };
        let here = shape.ranks_of(server);
        let members: Vec<u32> = match self {
            Self::World => (0..shape.ranks()).collect(),
            Self::Server => here.collect(),
            Self::Rail if shape.0.is_equal() => (rank - here.start..shape.ranks())
                .step_by(here.len())
                .collect(),
            Self::Rail => Vec::new(),
        };
        let is_world = self != Self::World && members.len() == shape.ranks() as usize;
        if members.len() < 3 || is_world {
            Vec::new()
        } else {
            members
        }
    }
}

/// What a call asks of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    /// A batch of sends and receives.
    Batch,
    /// An all-to-all with counts and offsets. The sends lie in one buffer, and so do the receives;
    /// the stretch that holds the former does not overlap the one that holds the latter.
    AllToAll(Team),
    /// An all-gather in place. Every send is of one region, and the members' regions are equally
    /// long and follow each other in their order.
    AllGather(Team),
}

/// One call of the library, on the exchange stream.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// Which call.
    pub kind: CallKind,
    /// What it moves.
    pub transfers: Vec<Transfer>,
}

impl Transfer {
    /// How many ranks the receiver lies after the sender, around the ring. `rank` is this end.
    pub(crate) fn distance(&self, rank: u32, ranks: u32) -> u64 {
        let (from, to) = match self.direction {
            Direction::Send => (rank, self.peer),
            Direction::Receive => (self.peer, rank),
        };
        (u64::from(to) + u64::from(ranks) - u64::from(from)) % u64::from(ranks)
    }
}

/// The stretch of one buffer that holds all `regions`, if they are in one.
fn hull(regions: &[Region]) -> Option<(crate::Buffer, u64, u64)> {
    let buffer = regions.first()?.buffer;
    let start = regions.iter().map(|region| region.bytes().start).min()?;
    let end = regions.iter().map(|region| region.bytes().end).max()?;
    regions
        .iter()
        .all(|region| region.buffer == buffer)
        .then_some((buffer, start, end))
}

/// Which collectives could move one member's transfers with its team: an all-gather, an all-to-all.
fn possible_collectives(
    members: &[u32],
    place: usize,
    transfers: &[Transfer],
) -> Option<(bool, bool)> {
    let with_each_other = |direction| -> Option<Vec<Region>> {
        let others = members.iter().filter(|&&peer| peer != members[place]);
        let with = |&peer| {
            transfers
                .iter()
                .find(|found| (found.peer, found.direction) == (peer, direction))
        };
        others
            .map(|peer| with(peer).map(|transfer| transfer.region))
            .collect()
    };
    let (sends, receives) = (
        with_each_other(Direction::Send)?,
        with_each_other(Direction::Receive)?,
    );
    let mut gathered = receives.clone();
    gathered.insert(place, sends[0]);
    let follows = |pair: &[Region]| {
        pair[1]
            == Region {
                start: pair[0].start + pair[0].len,
                ..pair[0]
            }
    };
    let is_all_gather =
        sends.iter().all(|&send| send == sends[0]) && gathered.windows(2).all(follows);
    let (sent, received) = (hull(&sends)?, hull(&receives)?);
    Some((
        is_all_gather,
        sent.0 != received.0 || sent.2 <= received.1 || received.2 <= sent.1,
    ))
}

/// The calls for one exchange of `rank`. `exchange_of` gives any rank's part of that exchange.
fn calls(
    shape: &Shape<'_>,
    rank: u32,
    queueing: Queueing,
    exchange_of: impl Fn(u32) -> Vec<Transfer>,
) -> Vec<Call> {
    let mut rest = exchange_of(rank);
    let mut calls = Vec::new();
    // A rank with fewer transfers than this cannot be in a team of three, or in the world's.
    let teams = [
        (Team::World, 2 * (shape.ranks() as usize - 1)),
        (Team::Server, 4),
        (Team::Rail, 4),
    ];
    for (team, fewest) in teams
        .into_iter()
        .filter(|_| queueing == Queueing::Collectives)
    {
        let members = if rest.len() < fewest {
            Vec::new()
        } else {
            team.members(shape, rank)
        };
        // Every member looks at all members, so they come to one answer.
        let mut each = (0..)
            .zip(&members)
            .map(|(place, &member)| possible_collectives(&members, place, &exchange_of(member)));
        let kind = match each.try_fold((true, true), |all, one| {
            Some((all.0 & one?.0, all.1 & one?.1))
        }) {
            _ if members.is_empty() => continue,
            Some((true, _)) => CallKind::AllGather(team),
            Some((_, true)) => CallKind::AllToAll(team),
            _ => continue,
        };
        let transfers = rest
            .extract_if(.., |transfer| members.binary_search(&transfer.peer).is_ok())
            .collect();
        calls.push(Call { kind, transfers });
    }
    let batch = |transfer: &Transfer| match queueing {
        Queueing::OneBatch => 0,
        _ => transfer.distance(rank, shape.ranks()),
    };
    rest.sort_by_key(batch);
    let batches = rest.chunk_by(|a, b| batch(a) == batch(b));
    calls.extend(batches.map(|transfers| Call {
        kind: CallKind::Batch,
        transfers: transfers.into(),
    }));
    calls
}

impl Lowered<'_> {
    /// The calls that carry out an `exchange` of `rank`, counted from 0 within its `stage`.
    ///
    /// ```
    /// use shardwright_det_pipeline::queueing::{CallKind, Queueing, Team};
    /// use shardwright_det_pipeline::{DType, Job, Reduction, Shape};
    ///
    /// let schedule = Job::all_reduce(Shape::new(2, 8)?, Reduction::sum(DType::F32), 1 << 20).lower()?;
    /// // First, the eight devices of a server swap their inputs.
    /// assert_eq!(schedule.calls(0, 0, 0, Queueing::Collectives)[0].kind, CallKind::AllToAll(Team::Server));
    /// assert_eq!(schedule.calls(0, 0, 0, Queueing::ByDistance).len(), 14);
    /// # Ok::<(), shardwright_det_pipeline::Error>(())
    /// ```
    pub fn calls(&self, rank: u32, stage: u64, exchange: usize, queueing: Queueing) -> Vec<Call> {
        calls(&self.job().shape, rank, queueing, |rank| {
            let steps = self
                .rank(rank)
                .into_iter()
                .flat_map(|steps| steps.stage(stage));
            let mut batches = steps.map_while(|step| match step.action {
                Action::Exchange(batch) => Some(batch),
                _ => None,
            });
            batches
                .nth(exchange)
                .iter()
                .flat_map(|batch| batch.transfers())
                .collect()
        })
    }
}

impl LoweredListing {
    /// As [`Lowered::calls`]. The listing has all ranks.
    pub(crate) fn calls(
        &self,
        shape: &Shape<'_>,
        rank: u32,
        stage: usize,
        exchange: usize,
        queueing: Queueing,
    ) -> Vec<Call> {
        calls(shape, rank, queueing, |rank| {
            let steps = self.ranks[rank as usize]
                .stages
                .get(stage)
                .into_iter()
                .flatten();
            let mut batches = steps.filter_map(|step| match &step.action {
                Action::Exchange(transfers) => Some(transfers),
                _ => None,
            });
            batches.nth(exchange).cloned().unwrap_or_default()
        })
    }

    /// The same schedule with one exchange for each call, so that its
    /// [`timeline`](Self::timeline) is that of what is really queued.
    ///
    /// # Errors
    /// The schedule is unsound.
    pub fn queued(&self, queueing: Queueing) -> Result<Self, crate::Unsound> {
        self.verify()?;
        let shape = self.job().shape;
        let mut queued = self.clone();
        for listed in &mut queued.ranks {
            for (stage, steps) in listed.stages.iter_mut().enumerate() {
                let mut exchanges = 0..;
                for step in core::mem::take(steps) {
                    let Some(exchange) = matches!(step.action, Action::Exchange(_))
                        .then(|| exchanges.next())
                        .flatten()
                    else {
                        steps.push(step);
                        continue;
                    };
                    let mut after = step.after;
                    steps.extend(
                        self.calls(&shape, listed.rank, stage, exchange, queueing)
                            .into_iter()
                            .map(|call| Step {
                                stream: step.stream,
                                after: core::mem::replace(&mut after, Streams(0)),
                                action: Action::Exchange(call.transfers),
                            }),
                    );
                }
            }
        }
        Ok(queued)
    }
}
