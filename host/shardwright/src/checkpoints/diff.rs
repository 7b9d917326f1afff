//! `diff`.

use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};
use shardwright_reshard_io::{
    Checkpoint, Comparison, DiffOptions, Difference, EntryDifference, Gap, TensorInfo, Tolerance,
    ValueDifference,
};

use super::{SeenAs, SourceArgs, converted, counted, progress_bar, size, warn};
use crate::output::{Answer, Output, Streamed, printable};

/// People get this many rows; JSON has all.
const MAX_ROWS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint folder, or one safetensors or torch.save file
    first: PathBuf,
    /// The checkpoint to compare it with
    second: PathBuf,
    /// Accept values within X + rtol * |second's value|, whatever their types
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    atol: Option<f64>,
    /// Accept values within atol + X * |second's value|, whatever their types
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    rtol: Option<f64>,
    /// See both under these names, whichever trainers saved them
    #[arg(long = "as", value_name = "NAMES")]
    seen_as: Option<SeenAs>,
    /// With --as: the model's config.json, or its folder [default: each one's own, or else the other's]
    #[arg(long, value_name = "MODEL", requires = "seen_as")]
    config: Option<PathBuf>,
}

impl Args {
    fn open(&self) -> anyhow::Result<[Checkpoint; 2]> {
        let source = SourceArgs {
            config: self.config.clone(),
            ..SourceArgs::default()
        };
        let [mut first, mut second] = [source.open(&self.first)?, source.open(&self.second)?];
        let Some(SeenAs::Hf) = self.seen_as else {
            return Ok([first, second]);
        };
        first.share_config(&second);
        second.share_config(&first);
        Ok([
            converted(&first, Checkpoint::as_hf)?,
            converted(&second, Checkpoint::as_hf)?,
        ])
    }

    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let mut options = DiffOptions::default();
        if self.atol.is_some() || self.rtol.is_some() {
            let [absolute, relative] = [self.atol, self.rtol].map(Option::unwrap_or_default);
            options.tolerance = Some(Tolerance::new(absolute, relative)?);
        }
        let [first, second] = self.open()?;
        let bar = progress_bar(first.bytes());
        let found = first.diff_with(&second, &options, |bytes| bar.inc(bytes))?;
        drop(bar);
        warn(&self.first, &found.notes);

        let all = format!(
            "{}, {}",
            counted(first.tensors().len(), "tensor"),
            size(first.bytes())
        );
        if out.wants_json() {
            write_json(out, &found, options.tolerance.is_some())?;
        } else if !agree(&found) {
            write_differences(out, &found)?;
        } else if let Some((worst, gap)) = found.tolerated.first() {
            writeln!(
                out,
                "within the tolerance: {all}; {} not identical, the worst being {} by {}",
                found.tolerated.len(),
                printable(worst.name()),
                figure(gap.max_abs),
            )?;
        } else {
            writeln!(out, "identical: {all}")?;
        }
        Ok(if agree(&found) {
            Answer::Yes
        } else {
            Answer::No
        })
    }
}

fn agree(found: &Comparison) -> bool {
    found.differences.is_empty() && found.entries.is_empty()
}

fn write_json(out: &mut Output, found: &Comparison, has_tolerance: bool) -> std::io::Result<()> {
    #[derive(serde::Serialize)]
    struct Report<D, T> {
        identical: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        within_tolerance: Option<bool>,
        differences: D,
        #[serde(skip_serializing_if = "Option::is_none")]
        tolerated: Option<T>,
    }
    let differences = found.differences.iter();
    let entries = found.entries.iter().map(|entry| json!({"tensor": entry.name, "kind": "entry", "first": entry.first, "second": entry.second}));
    let tolerated = found.tolerated.iter();
    out.json(&Report {
        identical: agree(found) && found.tolerated.is_empty(),
        within_tolerance: has_tolerance.then_some(agree(found)),
        differences: Streamed(
            differences
                .map(|(difference, gap)| joined(as_json(difference), json!(gap)))
                .chain(entries),
        ),
        tolerated: has_tolerance.then_some(Streamed(
            tolerated.map(|(tensor, gap)| joined(json!({"tensor": tensor.name()}), json!(gap))),
        )),
    })
}

fn write_differences(out: &mut Output, found: &Comparison) -> std::io::Result<()> {
    let row = |(difference, gap): &(Difference, Option<Gap>)| {
        let cell = |value: Option<f64>| value.map_or("-".into(), figure);
        vec![
            difference.tensor().into(),
            cell(gap.map(|gap| gap.max_abs)),
            cell(gap.map(|gap| gap.max_rel)),
            in_words(difference),
        ]
    };
    let entry_row = |entry: &EntryDifference| {
        let [first, second] =
            [&entry.first, &entry.second].map(|value| value.as_deref().unwrap_or("nothing"));
        vec![
            entry.name.clone(),
            "-".into(),
            "-".into(),
            format!("{first} and {second}"),
        ]
    };
    let rows = found
        .differences
        .iter()
        .take(MAX_ROWS)
        .map(row)
        .chain(found.entries.iter().take(MAX_ROWS).map(entry_row));
    out.table(&["tensor", "max abs", "max rel", "difference"], rows)?;
    write!(
        out,
        "\ndifferent in {}",
        counted(found.differences.len(), "tensor")
    )?;
    if !found.entries.is_empty() {
        write!(out, " and {}", counted(found.entries.len(), "other value"))?;
    }
    if !found.tolerated.is_empty() {
        write!(
            out,
            ", and within the tolerance in {} more",
            found.tolerated.len()
        )?;
    }
    if found.differences.len().max(found.entries.len()) > MAX_ROWS {
        write!(out, "; --json lists them all")?;
    }
    writeln!(out)
}

fn figure(value: f64) -> String {
    format!("{value:.2e}")
}

/// The keys of both objects.
fn joined(mut entry: Value, more: Value) -> Value {
    if let (Some(entry), Value::Object(more)) = (entry.as_object_mut(), more) {
        entry.extend(more);
    }
    entry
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
    joined(
        json!({"tensor": difference.tensor(), "kind": kind}),
        details,
    )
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
