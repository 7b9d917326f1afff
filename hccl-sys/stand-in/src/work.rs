//! What can be queued on a stream.

use std::collections::VecDeque;
use std::ops::Range;

use shardwright_det_pipeline::Reduction;

#[derive(Clone, Debug)]
pub enum Work {
    Copy {
        source: Range<usize>,
        target: usize,
    },
    Fill {
        target: Range<usize>,
        byte: u8,
    },
    Reduce {
        source: Range<usize>,
        target: Range<usize>,
        reduction: Reduction,
    },
    Wait {
        stream: usize,
        number: u64,
    },
    /// It ends when all its items have found their partners.
    Transfers(Transfers),
    /// It ends as a collective does. Both lists have a part for each rank.
    AllToAllV {
        seat: Seat,
        sends: Vec<Range<usize>>,
        receives: Vec<Range<usize>>,
        /// From the receiving buffer's start to the end of its last part. HCCL may copy all of this from
        /// its staging buffer, so whatever lies between the parts is lost.
        span: Range<usize>,
    },
    /// It ends when it is first on a stream of every rank. All must give the same `call`.
    Collective {
        seat: Seat,
        call: Call,
        source: Range<usize>,
        target: Range<usize>,
    },
}

/// A rank of a communicator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    pub group: usize,
    pub rank: u32,
    pub ranks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub pattern: Pattern,
    /// The size of the C call's `count`.
    pub size: usize,
    pub dtype: i32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    AllGather,
    Broadcast(u32),
}

#[derive(Clone, Debug)]
pub struct Item {
    pub peer: u32,
    pub bytes: Range<usize>,
    pub dtype: i32,
    /// Its place in its queue. In lockstep, the send and the receive of one turn go together.
    pub turn: usize,
}

/// What is left of one call.
#[derive(Clone, Debug)]
pub struct Transfers {
    pub seat: Seat,
    pub is_batch: bool,
    pub is_lockstep: bool,
    pub sends: VecDeque<Item>,
    pub receives: VecDeque<Item>,
}

impl Transfers {
    pub fn is_done(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }

    /// The first of `queue`, unless it must wait for the `other` queue.
    fn under_way<'q>(&self, queue: &'q VecDeque<Item>, other: &VecDeque<Item>) -> Option<&'q Item> {
        let is_ahead = |item: &Item| other.front().is_some_and(|other| other.turn < item.turn);
        queue
            .front()
            .filter(|item| !(self.is_lockstep && is_ahead(item)))
    }

    pub fn send(&self) -> Option<&Item> {
        self.under_way(&self.sends, &self.receives)
    }

    pub fn receive(&self) -> Option<&Item> {
        self.under_way(&self.receives, &self.sends)
    }

    pub fn blocker(&self) -> Option<String> {
        let (verb, item) = self
            .send()
            .map(|item| ("send to", item))
            .or(self.receive().map(|item| ("receive from", item)))?;
        Some(format!(
            "rank {} waits to {verb} rank {}",
            self.seat.rank, item.peer
        ))
    }

    pub fn accesses(&self) -> Vec<Access> {
        let reads = self.sends.iter().map(|item| Access::reading(&item.bytes));
        reads
            .chain(
                self.receives
                    .iter()
                    .map(|item| Access::writing(&item.bytes)),
            )
            .collect()
    }
}

/// Bytes that an operation reads or writes. A communicator counts as a byte that all its operations write.
#[derive(Clone, Debug)]
pub struct Access {
    pub bytes: Range<usize>,
    pub writes: bool,
}

impl Access {
    pub fn reading(bytes: &Range<usize>) -> Self {
        Self {
            bytes: bytes.clone(),
            writes: false,
        }
    }

    pub fn writing(bytes: &Range<usize>) -> Self {
        Self {
            bytes: bytes.clone(),
            writes: true,
        }
    }

    pub fn of_copy(source: &Range<usize>, target: &Range<usize>) -> Vec<Self> {
        vec![Self::reading(source), Self::writing(target)]
    }

    pub fn clashes_with(&self, other: &Self) -> bool {
        (self.writes || other.writes)
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}
