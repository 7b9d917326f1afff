#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

#[macro_use]
mod error_enum;

mod attention;
mod axis;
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
pub use axis::{AxisName, MeshError};
pub use cluster::{Cluster, Device, Maker};
pub use error::HardwareError;
pub use group::Group;
pub use host_link::{HostLink, HostLinkSettings};
pub use levels::{LevelError, Levels};
pub use machine::{Link, Machine, Wiring};
pub use mapped::MappedMesh;
pub use mesh::{Coordinates, Mesh};
pub use order::ParallelAxis;
pub use preset::{Figure, Preset, Provenance};
pub use units::{Bandwidth, Bytes, Elements, FlopRate, Flops, Rank, Seconds};
