#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod checkpoint;
mod chunks;
mod config;
mod conventions;
mod diff;
mod files;
mod formats;
mod megatron;
mod parallel;
mod pickle;
mod reshard;
mod safetensors;
mod save;
mod view;

pub use checkpoint::{Checkpoint, Format};
pub use conventions::Selection;
pub use diff::{
    Comparison, DiffOptions, Difference, EntryDifference, Gap, Tolerance, ValueDifference,
};
pub use formats::OpenOptions;
pub use reshard::{
    Contribution, Export, ExportOptions, OptimizerForm, OutputFile, Processes, Reshard,
    ReshardOptions, Trainer,
};
pub use safetensors::{TensorFile, TensorFileWriter};
pub use save::RankShards;
pub use shardwright_placement::{
    ExpertStorage, PlacedTensor, Placements, Rules, Sharding, model_tensors,
};
/// The layouts and shards that this crate's calls take.
pub use shardwright_reshard_math as math;
use shardwright_tensor::error;
pub use shardwright_tensor::{Dtype, Error, TensorInfo};
