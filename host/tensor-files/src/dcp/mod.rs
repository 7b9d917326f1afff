//! PyTorch's native distributed checkpoints.

mod plan;
mod read;
mod read_metadata;
mod write;
mod write_metadata;

pub use plan::Native;
pub use read::read;
