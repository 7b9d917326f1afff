#![doc = include_str!("../README.md")]

mod accumulator;
mod call;
mod communicator;
mod element;
mod error;
mod groups;
#[allow(unsafe_code)]
mod kernels;
mod launch;
mod norm;
mod options;
pub mod oracle;
#[allow(unsafe_code)]
mod transport;

pub use accumulator::Accumulator;
pub use call::Call;
pub use communicator::Communicator;
pub use element::Element;
pub use error::Error;
pub use kernels::Simd;
pub use launch::{Launch, Launcher};
pub use options::{Options, Reduce};
pub use transport::Registered;

pub use half::{bf16, f16};
pub use shardwright_det_pipeline::{DType, Op, Order, Partition, Shape};
