//! `reshard`, `inspect` and `diff`.

mod diff;
mod inspect;
mod reshard;
mod target;

use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use shardwright_reshard_io::{Checkpoint, Error, OpenOptions, ReshardOptions};

use crate::caller;
use crate::output::{Answer, Output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a checkpoint again in another parallel layout, whole, or for a trainer
    Reshard(Box<reshard::Args>),
    /// List a checkpoint's tensors, whatever its sharding
    Inspect(inspect::Args),
    /// Compare two checkpoints bit for bit or within a tolerance, whatever their sharding
    Diff(diff::Args),
}

impl Command {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        match self {
            Self::Reshard(args) => args.run(out),
            Self::Inspect(args) => args.run(out),
            Self::Diff(args) => args.run(out),
        }
    }

    /// The checkpoint that `inspect` would list.
    pub fn checkpoint(&self) -> anyhow::Result<Checkpoint> {
        match self {
            Self::Inspect(args) => args.open(),
            _ => anyhow::bail!("only inspect opens one checkpoint and does no more"),
        }
    }

    /// The layout that `reshard` would write.
    pub fn options(&self) -> anyhow::Result<ReshardOptions> {
        match self {
            Self::Reshard(args) => args.layout_alone(),
            _ => anyhow::bail!("only reshard cuts tensors"),
        }
    }
}

#[derive(clap::Args, Default)]
struct SourceArgs {
    /// The model's config.json, or its folder, if the checkpoint has none
    #[arg(long, value_name = "MODEL")]
    config: Option<PathBuf>,
    /// How many ranks saved the checkpoint, so that a lost PyTorch shard file is noticed
    #[arg(long, value_name = "N")]
    source_ranks: Option<u32>,
}

impl SourceArgs {
    fn open(&self, path: &Path) -> anyhow::Result<Checkpoint> {
        let mut options = OpenOptions::default();
        options.config.clone_from(&self.config);
        options.ranks = self.source_ranks;
        let checkpoint = Checkpoint::open_with(path, &options)?;
        if let Some(stop) = caller::stop_flag() {
            checkpoint.stop_when(stop);
        }
        warn(path, checkpoint.notes());
        Ok(checkpoint)
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SeenAs {
    /// The model alone, as `reshard --to hf` would write it
    Hf,
}

/// Shows the notes that a conversion added.
fn converted(
    source: &Checkpoint,
    convert: impl FnOnce(&Checkpoint) -> Result<Checkpoint, Error>,
) -> anyhow::Result<Checkpoint> {
    let converted = convert(source).map_err(with_flags)?;
    warn(source.path(), &converted.notes()[source.notes().len()..]);
    Ok(converted)
}

/// Adds the flag that would help to an error of the library, which knows no flags.
fn with_flags(error: Error) -> anyhow::Error {
    let message = error.to_string();
    let hint = match &error {
        Error::Exists { .. } => "; choose another folder, or pass --force to replace it",
        Error::NoConfig { .. } => " with --config",
        Error::Optimizer(_) => "; `reshard --optimizer none` converts the weights alone",
        _ => return error.into(),
    };
    let message = message + hint;
    // A caller in this process tells a taken destination from other errors by its kind.
    match error {
        Error::Exists { .. } => {
            std::io::Error::new(std::io::ErrorKind::AlreadyExists, message).into()
        }
        _ => anyhow::anyhow!(message),
    }
}

fn warn(path: &Path, notes: &[String]) {
    for note in notes {
        caller::remark("note", format_args!("{}: {note}", path.display()));
    }
}

/// Drawn on standard error, if that is a terminal.
fn progress_bar(bytes: u64) -> ProgressBar {
    let template =
        "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("a valid template");
    ProgressBar::new(bytes)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

fn size(bytes: u64) -> String {
    indicatif::DecimalBytes(bytes).to_string()
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
