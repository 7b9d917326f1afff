//! Steps for ranks that can only send and receive.
//!
//! A rank finishes one stage on all its streams before it starts the next; ranks need no barrier.
//! Within a stage, a step waits for the earlier steps of its own stream and of the streams that
//! it names. Running everything in the order given, one transfer at a time, is also correct, even
//! when a send blocks until it is received.
//!
//! [`fused`](crate::fused) has the same work in fewer steps.

use crate::algorithm::{Algorithm, Medium, Route, Stage, Sum, Term, Work};
use crate::shape::Seat;
use crate::tree::{LeftSiblings, left_siblings};
use crate::{Buffer, BufferSizes, Error, Form, Job, Region};

pub use crate::streams::Streams;

/// The stream of all exchanges. Local work runs on streams 1 and up.
pub const EXCHANGE_STREAM: u8 = 0;

/// An action, where it runs and what it waits for. `B` lists the transfers of an exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct Step<B> {
    /// The stream that runs it.
    pub stream: u8,
    /// Other streams, whose earlier steps in this stage must end first.
    pub after: Streams,
    /// What it does.
    pub action: Action<B>,
}

/// What a step does. All regions are the rank's own, and a target never overlaps its source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(
    feature = "serde",
    serde(rename_all = "lowercase", deny_unknown_fields)
)]
#[allow(
    missing_docs,
    reason = "each action reads `source` and writes `target`"
)]
pub enum Action<B> {
    /// One batch of transfers, with at most one send and one receive for each peer.
    Exchange(B),
    /// `target = source`.
    Copy { source: Region, target: Region },
    /// `target = target ∘ source`: [`combine`](crate::arithmetic::combine).
    Combine { source: Region, target: Region },
    /// Widens to the partial type: [`convert`](crate::arithmetic::convert).
    Convert { source: Region, target: Region },
    /// Writes the result: [`finish`](crate::arithmetic::finish). With no `divisor` and equal
    /// types, this is a copy but for the bits of NaNs.
    Finish {
        source: Region,
        target: Region,
        divisor: Option<u64>,
    },
}

/// Which way a transfer goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}

/// One end of a message. Messages between two ranks match in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct Transfer {
    /// Which end this is.
    pub direction: Direction,
    /// The rank at the other end.
    pub peer: u32,
    /// What is read or written here.
    pub region: Region,
}

#[cfg(feature = "alloc")]
impl Transfer {
    /// The sender and the receiver, if `rank` is this end.
    pub(crate) fn ends(&self, rank: u32) -> (u32, u32) {
        match self.direction {
            Direction::Send => (rank, self.peer),
            Direction::Receive => (self.peer, rank),
        }
    }

    /// How many ranks the receiver lies after the sender, around the ring.
    pub(crate) fn distance(&self, rank: u32, ranks: u32) -> u64 {
        self.direction.distance(rank, self.peer, ranks)
    }
}

#[cfg(feature = "alloc")]
impl Direction {
    /// How many ranks the receiver lies after the sender, around the ring, if `rank` is this end.
    pub(crate) fn distance(self, rank: u32, peer: u32, ranks: u32) -> u64 {
        let forward = i64::from(peer) - i64::from(rank);
        let signed = match self {
            Self::Send => forward,
            Self::Receive => -forward,
        };
        signed.rem_euclid(ranks.max(1).into()).unsigned_abs()
    }
}

/// The transfers of one exchange, found as they are asked for.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'s> {
    rank: RankLowered<'s>,
    stage: Stage,
    round: u8,
}

