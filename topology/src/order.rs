//! Megatron's order of ranks, as plain numbers.
//!
//! `shardwright_comm_groups::Meshes` builds its meshes from these, and is what most programs want.
//! They stand here so that a search, which prices a layout in a microsecond, needs no mesh.
//!
//! ```
//! use shardwright_topology::ParallelAxis::{Dp, Pp, Tp};
//! use shardwright_topology::order;
//!
//! let size = |axis| match axis {
//!     Tp => 8,
//!     Dp => 4,
//!     Pp => 2,
//!     _ => 1,
//! };
//! assert_eq!([Tp, Dp, Pp].map(|axis| order::stride(axis, size)), [1, 8, 32]);
//! ```

use crate::factor::gcd;
use ParallelAxis::{Cp, Dp, Ep, Pp, Tp};

/// One of the five ways of splitting a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum ParallelAxis {
    /// Tensor parallelism.
    Tp,
    /// Expert parallelism.
    Ep,
    /// Context parallelism.
    Cp,
    /// Data parallelism.
    Dp,
    /// Pipeline parallelism.
    Pp,
}

impl ParallelAxis {
    /// `"tp"`, `"ep"`, `"cp"`, `"dp"` or `"pp"`.
    pub const fn name(self) -> &'static str {
        ["tp", "ep", "cp", "dp", "pp"][self as usize]
    }
}

/// The axes, fastest first. The dense mesh has an `ep` of 1. In the experts' mesh `tp` stands for
/// `etp`, `dp` for `edp`, and `cp` is 1.
pub const AXES: [ParallelAxis; 5] = [Tp, Cp, Ep, Dp, Pp];

/// How many ranks lie between neighbours along `axis`, if each axis has this `size`. It saturates.
#[inline]
pub fn stride(axis: ParallelAxis, size: impl Fn(ParallelAxis) -> u32) -> u32 {
    let faster = AXES.into_iter().take_while(|&other| other != axis);
    faster.map(size).fold(1, u32::saturating_mul)
}

/// Under HSDP, how many of an expert's `edp` replicas share one copy of it.
///
/// Experts are sharded within the block of `shard_group × tp` ranks that holds one copy of the dense
/// layers. One replica of all experts takes `etp × ep` ranks.
#[inline]
pub fn expert_shard_group(dense_block: u32, expert_replica: u32, edp: u32) -> u32 {
    let within_block = dense_block.checked_div(expert_replica).unwrap_or(0);
    gcd(edp, within_block.max(1))
}
