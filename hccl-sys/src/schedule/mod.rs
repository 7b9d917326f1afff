//! The safe layer: owned devices, buffers, streams and communicators, and an executor of lowered schedules.
//!
//! It has run against a strict stand-in library, and **never on Ascend hardware**.
//!
//! ```no_run
//! use hccl_sys::Library;
//! use hccl_sys::schedule::{Buffers, Communicator, Config, Device};
//! use shardwright_comm_groups::{Mesh, Plan};
//! use shardwright_det_pipeline::{DType, Job, Reduction, Shape};
//!
//! # let (rank, gradients) = (0, [0u8; 4096]);
//! // SAFETY: the libraries installed on this machine are CANN's.
//! let device = Device::open(&unsafe { Library::open() }?, rank % 8)?;
//! let world = Communicator::from_rank_table(&device, "rank-table.json", rank, &Config::default())?;
//! let mut groups = Plan::for_mesh(&Mesh::new(&[("dp", 8), ("tp", 2)])?)?.realize(world)?;
//!
//! // A `dp` group has four ranks on each of two servers.
//! let job = Job::all_reduce(Shape::new(2, 4)?, Reduction::sum(DType::F32), 1024);
//! let schedule = job.with_in_place(true).with_alignment(64).lower()?;
//! let (mut output, mut scratch) = (device.upload(&gradients)?, device.allocate(schedule.scratch_bytes())?);
//! let buffers = Buffers { inputs: &[], output: &mut output, scratch: &mut scratch };
//! groups.get("dp")?.execute(&schedule, buffers, &device.stream()?)?;
//! let sum = output.to_vec()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A call only queues work. The [`Stream`] keeps every buffer and communicator that the work uses alive until it has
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
mod device;
mod error;
mod executor;
mod groups;
mod kernels;
mod stream;
mod types;

pub use buffer::DeviceBuffer;
pub use communicator::{Communicator, Config, Determinism};
pub use device::Device;
pub use error::Error;
pub use executor::Buffers;
pub use kernels::{HostKernels, Kernel, Kernels, Launch};
pub use stream::Stream;