impl<'s> Batch<'s> {
    /// At least one transfer. Peers ascend and the lower rank of a pair sends first; as all ranks
    /// follow that one order, none can wait in a circle.
    pub fn transfers(&self) -> impl Iterator<Item = Transfer> + use<'s> {
        let Self {
            rank: RankLowered { algorithm, me },
            stage,
            round,
        } = *self;
        algorithm.peers(&stage, me).flat_map(move |peer| {
            let transfer = |direction, region| Transfer {
                direction,
                peer: peer.rank,
                region,
            };
            let send = algorithm
                .route(&stage, round, me, peer)
                .map(|route| transfer(Direction::Send, route.source));
            let receive = algorithm
                .route(&stage, round, peer, me)
                .map(|route| transfer(Direction::Receive, route.target));
            if me.rank < peer.rank {
                [send, receive]
            } else {
                [receive, send]
            }
            .into_iter()
            .flatten()
        })
    }
}

/// What one rank sends in a whole job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes to ranks of its own server.
    pub within_server_bytes: u64,
    /// Bytes to ranks of other servers.
    pub between_servers_bytes: u64,
    /// The exchanges that it takes part in, each of which costs a latency.
    pub exchanges: u64,
}

/// A job's steps as message passing, from [`Job::lower`].
#[derive(Clone, Copy, Debug)]
pub struct Lowered<'a>(pub(crate) Algorithm<'a>);

impl<'a> Job<'a> {
    /// The steps for ranks that can only send and receive.
    ///
    /// # Errors
    /// As for [`schedule`](Self::schedule).
    pub fn lower(&self) -> Result<Lowered<'a>, Error> {
        Algorithm::new(self, Medium::Messages).map(Lowered)
    }
}

impl<'a> Lowered<'a> {
    /// The job.
    pub const fn job(&self) -> &Job<'a> {
        &self.0.job
    }

    /// The form that it took.
    pub const fn form(&self) -> Form {
        self.0.form
    }

    /// The scratch that each rank needs.
    pub const fn scratch_bytes(&self) -> u64 {
        self.0.scratch_bytes
    }

    /// The number of stages, which is the same on every rank.
    pub const fn stage_count(&self) -> u64 {
        self.0.stage_count
    }

    /// The number of streams that steps may name, the exchange stream included.
    pub const fn stream_count(&self) -> u8 {
        1 + self.0.job.streams
    }

    /// The part of one rank.
    ///
    /// # Errors
    /// There is no such rank.
    pub fn rank(&self, rank: u32) -> Result<RankLowered<'_>, Error> {
        Ok(RankLowered {
            algorithm: &self.0,
            me: self.0.job.shape.checked_seat(rank)?,
        })
    }
}

/// One rank's part of a [`Lowered`] schedule.
#[derive(Clone, Copy, Debug)]
pub struct RankLowered<'s> {
    pub(crate) algorithm: &'s Algorithm<'s>,
    pub(crate) me: Seat,
}

impl<'s> RankLowered<'s> {
    /// The buffers that the steps name.
    pub fn buffer_sizes(&self) -> BufferSizes {
        self.algorithm
            .job
            .buffer_sizes(self.me.rank, self.algorithm.scratch_bytes)
    }

    /// The steps of one stage; none past the last.
    pub fn stage(&self, index: u64) -> impl Iterator<Item = Step<Batch<'s>>> + use<'s> {
        let Self { algorithm, me } = *self;
        let stage = algorithm.stage(index);
        let exchanges = self
            .batches(stage)
            .map(move |batch| Step::new(EXCHANGE_STREAM, Action::Exchange(batch)));
        let copies = algorithm
            .copies(stage, me)
            .map(move |Route { source, target }| Step::new(1, Action::Copy { source, target }));
        // In the serial form, and in a round of halving or doubling, a tree adds what this very stage receives.
        // The first addition on each stream then waits for the exchanges.
        let mut unordered = match stage.work {
            Work::Subtrees { .. } => u32::MAX,
            Work::Reduce {
                spread, prepare, ..
            } if prepare == spread => u32::MAX,
            _ => 0,
        };
        let additions = algorithm
            .sums(stage, me)
            .flat_map(Additions::new)
            .map(move |mut step| {
                if unordered >> step.stream & 1 == 1 && !step.action.only_reads_input() {
                    unordered &= !(1 << step.stream);
                    step.after.0 |= 1 << EXCHANGE_STREAM;
                }
                step
            });
        exchanges.chain(copies).chain(additions)
    }

