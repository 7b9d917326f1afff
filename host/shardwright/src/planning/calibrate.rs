//! `calibrate`: a profile from a user's own runs.

use std::io::Write;
use std::path::PathBuf;

use anyhow::ensure;
use serde_json::{Value, json};
use shardwright_config_io::{read_runs, write_profile};
use shardwright_cost_model::{Accuracy, Constant, Framework, Profile, Run};

use super::estimate::warn_once;
use super::job_args::ProfileArgs;
use super::layout_args::one_of;
use super::report::{percent, warn};
use super::save::check_not_input;
use crate::output::{Answer, Output, printable};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Measured runs, as JSON lines or CSV
    runs: PathBuf,
    /// The profile to write: TOML, or JSON if the name ends in .json
    #[arg(long, short, value_name = "PROFILE")]
    output: PathBuf,
    /// Constants that keep their starting values
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        hide_possible_values = true
    )]
    #[arg(value_parser = one_of(Constant::ALL, Constant::name))]
    hold: Vec<Constant>,
    /// Start from round figures that were fitted to nothing
    #[arg(long, conflicts_with = "profile")]
    from_textbook: bool,
    #[command(flatten)]
    start: ProfileArgs,
}

fn framework_of(run: &Run) -> Framework {
    run.planner.profile().framework()
}

/// The starting profile, and the runs that bear on its framework.
fn load(args: &Args) -> anyhow::Result<(Profile, Vec<Run>)> {
    let rows = read_runs(&args.runs)?;
    warn_once(&rows);
    let mut runs = rows
        .into_iter()
        .map(|row| row.run)
        .collect::<Result<Vec<_>, _>>()?;
    let shared = runs
        .iter()
        .map(framework_of)
        .reduce(|a, b| if a == b { a } else { Framework::Generic });
    let start = args
        .start
        .load()?
        .unwrap_or_else(|| shared.map(Profile::of).unwrap_or_default());
    let framework = start.framework();
    if framework != Framework::Generic {
        let all = runs.len();
        runs.retain(|run| [framework, Framework::Generic].contains(&framework_of(run)));
        runs.iter_mut()
            .for_each(|run| run.planner = run.planner.with_profile(&start));
        if runs.len() < all {
            warn(format!(
                "leaving out {} runs of frameworks other than {framework}",
                all - runs.len()
            ));
        }
    }
    let measured = runs
        .iter()
        .any(|run| run.step_time.is_some() || run.peak_memory.is_some());
    ensure!(
        measured,
        "{} has no run with a step_seconds or a peak_memory_gib to fit",
        args.runs.display()
    );
    Ok((
        if args.from_textbook {
            Profile::textbook().with_framework(framework)
        } else {
            start
        },
        runs,
    ))
}

pub fn run(args: &Args, out: &mut Output) -> anyhow::Result<Answer> {
    let (start, runs) = load(args)?;
    let fitted = start.calibrate(&runs, &args.hold);
    let constants: Value = Constant::ALL
        .iter()
        .map(|&constant| (constant.name(), fitted.get(constant)))
        .collect();
    check_not_input(&args.output, std::slice::from_ref(&args.runs))?;
    write_profile(&args.output, &fitted)?;

    let (before, after) = (start.accuracy(&runs), fitted.accuracy(&runs));
    if out.wants_json() {
        let framework = fitted.framework();
        out.json(&json!({"framework": framework, "runs": runs.len(), "constants": constants, "before": before, "after": after}))?;
        return Ok(Answer::Yes);
    }
    let row = |&constant: &Constant| {
        let [before, after] =
            [start, fitted].map(|profile| format!("{:.2}", profile.get(constant)));
        vec![
            constant.to_string(),
            before,
            after,
            constant.meaning().to_owned(),
        ]
    };
    out.table(
        &["constant", "before", "after", "meaning"],
        Constant::ALL.iter().map(row),
    )?;
    writeln!(out)?;
    let figures = |accuracy: Accuracy| {
        [
            accuracy.time_median,
            accuracy.time_p90,
            accuracy.memory_median,
            accuracy.judged_rightly,
        ]
    };
    let names = [
        "step time, median error",
        "step time, 90th percentile",
        "peak memory, median error",
        "fit judged rightly",
    ];
    let rows = names.into_iter().zip(figures(before)).zip(figures(after));
    let rows = rows.filter_map(|((name, before), after)| {
        Some(vec![name.to_owned(), percent(before?), percent(after?)])
    });
    out.table(
        &[&format!("on these {} runs", runs.len()), "before", "after"],
        rows,
    )?;
    writeln!(
        out,
        "\nOther runs will fit less well than these. Wrote {}; pass it as --profile.",
        printable(&args.output.display().to_string())
    )?;
    Ok(Answer::Yes)
}
