#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod checkpoint;
mod chunks;
mod diff;
mod dtype;
mod error;
mod files;
mod formats;
mod model;
mod parallel;
mod placement;
mod reshard;
mod rules;
mod safetensors;
mod save;
mod tensor;

pub use checkpoint::{Checkpoint, OpenOptions};
pub use diff::{Comparison, DiffOptions, Difference, Gap, Tolerance, ValueDifference};
pub use dtype::Dtype;
pub use error::Error;
pub use formats::Format;
pub use placement::{ExpertStorage, PlacedTensor, Placements, Sharding, model_tensors};
pub use reshard::{Contribution, OutputFile, Processes, Reshard, ReshardOptions};
pub use rules::Rules;
pub use safetensors::{TensorFile, TensorFileWriter};
pub use save::RankShards;
/// The layouts and shards that this crate's calls take.
pub use shardwright_reshard_math as math;
pub use tensor::TensorInfo;
