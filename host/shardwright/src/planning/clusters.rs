//! `clusters`: the presets as a table, with a mark for the provenance of each figure.

use std::io::{self, Write};

use shardwright_commands::{ClustersReport, PresetReport};
use shardwright_topology::Provenance;

use crate::output::{Answer, Output};

const HEADER: [&str; 10] = [
    "cluster",
    "GiB",
    "memory GB/s",
    "TFLOP/s",
    "reached",
    "server GB/s",
    "reached",
    "network GB/s",
    "reached",
    "host GiB/s",
];
const LEGEND: &str =
    "For one device, in one direction. m: measured, p: published, s: second-hand, a: assumed.";

fn row(preset: &PresetReport) -> Vec<String> {
    let cells = preset.figures.iter().map(|(_, figure)| {
        let mark = match figure.provenance {
            Provenance::Measured => 'm',
            Provenance::Published => 'p',
            Provenance::SecondHand => 's',
            _ => 'a',
        };
        format!("{} {mark}", (figure.value * 100.0).round() / 100.0)
    });
    std::iter::once(preset.name.to_owned())
        .chain(cells)
        .collect()
}

pub fn show(report: &ClustersReport, out: &mut Output) -> io::Result<Answer> {
    out.report(report, |out| {
        out.table(&HEADER, report.clusters.iter().map(row))?;
        writeln!(out, "\n{LEGEND}\n")?;
        let mut presets = report.clusters.iter();
        presets.try_for_each(|preset| writeln!(out, "{}: {}", preset.name, preset.description))
    })?;
    Ok(Answer::Yes)
}
