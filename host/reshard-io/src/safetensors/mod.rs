//! The safetensors format.

pub(crate) mod header;
mod reader;
mod writer;

pub use reader::TensorFile;
pub use writer::TensorFileWriter;
