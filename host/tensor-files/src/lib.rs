#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod chunks;
pub mod dcp;
pub mod diff;
mod error;
pub mod files;
pub mod parallel;
pub mod pickle;
pub mod publish;
pub mod safetensors;
pub mod state_dict;
pub mod torch;
pub mod view;

pub use safetensors::{RankShards, TensorFile, TensorFileWriter};
pub use shardwright_tensor::{Dtype, Error, TensorInfo};
pub use state_dict::{Catalog, StateDict};
