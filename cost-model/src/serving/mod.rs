//! What it costs to serve a model: its memory, its latency and throughput, and the best deployments.
//!
//! ```
//! use shardwright_cost_model::serving::{Deployment, Engine, ServingPlanner, Workload};
//! use shardwright_cost_model::{Architecture, Model};
//! use shardwright_topology::Preset;
//!
//! let mut llama = Architecture::dense(32, 4096, 32, 14_336, 128_256);
//! llama.kv_heads = 8;
//! let planner = ServingPlanner::new(Model::new(llama)?.into(), &Preset::named("h100-sxm")?.cluster());
//! let estimate = planner.estimate(&Deployment::of(Engine::Vllm), Some(&Workload::closed(1000, 200, 32)))?;
//! assert!(estimate.starts() && estimate.memory.weights.gib() < 15.1);
//! assert!(estimate.pace.is_some_and(|pace| pace.tpot.0 > 0.004));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// What is asked.
mod choices;
mod deployment;
mod engine;
mod fitted;
mod profile;

// The answers, from what one rank holds up to a whole search.
mod calibrate;
mod estimate;
mod holding;
#[cfg(feature = "alloc")]
mod launch;
mod load;
mod memory;
mod pace;
mod rules;
mod search;
mod step;

#[cfg(feature = "alloc")]
pub use calibrate::ServingAccuracy;
pub use calibrate::ServingRun;
pub use choices::{CacheType, Engine, Load, Speculator, WeightType};
pub use deployment::{
    Deployment, Limits, ModuleDegrees, Pool, Role, ServedModel, Speculation, Worker, Workload,
};
pub use estimate::{ServingCaveat, ServingEstimate, ServingPlanner};
#[cfg(feature = "alloc")]
pub use launch::WorkerLaunch;
pub use memory::{Capacity, ServingMemory};
pub use pace::{Bound, Pace};
pub use profile::{ServingConstant, ServingProfile, Stack};
pub use rules::ServingRejection;
#[cfg(feature = "alloc")]
pub use search::ServingRanking;
pub use search::{PoolSpace, ServingSpace};
pub use step::DecodeTime;