    pub(crate) fn batches(self, stage: Stage) -> impl Iterator<Item = Batch<'s>> {
        let batches = (0..self.algorithm.rounds(&stage)).map(move |round| Batch {
            rank: self,
            stage,
            round,
        });
        batches.filter(|batch| batch.transfers().next().is_some())
    }

    /// What this rank sends, counted from its steps.
    pub fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        let stages = (0..self.algorithm.stage_count).map(|index| self.algorithm.stage(index));
        for batch in stages.flat_map(|stage| self.batches(stage)) {
            traffic.exchanges += 1;
            for send in batch
                .transfers()
                .filter(|transfer| transfer.direction == Direction::Send)
            {
                let bytes = match self.me.server_ranks().contains(&send.peer) {
                    true => &mut traffic.within_server_bytes,
                    false => &mut traffic.between_servers_bytes,
                };
                *bytes = bytes.saturating_add(send.region.size());
            }
        }
        traffic
    }
}

impl<B> Step<B> {
    pub(crate) fn new(stream: u8, action: Action<B>) -> Self {
        Self {
            stream,
            after: Streams(0),
            action,
        }
    }
}

impl<B> Action<B> {
    fn only_reads_input(&self) -> bool {
        match self {
            Self::Copy { source, .. } | Self::Convert { source, .. } => {
                source.buffer != Buffer::Scratch
            }
            _ => false,
        }
    }
}

/// A tree as two-operand steps, in post-order. A subtree accumulates in the slot of its first
/// term and on that term's stream.
pub(crate) struct Additions<'s> {
    sum: Sum<'s>,
    position: u64,
    /// The additions that the latest value still takes part in.
    siblings: LeftSiblings,
    /// Where that value is, and the stream that wrote it in this stage.
    latest: Option<(Region, Option<u8>)>,
}

impl<'s> Additions<'s> {
    pub fn new(sum: Sum<'s>) -> Self {
        Self {
            sum,
            position: 0,
            siblings: left_siblings(0..1, 1),
            latest: None,
        }
    }

    /// Neighbours share a stream, in groups of a power of two so that whole subtrees do.
    fn stream(&self, term: &Term) -> u8 {
        let group = u64::from(term.places).div_ceil(self.sum.algorithm.job.streams.into());
        1 + (u64::from(term.place) / group.next_power_of_two().max(2)) as u8
    }
}

impl<'s> Iterator for Additions<'s> {
    type Item = Step<Batch<'s>>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some((source, writer)) = self.latest {
                if let Some(position) = self.siblings.next() {
                    let left = self.sum.term(position);
                    let stream = self.stream(&left);
                    let other = writer.filter(|&writer| writer != stream);
                    self.latest = Some((left.slot, Some(stream)));
                    let action = Action::Combine {
                        source,
                        target: left.slot,
                    };
                    return Some(Step {
                        stream,
                        after: Streams(other.map_or(0, |other| 1 << other)),
                        action,
                    });
                }
                self.latest = None;
                if self.position == self.sum.width && self.sum.is_total {
                    let action = Action::Finish {
                        source,
                        target: self.sum.target(),
                        divisor: self.sum.algorithm.divisor(),
                    };
                    return Some(Step::new(writer.unwrap_or(1), action));
                }
            }
            if self.position == self.sum.width {
                return None;
            }
            let term = self.sum.term(self.position);
            let (source, target) = (term.source, term.slot);
            self.siblings = left_siblings(self.position..term.end, self.sum.width);
            self.position = term.end;
            let is_only_read = self.siblings.clone().next().is_some();
            let action = if source.dtype != target.dtype {
                Action::Convert { source, target }
            } else if source != target && !is_only_read {
                Action::Copy { source, target }
            } else {
                self.latest = Some((source, None));
                continue;
            };
            let stream = self.stream(&term);
            self.latest = Some((target, Some(stream)));
            return Some(Step::new(stream, action));
        }
    }
}
