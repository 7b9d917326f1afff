//! How an exchange becomes calls of a library like HCCL, whose batches serve one peer at a time.
//!
//! Such a library may run a batch in *lockstep*: it sorts the sends and the receives by their peers'
//! distance around the ring of ranks, and finishes the first of each before it starts the second.
//! A batch with several peers can then wait in a circle. One with a single distance never does.
//!
//! Its all-to-all may receive into a staging buffer, and then copy the whole span from the first receive to the last
//! over the caller's memory. So it is used only where the receives leave no gap.

use alloc::vec::Vec;

use crate::lowered::{Action, Direction, Step, Transfer};
use crate::{Buffer, Listing, Lowered, Region, Shape};

named_enum! {
    /// How exchanges are handed to the library. None of these changes a bit.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[non_exhaustive]
    pub enum Queueing {
        /// The library's own all-to-all or all-gather wherever every member of a [`Team`] has data for
        /// every other and receives without a gap, since that uses all links at once. The rest goes by distance.
        #[default]
        Collectives = "collectives",
        /// One batch for each distance around the ring of ranks.
        ByDistance = "by-distance",
        /// One batch for each exchange. It makes the fewest calls, and may deadlock in lockstep.
        OneBatch = "one-batch",
    }
}

/// Among fewer ranks, a collective does not beat a batch.
const SMALLEST_TEAM: usize = 3;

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
        if members.len() < SMALLEST_TEAM || is_world {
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
    /// the span that holds the former does not overlap the one that holds the latter. It overwrites all of that span.
    AllToAll(Team),
    /// An all-gather in place. Every send is of one region, and the members' regions are equally
    /// long and follow each other in their order.
    AllGather(Team),
}

/// What a rank sends to itself in an all-to-all, to fill the gap between its neighbours' blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnBlock {
    /// What is read.
    pub source: Region,
    /// What is written.
    pub target: Region,
}

/// One call of the library, on the exchange stream.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// Which call.
    pub kind: CallKind,
    /// What it moves to and from other ranks.
    pub transfers: Vec<Transfer>,
    /// What it moves within this rank.
    pub own_block: Option<OwnBlock>,
}

/// The steps of all ranks as they are queued, with one exchange for each call.
pub type CallListing = Listing<Step<Call>>;

type ListedStep = Step<Vec<Transfer>>;

/// The bytes from the first of `regions` to the end of the last, if all are in one buffer.
fn span(regions: &[Region]) -> Option<Region> {
    let buffer = regions.first()?.buffer;
    let start = regions.iter().map(|region| region.bytes().start).min()?;
    let end = regions.iter().map(|region| region.bytes().end).max()?;
    let is_in_one = regions.iter().all(|region| region.buffer == buffer);
    is_in_one.then_some(Region::of_bytes(buffer, start..end))
}

/// One member's part of an exchange in which it sends to every other member, and receives from each.
struct Member {
    /// Its place in the team.
    place: usize,
    /// Both are in the order of the other members.
    sends: Vec<Region>,
    receives: Vec<Region>,
    own_block: Option<OwnBlock>,
}

impl Member {
    /// The part of `team[place]` in an `exchange` of its `stage`; `None` if that leaves out a member.
    fn new(team: &[u32], place: usize, stage: &[ListedStep], exchange: usize) -> Option<Self> {
        let mut exchanges = stage.iter().filter_map(|step| match &step.action {
            Action::Exchange(transfers) => Some(transfers),
            _ => None,
        });
        let transfers = exchanges.nth(exchange)?;
        let regions = |direction| -> Option<Vec<Region>> {
            let region_with = |&peer| {
                let is_wanted =
                    |found: &&Transfer| found.peer == peer && found.direction == direction;
                transfers.iter().find(is_wanted).map(|found| found.region)
            };
            team.iter()
                .filter(|&&peer| peer != team[place])
                .map(region_with)
                .collect()
        };
        let mut member = Self {
            place,
            sends: regions(Direction::Send)?,
            receives: regions(Direction::Receive)?,
            own_block: None,
        };
        member.own_block = member.find_own_block(stage);
        Some(member)
    }

