#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![no_std]
#![forbid(unsafe_code)]
#![allow(
    clippy::result_large_err,
    reason = "errors hold their names inline, as there is no heap"
)]

#[cfg(feature = "alloc")]
extern crate alloc;

mod answers;
mod backend;
mod error;
mod family;
mod fingerprint;
mod members;
mod meshes;
mod options;
mod order;
mod plan;
mod serving;
mod sharding;
#[cfg(feature = "serde")]
mod stored;
mod text;

pub use answers::{BufferMemory, CommunicatorId, Creation, Membership};
pub use backend::{Backend, Communicators, RealizeError};
pub use error::{FamilyError, LayoutError, PlanError};
pub use family::Family;
pub use fingerprint::Fingerprint;
pub use members::Members;
pub use meshes::{Meshes, Parallelism};
pub use options::{ExpansionMode, Options, Platform, Settings};
pub use order::AxisOrder;
pub use plan::Plan;
pub use serving::{EngineOrder, Seat, ServingDegrees, ServingMeshes, Sharded, Spread};
pub use text::Text;

pub use shardwright_topology::{Bytes, Mesh, Rank};
