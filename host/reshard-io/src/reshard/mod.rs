//! Writing a checkpoint again, in another layout or for a trainer.

mod companions;
mod export;
mod options;
mod plan;
mod replaceable;
mod safetensors;

pub use export::{Export, ExportOptions, OptimizerForm, Trainer};
pub use options::ReshardOptions;
pub use plan::Reshard;
