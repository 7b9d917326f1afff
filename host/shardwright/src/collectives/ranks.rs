//! Running one function on every rank of a back end.

use std::mem::ManuallyDrop;
use std::time::Duration;

use anyhow::{Context, anyhow};
use shardwright_det_runtime::{Communicator, Error, Options, Simd};

use super::args::ShapeArgs;
use super::workers::on_processes;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Backend {
    /// Threads of this process
    Threads,
    /// Processes that share memory, which this command starts
    Shm,
    /// Processes that mpirun starts; --per-server 1 turns shared memory off
    Mpi,
}

#[derive(clap::Args)]
pub struct RankArgs {
    #[command(flatten)]
    pub shape: ShapeArgs,
    /// What the ranks are
    #[arg(long, value_enum, default_value = "threads")]
    pub backend: Backend,
    /// How long a rank waits for another
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    timeout: Duration,
    /// Use the portable kernels and no vector instructions; the bits are the same
    #[arg(long)]
    portable: bool,
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl RankArgs {
    pub fn simd(&self) -> Simd {
        if self.portable {
            Simd::PORTABLE
        } else {
            Simd::detect()
        }
    }

    /// Runs `work` on every rank. Returns rank 0's result, or `None` in another rank's process.
    pub fn run<R: Send>(
        &self,
        work: impl Fn(&mut Communicator) -> anyhow::Result<R> + Sync,
    ) -> anyhow::Result<Option<R>> {
        let options = Options::default()
            .with_timeout(self.timeout)
            .with_simd(self.simd());
        let run_one =
            |mut world: Communicator| Ok(Some(work(&mut world)?).filter(|_| world.rank() == 0));
        match self.backend {
            Backend::Threads => on_threads(
                Communicator::threads(self.shape.shape()?, &options)?,
                run_one,
            ),
            Backend::Mpi => {
                // Ending MPI would wait for the other ranks. After an error, leaving without it
                // makes `mpirun` end them.
                let mut world = ManuallyDrop::new(self.join_mpi(&options)?);
                let result = work(&mut world)?;
                Ok(Some(result).filter(|_| ManuallyDrop::into_inner(world).rank() == 0))
            }
            Backend::Shm => on_processes(self.shape.shape()?, options, run_one),
        }
    }

    #[cfg(feature = "mpi")]
    fn join_mpi(&self, options: &Options) -> anyhow::Result<Communicator> {
        if !self.shape.is_given() {
            return Ok(Communicator::mpi(options)?);
        }
        let shape = self.shape.shape()?;
        let world = Communicator::mpi_with_servers(options, |rank| {
            shape.server_of(rank).unwrap_or(u32::MAX)
        })?;
        let (asked, started) = (shape.ranks(), world.ranks());
        anyhow::ensure!(
            asked == started,
            "the shape has {asked} ranks, and MPI started {started}: use mpirun -n {asked}"
        );
        Ok(world)
    }

    #[cfg(not(feature = "mpi"))]
    fn join_mpi(&self, _: &Options) -> anyhow::Result<Communicator> {
        if self.shape.is_given() {
            self.shape.shape()?;
        }
        Err(anyhow!(
            "this build has no MPI back end: build it with `--features mpi`"
        ))
    }
}

/// The rank whose failure caused this error on another.
pub fn culprit(error: &anyhow::Error) -> Option<u32> {
    match error.downcast_ref() {
        Some(&(Error::Gone { rank, .. } | Error::Refused { rank, .. })) => Some(rank),
        _ => None,
    }
}

fn on_threads<R: Send>(
    ranks: Vec<Communicator>,
    run_one: impl Fn(Communicator) -> anyhow::Result<Option<R>> + Sync,
) -> anyhow::Result<Option<R>> {
    let mut results = std::thread::scope(|scope| {
        let start = |world| std::thread::Builder::new().spawn_scoped(scope, || run_one(world));
        let threads = ranks
            .into_iter()
            .map(start)
            .collect::<Result<Vec<_>, _>>()
            .context("could not start a thread for each rank")?;
        let joined = threads.into_iter().map(|thread| {
            thread
                .join()
                .unwrap_or_else(|_| Err(anyhow!("a rank panicked")))
        });
        anyhow::Ok(joined.collect::<Vec<_>>())
    })?;
    // Root causes first, then their consequences, and rank 0's result if there is no error.
    results.sort_by_key(|result| {
        result
            .as_ref()
            .err()
            .map_or(2, |error| u8::from(culprit(error).is_some()))
    });
    results.swap_remove(0)
}
