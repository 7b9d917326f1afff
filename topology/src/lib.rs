#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

mod attention;
mod cluster;
mod error;
pub mod factor;
mod group;
mod host_link;
mod levels;
mod machine;
mod mapped;
mod mesh;
pub mod order;

mod preset;
#[cfg(feature = "serde")]
mod stored;
mod units;

pub use attention::AttentionKind;
pub use cluster::{Cluster, Device};
pub use error::{HardwareError, LevelError, MeshError};
pub use group::{Group, Rank};
pub use host_link::{HostLink, HostLinkSettings};
pub use levels::Levels;
pub use machine::{Link, Machine, Wiring};
pub use mapped::MappedMesh;
pub use mesh::{AxisName, Coordinates, Mesh};
pub use order::ParallelAxis;
pub use preset::{Figure, Preset, Provenance};
pub use units::{Bandwidth, Bytes, Elements, FlopRate, Flops, Seconds};
