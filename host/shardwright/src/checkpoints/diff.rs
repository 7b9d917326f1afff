//! `diff`: the worst differences first.

use std::io::{self, Write};

use shardwright_commands::DiffReport;
use shardwright_reshard_io::{
    Comparison, Difference, EntryDifference, Gap, TensorInfo, ValueDifference,
};

use super::words::{counted, size};
use crate::output::{Answer, Output, printable};

/// People get this many rows; JSON has all.
const MAX_ROWS: usize = 50;

pub fn show(report: &DiffReport, out: &mut Output) -> io::Result<Answer> {
    let found = &report.found;
    let all = format!(
        "{}, {}",
        counted(report.tensors, "tensor"),
        size(report.bytes)
    );
    out.report(report, |out| match found.tolerated.first() {
        _ if !found.is_empty() => write_differences(out, found),
        Some((worst, gap)) => writeln!(
            out,
            "within the tolerance: {all}; {} not identical, the worst being {} by {}",
            found.tolerated.len(),
            printable(worst.name()),
            figure(gap.max_abs),
        ),
        None => writeln!(out, "identical: {all}"),
    })?;
    Ok(found.is_empty().into())
}

fn write_differences(out: &mut Output, found: &Comparison) -> io::Result<()> {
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
