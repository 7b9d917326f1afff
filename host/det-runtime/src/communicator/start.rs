//! The ways to make a job's first communicator.

use std::cell::Cell;
use std::panic::resume_unwind;
use std::time::Duration;

use shardwright_det_pipeline::Shape;

use crate::protocol::startup::{self, JobName, Waiting};
use crate::{Communicator, Error, Launch, Options, Store};

const HOST_LOOKUP_DELAY: Duration = Duration::from_secs(3);

impl Communicator {
    /// One communicator for each rank of `shape`, to be moved to a thread each.
    ///
    /// ```
    /// use shardwright_det_runtime::{Communicator, Options, Shape};
    ///
    /// let ranks = Communicator::threads(Shape::new(2, 3)?, &Options::default())?;
    /// std::thread::scope(|scope| {
    ///     for mut world in ranks {
    ///         scope.spawn(move || world.barrier().unwrap());
    ///     }
    /// });
    /// # Ok::<(), shardwright_det_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// There are more than 4,096 ranks, or their scratch does not fit in memory.
    pub fn threads(shape: Shape<'_>, options: &Options) -> Result<Vec<Self>, Error> {
        Ok(startup::threads(shape, options)?
            .into_iter()
            .map(Self::new)
            .collect())
    }

    /// Runs `work` on a thread for each rank of `shape`, and returns what each gave, in the order of the ranks.
    ///
    /// ```
    /// use shardwright_det_runtime::{Communicator, Options, Shape};
    ///
    /// let ranks = Communicator::on_threads(Shape::new(1, 3)?, &Options::default(), |world| world.rank())?;
    /// assert_eq!(ranks, [0, 1, 2]);
    /// # Ok::<(), shardwright_det_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`threads`](Self::threads), or the system has no thread to spare.
    ///
    /// # Panics
    /// If `work` does, once all threads have ended.
    pub fn on_threads<T: Send>(
        shape: Shape<'_>,
        options: &Options,
        work: impl Fn(Self) -> T + Sync,
    ) -> Result<Vec<T>, Error> {
        let ranks = Self::threads(shape, options)?;
        std::thread::scope(|scope| {
            let start = |world| std::thread::Builder::new().spawn_scoped(scope, || work(world));
            let threads: Result<Vec<_>, _> = ranks.into_iter().map(start).collect();
            let threads = threads.map_err(Error::system("start a thread for a rank"))?;
            let ended = threads.into_iter().map(|thread| thread.join());
            Ok(ended
                .map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
                .collect())
        })
    }

