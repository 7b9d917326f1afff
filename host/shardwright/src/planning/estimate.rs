//! `estimate`: one layout, or a table of runs.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde_json::{Value, json};
use shardwright_config_io::keys::with_stage_layers;
use shardwright_config_io::{RunRow, SavedLayout, read_runs};
use shardwright_cost_model::{Estimate, Layout, Profile, Rejection, Run};
use shardwright_topology::Bytes;

use super::job_args::{JobArgs, ProfileArgs, Setup};
use super::report::{self, duration, estimate_json, gib, percent, warn};
use super::{caveats, save};
use crate::output::{Answer, Output};
use shardwright_config_io::keys::LayoutKeys;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A Hugging Face config.json, or a folder that holds one
    #[arg(required_unless_present_any = ["runs", "saved_layout"])]
    model: Option<PathBuf>,
    /// Estimate every row of a table of runs (JSON lines or CSV)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "JobArgs", "LayoutKeys"])]
    runs: Option<PathBuf>,
    /// A layout that `plan --output` saved, with its model and job; job flags amend that
    #[arg(long = "layout", value_name = "FILE", conflicts_with_all = ["runs", "LayoutKeys"])]
    saved_layout: Option<PathBuf>,
    /// Save the layout with its job, for the --layout of other commands
    #[arg(long, short, value_name = "FILE", conflicts_with = "runs")]
    output: Option<PathBuf>,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    layout: LayoutKeys,
    #[command(flatten)]
    profile: ProfileArgs,
}

pub fn run(args: &Args, out: &mut Output) -> anyhow::Result<Answer> {
    if let Some(runs) = &args.runs {
        return table_of_runs(runs, args.profile.load()?.as_ref(), out);
    }
    let (setup, layout) = match &args.saved_layout {
        Some(path) => from_saved(path, args)?,
        None => {
            let model = args.model.as_ref().context("give a model or --runs")?;
            let setup = args.job.load(model, &args.profile)?;
            (setup, args.layout.space()?.pinned_layout())
        }
    };
    let estimate = setup
        .planner
        .estimate(&layout)
        .map_err(|rejection| match rejection {
            Rejection::Indivisible { factor, .. }
                if factor.contains("etp") && args.layout.etp.is_none() && layout.tp > 1 =>
            {
                anyhow!("{rejection} (--etp defaults to --tp)")
            }
            _ => rejection.into(),
        })?;
    if let Some(path) = &args.output {
        save::layout(path, &layout, &setup)?;
    }
    if out.wants_json() {
        out.json(&estimate_json(&setup.planner, &estimate))?;
    } else {
        describe(&setup, &estimate, out)?;
    }
    Ok(Answer::Yes)
}

fn from_saved(path: &Path, args: &Args) -> anyhow::Result<(Setup, Layout)> {
    let saved = SavedLayout::read(path)?;
    let mut setup = args
        .job
        .load_over(&saved, args.model.as_deref(), &args.profile)?;
    setup.inputs.push(path.to_owned());
    // Another profile may deal the layers in another way, so the file's sizes are stated again.
    let layout = with_stage_layers(&setup.planner, saved.layout(), saved.stage_layers())?;
    Ok((setup, layout))
}

