//! `bench`: the time of a collective, and whether every bit of it is right.

use std::io::Write;
use std::ops::DerefMut;
use std::time::Instant;

use anyhow::{Context, ensure};
use serde::Serialize;
use shardwright_config_io::input::parse_size;
use shardwright_det_runtime::{Communicator, DType, Element, Op, with_element};
use shardwright_topology::Bytes;

use super::args::{self, Collective, ReduceArgs};
use super::ranks::RankArgs;
use super::workload::Workload;
use crate::output::{Answer, Output};

const LINE_BYTES: usize = 64;
const BATCHES: usize = 15;
const BATCH_SECONDS: f64 = 0.01;
/// Processors that were idle take some tens of milliseconds to settle, above all in a virtual machine.
const WARM_UP_SECONDS: f64 = 0.15;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Buffers {
    /// Ordinary memory of the caller
    Private,
    /// Memory that the runtime allocated, which other ranks can reach
    Registered,
}

#[derive(clap::Args)]
pub struct Args {
    collective: Collective,
    #[command(flatten)]
    ranks: RankArgs,
    /// Sizes of the whole buffer, or of each rank's input to an all-to-all, such as 8,4k,64MiB
    #[arg(long, value_name = "SIZES", default_value = "8,4096,1048576", value_parser = parse_size, value_delimiter = ',')]
    bytes: Vec<u64>,
    /// The type of the elements
    #[arg(long, default_value = "f32", value_parser = args::dtype())]
    dtype: DType,
    /// Whose memory is reduced
    #[arg(long, value_enum, default_value = "private")]
    buffers: Buffers,
    #[command(flatten)]
    reduce: ReduceArgs,
    /// Take turns among as many buffers as make up this size, so that no call finds its data cached
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    rotate: u64,
    /// Leave it to the system where ranks run, instead of dealing them to the processors
    #[arg(long)]
    no_pin: bool,
}

#[derive(Serialize)]
struct Row {
    bytes: u64,
    seconds: f64,
    bus_gb_per_s: f64,
    wrong: u64,
}

