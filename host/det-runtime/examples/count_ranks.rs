//! Checks a launch: every rank brings a one, and prints the sum.
//!
//! Run it under `torchrun --no-python`, `mpirun` or `srun`. With the `mpi` feature and the argument
//! `mpi`, it joins through MPI and not through the launcher's variables.

use std::process::ExitCode;
use std::time::Duration;

use shardwright_det_runtime::{Communicator, Error, Op, Options};

fn count() -> Result<String, Error> {
    let options = Options::default().with_timeout(Duration::from_secs(60));
    let mut world = match std::env::args().nth(1).as_deref() {
        #[cfg(feature = "mpi")]
        Some("mpi") => Communicator::mpi_with_servers(&options, |rank| rank)?,
        _ => Communicator::from_launcher(&options)?,
    };
    let mut ones = [1u32];
    world.all_reduce(&mut ones, Op::Sum)?;
    Ok(format!("rank {} counts {}\n", world.rank(), ones[0]))
}

fn main() -> ExitCode {
    match count() {
        Ok(line) => {
            print!("{line}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
