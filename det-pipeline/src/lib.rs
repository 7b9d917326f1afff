#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

/// Defines an enum whose variants have names, with `ALL`, `name` and `Display` from the same list.
macro_rules! named_enum {
    ($(#[$attribute:meta])* pub enum $type:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$attribute])*
        pub enum $type {
            $($(#[$doc])* $variant,)*
        }

        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The lower-case name.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

mod accumulator;
mod algorithm;
pub mod arithmetic;
mod collective;
mod dtype;
mod error;
mod execute;
pub mod fused;
mod holdings;
mod job;
pub mod lowered;
mod partition;

mod reduction;
mod region;
pub mod schedule;
mod shape;
mod streams;
mod tree;

#[cfg(feature = "alloc")]
pub mod conformance;
#[cfg(feature = "comm-groups")]
mod groups;
#[cfg(feature = "alloc")]
mod listing;
#[cfg(feature = "alloc")]
pub mod program;
#[cfg(feature = "alloc")]
pub mod queueing;
#[cfg(feature = "alloc")]
mod timeline;
#[cfg(feature = "alloc")]
mod verify;

pub use accumulator::{Accumulator, Fold, LeafRun};
pub use collective::Collective;
pub use dtype::DType;
pub use error::Error;
pub use execute::{ExecuteError, Transport, execute};
pub use holdings::Holdings;
pub use job::{Access, Form, Job};
pub use lowered::Lowered;
pub use partition::Partition;
pub use reduction::{Op, Reduction};
pub use region::{Buffer, BufferSizes, Region};
pub use schedule::Schedule;
pub use shape::Shape;
pub use tree::Order;

#[cfg(feature = "comm-groups")]
pub use groups::UnequalServers;
#[cfg(feature = "alloc")]
pub use listing::{FusedListing, Listing, LoweredListing, RankListing, ScheduleListing};
#[cfg(feature = "alloc")]
pub use timeline::Span;
#[cfg(feature = "alloc")]
pub use verify::{Flaw, Position, Unsound};
