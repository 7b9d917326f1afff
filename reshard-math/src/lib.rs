#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

#[cfg(feature = "alloc")]
mod assemble;
mod collective;
mod copy;
mod error;
mod layout;
mod list;
mod mesh;
#[cfg(feature = "topology")]
mod named;
mod notation;
#[cfg(feature = "det-pipeline")]
mod partition;
mod plan;
mod region;
mod sends;
#[cfg(feature = "serde")]
mod serial;
mod shard;
mod split;
mod totals;
mod transfer;
mod walk;

#[cfg(feature = "alloc")]
pub use assemble::AssemblyError;
pub use collective::{AxisSet, Collective};
pub use copy::{ElementSize, Run, Runs, Window};
pub use error::{CopyError, LayoutError};
pub use layout::Layout;
pub use mesh::{Mesh, Ranks};
pub use notation::Placement;
pub use plan::{Plan, SourceChoice};
pub use region::{Dims, Region};
pub use shard::Shard;
pub use split::{Part, Split};
pub use totals::{Load, Totals};
pub use transfer::Transfer;
pub use walk::Block;

/// The most dimensions that a tensor may have.
pub const MAX_DIMS: usize = 8;
/// The most axes that a mesh may have.
pub const MAX_AXES: usize = 8;
/// The most parts that a fused dimension may have.
pub const MAX_PARTS: usize = 8;