    /// The block that fills the gap between the receives from the members before and after this one.
    ///
    /// Either the stage copies the rank's own block there, and the call takes that copy over. Or the gap is the slot of
    /// scratch that a sum keeps for the rank's own input, which holds nothing yet.
    fn find_own_block(&self, stage: &[ListedStep]) -> Option<OwnBlock> {
        let (before, after) = (self.place.checked_sub(1)?, self.place);
        let start = self.receives[before].start + self.receives[before].len;
        let len = self
            .receives
            .get(after)?
            .start
            .checked_sub(start)
            .filter(|&len| len > 0)?;
        let gap = Region {
            start,
            len,
            ..self.receives[before]
        };
        let copied = stage.iter().find_map(|step| match step.action {
            Action::Copy { source, target } if target == gap => Some(source),
            _ => None,
        });
        let source = copied.or_else(|| {
            // Blocks of one length are evenly spaced in the input.
            let (before, after) = (self.sends[before], self.sends[after]);
            let is_slot = gap.buffer == Buffer::Scratch && before.len == len && after.len == len;
            is_slot.then_some(Region {
                start: before.start.midpoint(after.start),
                ..before
            })
        })?;
        Some(OwnBlock {
            source,
            target: gap,
        })
    }

    fn fits_all_gather(&self) -> bool {
        let own = self.sends[0];
        let mut gathered = self.receives.clone();
        gathered.insert(self.place, own);
        let follows = |pair: &[Region]| {
            let start = pair[0].start + pair[0].len;
            pair[1] == Region { start, ..pair[0] }
        };
        self.sends.iter().all(|&send| send == own) && gathered.windows(2).all(follows)
    }

    fn fits_all_to_all(&self) -> bool {
        let (mut sends, mut receives) = (self.sends.clone(), self.receives.clone());
        sends.extend(self.own_block.map(|own| own.source));
        receives.extend(self.own_block.map(|own| own.target));
        let Some((sent, received)) = span(&sends).zip(span(&receives)) else {
            return false;
        };
        let are_apart = sent.buffer != received.buffer
            || sent.bytes().end <= received.start
            || received.bytes().end <= sent.start;
        // Receives never overlap, so they leave no gap if their sizes add up to the span.
        are_apart && receives.iter().map(Region::size).sum::<u64>() == received.size()
    }
}

/// The `messages` of one exchange of `rank` as [batches by distance](Queueing::ByDistance), in the order of posting.
///
/// `end` gives a message's direction and peer. An exchange has at most one send and one receive for each peer.
pub fn by_distance<T: Clone>(
    rank: u32,
    ranks: u32,
    mut messages: Vec<T>,
    end: impl Fn(&T) -> (Direction, u32),
) -> Vec<Vec<T>> {
    let distance = |message: &T| {
        let (direction, peer) = end(message);
        direction.distance(rank, peer, ranks)
    };
    messages.sort_by_key(distance);
    let batches = messages.chunk_by(|a, b| distance(a) == distance(b));
    batches.map(Vec::from).collect()
}

/// Turns the steps of `rank` in one stage into calls. `steps_of` gives any rank's steps in that stage.
pub(crate) fn queue_stage<S: AsRef<[ListedStep]>>(
    shape: &Shape<'_>,
    rank: u32,
    queueing: Queueing,
    steps_of: impl Fn(u32) -> S,
) -> Vec<Step<Call>> {
    let teams = match queueing {
        Queueing::Collectives => &[Team::World, Team::Server, Team::Rail][..],
        _ => &[],
    };
    let mut queued = Vec::new();
    let mut own_blocks = Vec::new();
    let mut exchange = 0;
    for step in steps_of(rank).as_ref() {
        match step.action {
            Action::Exchange(ref transfers) => {
                let mut rest = transfers.clone();
                let collective =
                    |&team| take_collective(shape, rank, team, &mut rest, exchange, &steps_of);
                let mut calls: Vec<_> = teams.iter().filter_map(collective).collect();
                own_blocks.extend(calls.iter().filter_map(|call| call.own_block));
                let end = |transfer: &Transfer| (transfer.direction, transfer.peer);
                let batches = match queueing {
                    Queueing::OneBatch => Vec::from_iter((!rest.is_empty()).then_some(rest)),
                    _ => by_distance(rank, shape.ranks(), rest, end),
                };
                calls.extend(batches.into_iter().map(Call::batch));
                let mut after = step.after;
                queued.extend(calls.into_iter().map(|call| Step {
                    stream: step.stream,
                    after: core::mem::take(&mut after),
                    action: Action::Exchange(call),
                }));
                exchange += 1;
            }
            Action::Copy { source, target }
                if own_blocks.contains(&OwnBlock { source, target }) => {}
            _ => queued.push(step.clone().map_batch(Call::batch)),
        }
    }
    queued
}

