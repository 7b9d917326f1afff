//! The kinds of collective.

use core::fmt;

/// The kind of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the whole reduction.
    AllReduce,
    /// Every rank gets its own run of the reduction.
    ReduceScatter,
    /// Every rank gets every rank's run.
    AllGather,
    /// Every rank gets one rank's buffer.
    Broadcast {
        /// The rank that has it.
        root: u32,
    },
    /// One rank gets the whole reduction.
    Reduce {
        /// The rank that gets it.
        root: u32,
    },
    /// One rank gets every rank's run.
    Gather {
        /// The rank that gets them.
        root: u32,
    },
    /// Every rank gets its own run of one rank's buffer.
    Scatter {
        /// The rank that has it.
        root: u32,
    },
    /// Every rank gets its own run of every rank's buffer, and all buffers are cut alike.
    AllToAll,
    /// An all-to-all in which each pair of ranks has a count of its own.
    AllToAllV,
}

impl Collective {
    /// Every collective. Those that have a root get this one.
    #[inline]
    pub const fn all(root: u32) -> [Self; 9] {
        use Collective::*;
        [
            AllReduce,
            ReduceScatter,
            AllGather,
            Broadcast { root },
            Reduce { root },
            Gather { root },
            Scatter { root },
            AllToAll,
            AllToAllV,
        ]
    }

    /// The lower-case name, without the root. Both kinds of all-to-all have one.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::Broadcast { .. } => "broadcast",
            Self::Reduce { .. } => "reduce",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::AllToAll | Self::AllToAllV => "all-to-all",
        }
    }

    /// Whether the caller says how the buffer is cut among the ranks.
    #[inline]
    pub const fn has_counts(self) -> bool {
        !matches!(
            self,
            Self::AllReduce | Self::Broadcast { .. } | Self::Reduce { .. }
        )
    }

    /// Whether it combines elements. The others move bits unchanged.
    pub const fn reduces(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::ReduceScatter | Self::Reduce { .. }
        )
    }

    /// The one rank that has all the data, or gets it.
    #[inline]
    pub const fn root(self) -> Option<u32> {
        match self {
            Self::Broadcast { root }
            | Self::Reduce { root }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }

    /// Writes what follows the name when it is displayed, such as " to rank 3", or nothing.
    ///
    /// # Errors
    /// Those of the formatter.
    pub fn write_root(self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broadcast { root } | Self::Scatter { root } => write!(f, " from rank {root}"),
            Self::Reduce { root } | Self::Gather { root } => write!(f, " to rank {root}"),
            _ => Ok(()),
        }
    }

    pub(crate) const fn is_all_to_all(self) -> bool {
        matches!(self, Self::AllToAll | Self::AllToAllV)
    }

    /// Whether each element goes from one rank to exactly one other.
    pub(crate) const fn is_pairwise(self) -> bool {
        self.is_all_to_all() || matches!(self, Self::Gather { .. } | Self::Scatter { .. })
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.write_root(f)
    }
}
