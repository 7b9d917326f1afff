//! `reshard`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use serde_json::json;
use shardwright_config_io::input::parse_size;
use shardwright_reshard_io::{Error, Reshard, ReshardOptions};

use super::{SourceArgs, counted, progress_bar, size, warn};
use crate::output::{Answer, Output, printable};

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint folder, or one safetensors file
    src: PathBuf,
    /// The folder to create; with no degree, it gets a whole Hugging Face checkpoint
    dst: PathBuf,
    /// Tensor-parallel degree: cuts tensors by the split rules
    #[arg(long, value_name = "N")]
    tp: Option<u32>,
    /// Pipeline-parallel degree: deals out layers
    #[arg(long, value_name = "N")]
    pp: Option<u32>,
    /// Expert-parallel degree: deals out experts
    #[arg(long, value_name = "N")]
    ep: Option<u32>,
    /// FSDP degree: cuts the first dimension of any checkpoint
    #[arg(long, value_name = "N")]
    fsdp: Option<u32>,
    /// Show the plan and write nothing
    #[arg(long)]
    dry_run: bool,
    /// A TOML file of split rules that add to or override the built-in ones; may be repeated
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// Pad the vocabulary to a multiple of this and of --tp [default: 64; Megatron's is 128 x tp]
    #[arg(long, value_name = "N", requires = "tp", value_parser = clap::value_parser!(u64).range(1..=1 << 24))]
    vocab_multiple: Option<u64>,
    /// The most data in one file of a whole checkpoint [default: 50GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with_all = ["tp", "pp", "ep", "fsdp"])]
    max_file_size: Option<u64>,
    /// Replace the checkpoint that is already at DST, with everything in its folder
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    source: SourceArgs,
}

impl Args {
    fn options(&self) -> Result<ReshardOptions, Error> {
        let mut options = ReshardOptions::default();
        (options.tp, options.pp, options.ep, options.fsdp) = (self.tp, self.pp, self.ep, self.fsdp);
        options.vocab_multiple = self.vocab_multiple.unwrap_or(options.vocab_multiple);
        options.max_file_bytes = self.max_file_size.unwrap_or(options.max_file_bytes);
        options.replace = self.force;
        self.rules
            .iter()
            .try_for_each(|path| options.rules.add_file(path))?;
        Ok(options)
    }

    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let options = self.options()?;
        let source = self.source.open(&self.src)?;
        let plan = Reshard::new(&source, &self.dst, &options).map_err(|error| match error {
            Error::Exists { .. } => {
                anyhow::anyhow!("{error}; choose another folder, or pass --force to replace it")
            }
            other => other.into(),
        })?;
        warn(&self.src, plan.notes());
        if !self.dry_run {
            let bar = progress_bar(plan.bytes());
            plan.write(|bytes| bar.inc(bytes))?;
        }

        let (tensors, files) = (source.tensors().len(), plan.files());
        if out.wants_json() {
            let mut report = json!({
                "tensors": tensors,
                "bytes": source.bytes(),
                "files": files.len(),
                "output_bytes": plan.bytes(),
                "outputs": files,
                "notes": ([source.notes(), plan.notes()].concat()),
            });
            if self.dry_run {
                report["transfers"] = files.iter().map(|file| file.transfers).sum::<u64>().into();
            }
            out.json(&report)?;
            return Ok(Answer::Yes);
        }
        if self.dry_run {
            show_plan(out, &plan)?;
        }
        writeln!(
            out,
            "{} {} ({}) to {} in {} ({})",
            if self.dry_run { "would write" } else { "wrote" },
            counted(tensors, "tensor"),
            size(source.bytes()),
            printable(&self.dst.to_string_lossy()),
            counted(files.len(), "file"),
            size(plan.bytes()),
        )?;
        Ok(Answer::Yes)
    }
}

/// Tensors that differ only in their layer or expert share a row.
fn show_plan(out: &mut Output, plan: &Reshard<'_>) -> std::io::Result<()> {
    let mut groups = BTreeMap::<_, u64>::new();
    for (tensor, shard, how) in plan.cuts() {
        let parts = tensor.name().split('.').map(|part| {
            if part.parse::<u32>().is_ok() {
                "*"
            } else {
                part
            }
        });
        let cells = vec![
            parts.collect::<Vec<_>>().join("."),
            format!("{:?}", tensor.shape()),
            format!("{shard:?}"),
            how,
        ];
        *groups.entry(cells).or_default() += 1;
    }
    let rows = groups.into_iter().map(|(mut cells, count)| {
        cells.insert(1, count.to_string());
        cells
    });
    out.table(
        &["tensors", "count", "shape", "largest shard", "placement"],
        rows,
    )?;
    writeln!(out)?;
    let rows = plan.files().iter().map(|file| {
        vec![
            file.name.clone(),
            file.tensors.to_string(),
            size(file.bytes),
            file.transfers.to_string(),
        ]
    });
    out.table(&["file", "tensors", "size", "transfers"], rows)?;
    writeln!(out)
}
