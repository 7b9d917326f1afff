//! Communication volumes of one rank in one transformer layer, in bytes.
//!
//! These follow HyperParallel's planner (Apache-2.0), with its units made consistent.
//! [`Layer::wire`] gives bytes sent, which a bandwidth turns into time. [`Layer::buffers`] gives
//! sizes of buffers, which must not be used so.
//!
//! ```
//! use shardwright_cost_model::volume::{Layer, LayerSpec};
//!
//! let mut spec = LayerSpec::dense(4096, 11_008, 32, 4096);
//! spec.tp = 8;
//! // Four all-reduces of 4096 × 4096 two-byte activations, each sending 2 × 7/8 of them.
//! assert_eq!(Layer::new(spec)?.wire().tp.0, 234_881_024.0);
//! # Ok::<(), shardwright_cost_model::volume::VolumeError>(())
//! ```

mod formulas;
mod spec;

pub use formulas::{Buffers, Layer, Wire};
pub use spec::{LayerSpec, Part, VolumeError};

/// A number of bytes that may be fractional, being a mean over ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Volume(pub f64);
