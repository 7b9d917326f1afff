#![doc = include_str!("../README.md")]

mod cluster;
mod error;
pub mod input;
mod model;

pub use cluster::ClusterConfig;
pub use error::Error;
pub use model::ModelConfig;
