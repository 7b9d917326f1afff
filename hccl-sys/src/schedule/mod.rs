//! The safe layer: owned devices, buffers, streams and communicators, and an executor of lowered schedules.
//!
//! It has run against a strict stand-in library, and **never on Ascend hardware**.
//!
//! ```no_run
//! use hccl_sys::Library;
//! use hccl_sys::schedule::{Communicator, Config, Device};
//! use shardwright_comm_groups::{Mesh, Plan};
//! use shardwright_det_pipeline::{DType, Reduction, Shape};
//!
//! # let (rank, gradients) = (0, [0u8; 4096]);
//! // SAFETY: the libraries installed on this machine are CANN's.
//! let device = Device::open(&unsafe { Library::open() }?, rank % 8)?;
//! let world = Communicator::from_rank_table(&device, "rank-table.json", rank, &Config::default())?;
//! let mut groups = Plan::for_mesh(&Mesh::new(&[("dp", 8), ("tp", 2)])?)?.realize(world)?;
//!
//! // A `dp` group has four ranks on each of two servers.
//! let (shape, sum) = (Shape::new(2, 4)?, Reduction::sum(DType::F32));
//! let mut buffer = device.upload(&gradients)?;
//! groups.get("dp")?.all_reduce_canonical(&mut buffer, shape, sum, &device.stream()?)?;
//! let sum = buffer.to_vec()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Most calls only queue work. The [`Stream`] keeps every buffer and communicator that the work uses alive until it has
//! run, and a stream that takes one over waits for the stream that had it. Nothing here can be sent to another thread,
//! because the runtime binds a device to a thread.

/// Calls a C function of the library, and turns its status into a `Result`.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $crate::schedule::error::check($library, stringify!($name), $library.$name($($argument),*))
    };
}

mod buffer;
mod collectives;
mod communicator;
mod config;
mod device;
mod error;
mod exchange;
mod executor;
mod groups;
mod join;
mod kernels;
mod links;

mod stream;
mod types;

pub use buffer::{Buffers, DeviceBuffer};
pub use communicator::Communicator;
pub use config::{Config, Determinism};
pub use device::Device;
pub use error::{Error, Kernel};

pub use kernels::{HostKernels, Kernels, Launch};
pub use shardwright_det_pipeline::queueing::Queueing;
pub use stream::Stream;
