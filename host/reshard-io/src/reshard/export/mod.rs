//! Writing a checkpoint in a form that a trainer loads.

mod buckets;
mod dcp;
mod degrees;
mod job;
mod legacy;
mod optimizer;
mod options;
mod run;
mod setup;
mod torch_dist;

use std::path::Path;

use super::plan::Reshard;
use crate::conventions::Filter;
use crate::error::Result;
use crate::{Checkpoint, ReshardOptions};
use job::MegatronJob;
use legacy::Legacy;
pub use options::{ExportOptions, OptimizerForm, Trainer};

/// Plans a [`Reshard`] into a form that a trainer loads, with the optimizer's state if there is one.
///
/// ```no_run
/// use shardwright_reshard_io::{Checkpoint, Export, ExportOptions, ReshardOptions, Trainer};
///
/// let mut degrees = ReshardOptions::default();
/// degrees.tp = Some(2);
/// let source = Checkpoint::open("runs/llama")?;
/// let plan = Export::new(&source, "runs/llama-tp2", &ExportOptions::new(Trainer::MegatronLegacy), &degrees)?;
/// plan.write(|_| {})?;
/// # Ok::<(), shardwright_reshard_io::Error>(())
/// ```
#[derive(Debug)]
pub enum Export {}

impl Export {
    /// Plans the folder `destination`, which is what the trainer is told to load.
    ///
    /// # Errors
    /// As [`Checkpoint::as_hf`] where names change, and as [`Reshard::new`].
    /// [`Error::Optimizer`](crate::Error::Optimizer) if the optimizer's state cannot be matched to the parameters.
    #[expect(
        clippy::new_ret_no_self,
        reason = "every conversion has the one type of plan"
    )]
    pub fn new(
        source: &Checkpoint,
        destination: impl AsRef<Path>,
        options: &ExportOptions,
        layout: &ReshardOptions,
    ) -> Result<Reshard<'static>> {
        let mut source = source.clone();
        source.leave_out(&Filter::new(&options.selection)?);
        source.folder.without_optimizer |= options.optimizer == OptimizerForm::None;
        let source = &source.with_trainers_optimizer()?;
        let has_optimizer = options.optimizer != OptimizerForm::None;
        let renamed = has_optimizer.then(|| source.with_optimizers_names(&options.selection));
        let renamed = renamed.transpose()?.flatten();
        let source = renamed.as_ref().unwrap_or(source);
        let job = || MegatronJob::new(source, options, layout);
        Reshard::of(source, destination.as_ref(), layout, options, || {
            Ok(match options.trainer {
                Trainer::Dcp => Box::new(dcp::plan(source, options, layout)?),
                Trainer::Megatron => Box::new(torch_dist::plan(source, job()?)?),
                Trainer::MegatronLegacy | Trainer::MindSpeed => Box::new(Legacy::new(job()?)?),
            })
        })
    }
}
