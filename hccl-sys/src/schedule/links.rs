//! Making links, and the sub-communicators of teams, at moments when all ranks are known to be there.
//!
//! HCCL makes a link inside the first call that names a peer, and fails if that is two minutes late,
//! whatever our timeout. So links are made right after a communicator is created. Those that a large
//! one turns out to need are made after a barrier, which waits for as long as our timeout says.

use std::hash::{DefaultHasher, Hash, Hasher};

use shardwright_det_pipeline::lowered::Direction;
use shardwright_det_pipeline::queueing::{Queueing, Team};
use shardwright_det_pipeline::{Collective, Job, Shape};

use super::exchange::item;
use super::{Communicator, Config, Error};

/// Up to this size, a new communicator links every pair of ranks.
const FULLY_LINKED_RANKS: u32 = 64;
/// The staging buffer of a team's communicator, which takes twice this of each device.
const TEAM_BUFFER_MIB: u32 = 64;

/// What has been set up for the schedules of one shape.
#[derive(Debug)]
pub(super) struct Prepared {
    server_ends: Vec<u32>,
    /// `None` until a schedule may use them.
    teams: Option<Vec<(Team, Communicator)>>,
}

impl Prepared {
    pub fn teams(&self) -> &[(Team, Communicator)] {
        self.teams.as_deref().unwrap_or_default()
    }
}

fn server_ends(shape: &Shape<'_>) -> Vec<u32> {
    (0..shape.servers())
        .map(|server| shape.ranks_of(server).end)
        .collect()
}

/// Whether a reduction, an all-gather or a broadcast may move data between two ranks.
fn are_neighbours(shape: &Shape<'_>, one: u32, other: u32) -> bool {
    let [ours, theirs] =
        [one, other].map(|rank| shape.ranks_of(shape.server_of(rank).unwrap_or(0)));
    let (here, there) = (one - ours.start, other - theirs.start);
    ours == theirs || there % ours.len() as u32 == here || here % theirs.len() as u32 == there
}

impl Communicator {
    /// Makes the first links of a communicator that all its ranks have just created.
    pub(super) fn connected(mut self) -> Result<Self, Error> {
        if self.ranks() > 1 {
            self.is_fully_linked =
                self.ranks() <= FULLY_LINKED_RANKS && self.handle.device.has_batches();
            let is_fully_linked = self.is_fully_linked;
            self.link(|_| is_fully_linked)?;
        }
        Ok(self)
    }

    /// Waits for all ranks, and then swaps a byte with each that `is_peer`, which must be mutual.
    fn link(&mut self, is_peer: impl Fn(u32) -> bool) -> Result<(), Error> {
        let device = self.handle.device.clone();
        let stream = device.stream()?;
        self.barrier(&stream)?;
        stream.synchronize()?;
        let (rank, ranks) = (u64::from(self.rank()), u64::from(self.ranks()));
        let [sent, received] = [device.allocate(1)?, device.allocate(1)?];
        self.enqueue(&[&sent, &received], &stream, |library, queue| {
            (1..ranks).try_for_each(|distance| {
                let ends = [
                    (Direction::Send, rank + distance, &sent),
                    (Direction::Receive, rank + ranks - distance, &received),
                ];
                let items = ends.map(|(direction, peer, byte)| {
                    item(direction, (peer % ranks) as u32, (byte.as_raw(), 1))
                });
                let mut items: Vec<_> = items
                    .into_iter()
                    .filter(|item| is_peer(item.remoteRank))
                    .collect();
                if items.is_empty() {
                    return Ok(());
                }
                let (count, lane) = (items.len() as u32, queue.lane_for_peers());
                // SAFETY: each item is a held buffer of one byte, and the list is read before the call returns.
                unsafe {
                    call!(
                        library,
                        HcclBatchSendRecv(items.as_mut_ptr(), count, self.as_raw(), lane)
                    )
                }
            })
        })?;
        stream.synchronize()
    }

    /// Sets up what `job` needs and earlier ones did not. All ranks decide this alike.
    pub(super) fn prepare(&mut self, job: &Job<'_>) -> Result<(), Error> {
        let shape = job.shape();
        let rank = self.rank();
        let ends = server_ends(&shape);
        let known = self
            .prepared
            .iter()
            .position(|prepared| prepared.server_ends == ends);
        let has_only_neighbours = job.collective().reduces()
            || matches!(
                job.collective(),
                Collective::AllGather | Collective::Broadcast { .. }
            );
        if self.ranks() > 1 && !self.is_fully_linked && (known.is_none() || !has_only_neighbours) {
            self.link(|peer| !has_only_neighbours || are_neighbours(&shape, rank, peer))?;
            self.is_fully_linked = !has_only_neighbours;
        }
        let place = known.unwrap_or_else(|| {
            self.prepared.push(Prepared {
                server_ends: ends,
                teams: None,
            });
            self.prepared.len() - 1
        });
        if self.queueing == Queueing::Collectives && self.prepared[place].teams.is_none() {
            self.prepared[place].teams = Some(self.cut_teams(&shape)?);
        }
        Ok(())
    }

    fn cut_teams(&mut self, shape: &Shape<'_>) -> Result<Vec<(Team, Self)>, Error> {
        const TEAMS: [Team; 2] = [Team::Server, Team::Rail];
        // Servers differ in whether they are large enough, but all ranks are in the barrier or none.
        let firsts = (0..shape.servers()).map(|server| shape.ranks_of(server).start);
        if firsts
            .flat_map(|first| TEAMS.map(|team| team.members(shape, first)))
            .all(|members| members.is_empty())
        {
            return Ok(Vec::new());
        }
        self.link(|_| false)?;
        let teams = TEAMS.map(|team| (team, team.members(shape, self.rank())));
        let cut = |(team, members): (Team, Vec<u32>)| {
            // All members run one build, and so hash alike.
            let mut hasher = DefaultHasher::new();
            (self.name(), server_ends(shape), &members).hash(&mut hasher);
            // The ids of a plan's groups never have the top bit.
            let id = hasher.finish() | 1 << 63;
            let config = Config::default()
                .with_buffer_mib(TEAM_BUFFER_MIB)
                .with_name(format!("shardwright_{id:016x}"));
            Ok((team, self.cut(&members, id, &config)?))
        };
        teams
            .into_iter()
            .filter(|(_, members)| !members.is_empty())
            .map(cut)
            .collect()
    }

    /// The communicator of this rank's team, in a shape that has been prepared.
    pub(super) fn team(&self, shape: &Shape<'_>, team: Team) -> &Self {
        if team == Team::World {
            return self;
        }
        let ends = server_ends(shape);
        let mut teams = self
            .prepared
            .iter()
            .filter(|prepared| prepared.server_ends == ends)
            .flat_map(Prepared::teams);
        &teams
            .find(|(other, _)| *other == team)
            .expect("a prepared team")
            .1
    }
}
