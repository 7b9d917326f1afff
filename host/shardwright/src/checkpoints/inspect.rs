//! `inspect`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;
use shardwright_reshard_io::{Checkpoint, Dtype, Format};

use super::{SeenAs, SourceArgs, converted, counted, progress_bar, size};
use crate::output::{Answer, Output, printable};

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint folder, or one safetensors or torch.save file
    checkpoint: PathBuf,
    /// Hash each whole tensor's row-major little-endian bytes
    #[arg(long)]
    sha256: bool,
    /// See it under these names
    #[arg(long = "as", value_name = "NAMES")]
    seen_as: Option<SeenAs>,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    tensors: BTreeMap<&'a str, Entry<'a>>,
    format: Format,
    bytes: u64,
    notes: &'a [String],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    entries: Vec<&'a str>,
}

#[derive(Serialize)]
struct Entry<'a> {
    dtype: Dtype,
    shape: &'a [u64],
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
}

impl Args {
    pub fn open(&self) -> anyhow::Result<Checkpoint> {
        let checkpoint = self.source.open(&self.checkpoint)?;
        match self.seen_as {
            Some(SeenAs::Hf) => converted(&checkpoint, Checkpoint::as_hf),
            None => Ok(checkpoint),
        }
    }

    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let checkpoint = self.open()?;
        let hashes = if self.sha256 {
            let bar = progress_bar(checkpoint.bytes());
            checkpoint.sha256(|bytes| bar.inc(bytes))?
        } else {
            checkpoint.verify_replicas()?;
            Vec::new()
        };
        let mut hashes = hashes.iter().map(|hash| {
            hash.iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>()
        });
        let (format, bytes, notes) = (checkpoint.format(), checkpoint.bytes(), checkpoint.notes());

        if out.wants_json() {
            let entries = checkpoint.tensors().map(|tensor| {
                (
                    tensor.name(),
                    Entry {
                        dtype: tensor.dtype(),
                        shape: tensor.shape(),
                        sha256: hashes.next(),
                    },
                )
            });
            out.json(&Report {
                tensors: entries.collect(),
                format,
                bytes,
                notes,
                entries: checkpoint.entries().collect(),
            })?;
            return Ok(Answer::Yes);
        }
        let rows = checkpoint.tensors().map(|tensor| {
            let cells = [
                tensor.name().into(),
                tensor.dtype().to_string(),
                format!("{:?}", tensor.shape()),
                size(tensor.bytes()),
            ];
            cells.into_iter().chain(hashes.next()).collect::<Vec<_>>()
        });
        let header = ["tensor", "dtype", "shape", "size", "sha256"];
        out.table(&header[..4 + usize::from(self.sha256)], rows)?;
        writeln!(
            out,
            "\n{}, {}, stored as {format}",
            counted(checkpoint.tensors().len(), "tensor"),
            size(bytes)
        )?;
        if let Some(name) = checkpoint.entries().next() {
            let others = counted(checkpoint.entries().len(), "other value");
            writeln!(out, "{others}, such as {}", printable(name))?;
        }
        Ok(Answer::Yes)
    }
}
