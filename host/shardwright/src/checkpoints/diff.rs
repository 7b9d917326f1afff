//! `diff`.

use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};
use shardwright_reshard_io::{Difference, TensorInfo, ValueDifference};

use super::{SourceArgs, counted, progress_bar, size};
use crate::output::{Answer, Output, Streamed};

/// People get this many rows; JSON has all.
const MAX_ROWS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint folder, or one safetensors file
    first: PathBuf,
    /// The checkpoint to compare it with
    second: PathBuf,
}

impl Args {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let (first, second) = (
            SourceArgs::default().open(&self.first)?,
            SourceArgs::default().open(&self.second)?,
        );
        let bar = progress_bar(first.bytes());
        let differences = first.diff(&second, |bytes| bar.inc(bytes))?;
        drop(bar);

        if out.wants_json() {
            #[derive(serde::Serialize)]
            struct Report<D> {
                identical: bool,
                differences: D,
            }
            out.json(&Report {
                identical: differences.is_empty(),
                differences: Streamed(differences.iter().map(as_json)),
            })?;
        } else if differences.is_empty() {
            writeln!(
                out,
                "identical: {}, {}",
                counted(first.tensors().len(), "tensor"),
                size(first.bytes())
            )?;
        } else {
            let rows = differences
                .iter()
                .take(MAX_ROWS)
                .map(|difference| vec![difference.tensor().into(), in_words(difference)]);
            out.table(&["tensor", "difference"], rows)?;
            let rest = if differences.len() > MAX_ROWS {
                "; --json lists them all"
            } else {
                ""
            };
            writeln!(
                out,
                "\ndifferent in {}{rest}",
                counted(differences.len(), "tensor")
            )?;
        }
        Ok(if differences.is_empty() {
            Answer::Yes
        } else {
            Answer::No
        })
    }
}

fn as_json(difference: &Difference) -> Value {
    let described = |info: &TensorInfo| json!({"dtype": info.dtype(), "shape": info.shape()});
    let (kind, details) = match difference {
        Difference::OnlyInFirst(info) => ("only_in_first", json!({"first": described(info)})),
        Difference::OnlyInSecond(info) => ("only_in_second", json!({"second": described(info)})),
        Difference::Description(first, second) => {
            let kind = if first.dtype() == second.dtype() {
                "shape"
            } else {
                "dtype"
            };
            (
                kind,
                json!({"first": described(first), "second": described(second)}),
            )
        }
        Difference::Values(_, values) => ("values", json!(values)),
    };
    let mut entry = json!({"tensor": difference.tensor(), "kind": kind});
    if let (Some(entry), Value::Object(details)) = (entry.as_object_mut(), details) {
        entry.extend(details);
    }
    entry
}

fn in_words(difference: &Difference) -> String {
    let described = |info: &TensorInfo| format!("{} {:?}", info.dtype(), info.shape());
    match difference {
        Difference::OnlyInFirst(_) => "only in the first".into(),
        Difference::OnlyInSecond(_) => "only in the second".into(),
        Difference::Description(first, second) => {
            format!("{} and {}", described(first), described(second))
        }
        Difference::Values(
            info,
            ValueDifference {
                index,
                first,
                second,
                ulps,
                max_ulps,
                elements,
                ..
            },
        ) => {
            let apart = ulps
                .map(|ulps| format!(", {ulps} ULP apart"))
                .unwrap_or_default();
            let most = max_ulps
                .map(|ulps| format!(", by up to {ulps} ULP"))
                .unwrap_or_default();
            let all: u64 = info.shape().iter().product();
            format!(
                "first at {index:?}: {first} and {second}{apart}; {elements} of {all} elements differ{most}"
            )
        }
    }
}
