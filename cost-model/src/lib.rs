#![doc = include_str!("../README.md")]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

#[macro_use]
mod named;

mod architecture;
mod calibrate;
mod caveats;
mod compute;
mod dealing;
mod deterministic;
mod estimate;
mod exchange;
mod fitted;
mod framework;
#[cfg(feature = "comm-groups")]
mod groups;
mod job;
#[cfg(feature = "alloc")]
mod launch;
mod layout;
mod memory;
mod model;
mod network;
mod planner;
mod profile;
mod rejection;
mod rules;
#[cfg(feature = "det-pipeline")]
mod schedules;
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
pub use caveats::Caveat;
pub use dealing::Stages;
pub use deterministic::{Determinism, Traffic};
pub use estimate::{Estimate, MemoryUse, StepTime};
pub use framework::Framework;
pub use job::{Job, JobError, Precision};
#[cfg(feature = "alloc")]
pub use launch::{Launch, Obstacle, Trainer};
pub use layout::{ContextExchange, Layout, Offload, PipelineSchedule, Recompute, Zero};
pub use model::{Model, ModelError};
pub use planner::Planner;
pub use profile::{Constant, Profile, ProfileError};
pub use rejection::Rejection;
#[cfg(feature = "det-pipeline")]
pub use schedules::transfer_time;
pub use search::SearchReport;
pub use space::Space;
#[cfg(feature = "alloc")]
pub use timeline::Pass;
