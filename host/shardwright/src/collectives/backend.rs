//! What the ranks of `sum` and `bench` are.

use std::mem::ManuallyDrop;

use shardwright_commands::{Error, Launcher, RankOptions, Threads};
use shardwright_det_runtime::Communicator;

use super::workers::on_processes;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Backend {
    /// Threads of this process
    #[default]
    Threads,
    /// Processes that share memory, which this command starts
    Shm,
    /// Processes that mpirun starts; --per-server 1 turns shared memory off
    Mpi,
}

impl Launcher for Backend {
    type Error = anyhow::Error;

    fn run<R: Send>(
        &self,
        ranks: &RankOptions,
        work: impl Fn(&mut Communicator) -> Result<R, Error> + Sync,
    ) -> anyhow::Result<Option<R>> {
        match self {
            Self::Threads => Ok(Threads.run(ranks, work)?),
            Self::Shm => on_processes(
                ranks.shape.shape(&mut Vec::new())?,
                ranks.settings()?,
                |mut world| Ok(Some(work(&mut world)?).filter(|_| world.rank() == 0)),
            ),
            Self::Mpi => {
                // Ending MPI would wait for the other ranks. After an error, leaving without it
                // makes `mpirun` end them.
                let mut world = ManuallyDrop::new(join_mpi(ranks)?);
                let result = work(&mut world)?;
                Ok(Some(result).filter(|_| ManuallyDrop::into_inner(world).rank() == 0))
            }
        }
    }
}

#[cfg(feature = "mpi")]
fn join_mpi(ranks: &RankOptions) -> anyhow::Result<Communicator> {
    let settings = ranks.settings()?;
    if !ranks.shape.is_given() {
        return Ok(Communicator::mpi(&settings)?);
    }
    let mut server_ends = Vec::new();
    let shape = ranks.shape.shape(&mut server_ends)?;
    let world = Communicator::mpi_with_servers(&settings, |rank| {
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
fn join_mpi(_: &RankOptions) -> anyhow::Result<Communicator> {
    anyhow::bail!("this build has no MPI back end: build it with `--features mpi`")
}
