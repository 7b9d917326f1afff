//! The conformance kit, through the public calls. The runtime chooses its own forms, and makes its own partial sums.

use bytemuck::{cast_slice, pod_collect_to_vec};
use shardwright_det_pipeline::conformance::{Kit, Memory};
use shardwright_det_pipeline::{Collective, Job};
use shardwright_det_runtime::{
    Communicator, Element, Error, Operation, Partition, Reduce, with_element,
};

pub fn the_conformance_kit_passes(world: &mut Communicator) {
    let kit = Kit::of_shape(world.shape());
    let verdict = kit.check(world.rank(), |schedule, memory| {
        run(world, schedule.job(), memory)
    });
    verdict.unwrap_or_else(|failure| panic!("{failure}"));
}

fn run(world: &mut Communicator, job: &Job<'_>, memory: &mut Memory) -> Result<(), Error> {
    let (rank, ranks) = (world.rank(), world.ranks());
    let dtype = job.reduction().dtype();
    let mut how = Reduce::new(job.reduction().op()).with_order(job.order());
    if job.reduction().partial_dtype() != dtype {
        how = how.accumulate_in_f32();
    }
    if let Some(leaves) = job.dealt_leaves() {
        return with_element!(dtype, T => run_leaves::<T>(world, job, leaves, how, memory));
    }
    let counts = job.counts().unwrap_or(Partition::whole(0));
    let count = |from, to| match job.collective() {
        Collective::AllToAllV => counts.count(from * ranks + to) as usize,
        _ => counts.count(to) as usize,
    };
    let send_counts = &Vec::from_iter((0..ranks).map(|to| count(rank, to)));
    let receive_counts = &Vec::from_iter((0..ranks).map(|from| count(from, rank)));
    let operation = match job.collective() {
        Collective::AllReduce => Operation::AllReduce { how },
        Collective::ReduceScatter => Operation::ReduceScatter { counts, how },
        Collective::Reduce { root } => Operation::Reduce { root, how },
        Collective::AllGather => Operation::AllGather { counts },
        Collective::Broadcast { root } => Operation::Broadcast { root },
        Collective::Gather { root } => Operation::Gather { counts, root },
        Collective::Scatter { root } => Operation::Scatter { counts, root },
        Collective::AllToAll if send_counts.iter().all(|&one| one == send_counts[0]) => {
            Operation::AllToAll
        }
        _ => Operation::AllToAllV {
            send_counts,
            receive_counts,
        },
    };
    let input = memory.inputs.first().map(Vec::as_slice);
    world.run_bytes(operation, dtype, input, &mut memory.output)
}

fn run_leaves<T: Element>(
    world: &mut Communicator,
    job: &Job<'_>,
    leaves: Partition<'_>,
    how: Reduce,
    memory: &mut Memory,
) -> Result<(), Error> {
    let mut sum = world.accumulator::<T>(leaves, job.elements() as usize, how)?;
    for leaf in &memory.leaves {
        sum.push(&pod_collect_to_vec(leaf))?;
    }
    let mut output: Vec<T> = pod_collect_to_vec(&memory.output);
    match job.counts() {
        Some(counts) => world.reduce_scatter_leaves(&mut sum, &mut output, counts)?,
        None if job.collective() == Collective::AllReduce => {
            world.all_reduce_leaves(&mut sum, &mut output)?
        }
        // There is no reduce of leaves, but it is the reduce-scatter in which the root gets all.
        None => {
            let root = job.collective().root().unwrap();
            let end = |rank| if rank < root { 0 } else { job.elements() };
            let ends = Vec::from_iter((0..world.ranks()).map(end));
            world.reduce_scatter_leaves(&mut sum, &mut output, Partition::from_ends(&ends)?)?;
        }
    }
    memory.output.copy_from_slice(cast_slice(&output));
    Ok(())
}
