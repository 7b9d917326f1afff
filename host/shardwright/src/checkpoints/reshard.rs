//! `reshard`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use serde_json::json;
use shardwright_config_io::SavedLayout;
use shardwright_config_io::input::{parse_count, parse_size};
use shardwright_det_runtime::Launch;
use shardwright_reshard_io::{
    Checkpoint, Contribution, Error, Export, OutputFile, Processes, Reshard, ReshardOptions,
    Sharding,
};

use super::target::{Form, TargetArgs};
use super::{SourceArgs, converted, counted, progress_bar, size, warn, with_flags};
use crate::output::{Answer, Output, printable};

const DEGREES: [&str; 7] = ["tp", "pp", "vpp", "stage_layers", "ep", "etp", "fsdp"];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("pads").args(["tp", "saved_layout", "to"]).multiple(true))]
pub struct Args {
    /// A checkpoint folder, or one safetensors or torch.save file
    src: PathBuf,
    /// The folder to create; with no degree and no --to, it gets whole tensors in safetensors
    dst: PathBuf,
    /// A layout that `plan --output` saved, in place of the degrees; each of its ranks gets a file
    #[arg(long = "layout", value_name = "FILE", conflicts_with_all = DEGREES, conflicts_with = "max_file_size")]
    saved_layout: Option<PathBuf>,
    /// With --layout: leave out the data-parallel replicas, whose files would only be copies
    #[arg(long, requires = "saved_layout", conflicts_with_all = DEGREES)]
    no_replicas: bool,
    /// Tensor-parallel degree: cuts tensors by the split rules
    #[arg(long, value_name = "N")]
    tp: Option<u32>,
    /// Pipeline-parallel degree: deals out layers
    #[arg(long, value_name = "N")]
    pp: Option<u32>,
    /// Model chunks on each pipeline stage; chunk c goes to stage c mod pp
    #[arg(long, value_name = "N")]
    vpp: Option<u32>,
    /// The layers in each of the pp x vpp chunks, in the model's order [default: dealt evenly]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = parse_count)]
    stage_layers: Option<Vec<u32>>,
    /// Expert-parallel degree: deals out experts
    #[arg(long, value_name = "N")]
    ep: Option<u32>,
    /// Tensor-parallel degree inside a routed expert [default: --tp]
    #[arg(long, value_name = "N")]
    etp: Option<u32>,
    /// FSDP degree: cuts the first dimension of any checkpoint
    #[arg(long, value_name = "N")]
    fsdp: Option<u32>,
    /// Show the plan and write nothing
    #[arg(long)]
    dry_run: bool,
    /// A TOML file of split rules that add to or override the built-in ones; may be repeated
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// Pad the vocabulary to a multiple of this and of --tp [default: 64]; for Megatron, of this times --tp [default: 128]
    #[arg(long, value_name = "N", requires = "pads", value_parser = clap::value_parser!(u64).range(1..=1 << 24))]
    vocab_multiple: Option<u64>,
    /// The most data in one file of a whole checkpoint [default: 50GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with_all = DEGREES)]
    max_file_size: Option<u64>,
    /// Replace the checkpoint that is already at DST; a folder that holds anything else is refused
    #[arg(long)]
    force: bool,
    /// Do all the work in this process, even under srun, mpirun or torchrun
    #[arg(long)]
    alone: bool,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    target: TargetArgs,
}

/// What a plan will write, whatever its form.
struct Summary<'a> {
    written: &'a Checkpoint,
    files: &'a [OutputFile],
    bytes: u64,
    /// The source's, which have been shown, and the plan's.
    notes: [&'a [String]; 2],
    cuts: Option<&'a Reshard<'a>>,
}

impl Args {
    fn options(&self) -> Result<ReshardOptions, Error> {
        let mut options = ReshardOptions::default();
        (options.tp, options.pp, options.ep, options.fsdp) = (self.tp, self.pp, self.ep, self.fsdp);
        (options.etp, options.vpp) = (self.etp, self.vpp);
        options.stage_layers.clone_from(&self.stage_layers);
        if let Some(path) = &self.saved_layout {
            let mut sharding = Sharding::saved(&SavedLayout::read(path)?);
            if self.no_replicas {
                sharding = sharding.without_replicas()?;
            }
            sharding.vocab_multiple = self.vocab_multiple.unwrap_or(sharding.vocab_multiple);
            options.sharding = Some(sharding);
        }
        options.vocab_multiple = self.vocab_multiple.unwrap_or(options.vocab_multiple);
        options.max_file_bytes = self.max_file_size.unwrap_or(options.max_file_bytes);
        options.replace = self.force;
        options.processes = self.processes()?;
        self.rules
            .iter()
            .try_for_each(|path| options.rules.add_file(path))?;
        Ok(options)
    }

