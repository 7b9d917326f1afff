#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod checkpoint;
mod config;
mod conventions;
mod diff;
mod folder;
mod format;
mod formats;
mod megatron;
mod optimizer;
mod reshard;
mod rows;

pub use checkpoint::Checkpoint;
pub use conventions::Selection;
pub use format::Format;
pub use formats::OpenOptions;
pub use reshard::{Export, ExportOptions, OptimizerForm, Reshard, ReshardOptions, Trainer};
pub use shardwright_placement::{
    ExpertStorage, PlacedTensor, Placements, Rules, Sharding, math, model_tensors,
};
use shardwright_tensor::error;
pub use shardwright_tensor_files::diff::{
    Comparison, DiffOptions, Difference, EntryDifference, EntryKind, Gap, Tolerance,
    ValueDifference,
};
pub use shardwright_tensor_files::publish::{Contribution, OutputFile, Processes};
use shardwright_tensor_files::{
    Catalog, dcp, files, parallel, pickle, publish, safetensors, state_dict, torch, view,
};
pub use shardwright_tensor_files::{
    Dtype, Error, RankShards, StateDict, TensorFile, TensorFileWriter, TensorInfo,
};
