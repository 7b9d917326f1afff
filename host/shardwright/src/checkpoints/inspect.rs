//! `inspect`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;
use shardwright_reshard_io::{Dtype, Format};

use super::{SourceArgs, counted, progress_bar, size};
use crate::output::{Answer, Output};

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint folder, or one safetensors file
    checkpoint: PathBuf,
    /// Hash each whole tensor's row-major little-endian bytes
    #[arg(long)]
    sha256: bool,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    tensors: BTreeMap<&'a str, Entry<'a>>,
    format: Format,
    bytes: u64,
    notes: &'a [String],
}

#[derive(Serialize)]
struct Entry<'a> {
    dtype: Dtype,
    shape: &'a [u64],
    #[serde(skip_serializing_if = "Option::is_none")]
    sha256: Option<String>,
}

impl Args {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let checkpoint = self.source.open(&self.checkpoint)?;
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
        Ok(Answer::Yes)
    }
}
