//! The memory that the ranks of one machine share, and how they wait for each other in it.
//!
//! Ranks are threads or processes. A [`Machine`] hides which, and holds what a rank has once for
//! all its groups: an inbox and scratch. Each group adds a small [`SharedState`] with its barrier.

mod barrier;
mod block;
mod caches;
mod fork;
mod inbox;
mod machine;
mod registered;
#[cfg(target_os = "linux")]
pub mod shm;
mod threads;
mod wait;

pub use barrier::{Barrier, MAX_POSTED_BYTES, SharedState};
pub use block::{Area, Block, Location, Span, zeroed};
pub use caches::Caches;
pub use fork::Owner;
pub use inbox::PACKET_BYTES;
pub use machine::{Machine, Window};
pub use registered::Registered;
pub use threads::{Forming, Membership, SubgroupRegistry};
pub use wait::{Doorbell, spin_until};

/// A value with a pair of cache lines to itself, since some processors fetch lines in pairs.
#[repr(C, align(128))]
struct CachePadded<T>(T);
