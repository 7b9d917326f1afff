#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![no_std]
#![forbid(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

#[macro_use]
mod macros;

// What is asked: a model, a job, a layout, and the profile of the software that runs them.
mod framework;
mod job;
mod layout;
mod model;
mod profile;
mod rejection;

// The answers, all reached through a `Planner`: the cost of a layout, whether it would start, the
// best layouts, and the flags that run one.
mod calibrate;
mod counts;
mod estimate;
mod fit;
#[cfg(feature = "alloc")]
#[macro_use]
mod launch;
mod planner;
mod rules;
mod search;

mod bridges;
pub mod serving;
pub mod volume;

#[cfg(feature = "det-pipeline")]
pub use bridges::schedules::transfer_time;
#[cfg(feature = "alloc")]
pub use calibrate::Accuracy;
pub use calibrate::Run;
pub use estimate::caveats::Caveat;
pub use estimate::deterministic::Traffic;
#[cfg(feature = "alloc")]
pub use estimate::timeline::Pass;
pub use estimate::{Estimate, MemoryUse, StepTime};
pub use framework::Framework;
pub use job::{Determinism, Job, JobError, Lora, LoraTarget, LoraTargets, Precision};
#[cfg(feature = "alloc")]
pub use launch::{JobOptimizer, Launch, Obstacle, Trainer, TrainerJob};
pub use layout::features::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Module, Modules, Offload,
    OffloadModule, OffloadModules, PipelineSchedule, Zero,
};
pub use layout::lists::{LayerCounts, ModuleLayers, StageLayers};
pub use layout::recompute::{PartialRecompute, Recompute, RecomputeKeys, RecomputeMode};
pub use layout::stages::Stages;
pub use layout::{Layout, Space};
pub use model::architecture::{Architecture, Biases, Experts, Extras, Latent, QkNorm, Window};
pub use model::attention::{GlobalHeads, LinearAttention, Recurrence, SparseAttention};
pub use model::{Model, ModelError};
pub use planner::Planner;
pub use profile::constants::Constant;
pub use profile::{Profile, ProfileError};
pub use rejection::Rejection;
pub use search::SearchReport;
#[cfg(feature = "alloc")]
pub use search::plan::Ranking;
pub use search::savings::Saving;
