#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

mod architecture;
mod model;

pub use architecture::{Architecture, Biases, Experts, Latent, QkNorm, Window};
pub use model::{Model, ModelError};
