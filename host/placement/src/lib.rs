#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![forbid(unsafe_code)]

mod bytes;
mod cache;
mod decoder;
mod grid;
mod listing;
mod pieces;
mod placements;
mod placer;
mod rules;
mod served;
mod sharding;
mod share;
mod table;
mod uncovered;

pub use bytes::byte_runs;
pub use listing::{ExpertStorage, model_tensors};
pub use pieces::Pieces;
pub use placements::{PlacedTensor, Placements};
pub use rules::Rules;
pub use sharding::{Sharding, USUAL_VOCAB_MULTIPLE, smallest_meshes};
pub use shardwright_families::{AnyConfig, ModelConfig};
/// The layouts and shards that this crate's calls take.
pub use shardwright_reshard_math as math;
use shardwright_tensor::error;
pub use shardwright_tensor::{Dtype, Error, TensorInfo};
pub use share::{Block, Cuts, Share};
pub use table::{OnRank, Table};
