//! PyTorch's native distributed checkpoints.

mod read;
mod read_metadata;
mod write;
mod write_metadata;

pub use read::read;
pub use write::Native;
