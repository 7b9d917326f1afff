//! `schedule`, `sum` and `bench`.

mod args;
mod bench;
mod group;
mod listing;
mod ranks;
mod schedule;
mod steps;
mod sum;
mod trace;
mod workers;
mod workload;

use crate::output::{Answer, Output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show, prove or trace the steps of a collective
    Schedule(schedule::Args),
    /// Reduce safetensors files, with the same bits on any cluster
    Sum(sum::Args),
    /// Time a collective, and check every bit of it
    Bench(bench::Args),
}

impl Command {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        match self {
            Self::Schedule(args) => args.run(out),
            Self::Sum(args) => args.run(out),
            Self::Bench(args) => args.run(out),
        }
    }
}
