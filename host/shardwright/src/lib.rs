//! The `shardwright` command line: arguments in, tables, JSON and pages out.
//!
//! This is a library only so that the Python wheel can hold the command. Programs should use
//! `shardwright-commands`, or the crates that it is built from.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod checkpoints;
mod collectives;
mod groups;
mod output;
mod planning;
mod serving;
mod terminal;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser, Subcommand};

use shardwright_commands::{
    self as commands, CalibrateRequest, DiffRequest, EstimateRequest, GroupsRequest,
    InspectRequest, ReshardRequest, ScheduleRequest,
};

use output::{Answer, Output};
use terminal::Terminal;
#[doc(hidden)]
pub use {output::printable, planning::plan::PlanWithPage, serving::plan::ServingPlanWithPage};

/// Plan distributed training and serving, reshard checkpoints and sum with identical bits.
#[derive(Parser)]
#[command(name = "shardwright", version)]
struct Cli {
    /// Print only JSON on standard output
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Find the fastest layouts that fit a model on a cluster
    Plan(PlanWithPage),
    /// Predict the step time and memory of one layout, or of a table of runs
    Estimate(EstimateRequest),
    /// Fit a profile to measured runs
    Calibrate(CalibrateRequest),
    /// Price, plan or calibrate the serving of a model
    #[command(subcommand)]
    Serving(serving::ServingCommand),
    /// List the built-in clusters, and where their figures come from
    Clusters,
    /// List a layout's process groups, the links that they cross and the communicators that they need
    Groups(GroupsRequest),
    /// Show, prove or trace the steps of a collective
    Schedule(ScheduleRequest),
    /// Reduce safetensors files, with the same bits on any cluster
    Sum(collectives::SumArgs),
    /// Time a collective, and check every bit of it
    Bench(collectives::BenchArgs),
    /// Write a checkpoint again in another parallel layout, whole, or for a trainer
    Reshard(ReshardRequest),
    /// List a checkpoint's tensors, whatever its sharding
    Inspect(InspectRequest),
    /// Compare two checkpoints bit for bit or within a tolerance, whatever their sharding
    Diff(DiffRequest),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn run(command: Command, out: &mut Output) -> anyhow::Result<Answer> {
    let answer = match command {
        Command::Plan(request) => planning::plan::show(&request, &request.run(&Terminal)?, out)?,
        Command::Estimate(request) => {
            planning::estimate::show(&commands::estimate(&request, &Terminal)?, out)?
        }
        Command::Calibrate(request) => match request.for_serving()? {
            Some(request) => serving::ServingCommand::Calibrate(request).run(out)?,
            None => planning::calibrate::show(
                &request,
                &commands::calibrate(&request, &Terminal)?,
                out,
            )?,
        },
        Command::Serving(command) => command.run(out)?,
        Command::Clusters => planning::clusters::show(&commands::clusters(), out)?,
        Command::Groups(request) => {
            groups::show(&request, &commands::groups(&request, &Terminal)?, out)?
        }
        Command::Schedule(mut request) => {
            request.may_abridge = !out.wants_json();
            collectives::schedule::show(&request, &commands::schedule(&request)?, out)?
        }
        Command::Sum(args) => args.run(out)?,
        Command::Bench(args) => args.run(out)?,
        Command::Reshard(request) => {
            checkpoints::reshard::show(&request, &commands::reshard(&request, &Terminal)?, out)?
        }
        Command::Inspect(request) => {
            checkpoints::inspect::show(&request, &commands::inspect(&request, &Terminal)?, out)?
        }
        Command::Diff(request) => {
            checkpoints::diff::show(&commands::diff(&request, &Terminal)?, out)?
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardwright", &mut script);
            out.write_all(&script)?;
            Answer::Yes
        }
    };
    out.flush()?;
    Ok(answer)
}

/// An error and its sources, but for those that a message has already told.
fn with_causes(error: &anyhow::Error) -> String {
    let mut message = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !message.ends_with(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

/// Runs a command line, and returns its exit status. An interpreter that hosts it gives as `again`
/// the whole command that the process was started with.
#[doc(hidden)]
pub fn main(arguments: impl IntoIterator<Item = OsString>, again: Option<Vec<OsString>>) -> u8 {
    if let Some(words) = again.filter(|words| !words.is_empty()) {
        collectives::AGAIN.get_or_init(|| words);
    }
    let cli = Cli::parse_from(arguments);
    let mut out = Output::new(cli.json);
    match run(cli.command, &mut out) {
        Ok(Answer::Yes) => 0,
        Ok(Answer::No) => 1,
        Err(error) => {
            // Nothing is left to report a failure to if these two fail.
            let _ = out.flush();
            let message = output::printable(&with_causes(&error));
            let _ = writeln!(std::io::stderr(), "error: {message}");
            2
        }
    }
}
