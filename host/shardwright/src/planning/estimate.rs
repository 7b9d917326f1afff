//! `estimate`: one layout's breakdowns, or a row for each run.

use std::io::{self, Write};

use shardwright_commands::{Caller, EstimateReport, RunReport, Setup};
use shardwright_cost_model::Estimate;
use shardwright_topology::Bytes;

use super::words::{self, duration, gib, percent};
use crate::output::{Answer, Output};
use crate::terminal::Terminal;

pub fn show(report: &EstimateReport, out: &mut Output) -> anyhow::Result<Answer> {
    match report {
        EstimateReport::Layout(setup, estimate) => {
            out.report(report, |out| describe(setup, estimate, out))?
        }
        EstimateReport::Runs(runs) if out.wants_json() => {
            runs.iter().try_for_each(|run| out.json(run))?;
            report.check()?;
        }
        EstimateReport::Runs(runs) => {
            let rows = Vec::from_iter(runs.iter().filter_map(|run| cells(run, &Terminal)));
            report.check()?;
            out.table(
                &[
                    "id", "step", "measured", "error", "MFU", "memory", "measured", "fits",
                ],
                rows,
            )?;
        }
    }
    Ok(Answer::Yes)
}

fn describe(setup: &Setup, estimate: &Estimate, out: &mut Output) -> io::Result<()> {
    let Estimate {
        layout,
        dp,
        micro_batches,
        time,
        memory,
        ..
    } = estimate;
    writeln!(out, "{}", words::headline(setup))?;
    writeln!(out, "{layout}; dp {dp}, {micro_batches} micro-batches\n")?;

    let step = time.total();
    let times = time
        .parts()
        .filter(|(_, part)| part.0 > 0.0)
        .chain([("total", step)]);
    let rows =
        times.map(|(name, part)| vec![name.to_owned(), duration(part), percent(part.0 / step.0)]);
    out.table(&["step", "time", "share"], rows)?;
    writeln!(out)?;
    let peak = memory.total();
    let sizes = memory
        .parts()
        .filter(|(_, part)| part.0 > 0)
        .chain([("total", peak)]);
    let rows = sizes.map(|(name, part)| {
        vec![
            name.to_owned(),
            gib(part.gib()),
            percent(part.gib() / peak.gib()),
        ]
    });
    out.table(&["memory", "size", "share"], rows)?;

    let planner = &setup.planner;
    let mfu = percent(estimate.mfu);
    let rate = words::rounded(planner.tokens_per_second(estimate));
    writeln!(out, "\nMFU {mfu}, {rate} tokens a second.")?;
    let headroom = estimate.headroom_gib();
    let margin = gib(headroom.abs());
    let usable = gib(estimate.usable_memory.gib());
    if estimate.is_within_error() && !estimate.empty_stages {
        let side = if estimate.fits() { "less" } else { "more" };
        let error = gib(estimate.memory_error().gib());
        writeln!(
            out,
            "It may or may not fit: it needs {margin} {side} than the {usable} usable, \
             which is within the estimate's error of {error}."
        )?;
    } else if estimate.fits() {
        let thanks = words::thanks_to(planner, layout, Bytes(0));
        let thanks = thanks.map(|words| format!(", {words}")).unwrap_or_default();
        writeln!(
            out,
            "It fits, leaving {margin} of the {usable} usable{thanks}."
        )?;
    } else if headroom < 0.0 {
        writeln!(
            out,
            "It does not fit: it needs {margin} more than the {usable} usable."
        )?;
    }
    let assumed_chunks = planner
        .settled(layout)
        .ok()
        .and_then(|settled| settled.loss_chunks);
    if let (None, Some(chunks @ 2..)) = (layout.loss_chunks, assumed_chunks) {
        writeln!(
            out,
            "The loss is taken to be in {chunks} chunks, as recent torchtitan has it; \
             --loss-chunks 1 keeps the logits whole."
        )?;
    }
    if let Err(rejection) = planner.check(layout) {
        writeln!(out, "`plan` would not offer it: {rejection}.")?;
    }
    let last_lines = [
        words::cost_of_identical_bits(planner, estimate),
        words::unmeasured(setup, &[*estimate]),
    ];
    last_lines
        .iter()
        .flatten()
        .try_for_each(|line| writeln!(out, "{line}"))
}

/// A run's row, if it has an estimate.
fn cells(report: &RunReport, caller: &dyn Caller) -> Option<Vec<String>> {
    let (name, (run, estimate)) = words::named_answer(&report.id, &report.answer, caller)?;
    let step = estimate.time.total();
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());
    Some(vec![
        name,
        duration(step),
        or_dash(run.step_time.map(duration)),
        or_dash(
            run.step_time
                .map(|measured| percent(step.0 / measured.0 - 1.0)),
        ),
        percent(estimate.mfu),
        gib(estimate.memory.total().gib()),
        or_dash(run.peak_memory.map(|measured| gib(measured.gib()))),
        match (estimate.fits(), estimate.is_within_error()) {
            (true, false) => "yes",
            (true, true) => "yes, within the error",
            (false, true) => "no, within the error",
            (false, false) => "no",
        }
        .to_owned(),
    ])
}