fn describe(setup: &Setup, estimate: &Estimate, out: &mut Output) -> anyhow::Result<()> {
    let (planner, step, peak) = (
        &setup.planner,
        estimate.time.total(),
        estimate.memory.total().gib(),
    );
    writeln!(
        out,
        "{}: {}",
        report::title(setup),
        report::subtitle(planner)
    )?;
    writeln!(
        out,
        "{}; dp {}, {} micro-batches\n",
        estimate.layout, estimate.dp, estimate.micro_batches
    )?;

    let times = estimate
        .time
        .parts()
        .filter(|(_, part)| part.0 > 0.0)
        .chain([("total", step)]);
    let rows =
        times.map(|(name, part)| vec![name.to_owned(), duration(part), percent(part.0 / step.0)]);
    out.table(&["step", "time", "share"], rows)?;
    writeln!(out)?;
    let sizes = estimate
        .memory
        .parts()
        .map(|(name, part)| (name, part.gib()))
        .filter(|(_, size)| *size > 0.0);
    let rows = sizes
        .chain([("total", peak)])
        .map(|(name, size)| vec![name.to_owned(), gib(size), percent(size / peak)]);
    out.table(&["memory", "size", "share"], rows)?;

    let rate = report::rounded(planner.tokens_per_second(estimate));
    writeln!(
        out,
        "\nMFU {}, {rate} tokens a second.",
        percent(estimate.mfu)
    )?;
    let (headroom, usable) = (estimate.headroom_gib(), gib(estimate.usable_memory.gib()));
    if estimate.fits() {
        let thanks = report::thanks_to(planner, &estimate.layout, Bytes(0));
        let thanks = thanks.map(|words| format!(", {words}")).unwrap_or_default();
        writeln!(
            out,
            "It fits, leaving {} of the {usable} usable{thanks}.",
            gib(headroom)
        )?;
    } else if headroom < 0.0 {
        writeln!(
            out,
            "It does not fit: it needs {} more than the {usable} usable.",
            gib(-headroom)
        )?;
    }
    if let (None, Some(chunks @ 2..)) = (
        estimate.layout.loss_chunks,
        planner.settled(&estimate.layout)?.loss_chunks,
    ) {
        writeln!(
            out,
            "The loss is taken to be in {chunks} chunks, as recent torchtitan has it; --loss-chunks 1 keeps the logits whole."
        )?;
    }
    if let Err(rejection) = planner.check(&estimate.layout) {
        writeln!(out, "`plan` would not offer it: {rejection}.")?;
    }
    let caveat = caveats::line(&caveats::unmeasured(setup, &[*estimate]));
    for line in report::cost_of_identical_bits(planner, estimate)
        .into_iter()
        .chain(caveat)
    {
        writeln!(out, "{line}")?;
    }
    Ok(())
}

/// Shows each distinct warning once, however many rows raise it.
pub fn warn_once(rows: &[RunRow]) {
    rows.iter()
        .flat_map(|row| &row.warnings)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .for_each(warn);
}

fn table_of_runs(
    path: &Path,
    profile: Option<&Profile>,
    out: &mut Output,
) -> anyhow::Result<Answer> {
    let rows = read_runs(path)?;
    warn_once(&rows);
    let (mut table, mut first_error, mut any_answer) = (Vec::new(), None, false);
    for RunRow {
        id, run, warnings, ..
    } in rows
    {
        let answer = run.map_err(anyhow::Error::from).and_then(|mut run| {
            run.planner = run
                .planner
                .with_profile(profile.unwrap_or(run.planner.profile()));
            Ok((run, run.planner.estimate(&run.layout)?))
        });
        if out.wants_json() {
            let mut line = serde_json::Map::from_iter([("id".to_owned(), id)]);
            if let Value::Object(fields) = match &answer {
                Ok((run, estimate)) => estimate_json(&run.planner, estimate),
                Err(error) => json!({"error": error.to_string()}),
            } {
                line.extend(fields);
            }
            if !warnings.is_empty() {
                line.insert("warnings".to_owned(), warnings.into());
            }
            out.json(&line)?;
        } else {
            let name = id.as_str().map_or_else(|| id.to_string(), str::to_owned);
            match &answer {
                Ok((run, estimate)) => table.push(run_cells(name, run, estimate)),
                Err(error) => warn(format!("no estimate for {name}: {error}")),
            }
        }
        any_answer |= answer.is_ok();
        first_error = first_error.or(answer.err());
    }
    if let Some(error) = first_error.filter(|_| !any_answer) {
        return Err(error.context("no row could be estimated"));
    }
    if !out.wants_json() {
        out.table(
            &[
                "id", "step", "measured", "error", "MFU", "memory", "measured", "fits",
            ],
            &table,
        )?;
    }
    Ok(Answer::Yes)
}

fn run_cells(name: String, run: &Run, estimate: &Estimate) -> Vec<String> {
    let (step, or_dash) = (estimate.time.total(), |cell: Option<String>| {
        cell.unwrap_or_else(|| "-".to_owned())
    });
    vec![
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
        if estimate.fits() { "yes" } else { "no" }.to_owned(),
    ]
}
