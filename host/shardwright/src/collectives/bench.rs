//! `bench`: the time of a collective, and whether every bit of it is right.

use std::io::Write;
use std::time::Instant;

use anyhow::ensure;
use serde::Serialize;
use shardwright_config_io::input::parse_size;
use shardwright_det_runtime::{Communicator, DType, Element, Op, Partition, oracle, with_element};
use shardwright_topology::Bytes;

use super::args::{self, ReduceArgs};
use super::ranks::RankArgs;
use crate::output::{Answer, Output};

/// The data repeats after this prime number of elements, which keeps the oracle quick.
const PERIOD: usize = 65_521;
const BATCHES: usize = 15;
const BATCH_SECONDS: f64 = 0.01;
/// Processors that were idle take some tens of milliseconds to settle, above all in a virtual machine.
const WARM_UP_SECONDS: f64 = 0.15;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Collective {
    AllReduce,
    ReduceScatter,
}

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
    /// Sizes of the whole buffer, such as 8,4k,64MiB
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
        let (len, ranks, rank) = (
            usize::try_from(bytes / T::DTYPE.size())?,
            world.ranks(),
            world.rank(),
        );
        let (mut private, mut registered) = (Vec::new(), None);
        let buffer: &mut [T] = match self.buffers {
            Buffers::Registered => registered.insert(world.allocate(len)?),
            Buffers::Private => {
                private
                    .try_reserve_exact(len)
                    .map_err(|_| anyhow::anyhow!("no memory for a buffer of {bytes} bytes"))?;
                private.resize(len, T::zeroed());
                &mut private
            }
        };
        let (how, counts) = (
            self.reduce.how(T::DTYPE),
            Partition::even(len as u64, ranks)?,
        );
        let call = |world: &mut Communicator, buffer: &mut [T]| match self.collective {
            Collective::AllReduce => world.all_reduce(buffer, how),
            Collective::ReduceScatter => world.reduce_scatter(buffer, counts, how),
        };
        let leaves: Vec<Vec<T>> = (0..ranks)
            .map(|rank| oracle::sample_leaf(rank.into(), len.min(PERIOD)))
            .collect();
        let fill = |buffer: &mut [T]| {
            buffer
                .iter_mut()
                .zip(leaves[rank as usize].iter().cycle())
                .for_each(|(to, from)| *to = *from);
        };
        fill(buffer);
        let mut batch = |calls: u32| -> anyhow::Result<f64> {
            world.barrier()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| call(world, buffer))?;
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

        fill(buffer);
        call(world, buffer)?;
        let expected = oracle::reduce(&leaves, how, world.shape().ranks_of(0).len() as u32)?;
        let (result, crossings) = match self.collective {
            Collective::AllReduce => (0..len as u64, 2.0),
            Collective::ReduceScatter => (counts.range(rank), 1.0),
        };
        let differs = |&index: &u64| {
            bytemuck::bytes_of(&buffer[index as usize])
                != bytemuck::bytes_of(&expected[index as usize % PERIOD])
        };
        let mut wrong = [result.filter(differs).count() as u64];
        world.all_reduce(&mut wrong, Op::Sum)?;
        let bus_bytes = crossings * f64::from(ranks - 1) / f64::from(ranks) * bytes as f64;
        Ok(Row {
            bytes,
            seconds,
            bus_gb_per_s: bus_bytes / seconds / 1e9,
            wrong: wrong[0],
        })
    }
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
