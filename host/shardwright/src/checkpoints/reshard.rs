//! `reshard`: what was written, or for a dry run the plan.

use std::io::{self, Write};

use shardwright_commands::{ReshardReport, ReshardRequest};
use shardwright_cost_model::Launch;

use super::words::{counted, size};
use crate::output::{Answer, Output, printable};

pub fn show(
    request: &ReshardRequest,
    report: &ReshardReport,
    out: &mut Output,
) -> io::Result<Answer> {
    if report.is_published_by_another {
        // That process prints the result, and a job's processes share one standard output.
        return Ok(Answer::Yes);
    }
    out.report(report, |out| {
        if request.dry_run {
            show_plan(report, out)?;
        }
        writeln!(
            out,
            "{} {} ({}) to {} in {} ({})",
            if request.dry_run {
                "would write"
            } else {
                "wrote"
            },
            counted(report.tensors, "tensor"),
            size(report.bytes),
            printable(&request.dst.to_string_lossy()),
            counted(report.files, "file"),
            size(report.output_bytes),
        )?;
        show_flags(&report.job_flags, out)
    })?;
    Ok(Answer::Yes)
}

fn show_flags(flags: &[String], out: &mut Output) -> io::Result<()> {
    if flags.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nThe job that loads it must have these flags:")?;
    let words = Vec::from_iter(
        flags
            .iter()
            .map(|flag| flag.split(' ').map(String::from).collect()),
    );
    for line in Launch::continued_lines(&words) {
        writeln!(out, "  {}", printable(&line))?;
    }
    Ok(())
}

fn show_plan(report: &ReshardReport, out: &mut Output) -> io::Result<()> {
    if !report.cuts.is_empty() {
        let rows = report.cuts.iter().map(|(kind, count)| {
            vec![
                kind.name.clone(),
                count.to_string(),
                format!("{:?}", kind.shape),
                format!("{:?}", kind.largest_shard),
                kind.placement.clone(),
            ]
        });
        let header = ["tensors", "count", "shape", "largest shard", "placement"];
        out.table(&header, rows)?;
        writeln!(out)?;
    }
    let rows = report.outputs.iter().map(|file| {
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