impl Args {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        self.reduce.reduction(self.dtype)?;
        for bytes in &self.bytes {
            ensure!(
                bytes % self.dtype.size() == 0,
                "{bytes} bytes are not a whole number of {} elements",
                self.dtype
            );
        }
        let measured = self.ranks.run(|world| {
            if !self.no_pin {
                pin(world.rank());
            }
            let rows = self
                .bytes
                .iter()
                .map(|&bytes| with_element!(self.dtype, T => self.measure::<T>(world, bytes)));
            Ok((
                rows.collect::<anyhow::Result<Vec<Row>>>()?,
                args::describe(&world.shape()),
            ))
        })?;
        let Some((rows, shape)) = measured else {
            return Ok(Answer::Yes);
        };
        if out.wants_json() {
            rows.iter().try_for_each(|row| out.json(row))?;
        } else {
            writeln!(
                out,
                "{} on {shape}, {} kernels, checked against a scalar oracle\n",
                self.dtype,
                self.ranks.simd()
            )?;
            let cells = |row: &Row| {
                let time = format!("{:.2} µs", row.seconds * 1e6);
                vec![
                    Bytes(row.bytes).to_string(),
                    time,
                    format!("{:.2} GB/s", row.bus_gb_per_s),
                    row.wrong.to_string(),
                ]
            };
            out.table(
                &["size", "time", "bus bandwidth", "wrong elements"],
                rows.iter().map(cells),
            )?;
        }
        Ok(if rows.iter().all(|row| row.wrong == 0) {
            Answer::Yes
        } else {
            Answer::No
        })
    }

    fn measure<T: Element>(&self, world: &mut Communicator, bytes: u64) -> anyhow::Result<Row> {
        let len = usize::try_from(bytes / T::DTYPE.size())?;
        let how = self.reduce.how(T::DTYPE);
        let workload = Workload::<T>::new(world, self.collective, len, how)?;
        let output_len = workload.separate_output_len();
        // Each buffer starts a cache line, as a PyTorch tensor does.
        let line = LINE_BYTES / size_of::<T>();
        let stride = len.max(output_len).max(1).next_multiple_of(line);
        let turns = usize::try_from(self.rotate)?
            .div_ceil(stride * size_of::<T>())
            .max(1);
        let room = stride
            .checked_mul(turns)
            .and_then(|all| all.checked_add(line))
            .context("the buffers are too large")?;
        let mut inputs = self.allocate::<T>(world, room)?;
        let mut outputs = self.allocate::<T>(world, if output_len > 0 { room } else { line })?;
        let (inputs, outputs) = (from_first_line(&mut inputs), from_first_line(&mut outputs));
        inputs
            .chunks_mut(stride)
            .for_each(|buffer| workload.fill(buffer));
        let mut turn = 0;
        let mut batch = |calls: u32| -> anyhow::Result<f64> {
            world.barrier()?;
            let start = Instant::now();
            for _ in 0..calls {
                turn = if turn + 1 < turns { turn + 1 } else { 0 };
                let output = outputs.get_mut(turn * stride..).unwrap_or_default();
                workload.call(
                    world,
                    &mut inputs[turn * stride..][..len],
                    &mut output[..output_len],
                )?;
            }
            let mut seconds = [start.elapsed().as_secs_f64() / f64::from(calls)];
            world.all_reduce(&mut seconds, Op::Max)?;
            Ok(seconds[0])
        };

        // The warm-up also finds how many calls fill a batch.
        let (mut calls, mut warm) = (1, 0.0);
        while warm < WARM_UP_SECONDS {
            let seconds = batch(calls)?;
            warm += seconds * f64::from(calls);
            calls = ((BATCH_SECONDS / seconds) as u32).clamp(1, calls.saturating_mul(4));
        }
        let mut times = (0..BATCHES)
            .map(|_| batch(calls))
            .collect::<anyhow::Result<Vec<f64>>>()?;
        times.sort_by(f64::total_cmp);
        let seconds = times[BATCHES / 2];

        let (buffer, output) = (&mut inputs[..len], &mut outputs[..output_len]);
        workload.fill(buffer);
        output.fill(T::zeroed());
        workload.call(world, buffer, output)?;
        let mut wrong = [workload.count_wrong(world, buffer, output)?];
        world.all_reduce(&mut wrong, Op::Sum)?;
        Ok(Row {
            bytes,
            seconds,
            bus_gb_per_s: workload.bus_factor() * bytes as f64 / seconds / 1e9,
            wrong: wrong[0],
        })
    }

    fn allocate<T: Element>(
        &self,
        world: &Communicator,
        len: usize,
    ) -> anyhow::Result<Box<dyn DerefMut<Target = [T]>>> {
        if self.buffers == Buffers::Registered {
            return Ok(Box::new(world.allocate(len)?));
        }
        let mut private = Vec::new();
        let refusal = |_| {
            anyhow::anyhow!(
                "no memory for a buffer of {} bytes",
                len as u64 * T::DTYPE.size()
            )
        };
        private.try_reserve_exact(len).map_err(refusal)?;
        private.resize(len, T::zeroed());
        Ok(Box::new(private))
    }
}

fn from_first_line<T>(elements: &mut [T]) -> &mut [T] {
    let skipped = elements.as_ptr().addr().wrapping_neg() % LINE_BYTES / size_of::<T>();
    &mut elements[skipped..]
}

/// Deals ranks to the processors that this thread may use, as `mpirun` does.
#[cfg(target_os = "linux")]
fn pin(rank: u32) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let Ok(allowed) = sched_getaffinity(None) else {
        return;
    };
    let mut processors = (0..CpuSet::MAX_CPU)
        .filter(|&processor| allowed.is_set(processor))
        .cycle();
    if let Some(processor) = processors.nth(rank as usize) {
        let mut only = CpuSet::new();
        only.set(processor);
        // Unpinned, the figures are only noisier.
        let _ = sched_setaffinity(None, &only);
    }
}

#[cfg(not(target_os = "linux"))]
fn pin(_: u32) {}
