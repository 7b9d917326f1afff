//! The safetensors format, for whole tensors and for each rank's shards.

pub mod header;
pub mod manifest;
mod rank_shards;
mod reader;
pub mod shards;
pub mod stream;
mod writer;

pub use rank_shards::RankShards;
pub use reader::TensorFile;
pub use writer::TensorFileWriter;
