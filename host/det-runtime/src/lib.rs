#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

/// The hidden start and end of an example whose body runs on each of some ranks, as `world`.
macro_rules! example {
    (on $ranks:literal ranks) => {
        concat!(
            "```\n",
            "# use shardwright_det_runtime::*;\n",
            "# let ranks = Communicator::threads(Shape::new(1, ",
            $ranks,
            ").unwrap(), &Options::default());\n",
            "# let start = |world| std::thread::spawn(|| one_rank(world).unwrap());\n",
            "# let threads: Vec<_> = ranks.unwrap().into_iter().map(start).collect();\n",
            "# threads.into_iter().for_each(|thread| thread.join().unwrap());\n",
            "# fn one_rank(mut world: Communicator) -> Result<(), Error> {\n",
            "// On each of ",
            $ranks,
            " ranks:",
        )
    };
    (end) => {
        "# Ok(())\n# }\n```"
    };
}

mod accumulator;
mod background;
mod communicator;
mod element;
mod error;
#[allow(unsafe_code)]
mod execute;
mod groups;
mod hash;
#[allow(unsafe_code)]
mod kernels;
mod launch;
#[allow(unsafe_code)]
mod local;
#[allow(unsafe_code)]
mod network;
mod norm;
mod options;
pub mod oracle;
mod protocol;
mod round_robin;
#[cfg(all(test, target_os = "linux"))]
mod tests;

// The suite that the loopback network runs is shared with the tests of the public API.
#[cfg(test)]
extern crate self as shardwright_det_runtime;

pub use accumulator::Accumulator;
pub use background::{Background, Pending};
pub use communicator::{Communicator, Interrupter, Operation, Transfer};
pub use element::{Element, ElementType, Reduce};
pub use error::{Error, Failed};
pub use kernels::Simd;
pub use launch::{Launch, Launcher};
pub use local::Registered;
pub use options::Options;
pub use protocol::Call;
pub use protocol::startup::Store;
pub use round_robin::RoundRobin;

pub use half::{bf16, f16};
pub use shardwright_det_pipeline::{DType, Op, Order, Partition, Shape};

/// Locks a mutex, also after a panic on another thread: that fails a group, and not the process.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
