#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod dtype;
mod error;
mod files;
mod safetensors;
mod tensor;

pub use dtype::Dtype;
pub use error::Error;
pub use safetensors::{TensorFile, TensorFileWriter};
pub use tensor::TensorInfo;
