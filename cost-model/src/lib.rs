#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

#[macro_use]
mod named;

mod architecture;
mod calibrate;
mod compute;
mod deterministic;
mod estimate;
mod exchange;
mod fitted;
mod framework;
mod job;
mod layout;
mod memory;
mod model;
mod network;
mod planner;
mod profile;
mod rejection;
mod rules;
mod search;
mod space;
mod split;
mod stages;
mod time;
#[cfg(feature = "alloc")]
mod timeline;
pub mod volume;

pub use architecture::{Architecture, Biases, Experts, Latent, QkNorm, Window};
#[cfg(feature = "alloc")]
pub use calibrate::Accuracy;
pub use calibrate::Run;
pub use deterministic::{Determinism, Traffic};
pub use estimate::{Estimate, MemoryUse, StepTime};
pub use framework::Framework;
pub use job::{Job, JobError, Precision};
pub use layout::{ContextExchange, Layout, Offload, PipelineSchedule, Recompute, Zero};
pub use model::{Model, ModelError};
pub use planner::Planner;
pub use profile::{Constant, Profile, ProfileError};
pub use rejection::Rejection;
pub use search::SearchReport;
pub use space::Space;
#[cfg(feature = "alloc")]
pub use timeline::Pass;
