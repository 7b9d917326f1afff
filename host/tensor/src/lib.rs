#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod dtype;
pub mod error;
mod info;

pub use dtype::Dtype;
pub use error::Error;
pub use info::TensorInfo;
