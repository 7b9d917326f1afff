#![doc = include_str!("../README.md")]
#![allow(unsafe_code, reason = "the crate's job is to call C libraries")]

mod communicator;
mod error;
mod executor;
mod groups;
mod kernel;
mod library;
mod slices;

pub use communicator::{Communicator, UniqueId};
pub use error::Error;
pub use executor::{Buffers, Span};
pub use library::{device, device_count, nccl_version};
pub use slices::Element;

/// The version whose contexts, streams and slices this crate takes.
pub use cudarc;
pub use shardwright_det_pipeline::{DType, Job, Op, Partition, Reduction, Shape};

/// Locks a mutex, also after a panic on another thread.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
