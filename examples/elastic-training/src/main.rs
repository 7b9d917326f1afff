//! Change the cluster, keep the bits.
//!
//! Trains on 4 processes, saves, resumes on 3, saves, resumes on 2 x 3, and compares every loss and
//! the final state with an unbroken run on one. Then it does the same with an ordinary ring sum.

mod gradients;
mod model;
mod plot;
mod rank;
mod trainer;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use shardwright_reshard_io::Checkpoint;

/// Servers, and ranks on each, for the three parts of the elastic run.
const CLUSTERS: [(u32, u32); 3] = [(1, 4), (1, 3), (2, 3)];

#[derive(Parser)]
struct Args {
    /// Steps on each of the three clusters
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u64).range(1..100_000))]
    steps: u64,
    /// Where the plot goes
    #[arg(long, default_value = "elastic-training.svg")]
    plot: PathBuf,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(clap::Subcommand)]
enum Role {
    #[command(hide = true)]
    Rank(rank::Args),
}

#[derive(Default)]
struct Run {
    losses: Vec<f32>,
    clipped_steps: usize,
    checkpoint: Option<PathBuf>,
}

impl Run {
    /// Goes on to `last_step` in new processes.
    fn resume(
        &mut self,
        folder: &Path,
        method: &str,
        (servers, per_server): (u32, u32),
        last_step: u64,
    ) -> Result<()> {
        let saved = folder.join(format!("{method}-{servers}x{per_server}"));
        let start = |rank: u32| {
            let mut command = Command::new(std::env::current_exe()?);
            // The checkpoint's path is unique, so it also names the job.
            command
                .arg("rank")
                .arg(&saved)
                .args([rank, servers, per_server].map(|number| number.to_string()));
            command
                .args([method, &last_step.to_string()])
                .arg(&saved)
                .args(&self.checkpoint);
            // How a matrix product is split among threads can change its bits.
            command
                .env("RAYON_NUM_THREADS", "1")
                .stdout(Stdio::piped())
                .spawn()
        };
        for process in (0..servers * per_server)
            .map(start)
            .collect::<Result<Vec<_>, _>>()?
        {
            let output = process.wait_with_output()?;
            ensure!(output.status.success(), "a rank failed");
            for line in String::from_utf8(output.stdout)?.lines() {
                let (bits, was_clipped) = line
                    .split_once(' ')
                    .context("a rank printed something else")?;
                self.losses.push(f32::from_bits(bits.parse()?));
                self.clipped_steps += usize::from(was_clipped.parse::<bool>()?);
            }
        }
        self.checkpoint = Some(saved);
        Ok(())
    }

    fn state(&self) -> Result<Checkpoint> {
        Ok(Checkpoint::open(
            self.checkpoint.as_ref().context("nothing was saved")?,
        )?)
    }
}

/// An elastic run against an unbroken one.
struct Comparison {
    unbroken: Run,
    elastic: Run,
    other_losses: usize,
    other_tensors: usize,
    tensors: usize,
}

fn compare(folder: &Path, method: &str, steps: u64) -> Result<Comparison> {
    let (mut unbroken, mut elastic) = (Run::default(), Run::default());
    unbroken.resume(folder, method, (1, 1), steps * CLUSTERS.len() as u64)?;
    for (part, cluster) in (1..).zip(CLUSTERS) {
        elastic.resume(folder, method, cluster, part * steps)?;
    }
    let total = unbroken.losses.len();
    ensure!(
        elastic.losses.len() == total,
        "the two runs took different numbers of steps"
    );
    let other_losses = unbroken
        .losses
        .iter()
        .zip(&elastic.losses)
        .filter(|(a, b)| a.to_bits() != b.to_bits())
        .count();
    let state = unbroken.state()?;
    let tensors = state.tensors().count();
    let other_tensors = state.diff(&elastic.state()?, |_| {})?.differences.len();
    println!(
        "{method}: loss {:.4} to {:.4}, {} steps clipped; {other_losses} of {total} losses and {other_tensors} of \
         {tensors} tensors differ",
        elastic.losses[0],
        elastic.losses[total - 1],
        elastic.clipped_steps,
    );
    Ok(Comparison {
        unbroken,
        elastic,
        other_losses,
        other_tensors,
        tensors,
    })
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(Role::Rank(rank)) = &args.role {
        return rank::run(rank);
    }
    println!(
        "4 ranks, then 3, then 2 x 3, {} steps each, against an unbroken run on one rank",
        args.steps
    );
    let folder = tempfile::tempdir()?;
    let tree = compare(folder.path(), "tree", args.steps)?;
    let ring = compare(folder.path(), "ring", args.steps)?;
    plot::draw(&args.plot, &tree, &ring).with_context(|| args.plot.display().to_string())?;
    println!("the plot is {}", args.plot.display());

    let losses = &tree.elastic.losses;
    ensure!(
        tree.other_losses + tree.other_tensors == 0,
        "the bits changed with the cluster"
    );
    ensure!(
        losses[losses.len() - 1] < losses[0],
        "the loss did not fall"
    );
    ensure!(
        ring.other_tensors > 0,
        "the control did not drift, so this shows nothing"
    );
    println!(
        "{} losses and {} tensors equal the one-rank run bit for bit; with a ring sum, {} and {} differ",
        losses.len(),
        tree.tensors,
        ring.other_losses,
        ring.other_tensors,
    );
    Ok(())
}
