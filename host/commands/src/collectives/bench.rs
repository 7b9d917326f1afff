//! `bench`: the time of a collective, and whether every bit of it is right.

use std::ops::DerefMut;
use std::time::Instant;

use serde::Serialize;
use shardwright_config_io::options;
#[cfg(feature = "clap")]
use shardwright_config_io::{input::parse_size, keys::flags::one_of};
use shardwright_det_runtime::{Communicator, DType, Element, Op, with_element};

use super::workload::Workload;
use crate::{CollectiveKind, Error, Launcher, RankOptions, ReduceOptions, describe_shape};

const USUAL_SIZES: [u64; 3] = [8, 4 << 10, 1 << 20];
const LINE_BYTES: usize = 64;
const BATCHES: usize = 15;
const BATCH_SECONDS: f64 = 0.01;
/// Processors that were idle take some tens of milliseconds to settle, above all in a virtual machine.
const WARM_UP_SECONDS: f64 = 0.15;

/// Whose memory a benchmark works on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum BufferKind {
    /// Ordinary memory of the caller
    #[default]
    Private,
    /// Memory that the runtime allocated, which other ranks can reach
    Registered,
}

options! {
    /// What [`bench()`] is asked.
    pub struct BenchRequest {
        /// The collective to time
        #[arg(required = true)]
        pub collective: Option<CollectiveKind>,
        /// Sizes of the whole buffer, or of each rank's input to an all-to-all [default: 8,4k,1MiB]
        #[arg(long, value_name = "SIZES", value_parser = parse_size, value_delimiter = ',')]
        pub bytes: Option<Vec<u64>>,
        /// The type of the elements [default: f32]
        #[arg(long, value_parser = one_of(DType::ALL, DType::name))]
        pub dtype: Option<DType>,
        /// Whose memory is reduced
        #[arg(long, value_enum, default_value_t)]
        pub buffers: BufferKind,
        /// Take turns among as many buffers as make up this size, so that no call finds its data cached
        #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value_t)]
        pub rotate: u64,
        /// Leave it to the system where ranks run, instead of dealing them to the processors
        #[arg(long)]
        pub no_pin: bool,
        #[flatten = "..ranks"]
        pub ranks: RankOptions,
        #[flatten = "..reduce"]
        pub reduce: ReduceOptions,
    }
}

/// What [`bench()`] answers. It serialises as the list of its timings.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
#[non_exhaustive]
pub struct BenchReport {
    /// One for each size.
    pub timings: Vec<Timing>,
    /// The type of the elements.
    #[serde(skip)]
    pub dtype: DType,
    /// Where the ranks were, in words.
    #[serde(skip)]
    pub shape: String,
}

/// The time of a collective at one size.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The size.
    pub bytes: u64,
    /// The median time of a call, on the slowest rank.
    pub seconds: f64,
    /// The traffic on the busiest link, by the convention of NCCL's benchmarks.
    pub bus_gb_per_s: f64,
    /// Elements, over all ranks, with other bits than a scalar oracle gives.
    pub wrong: u64,
}

/// Times a collective, and checks every bit of it. Only the process of rank 0 gets a report.
///
/// # Errors
/// If a size does not suit the type, or a rank cannot be started or fails.
pub fn bench<L: Launcher>(
    request: &BenchRequest,
    launcher: &L,
) -> Result<Option<BenchReport>, L::Error> {
    let collective = request.collective.ok_or(Error::Missing("a collective"))?;
    let dtype = request.dtype.unwrap_or(DType::F32);
    request.reduce.reduction(dtype)?;
    let sizes = request.bytes.as_deref().unwrap_or(&USUAL_SIZES);
    if let Some(bytes) = sizes.iter().find(|&bytes| bytes % dtype.size() != 0) {
        return Err(Error::Invalid(format!(
            "{bytes} bytes are not a whole number of {dtype} elements"
        ))
        .into());
    }
    launcher.run(&request.ranks, |world| {
        if !request.no_pin {
            pin(world.rank());
        }
        let timings = sizes.iter().map(
            |&bytes| with_element!(dtype, T => request.measure::<T>(world, collective, bytes)),
        );
        Ok(BenchReport {
            timings: timings.collect::<Result<_, _>>()?,
            dtype,
            shape: describe_shape(&world.shape()),
        })
    })
}

impl BenchRequest {
    fn measure<T: Element>(
        &self,
        world: &mut Communicator,
        collective: CollectiveKind,
        bytes: u64,
    ) -> Result<Timing, Error> {
        let too_large = || Error::Invalid("the buffers are too large".to_owned());
        let len = usize::try_from(bytes / T::DTYPE.size()).map_err(|_| too_large())?;
        let how = self.reduce.how(T::DTYPE);
        let workload = Workload::<T>::new(world, collective, len, how)?;
        let output_len = workload.separate_output_len();
        // Each buffer starts a cache line, as a PyTorch tensor does.
        let line = LINE_BYTES / size_of::<T>();
        let stride = len.max(output_len).max(1).next_multiple_of(line);
        let turns = usize::try_from(self.rotate)
            .map_err(|_| too_large())?
            .div_ceil(stride * size_of::<T>())
            .max(1);
        let room = stride
            .checked_mul(turns)
            .and_then(|all| all.checked_add(line))
            .ok_or_else(too_large)?;
        let mut inputs = self.allocate::<T>(world, room)?;
        let mut outputs = self.allocate::<T>(world, if output_len > 0 { room } else { line })?;
        let (inputs, outputs) = (from_first_line(&mut inputs), from_first_line(&mut outputs));
        inputs
            .chunks_mut(stride)
            .for_each(|buffer| workload.fill(buffer));
        let mut turn = 0;
        let mut batch = |calls: u32| -> Result<f64, Error> {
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
        let mut calls = 1;
        let mut warm = 0.0;
        while warm < WARM_UP_SECONDS {
            let seconds = batch(calls)?;
            warm += seconds * f64::from(calls);
            calls = ((BATCH_SECONDS / seconds) as u32).clamp(1, calls.saturating_mul(4));
        }
        let mut times = (0..BATCHES)
            .map(|_| batch(calls))
            .collect::<Result<Vec<f64>, _>>()?;
        times.sort_by(f64::total_cmp);
        let seconds = times[BATCHES / 2];

        let (buffer, output) = (&mut inputs[..len], &mut outputs[..output_len]);
        workload.fill(buffer);
        output.fill(T::zeroed());
        workload.call(world, buffer, output)?;
        let mut wrong = [workload.count_wrong(world, buffer, output)?];
        world.all_reduce(&mut wrong, Op::Sum)?;
        Ok(Timing {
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
    ) -> Result<Box<dyn DerefMut<Target = [T]>>, Error> {
        if self.buffers == BufferKind::Registered {
            return Ok(Box::new(world.allocate(len)?));
        }
        let mut private = Vec::new();
        let bytes = len as u64 * T::DTYPE.size();
        ensure!(
            private.try_reserve_exact(len).is_ok(),
            "no memory for a buffer of {bytes} bytes"
        );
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
