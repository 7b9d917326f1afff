//! One rank's run of one case.

use std::time::{Duration, Instant};

use hccl_sys::schedule::{Buffers, Communicator, Device, Error, HostKernels, Stream};
use sha2::{Digest, Sha256};
use shardwright_det_pipeline::{Job, Op, Order, Reduction, Shape};

use super::Failure;
use super::cases::Case;
use super::inputs::{Differences, compare, repeated, tree};

/// What one of the two all-reduces gave.
#[derive(Clone)]
pub struct Outcome {
    pub differences: Differences,
    /// The SHA-256 of the first period of the result.
    pub digest: String,
    pub time: Duration,
}

pub struct Finding {
    pub adds_on_device: bool,
    pub ours: Outcome,
    pub vendors: Outcome,
}

/// The mean time of a call, after one to warm up.
fn time(
    repeats: u32,
    world: &mut Communicator,
    stream: &Stream,
    mut call: impl FnMut(&mut Communicator) -> Result<(), Error>,
) -> Result<Duration, Error> {
    call(world)?;
    world.confirm(stream)?;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| call(world))?;
    stream.synchronize()?;
    Ok(start.elapsed() / repeats)
}

pub fn measure(
    case: Case,
    order: Order,
    shape: Shape<'_>,
    device: &Device,
    world: &mut Communicator,
) -> Result<Finding, Failure> {
    let Case {
        values,
        dtype,
        elements,
        queueing,
        repeats,
    } = case;
    let sum = Reduction::sum(dtype);
    let leaf = |rank| values.leaf(dtype, rank, elements);
    let group = if order == Order::Hccl {
        shape.ranks() / shape.servers()
    } else {
        1
    };
    let promised = tree(sum, 0, shape.ranks() / group, &|server| {
        tree(sum, server * group, group, &leaf)
    });
    let outcome = |found: Vec<u8>, time| Outcome {
        differences: compare(dtype, &found, &promised),
        digest: Sha256::digest(&found[..promised.len()])
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect(),
        time,
    };

    let schedule = Job::all_reduce(shape, sum, elements)
        .with_order(order)
        .with_alignment(64)
        .lower()?;
    let input = device.upload(&repeated(
        &leaf(world.rank()),
        (elements * dtype.size()) as usize,
    ))?;
    let (mut ours, mut vendors) = (
        device.allocate(input.size())?,
        device.allocate(input.size())?,
    );
    let mut scratch = device.allocate(schedule.scratch_bytes())?;
    let stream = device.stream()?;
    world.set_queueing(queueing);
    let our_time = time(repeats, world, &stream, |world| {
        let buffers = Buffers {
            inputs: &[&input],
            output: &mut ours,
            scratch: &mut scratch,
        };
        world.execute_with(&schedule, buffers, &stream, &mut HostKernels::Fallback)
    })?;
    let vendors_time = time(repeats, world, &stream, |world| {
        world.all_reduce_vendor_order(&input, &mut vendors, dtype, Op::Sum, &stream)
    })?;
    Ok(Finding {
        adds_on_device: device.can_combine(dtype, Op::Sum),
        ours: outcome(ours.to_vec()?, our_time),
        vendors: outcome(vendors.to_vec()?, vendors_time),
    })
}
