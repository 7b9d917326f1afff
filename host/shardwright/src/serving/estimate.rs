//! `serving estimate`: one deployment's breakdowns, or a row for each run.

use std::io::{self, IsTerminal, Write};

use shardwright_commands::{Caller, ServingEstimateReport, ServingRunReport, ServingSetup};
use shardwright_cost_model::serving::{Pace, ServingEstimate, ServingRejection};
use shardwright_topology::Bytes;

use super::words;
use crate::output::{Answer, Output};
use crate::planning::words::{duration, gib, named_answer, percent, rounded};
use crate::terminal::Terminal;

const HEADER: [&str; 10] = [
    "id",
    "TPOT ms",
    "error",
    "TTFT ms",
    "error",
    "tokens/s a device",
    "error",
    "cache tokens",
    "error",
    "starts",
];

pub fn show(report: &ServingEstimateReport, out: &mut Output) -> anyhow::Result<Answer> {
    match report {
        ServingEstimateReport::Deployment(setup, estimate, launches) => {
            out.report(report, |out| {
                describe(setup, estimate, out)?;
                let blocks = estimate
                    .starts()
                    .then(|| words::launches(setup, &estimate.deployment, launches));
                super::plan::write_blocks(&blocks.unwrap_or_default(), out)
            })?
        }
        ServingEstimateReport::Runs(runs) if out.wants_json() || !io::stdout().is_terminal() => {
            runs.iter().try_for_each(|run| out.json(run))?;
            report.check()?;
        }
        ServingEstimateReport::Runs(runs) => {
            let rows = Vec::from_iter(runs.iter().filter_map(|run| cells(run, &Terminal)));
            report.check()?;
            out.table(&HEADER, rows)?;
        }
    }
    Ok(Answer::Yes)
}

fn describe(setup: &ServingSetup, estimate: &ServingEstimate, out: &mut Output) -> io::Result<()> {
    let deployment = &estimate.deployment;
    let lengths = estimate
        .workload
        .map(|workload| [workload.input_len, workload.output_len]);
    let subtitle = words::subtitle(setup, deployment, lengths);
    writeln!(
        out,
        "{}: {subtitle}\n{deployment}\n",
        words::title(setup, deployment.devices())
    )?;

    let pools = [
        ("decode", Some((estimate.memory, estimate.capacity))),
        ("prefill", estimate.prefill),
    ];
    let rows = pools.into_iter().filter_map(|(name, pool)| {
        let (memory, capacity) = pool?;
        let mut cells = vec![
            if estimate.prefill.is_some() {
                name
            } else {
                "worker"
            }
            .to_owned(),
        ];
        cells.extend(
            [
                memory.weights,
                memory.activations,
                memory.buffers,
                memory.cache,
            ]
            .map(|size| gib(size.gib())),
        );
        cells.extend([capacity.tokens, capacity.requests].map(|count| count.to_string()));
        Some(cells)
    });
    out.table(
        &[
            "each device",
            "weights",
            "activations",
            "buffers",
            "cache",
            "tokens",
            "requests",
        ],
        rows,
    )?;
    writeln!(out)?;
    if let Some(pace) = &estimate.pace {
        describe_pace(estimate, pace, out)?;
    }
    let spare = gib(estimate.spare_bytes().abs() / Bytes::from_gib(1).0 as f64);
    let longest = deployment.limits.max_model_len.unwrap_or_default();
    let verdict = match (estimate.fits(), estimate.is_within_error()) {
        (true, false) => format!("It fits, with {spare} to spare"),
        (false, false) => format!("It does not fit: it lacks {spare}"),
        (true, true) => {
            format!("It may or may not fit: within the estimate's error, it has {spare} to spare")
        }
        (false, true) => {
            format!("It may or may not fit: within the estimate's error, it lacks {spare}")
        }
    };
    writeln!(
        out,
        "{verdict} for its weights and one request of {longest} tokens."
    )?;
    if let Some(rejection) = estimate
        .rejection
        .filter(|why| !matches!(why, ServingRejection::Memory { .. }))
    {
        writeln!(out, "It would not start: {rejection}.")?;
    }
    words::unmeasured(setup, deployment).map_or(Ok(()), |line| writeln!(out, "{line}"))
}

fn describe_pace(estimate: &ServingEstimate, pace: &Pace, out: &mut Output) -> io::Result<()> {
    let step = pace.step.total();
    if step.0 > 0.0 {
        let parts = pace
            .step
            .parts()
            .into_iter()
            .filter(|(_, part)| part.0 > 0.0)
            .chain([("total", step)]);
        let rows = parts
            .map(|(name, part)| vec![name.to_owned(), duration(part), percent(part.0 / step.0)]);
        out.table(&["decode step", "time", "share"], rows)?;
        writeln!(out)?;
    }
    let [tpot, ttft, steady] = [pace.tpot, pace.ttft, pace.steady_ttft].map(duration);
    writeln!(
        out,
        "TPOT {tpot}, and TTFT {ttft} ({steady} without a benchmark's opening rush)."
    )?;
    writeln!(
        out,
        "{} output tokens a second, {:.0} for each device. Requests that decode at once: {:.0}, bounded by {}.",
        rounded(pace.tokens_per_second),
        estimate.tokens_per_second_per_device().unwrap_or_default(),
        pace.running,
        pace.bound.description()
    )
}

/// A run's row, if it has an estimate.
fn cells(report: &ServingRunReport, caller: &dyn Caller) -> Option<Vec<String>> {
    let (name, (run, figures)) = named_answer(&report.id, &report.answer, caller)?;
    let pairs = [
        (figures.tpot_ms, run.tpot.map(|time| time.0 * 1e3), 1),
        (figures.ttft_ms, run.ttft.map(|time| time.0 * 1e3), 0),
        (
            figures.tokens_per_s_per_device,
            run.tokens_per_second_per_device,
            1,
        ),
        (Some(figures.memory.kv_tokens as f64), run.cache_tokens, 0),
    ];
    let mut cells = vec![name];
    for (ours, measured, digits) in pairs {
        let error = ours
            .zip(measured)
            .map(|(ours, measured)| percent(ours / measured - 1.0));
        cells.extend(
            [ours.map(|ours| format!("{ours:.digits$}")), error]
                .map(|cell| cell.unwrap_or("-".into())),
        );
    }
    let verdict = if figures.rejected.is_none() {
        "yes"
    } else {
        "no"
    };
    cells.push(
        verdict.to_owned()
            + if figures.within_error {
                ", within the error"
            } else {
                ""
            },
    );
    Some(cells)
}
