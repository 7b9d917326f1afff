//! Writing a checkpoint in a form that a trainer loads.

mod degrees;
mod job;
mod legacy;
mod native;
mod optimizer;
mod options;
mod run;
mod torch_dist;

use std::collections::BTreeMap;
use std::path::Path;

use shardwright_reshard_math::Region;

use super::companions::Companions;
use super::output::{Destination, Output};
use super::{Contribution, OutputFile, Processes, ReshardOptions, archive, place};
use crate::conventions::state_dict::Keys;
use crate::error::{Error, Result};
use crate::pickle::Value;
use crate::{Checkpoint, megatron};
use job::Job;
use legacy::Legacy;
use native::Native;
pub use options::{ExportOptions, OptimizerForm, Trainer};

#[derive(Debug)]
enum Plan {
    Dcp(Box<Checkpoint>, Native),
    TorchDist {
        stored: Box<Checkpoint>,
        native: Native,
        common: Value,
        folder: String,
    },
    Legacy(Box<Legacy>),
}

/// A checked plan to write a checkpoint for a trainer, with the optimizer's state if it has one.
/// Making it writes nothing. For transformers, [reshard](crate::Reshard) what
/// [`Checkpoint::as_hf`] gives.
///
/// ```no_run
/// use shardwright_reshard_io::{Checkpoint, Export, ExportOptions, ReshardOptions, Trainer};
///
/// let mut degrees = ReshardOptions::default();
/// (degrees.tp, degrees.pp) = (Some(2), Some(4));
/// let source = Checkpoint::open("runs/llama")?;
/// let plan = Export::new(&source, "runs/llama-tp2", &ExportOptions::new(Trainer::MegatronLegacy), &degrees)?;
/// plan.write(|_| {})?;
/// # Ok::<(), shardwright_reshard_io::Error>(())
/// ```
#[derive(Debug)]
pub struct Export {
    plan: Plan,
    destination: Destination,
    processes: Option<Processes>,
    settings: String,
    companions: Companions,
    notes: Vec<String>,
    files: Vec<OutputFile>,
}

impl Export {
    /// Plans the folder `destination`, which is what the trainer is told to load.
    ///
    /// # Errors
    /// As [`Checkpoint::as_hf`] where names change, and as [`Reshard::new`](crate::Reshard::new).
    /// Also if the optimizer's state cannot be matched to the parameters.
    pub fn new(
        source: &Checkpoint,
        destination: impl AsRef<Path>,
        options: &ExportOptions,
        layout: &ReshardOptions,
    ) -> Result<Self> {
        let destination = Destination::new(source, destination.as_ref(), layout.replace)?;
        let plan = match options.trainer {
            Trainer::Dcp => plan_dcp(source, options, layout)?,
            Trainer::MegatronLegacy | Trainer::Mindspeed => {
                Plan::Legacy(Box::new(Legacy::new(Job::new(source, options, layout)?)?))
            }
            Trainer::Megatron => {
                let job = Job::new(source, options, layout)?;
                let (stored, native, common) = torch_dist::plan(source, &job)?;
                Plan::TorchDist {
                    stored: Box::new(stored),
                    native,
                    common,
                    folder: job.folder,
                }
            }
        };
        let files = match &plan {
            Plan::Dcp(_, native) | Plan::TorchDist { native, .. } => native.files(),
            Plan::Legacy(legacy) => legacy.files(),
        };
        let settings = format!("{} {options:?}", layout.settings());
        let mut export = Self {
            plan,
            destination,
            processes: layout.processes,
            settings,
            companions: Companions::default(),
            notes: Vec::new(),
            files,
        };
        export.companions = Companions::of(export.checkpoint())?;
        export.notes = [
            &export.checkpoint().notes()[source.notes().len()..],
            &export.companions.notes,
        ]
        .concat();
        export.output().check(export.processes)?;
        Ok(export)
    }

    /// The whole tensors that it will write, under the trainer's names. For the legacy forms, these
    /// are the model's alone.
    pub fn checkpoint(&self) -> &Checkpoint {
        match &self.plan {
            Plan::Dcp(stored, _) | Plan::TorchDist { stored, .. } => stored,
            Plan::Legacy(legacy) => &legacy.job().checkpoint,
        }
    }

    /// The files of tensors that it will write.
    pub fn files(&self) -> &[OutputFile] {
        &self.files
    }

    /// The bytes of data in all of them.
    pub fn bytes(&self) -> u64 {
        self.files
            .iter()
            .fold(0, |total, file| total.saturating_add(file.bytes))
    }

    /// Warnings for the user, such as flags that the job must be given.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// As [`Reshard::write`](crate::Reshard::write).
    ///
    /// # Errors
    /// If copies within the source disagree, the source changes meanwhile, or a read or write fails.
    pub fn write(&self, progress: impl Fn(u64) + Sync) -> Result<()> {
        self.contribute(progress).map(drop)
    }

    /// As [`Reshard::contribute`](crate::Reshard::contribute).
    ///
    /// # Errors
    /// As [`Export::write`].
    pub fn contribute(&self, progress: impl Fn(u64) + Sync) -> Result<Contribution> {
        self.output().write(self.processes, &progress)
    }

    fn output(&self) -> Output<'_> {
        let mut output = Output::new(self.checkpoint(), &self.destination, &self.settings);
        self.companions.add_to(&mut output);
        let folder = match &self.plan {
            Plan::Dcp(stored, native) => {
                native.add_to(stored, &mut output);
                return output;
            }
            Plan::TorchDist {
                stored,
                native,
                common,
                folder,
            } => {
                native.add_to(stored, &mut output);
                output.add_small(&format!("{folder}/{}", megatron::COMMON_FILE), |target| {
                    archive::write_value(stored, target, common)
                });
                output.add_text(
                    &format!("{folder}/{}", megatron::BACKEND_FILE),
                    torch_dist::BACKEND,
                );
                folder
            }
            Plan::Legacy(legacy) => {
                legacy.add_to(&mut output);
                &legacy.job().folder
            }
        };
        output.add_text(
            megatron::TRACKER,
            folder.trim_start_matches("iter_").trim_start_matches('0'),
        );
        output
    }
}

/// A native checkpoint loads on any mesh, so the degrees only choose its chunks.
fn plan_dcp(source: &Checkpoint, options: &ExportOptions, layout: &ReshardOptions) -> Result<Plan> {
    let keys = Keys {
        model: options.model_key.as_deref(),
        optimizer: options.optimizer_key.as_deref(),
    };
    let stored = source.as_state_dict(
        &options.selection,
        options.optimizer != OptimizerForm::None,
        keys,
    )?;
    let mut sharding = layout.to_sharding()?;
    sharding.vocab_multiple = 1;
    let (table, _) = place(&stored, &sharding, layout)?;
    let chunks = |number: usize| {
        let info = &stored.tensors[number].info;
        let mut first_holders = BTreeMap::new();
        if !stored.state.complex.contains(info.name()) {
            for (position, rank) in (0..).zip(table.ranks_of(number)) {
                let shard = table
                    .layout(number)
                    .shard(position)
                    .map_err(|error| Error::tensor(info.name(), error))?;
                for block in shard.blocks().filter(|block| !block.region.is_empty()) {
                    first_holders.entry(block.region).or_insert(rank);
                }
            }
        }
        if first_holders.is_empty() {
            first_holders.insert(Region::whole(info.dims()), 0);
        }
        Ok(first_holders
            .into_iter()
            .map(|(region, rank)| (rank, region))
            .collect())
    };
    let native = Native::new(&stored, "", true, chunks)?;
    Ok(Plan::Dcp(Box::new(stored), native))
}