/// Takes the transfers with `team` out of the `rest` of an `exchange`, if one collective can move them.
fn take_collective<S: AsRef<[ListedStep]>>(
    shape: &Shape<'_>,
    rank: u32,
    team: Team,
    rest: &mut Vec<Transfer>,
    exchange: usize,
    steps_of: impl Fn(u32) -> S,
) -> Option<Call> {
    // This spares most ranks of a large job the list of a team's members.
    let smallest = match team {
        Team::World => shape.ranks() as usize,
        Team::Server | Team::Rail => SMALLEST_TEAM,
    };
    if rest.len() < 2 * (smallest - 1) {
        return None;
    }
    let members = team.members(shape, rank);
    let own_place = members.binary_search(&rank).ok()?;
    let (mut is_all_gather, mut is_all_to_all) = (true, true);
    let mut own_block = None;
    // Every member looks at all members, so they come to one answer.
    for (place, &other) in members.iter().enumerate() {
        let member = Member::new(&members, place, steps_of(other).as_ref(), exchange)?;
        is_all_gather &= member.fits_all_gather();
        is_all_to_all &= member.fits_all_to_all();
        if place == own_place {
            own_block = member.own_block;
        }
    }
    let (kind, own_block) = match (is_all_gather, is_all_to_all) {
        (true, _) => (CallKind::AllGather(team), None),
        (false, true) => (CallKind::AllToAll(team), own_block),
        (false, false) => return None,
    };
    let is_with_team = |transfer: &mut Transfer| members.binary_search(&transfer.peer).is_ok();
    let transfers = rest.extract_if(.., is_with_team).collect();
    Some(Call {
        kind,
        transfers,
        own_block,
    })
}

impl Call {
    pub(crate) fn batch(transfers: Vec<Transfer>) -> Self {
        Self {
            kind: CallKind::Batch,
            transfers,
            own_block: None,
        }
    }
}

impl Lowered<'_> {
    /// The steps of `rank` in `stage` as they are queued: each exchange as one or more calls, and no copy that a call
    /// makes. There are none for a rank or a stage that does not exist.
    ///
    /// ```
    /// use shardwright_det_pipeline::lowered::Action;
    /// use shardwright_det_pipeline::queueing::{CallKind, Queueing, Team};
    /// use shardwright_det_pipeline::{DType, Job, Reduction, Shape};
    ///
    /// let schedule = Job::all_reduce(Shape::new(2, 8)?, Reduction::sum(DType::F32), 1 << 20).lower()?;
    /// // First, the eight devices of a server swap their inputs.
    /// let first = schedule.calls(0, 0, Queueing::Collectives).remove(0).action;
    /// assert!(matches!(first, Action::Exchange(call) if call.kind == CallKind::AllToAll(Team::Server)));
    /// # Ok::<(), shardwright_det_pipeline::Error>(())
    /// ```
    pub fn calls(&self, rank: u32, stage: u64, queueing: Queueing) -> Vec<Step<Call>> {
        let steps_of = |rank| self.listed_stage(rank, stage).collect::<Vec<_>>();
        queue_stage(&self.job().shape, rank, queueing, steps_of)
    }
}
