//! Opening the checkpoint that a command reads.

use std::path::Path;

use shardwright_config_io::options;
use shardwright_reshard_io::{Checkpoint, Error as CheckpointError, OpenOptions};

use crate::{Caller, Error, Input, Severity};

options! {
    /// What is known about a checkpoint beyond its own files.
    pub struct SourceOptions {
        /// The model's config.json, or its folder, if the checkpoint has none
        #[arg(long, value_name = "MODEL")]
        pub config: Option<Input>,
        /// How many ranks saved the checkpoint, so that a lost PyTorch shard file is noticed
        #[arg(long, value_name = "N")]
        pub source_ranks: Option<u32>,
    }
}

/// The names under which a checkpoint is seen, if not its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum SeenAs {
    /// The model alone, as `reshard --to hf` would write it
    Hf,
    /// The model alone, as a live model of transformers names and stacks it
    Live,
}

impl SeenAs {
    pub(super) fn view(
        self,
        source: &Checkpoint,
        caller: &dyn Caller,
    ) -> Result<Checkpoint, Error> {
        match self {
            Self::Hf => converted(source, caller, Checkpoint::as_hf),
            Self::Live => converted(source, caller, Checkpoint::as_live),
        }
    }
}

impl SourceOptions {
    pub(super) fn open(&self, path: &Path, caller: &dyn Caller) -> Result<Checkpoint, Error> {
        let mut options = OpenOptions::default();
        match self.config.clone() {
            Some(Input::File(path)) => options.config = Some(path),
            Some(Input::Text { text }) => options.config_text = Some(text),
            None => {}
        }
        options.ranks = self.source_ranks;
        let checkpoint = Checkpoint::open_with(path, &options)?;
        if let Some(stop) = caller.stop_flag() {
            checkpoint.stop_when(stop);
        }
        pass_on(path, checkpoint.notes(), caller);
        Ok(checkpoint)
    }
}

/// Converts a checkpoint, and passes on the notes that this added.
pub(super) fn converted(
    source: &Checkpoint,
    caller: &dyn Caller,
    convert: impl FnOnce(&Checkpoint) -> Result<Checkpoint, CheckpointError>,
) -> Result<Checkpoint, Error> {
    let converted = convert(source)?;
    let added = &converted.notes()[source.notes().len()..];
    pass_on(source.path(), added, caller);
    Ok(converted)
}

pub(super) fn pass_on(path: &Path, notes: &[String], caller: &dyn Caller) {
    for note in notes {
        caller.say(Severity::Note, format_args!("{}: {note}", path.display()));
    }
}