    /// Joins the other processes of this user, on this machine, that give the same `job` name.
    /// Nothing of the job appears in a file system, and nothing outlives it.
    ///
    /// If one process was waiting before another had started, it may be left over from an earlier
    /// launch of that name. The job then starts 1.5 s later, and not at all if a second process
    /// claims its rank meanwhile.
    ///
    /// ```
    /// use shardwright_det_runtime::{Communicator, Options, Shape};
    ///
    /// let job = format!("example {}", std::process::id());
    /// let join = |rank| Communicator::shared_memory(&job, rank, Shape::new(1, 2)?, &Options::default());
    /// // Each rank is usually a process of its own.
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| join(1)?.barrier());
    ///     join(0)?.barrier()
    /// })?;
    /// # Ok::<(), shardwright_det_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// A rank does not arrive in time, dies, comes twice or has other settings; there is too little
    /// memory; or the system is not Linux.
    pub fn shared_memory(
        job: &str,
        rank: u32,
        shape: Shape<'_>,
        options: &Options,
    ) -> Result<Self, Error> {
        let job = JobName {
            may_be_reused: !options.has_unique_job_name,
            ..JobName::unique(job)
        };
        startup::shared_memory(job, rank, shape, options).map(Self::new)
    }

    /// As [`shared_memory`](Self::shared_memory), with the rank, size and name that
    /// [`Launch::from_env`] finds. With no launcher, this is a job of one.
    ///
    /// ```
    /// use shardwright_det_runtime::{Communicator, Op, Options};
    ///
    /// let mut world = Communicator::from_launcher(&Options::default())?;
    /// let mut ones = [1];
    /// world.all_reduce(&mut ones, Op::Sum)?;
    /// assert_eq!(ones, [world.ranks()]);
    /// # Ok::<(), shardwright_det_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// Also, the variables are invalid, report_mismatch each other, name no job, or describe one on
    /// several machines.
    pub fn from_launcher(options: &Options) -> Result<Self, Error> {
        let Some(launch) = Launch::from_env()?.filter(|launch| launch.ranks > 1) else {
            return Ok(Self::threads(Shape::new(1, 1)?, options)?.remove(0));
        };
        launch.check_one_host()?;
        let unnamed =
            "the launcher does not identify its job: set SHARDWRIGHT_JOB to a name of your own";
        // Looking up a host may be slow, so it is done once, and only when rank 0 is overdue.
        let has_looked = Cell::new(false);
        let check = |waiting| match waiting {
            Waiting::ForFirstRank(waited)
                if waited > HOST_LOOKUP_DELAY && !has_looked.replace(true) =>
            {
                launch.check_first_host()
            }
            _ => Ok(()),
        };
        let job = JobName {
            text: launch
                .job
                .as_deref()
                .ok_or_else(|| Error::Setup(unnamed.into()))?,
            may_be_reused: !options.has_unique_job_name && launch.name_may_be_reused(),
            check: &check,
        };
        startup::shared_memory(job, launch.rank, Shape::new(1, launch.ranks)?, options)
            .map(Self::new)
    }

    /// Joins the `ranks` processes of one machine that reach the same `store`. It uses keys that
    /// start with `shardwright/`, so give each communicator a prefix of its own.
    ///
    /// ```
    /// use std::collections::HashMap;
    /// use std::sync::Mutex;
    ///
    /// use shardwright_det_runtime::{Communicator, Options, Store};
    ///
    /// #[derive(Default)]
    /// struct Table(Mutex<HashMap<String, Vec<u8>>>);
    ///
    /// impl Store for Table {
    ///     fn set(&self, key: &str, value: &[u8]) -> std::io::Result<()> {
    ///         self.0.lock().unwrap().insert(key.into(), value.into());
    ///         Ok(())
    ///     }
    ///
    ///     fn get(&self, key: &str) -> std::io::Result<Option<Vec<u8>>> {
    ///         Ok(self.0.lock().unwrap().get(key).cloned())
    ///     }
    /// }
    ///
    /// let table = Table::default();
    /// let join = |rank| Communicator::from_store(&table, rank, 2, &Options::default());
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| join(1)?.barrier());
    ///     join(0)?.barrier()
    /// })?;
    /// # Ok::<(), shardwright_det_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`shared_memory`](Self::shared_memory). Also, the store fails or has been used, or the
    /// ranks are on several machines.
    pub fn from_store(
        store: &dyn Store,
        rank: u32,
        ranks: u32,
        options: &Options,
    ) -> Result<Self, Error> {
        startup::from_store(store, rank, ranks, options).map(Self::new)
    }
}

#[cfg(feature = "mpi")]
impl Communicator {
    /// Joins `MPI_COMM_WORLD`, starting MPI unless the program has. Each run of consecutive ranks
    /// on one machine is a server and shares memory; servers exchange messages.
    ///
    /// # Errors
    /// MPI or the shared memory cannot be set up in time, or MPI sees a job of one rank where a
    /// launcher, such as `torchrun`, has started several.
    pub fn mpi(options: &Options) -> Result<Self, Error> {
        Self::mpi_with_servers(options, |_| 0)
    }

    /// As [`mpi`](Self::mpi), but ranks only exchange data through shared memory if
    /// `server_of(rank)` is equal too. So `|rank| rank / 4` makes one machine act as servers of
    /// four, and with `|rank| rank` all data goes through MPI.
    ///
    /// # Errors
    /// As for [`mpi`](Self::mpi).
    pub fn mpi_with_servers(
        options: &Options,
        server_of: impl FnOnce(u32) -> u32,
    ) -> Result<Self, Error> {
        let connection = crate::network::mpi::Mpi::connect(&mut options.deadline())?;
        if connection.ranks() == 1
            && let Some(variables) = crate::launch::sign_of_several_ranks()?
        {
            return Err(Error::Setup(format!(
                "MPI sees a job of one rank, and {variables} says that there are more: start the job with the \
                 mpirun or srun that belongs to this MPI, or on one host use shared memory"
            )));
        }
        let host = crate::launch::host::Host::this_one();
        let mut world = Self::new(startup::over_network(
            &connection,
            host.id,
            server_of(connection.rank),
            options,
        )?);
        if world.group().spans_hosts() {
            let lifelines = world.exchange_addresses(&host.name)?;
            connection.lifelines.get_or_init(|| lifelines);
            // This attaches the lifelines to the partners in every later agreement.
            world.barrier()?;
        }
        Ok(world)
    }

    fn exchange_addresses(
        &mut self,
        host_name: &str,
    ) -> Result<crate::network::lifelines::Lifelines, Error> {
        use crate::network::lifelines::{Lifelines, own_address};
        let own = own_address(host_name);
        let mut addresses = vec![own; self.ranks() as usize];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut addresses);
        let counts = crate::Partition::even(bytes.len() as u64, self.ranks())?;
        self.all_gather(bytes, counts)?;
        Ok(Lifelines::new(own, &addresses))
    }
}
