//! Making links, and the sub-communicators of teams, at moments when all ranks are known to be there.
//!
//! HCCL makes a link inside the first call that names a peer, and fails if that is two minutes late,
//! whatever our timeout. So links are made right after a communicator is created. Those that a large
//! one turns out to need are made after a barrier, which waits for as long as our timeout says.

use std::hash::{DefaultHasher, Hash, Hasher};

use shardwright_det_pipeline::lowered::Direction;
use shardwright_det_pipeline::queueing::{Queueing, Team};
use shardwright_det_pipeline::{Collective, Job, Shape};

use super::communicator::{Parent, server_ends};
use super::{Communicator, Config, Error};

/// Up to this size, a new communicator links every pair of ranks.
const FULLY_LINKED_RANKS: u32 = 64;
/// The staging buffer of a team's communicator, which takes twice this of each device.
const TEAM_BUFFER_MIB: u32 = 64;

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

    /// A communicator for some `members` of this one, this rank among them. They all give the same `id`.
    pub(super) fn cut(&self, members: &[u32], id: u64, config: &Config) -> Result<Self, Error> {
        let place = members
            .iter()
            .position(|&member| member == self.rank())
            .expect("a member") as u32;
        // HCCL only cuts from a global communicator.
        let parent = self.handle.parent.as_ref();
        let global = parent.map_or(&self.handle, |parent| &parent.global);
        let global_rank =
            |&member: &u32| parent.map_or(member, |parent| parent.ranks[member as usize]);
        let mut ranks: Vec<u32> = members.iter().map(global_rank).collect();
        // SAFETY: the list has so many ranks.
        let raw = unsafe {
            global.create_sub(ranks.len() as u32, ranks.as_mut_ptr(), id, place, config)
        }?;
        let parent = Some(Parent {
            global: global.clone(),
            ranks,
        });
        Self::adopt(&self.handle.device, raw, parent, false)?.connected()
    }

    /// As [`cut`](Self::cut), for a group that is in no plan, and so takes its id and its name from its `purpose`.
    pub(super) fn cut_for(
        &self,
        purpose: impl Hash,
        members: &[u32],
        config: Config,
    ) -> Result<Self, Error> {
        // All members run one build, and so hash alike.
        let mut hasher = DefaultHasher::new();
        (self.name(), purpose, members).hash(&mut hasher);
        // The ids of a plan's groups never have the top bit.
        let id = hasher.finish() | 1 << 63;
        self.cut(
            members,
            id,
            &config.with_name(format!("shardwright_{id:016x}")),
        )
    }

    /// Waits for all ranks, and then swaps a byte with each that `is_peer`, which must be mutual.
    fn link(&mut self, is_peer: impl Fn(u32) -> bool) -> Result<(), Error> {
        let device = self.handle.device.clone();
        let stream = device.stream()?;
        self.barrier(&stream)?;
        stream.synchronize()?;
        let (rank, ranks) = (u64::from(self.rank()), u64::from(self.ranks()));
        let [sent, received] = [device.allocate(1)?, device.allocate(1)?];
        self.enqueue(&[&sent, &received], &stream, |queue| {
            (1..ranks).try_for_each(|distance| {
                let ends = [
                    (
                        Direction::Send,
                        ((rank + distance) % ranks) as u32,
                        sent.0.span,
                    ),
                    (
                        Direction::Receive,
                        ((rank + ranks - distance) % ranks) as u32,
                        received.0.span,
                    ),
                ];
                self.queue_batch(
                    ends.into_iter().filter(|&(_, peer, _)| is_peer(peer)),
                    queue,
                )
            })
        })?;
        stream.synchronize()
    }

    /// Sets up what `job` needs and earlier ones did not. All ranks decide this alike.
    pub(super) fn prepare(&mut self, job: &Job<'_>) -> Result<(), Error> {
        let shape = job.shape();
        let rank = self.rank();
        let ends = server_ends(&shape);
        let is_new = !self.linked_shapes.contains(&ends);
        let has_only_neighbours = job.collective().reduces()
            || matches!(
                job.collective(),
                Collective::AllGather | Collective::Broadcast { .. }
            );
        if self.ranks() > 1 && !self.is_fully_linked && (is_new || !has_only_neighbours) {
            self.link(|peer| !has_only_neighbours || are_neighbours(&shape, rank, peer))?;
            self.is_fully_linked = !has_only_neighbours;
        }
        self.linked_shapes.insert(ends.clone());
        if self.queueing == Queueing::Collectives && !self.teams.contains_key(&ends) {
            let teams = self.cut_teams(&shape)?;
            self.teams.insert(ends, teams);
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
            let config = Config::default().with_buffer_mib(TEAM_BUFFER_MIB);
            Ok((team, self.cut_for(server_ends(shape), &members, config)?))
        };
        teams
            .into_iter()
            .filter(|(_, members)| !members.is_empty())
            .map(cut)
            .collect()
    }
}
