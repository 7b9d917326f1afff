//! One process of a job. It prints a line for each step if it is rank 0.

use std::path::PathBuf;

use anyhow::Result;
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism, Plan};
use shardwright_det_runtime::{Communicator, Options, Shape};

use crate::gradients::Method;
use crate::trainer::Trainer;

#[derive(clap::Args)]
pub struct Args {
    job: String,
    rank: u32,
    servers: u32,
    per_server: u32,
    method: Method,
    last_step: u64,
    save: PathBuf,
    load: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let shape = Shape::new(args.servers, args.per_server)?;
    let world = Communicator::shared_memory(&args.job, args.rank, shape, &Options::default())?;
    let meshes = Meshes::new(world.ranks(), Parallelism::default(), AxisOrder::default())?;
    let mut plan = Plan::new(world.ranks())?;
    plan.add_usual(&meshes)?;
    let mut groups = plan.realize(world)?;

    let mut trainer = Trainer::new(groups.get("dp")?)?;
    if let Some(folder) = &args.load {
        trainer.load(folder)?;
    }
    while trainer.step < args.last_step {
        let report = trainer.train_step(args.method)?;
        if args.rank == 0 {
            println!("{} {}", report.loss.to_bits(), report.was_clipped);
        }
    }
    trainer.save(&args.save)
}
