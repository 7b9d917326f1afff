//! What a stage does, and the copies and operands that it comes down to.

use crate::Region;

/// One stage of one pass over the buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stage {
    pub pass: u64,
    pub work: Work,
}

/// What all ranks do in a stage.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// Nothing: the stage is past the last.
    Idle,
    /// The three steps of the direct exchange, each on a block of its own.
    Reduce {
        /// Inputs go to the device that reduces them, or to where it can read them.
        spread: Option<Block>,
        /// The tree within the server.
        prepare: Option<Block>,
        /// Partial sums go to their owners.
        exchange: Option<Block>,
    },
    /// In the small form, partial sums go to all servers at once.
    ExchangeAll,
    /// The tree over servers.
    Total,
    /// Data that is only moved goes to scratch, where others can read it.
    FillScratch,
    /// Finished chunks travel.
    Gather {
        /// They come from their owners on another server.
        fetch: Option<Block>,
        /// They go to everyone on the server.
        share: Option<Block>,
    },
    /// On one server that shares only scratch, results come out of the slots that the inputs went into.
    Collect,
    /// In a round of halving or doubling, partners send each other their subtrees, add them, or do both.
    Subtrees {
        round: u8,
        swaps: bool,
        adds: bool,
    },
    /// Partners of a round of halving send each other what they have of the result.
    Results {
        round: u8,
    },
    /// The ranks that hold a segment after halving send it to those that own its elements, or get it from them.
    Owners,
    Broadcast(Hop),
    Pairwise(Phase),
}

/// One round of the pairwise exchange, as every server sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    /// Its place in the pass, which picks the scratch slots.
    pub index: u64,
    /// How many servers ahead its chunks belong; 0 for the server's own.
    pub distance: u32,
    /// Which group of that server's chunks.
    pub wave: u32,
}

/// One stage of a broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hop {
    /// The root's server reads the root.
    Scatter,
    /// Servers fewer than this many past the root's send to the one this many further.
    Across(u32),
    /// The other servers share their lanes.
    Share,
}

/// One stage of an all-to-all, a gather or a scatter.
/// Where inputs and outputs can be reached, there is only `Move`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// From the sender's input to its scratch.
    Pack,
    /// To the receiver.
    Move,
    /// From the receiver's scratch to its output, for pieces that came from another server.
    Unpack,
}

/// A copy from a region of one rank to a region of another, or of the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub source: Region,
    pub target: Region,
}

impl Route {
    #[inline]
    pub fn new(source: Region, target: Region) -> Self {
        Self { source, target }
    }
}

/// One operand of a sum.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    /// The position after its last.
    pub end: u64,
    pub rank: u32,
    pub source: Region,
    /// Where a lowered schedule may add to it.
    pub slot: Region,
    /// Its device, or its server, and how many there are: what spreads terms over streams.
    pub place: u32,
    pub places: u32,
}

/// A second destination of a reduction, written in the same pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Publish {
    /// Another region of the rank's own.
    Own(Region),
    /// This region of every other rank on the server. It may be exactly one of the operands.
    Neighbours(Region),
}
