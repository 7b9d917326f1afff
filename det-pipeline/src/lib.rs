#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

mod accumulator;
pub mod arithmetic;
mod collective;
mod element;
mod error;
mod execute;
mod holdings;
mod job;
pub mod lowered;
mod partition;
mod plan;
mod region;
pub mod schedule;
mod shape;
mod streams;
mod tree;

#[cfg(feature = "comm-groups")]
mod groups;
#[cfg(feature = "alloc")]
mod listing;
#[cfg(feature = "alloc")]
pub mod queueing;
#[cfg(feature = "alloc")]
mod timeline;
#[cfg(feature = "alloc")]
mod verify;

pub use accumulator::{Accumulator, Fold, LeafRun};
pub use collective::Collective;
pub use element::{DType, Op, Reduction};
pub use error::Error;
pub use execute::{ExecuteError, Transport, execute};
pub use job::{Form, Job};
pub use lowered::Lowered;
pub use partition::Partition;
pub use region::{Buffer, BufferSizes, Region};
pub use schedule::{Access, Schedule};
pub use shape::Shape;
pub use tree::Order;

#[cfg(feature = "comm-groups")]
pub use groups::UnequalServers;
#[cfg(feature = "alloc")]
pub use listing::{Listing, LoweredListing, RankListing, ScheduleListing};
#[cfg(feature = "alloc")]
pub use timeline::Span;
#[cfg(feature = "alloc")]
pub use verify::{Flaw, Position, Unsound};
