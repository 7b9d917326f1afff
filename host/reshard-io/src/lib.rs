#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod checkpoint;
mod chunks;
mod conventions;
mod diff;
mod dtype;
mod error;
mod files;
mod formats;
mod megatron;
mod model;
mod parallel;
mod pickle;
mod placement;
mod reshard;
mod rules;
mod safetensors;
mod save;
mod tensor;
mod view;

pub use checkpoint::{Checkpoint, Format};
pub use conventions::Selection;
pub use diff::{
    Comparison, DiffOptions, Difference, EntryDifference, Gap, Tolerance, ValueDifference,
};
pub use dtype::Dtype;
pub use error::Error;
pub use formats::OpenOptions;
pub use placement::{ExpertStorage, PlacedTensor, Placements, Sharding, model_tensors};
pub use reshard::{
    Contribution, Export, ExportOptions, OptimizerForm, OutputFile, Processes, Reshard,
    ReshardOptions, Trainer,
};
pub use rules::Rules;
pub use safetensors::{TensorFile, TensorFileWriter};
pub use save::RankShards;
/// The layouts and shards that this crate's calls take.
pub use shardwright_reshard_math as math;
pub use tensor::TensorInfo;