    /// For a caller that cuts tensors in memory, to which the flags about files mean nothing.
    pub fn layout_alone(&self) -> anyhow::Result<ReshardOptions> {
        anyhow::ensure!(
            self.target.to.is_none() && !self.target.selects() && self.source.config.is_none(),
            "shards take only a layout and split rules; to, dtype, only, skip and config are not for them"
        );
        Ok(self.options()?)
    }

    /// The processes that a launcher started with this one, if there are several.
    fn processes(&self) -> Result<Option<Processes>, Error> {
        if self.alone {
            return Ok(None);
        }
        let launch = Launch::from_env().unwrap_or_else(|error| {
            warn(
                &self.dst,
                &[format!("this process writes it alone, since {error}")],
            );
            None
        });
        let several = launch.filter(|launch| launch.ranks > 1);
        several
            .map(|launch| Processes::new(launch.rank, launch.ranks))
            .transpose()
    }

    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let options = self.options()?;
        let export = self.target.export(self.vocab_multiple)?;
        let (mut source, selection) = (self.source.open(&self.src)?, self.target.selection());
        if let Some(export) = export {
            anyhow::ensure!(
                self.max_file_size.is_none(),
                "--max-file-size goes with safetensors files"
            );
            let plan = Export::new(&source, &self.dst, &export, &options).map_err(with_flags)?;
            let summary = Summary {
                written: plan.checkpoint(),
                files: plan.files(),
                bytes: plan.bytes(),
                notes: [source.notes(), plan.notes()],
                cuts: None,
            };
            return self.carry_out(out, &summary, |progress| plan.write(progress));
        }
        if self.target.to == Some(Form::Hf) {
            source = converted(&source, |source| source.as_hf_with(&selection))?;
        } else if self.target.selects() {
            source = converted(&source, |source| source.selected(&selection))?;
        }
        let plan = Reshard::new(&source, &self.dst, &options).map_err(with_flags)?;
        let summary = Summary {
            written: &source,
            files: plan.files(),
            bytes: plan.bytes(),
            notes: [source.notes(), plan.notes()],
            cuts: Some(&plan),
        };
        self.carry_out(out, &summary, |progress| plan.write(progress))
    }

    fn carry_out(
        &self,
        out: &mut Output,
        summary: &Summary<'_>,
        write: impl FnOnce(&(dyn Fn(u64) + Sync)) -> Result<Contribution, Error>,
    ) -> anyhow::Result<Answer> {
        let Summary {
            written,
            files,
            bytes,
            notes,
            cuts,
        } = *summary;
        warn(&self.src, notes[1]);
        if !self.dry_run {
            let bar = progress_bar(bytes);
            if !write(&|bytes| bar.inc(bytes))?.published && out.is_standard() {
                // Another process of the job reports the result.
                return Ok(Answer::Yes);
            }
        }

        let tensors = written.tensors().len();
        if out.wants_json() {
            let mut report = json!({
                "tensors": tensors,
                "bytes": written.bytes(),
                "files": files.len(),
                "output_bytes": bytes,
                "outputs": files,
                "notes": notes.concat(),
            });
            if self.dry_run {
                report["transfers"] = files.iter().map(|file| file.transfers).sum::<u64>().into();
            }
            out.json(&report)?;
            return Ok(Answer::Yes);
        }
        if self.dry_run {
            cuts.map(|plan| show_cuts(out, plan)).transpose()?;
            show_files(out, files)?;
        }
        writeln!(
            out,
            "{} {} ({}) to {} in {} ({})",
            if self.dry_run { "would write" } else { "wrote" },
            counted(tensors, "tensor"),
            size(written.bytes()),
            printable(&self.dst.to_string_lossy()),
            counted(files.len(), "file"),
            size(bytes),
        )?;
        Ok(Answer::Yes)
    }
}

/// Tensors that differ only in their layer or expert share a row.
fn show_cuts(out: &mut Output, plan: &Reshard<'_>) -> std::io::Result<()> {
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
    writeln!(out)
}

fn show_files(out: &mut Output, files: &[OutputFile]) -> std::io::Result<()> {
    let rows = files.iter().map(|file| {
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
