//! Running one function on every rank.

use std::time::Duration;

use shardwright_config_io::options;
use shardwright_det_runtime::{self as runtime, Communicator, Options, Simd};

use crate::{Error, ShapeOptions};

options! {
    /// The ranks that run a collective.
    pub struct RankOptions {
        /// How long a rank waits for another [default: 600]
        #[arg(long, value_name = "SECONDS")]
        pub timeout: Option<f64>,
        /// Use the portable kernels and no vector instructions; the bits are the same
        #[arg(long)]
        pub portable: bool,
        #[flatten = "..shape"]
        pub shape: ShapeOptions,
    }
}

impl RankOptions {
    /// The kernels that the ranks add with.
    pub fn simd(&self) -> Simd {
        if self.portable {
            Simd::PORTABLE
        } else {
            Simd::detect()
        }
    }

    /// The settings of each rank's communicator.
    ///
    /// # Errors
    /// If the timeout is no length of time.
    pub fn settings(&self) -> Result<Options, Error> {
        let timeout = Duration::try_from_secs_f64(self.timeout.unwrap_or(600.0));
        let timeout = timeout
            .map_err(|error| Error::Invalid(format!("invalid value for --timeout: {error}")))?;
        Ok(Options::default()
            .with_timeout(timeout)
            .with_simd(self.simd()))
    }
}

/// What starts the ranks of `sum` and `bench`. The command line has one that starts processes.
pub trait Launcher {
    /// Why a rank could not be started, or failed.
    type Error: From<Error>;

    /// Runs `work` on every rank. Returns rank 0's result, or `None` in another rank's process.
    ///
    /// # Errors
    /// If a rank cannot be started, or `work` fails on one.
    fn run<R: Send>(
        &self,
        ranks: &RankOptions,
        work: impl Fn(&mut Communicator) -> Result<R, Error> + Sync,
    ) -> Result<Option<R>, Self::Error>;
}

/// Makes each rank a thread of this process.
#[derive(Clone, Copy, Debug)]
pub struct Threads;

impl Launcher for Threads {
    type Error = Error;

    fn run<R: Send>(
        &self,
        ranks: &RankOptions,
        work: impl Fn(&mut Communicator) -> Result<R, Error> + Sync,
    ) -> Result<Option<R>, Error> {
        let worlds =
            Communicator::threads(ranks.shape.shape(&mut Vec::new())?, &ranks.settings()?)?;
        let results = std::thread::scope(|scope| {
            let work = &work;
            let start = |mut world| {
                std::thread::Builder::new().spawn_scoped(scope, move || work(&mut world))
            };
            let threads = worlds
                .into_iter()
                .map(start)
                .collect::<Result<Vec<_>, _>>()?;
            let panicked = |_| Err(Error::Invalid("a rank panicked".to_owned()));
            Ok(Vec::from_iter(
                threads
                    .into_iter()
                    .map(|thread| thread.join().unwrap_or_else(panicked)),
            ))
        });
        let action = "start a thread for each rank".to_owned();
        let results = results.map_err(|cause| Error::Io { action, cause })?;
        // A root cause comes before its consequences, and rank 0's result before those of the others.
        let first = results.into_iter().min_by_key(|result| match result {
            Err(error) if error.culprit().is_none() => 0,
            Err(_) => 1,
            Ok(_) => 2,
        });
        first.transpose()
    }
}

impl Error {
    /// The rank whose failure caused this error on another.
    pub fn culprit(&self) -> Option<u32> {
        match *self {
            Self::Runtime(
                runtime::Error::Gone { rank, .. } | runtime::Error::Refused { rank, .. },
            ) => Some(rank),
            _ => None,
        }
    }
}
