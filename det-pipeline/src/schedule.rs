//! Steps for ranks that read each other's memory.
//!
//! The steps of a stage are independent of each other. The ranks of a server meet at a barrier
//! before the first stage, between stages and after the last. Only [`Step::Send`] and
//! [`Step::Receive`] cross servers, and both ends of a message lie in the same stage.

use crate::algorithm::{Algorithm, Medium, Route, Stage, Sum, Work};
use crate::shape::Seat;
use crate::tree::left_siblings;
use crate::{Access, BufferSizes, Error, Form, Job, Region};

pub use crate::algorithm::Publish;

/// One step of a rank. `O` lists the operands of a reduction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(
    feature = "serde",
    serde(rename_all = "lowercase", deny_unknown_fields)
)]
pub enum Step<O> {
    /// Computes a tree in one pass, rounding each addition to the reduction's partial type.
    Reduce {
        /// Where the result goes. It may be exactly one of the operands.
        target: Region,
        /// The tree. Its operands have one type, and lie on this server.
        operands: O,
        /// Whether this is the result: divide a mean, narrow to the target's type and fix NaNs.
        finish: bool,
        /// Where the result goes as well.
        publish: Option<Publish>,
    },
    /// Copies from a rank of this server, perhaps from itself.
    Copy {
        /// The rank that has the source.
        from: u32,
        /// What is read there.
        source: Region,
        /// What is written here.
        target: Region,
    },
    /// Sends to a rank of another server. Messages between two ranks keep their order.
    Send {
        /// The receiver.
        to: u32,
        /// What is sent.
        source: Region,
    },
    /// Receives from a rank of another server.
    Receive {
        /// The sender.
        from: u32,
        /// What it sends. If all ranks share memory and barriers, copy that and skip the send.
        source: Region,
        /// What is written here.
        target: Region,
    },
}

/// One operand of a tree, in postfix form: push it on a stack, then `merges` times replace the
/// top two values by their sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct Operand {
    /// The rank that has it.
    pub rank: u32,
    /// Where it lies there.
    pub region: Region,
    /// How many additions follow it.
    pub merges: u8,
}

/// The operands of one reduction, found as they are asked for.
#[derive(Clone, Debug)]
pub struct Operands<'s> {
    sum: Sum<'s>,
    position: u64,
}

impl<'s> Operands<'s> {
    /// The most values that are ever on the stack.
    pub const MAX_DEPTH: usize = 33;

    #[inline]
    pub(crate) fn new(sum: Sum<'s>) -> Self {
        Self { sum, position: 0 }
    }
}

impl Iterator for Operands<'_> {
    type Item = Operand;

    #[inline]
    fn next(&mut self) -> Option<Operand> {
        (self.position < self.sum.width).then(|| {
            let term = self.sum.term(self.position);
            let merges = left_siblings(self.position..term.end, self.sum.width).count() as u8;
            self.position = term.end;
            Operand {
                rank: term.rank,
                region: term.source,
                merges,
            }
        })
    }
}

/// A job's steps on shared memory, from [`Job::schedule`].
#[derive(Clone, Copy, Debug)]
pub struct Schedule<'a>(pub(crate) Algorithm<'a>);

impl<'a> Job<'a> {
    /// The steps for ranks that can read the memory of the others on their server.
    ///
    /// # Errors
    /// The parts of the job do not fit together, a size overflows, or the cap on scratch is too
    /// small for one element.
    pub fn schedule(&self, access: Access) -> Result<Schedule<'a>, Error> {
        Algorithm::new(self, Medium::Memory(access)).map(Schedule)
    }
}

impl<'a> Schedule<'a> {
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

    /// The stages in one pass over the buffer. No pass reads what another left in scratch.
    pub const fn stages_per_pass(&self) -> u64 {
        self.0.stages_per_pass
    }

    /// Whether the last stage of a pass touches nothing of another rank. With
    /// [`Access::ScratchOnly`], the next pass may then reuse the scratch without a barrier.
    pub fn passes_end_locally(&self) -> bool {
        self.0.returns_in_slots()
    }

    /// The part of one rank.
    ///
    /// # Errors
    /// There is no such rank.
    pub fn rank(&self, rank: u32) -> Result<RankSchedule<'_>, Error> {
        Ok(RankSchedule {
            algorithm: &self.0,
            me: self.0.job.shape.checked_seat(rank)?,
        })
    }
}

/// One rank's part of a [`Schedule`].
#[derive(Clone, Copy, Debug)]
pub struct RankSchedule<'s> {
    algorithm: &'s Algorithm<'s>,
    me: Seat,
}

impl<'s> RankSchedule<'s> {
    /// The buffers that the steps name.
    pub fn buffer_sizes(&self) -> BufferSizes {
        self.algorithm
            .job
            .buffer_sizes(self.me.rank, self.algorithm.scratch_bytes)
    }

    /// The steps of one stage, messages first so that they can start early; none past the last.
    #[inline]
    pub fn stage(&self, index: u64) -> impl Iterator<Item = Step<Operands<'s>>> + use<'s> {
        let Self { algorithm, me } = *self;
        let stage = algorithm.stage(index);
        let copy = |(from, Route { source, target })| Step::Copy {
            from,
            source,
            target,
        };
        let own_copies = algorithm
            .copies(stage, me)
            .map(move |route| (me.rank, route));
        let reductions = algorithm.sums(stage, me).map(|sum| Step::Reduce {
            target: sum.target(),
            finish: sum.is_total,
            publish: sum.publish(),
            operands: Operands::new(sum),
        });
        self.messages(stage)
            .chain(self.neighbours_copies(stage).chain(own_copies).map(copy))
            .chain(reductions)
    }

    fn messages(self, stage: Stage) -> impl Iterator<Item = Step<Operands<'s>>> {
        let Self { algorithm, me } = self;
        let rounds = if algorithm.job.shape.servers() > 1 {
            algorithm.rounds(&stage)
        } else {
            0
        };
        (0..rounds).flat_map(move |round| {
            let peers = algorithm
                .peers(&stage, me)
                .filter(move |peer| peer.server != me.server);
            peers.flat_map(move |peer| {
                let receive =
                    algorithm
                        .route(&stage, round, peer, me)
                        .map(|Route { source, target }| Step::Receive {
                            from: peer.rank,
                            source,
                            target,
                        });
                let send = algorithm.route(&stage, round, me, peer);
                receive.into_iter().chain(send.map(|route| Step::Send {
                    to: peer.rank,
                    source: route.source,
                }))
            })
        })
    }

    fn neighbours_copies(self, stage: Stage) -> impl Iterator<Item = (u32, Route)> {
        let Self { algorithm, me } = self;
        let neighbours = algorithm
            .peers(&stage, me)
            .filter(move |peer| peer.server == me.server);
        // That stage has every other server's ranks as its peers, and no neighbour.
        let limit = if matches!(stage.work, Work::ExchangeAll) {
            0
        } else {
            usize::MAX
        };
        let parts = algorithm.rounds(&stage);
        let routes_from = move |peer: Seat| {
            (0..parts)
                .filter_map(move |part| Some((peer.rank, algorithm.route(&stage, part, peer, me)?)))
        };
        neighbours
            .take(limit)
            .flat_map(routes_from)
            .chain(algorithm.lane_from_root(&stage, me))
    }
}
