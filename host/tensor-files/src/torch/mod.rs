//! `torch.save` files.

pub mod archive;
pub mod file;
pub mod nested;
mod sharded;
pub mod state_file;
pub(crate) mod tensor;

pub use tensor::type_name;
