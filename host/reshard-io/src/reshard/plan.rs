//! The plan of a conversion, whatever its form.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};

use shardwright_placement::Table;

use super::companions::{Companions, refuse_clashes};
use super::{ReshardOptions, replaceable};
use crate::error::{Error, Result};
use crate::formats::INFERRED;
use crate::publish::{Destination, MayReplace, Output};
use crate::{Checkpoint, Contribution, OutputFile, Processes, TensorInfo};

/// One way to lay a checkpoint out in files.
pub(super) trait Form: Debug + Send + Sync + RefUnwindSafe {
    /// The whole tensors that it writes.
    fn checkpoint(&self) -> &Checkpoint;

    fn files(&self) -> Vec<OutputFile>;

    /// Warnings besides those of its checkpoint.
    fn notes(&self) -> &[String] {
        &[]
    }

    /// Whether it is for a trainer, and not for transformers.
    fn is_for_trainer(&self) -> bool {
        true
    }

    /// The flags that a trainer's job must have to load it.
    fn job_flags(&self) -> &[String] {
        &[]
    }

    /// Where each tensor goes, if placements alone decide that.
    fn table(&self) -> Option<&Table> {
        None
    }

    /// Lists its files, with what marks them as complete last.
    fn add_to<'a>(&'a self, output: &mut Output<'a>);
}

/// A checked plan to write a checkpoint. Making it writes nothing.
///
/// [`Reshard::new`] plans safetensors files, and [`Export::new`](crate::Export::new) a trainer's form.
#[derive(Debug)]
pub struct Reshard<'a> {
    form: Box<dyn Form + 'a>,
    destination: Destination,
    processes: Option<Processes>,
    /// Everything besides the source's tensors that decides the bytes.
    settings: String,
    companions: Companions,
    notes: Vec<String>,
    files: Vec<OutputFile>,
}

impl<'a> Reshard<'a> {
    /// `settings` is text that differs between two forms whenever their bytes may.
    pub(super) fn of(
        source: &Checkpoint,
        destination: &Path,
        options: &ReshardOptions,
        settings: impl Debug,
        form: impl FnOnce() -> Result<Box<dyn Form + 'a>>,
    ) -> Result<Self> {
        if source.may_lack_shards {
            let problem = format!("{INFERRED}; give --source-ranks, or the model's --config");
            return Err(Error::invalid(source.path(), problem));
        }
        let form = form()?;
        let written = form.checkpoint();
        written.refuse_lost_state()?;
        let companions = Companions::of(written, form.is_for_trainer())?;
        let may_replace = options.replace.then_some(replaceable::check as MayReplace);
        let carried = companions.files().map(|(_, path)| path);
        let inputs = carried
            .chain(source.config())
            .chain(options.inputs.iter().map(PathBuf::as_path));
        let destination = Destination::new(source, inputs, destination, may_replace)?;
        let file = written.config().and_then(|path| std::fs::read(path).ok());
        let config = (file, &written.config_text);
        let added = &written.notes[source.notes.len()..];
        let plan = Self {
            destination,
            processes: options.processes,
            settings: format!("{} {settings:?} {config:?}", options.settings()),
            notes: [added, form.notes(), &companions.notes].concat(),
            companions,
            files: form.files(),
            form,
        };
        let output = plan.output();
        refuse_clashes(source, &output.names())?;
        output.check(plan.processes)?;
        drop(output);
        Ok(plan)
    }

    /// The whole tensors that it will write, under their new names. For Megatron's legacy forms, these
    /// are the model's alone.
    pub fn checkpoint(&self) -> &Checkpoint {
        self.form.checkpoint()
    }

    /// The files of tensors that it will write.
    pub fn files(&self) -> &[OutputFile] {
        &self.files
    }

    /// The names of the source's other files that it will copy.
    pub fn carried(&self) -> impl Iterator<Item = &Path> {
        self.companions.files().map(|(name, _)| name)
    }

    /// The bytes of data in the files of tensors.
    pub fn bytes(&self) -> u64 {
        self.files
            .iter()
            .fold(0, |total, file| total.saturating_add(file.bytes))
    }

    /// Warnings for the user besides the source's own.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The flags that a job of Megatron or MindSpeed-LLM must have to load it, each with its values.
    pub fn job_flags(&self) -> &[String] {
        self.form.job_flags()
    }

    /// For safetensors files: each tensor, with the shape of its largest shard and a few words on how it is dealt out.
    pub fn cuts(&self) -> impl Iterator<Item = (&TensorInfo, Vec<u64>, String)> {
        let tensors = self.checkpoint().tensors().enumerate();
        tensors.map_while(|(number, tensor)| {
            let table = self.form.table()?;
            let first = table.layout(number).shard(0);
            let largest = first.map_or(Vec::new(), |shard| shard.shape().to_vec());
            Some((tensor, largest, table.describe(number)))
        })
    }

    /// Writes the output, with the source's other files. It appears whole or not at
    /// all. Threads call `progress` with the bytes written since their last call.
    ///
    /// Returns this process's part in it, which is all unless [several](ReshardOptions::processes) share the work.
    ///
    /// # Errors
    /// If copies within the source disagree, the source changes meanwhile, or a read or write fails.
    pub fn write(&self, progress: impl Fn(u64) + Sync) -> Result<Contribution> {
        self.output().write(self.processes, &progress)
    }

    fn output(&self) -> Output<'_> {
        let mut output = Output::new(self.checkpoint(), &self.destination, &self.settings);
        self.companions.add_to(&mut output);
        self.form.add_to(&mut output);
        output
    }
}
