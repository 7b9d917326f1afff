//! The one API of all back ends. It checks arguments and leaves the rest to the transport.

use std::fmt;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwright_det_pipeline::{Collective, Partition, Shape};

use crate::transport::{Endpoint, Request};
use crate::{Accumulator, Call, Element, Error, Options, Reduce, Registered};

/// One rank's handle on a group of ranks.
///
/// All ranks make the same collective calls in the same order, and each call blocks until its
/// result is there. Every call takes ordinary slices or [`Registered`] buffers, and allocates
/// nothing after the first.
///
/// # Errors
/// Any call fails if its arguments are invalid on some rank, if ranks disagree about it, or if a
/// rank is gone or stalls. [`Error`] says what state each leaves behind.
pub struct Communicator(pub(crate) Endpoint);

#[allow(
    clippy::missing_errors_doc,
    reason = "the type's documentation covers all calls"
)]
impl Communicator {
    /// One communicator for each rank of `shape`, to be moved to a thread each.
    ///
    /// # Errors
    /// There are more than 4,096 ranks, or their scratch does not fit in memory.
    pub fn threads(shape: Shape<'_>, options: &Options) -> Result<Vec<Self>, Error> {
        Ok(Endpoint::threads(shape, options)?
            .into_iter()
            .map(Self)
            .collect())
    }

    /// Joins the other processes of this user, on this machine, that give the same `job` name.
    /// Nothing of the job appears in a file system, and nothing outlives it.
    ///
    /// # Errors
    /// A rank does not arrive in time, dies, comes twice or has other settings; the name is in use;
    /// there is too little memory; or the system is not Linux.
    pub fn shared_memory(
        job: &str,
        rank: u32,
        shape: Shape<'_>,
        options: &Options,
    ) -> Result<Self, Error> {
        Endpoint::shared_memory(job, rank, shape, options).map(Self)
    }

    /// As [`shared_memory`](Self::shared_memory), with the rank, size and name that
    /// [`Launch::from_env`](crate::Launch::from_env) finds. With no launcher, this is a job of one.
    ///
    /// # Errors
    /// Also, the variables are invalid, name no job, or describe one on several machines.
    pub fn from_launcher(options: &Options) -> Result<Self, Error> {
        let Some(launch) = crate::Launch::from_env()?.filter(|launch| launch.ranks > 1) else {
            return Ok(Self::threads(Shape::new(1, 1)?, options)?.remove(0));
        };
        let ranks = launch.ranks;
        if let Some(here) = launch.local_ranks.filter(|&here| here != ranks) {
            return Err(Error::Setup(format!(
                "{here} of the job's {ranks} ranks are on this machine: use the MPI back end to reach the others"
            )));
        }
        let unnamed = || {
            Error::Setup(
                "the launcher does not identify its job: set SHARDWRIGHT_JOB to a name of your own"
                    .into(),
            )
        };
        Self::shared_memory(
            &launch.job.ok_or_else(unnamed)?,
            launch.rank,
            Shape::new(1, ranks)?,
            options,
        )
    }

    /// Joins `MPI_COMM_WORLD`, starting MPI unless the program has. Each run of consecutive ranks
    /// on one machine is a server and shares memory; servers exchange messages.
    ///
    /// # Errors
    /// MPI or the shared memory cannot be set up.
    #[cfg(feature = "mpi")]
    pub fn mpi(options: &Options) -> Result<Self, Error> {
        Self::mpi_with_servers(options, |_| 0)
    }

    /// As [`mpi`](Self::mpi), but ranks only share memory if `server_of(rank)` is equal too. So
    /// `|rank| rank / 4` makes one machine act as servers of four, and `|rank| rank` turns shared
    /// memory off.
    ///
    /// # Errors
    /// As for [`mpi`](Self::mpi).
    #[cfg(feature = "mpi")]
    pub fn mpi_with_servers(
        options: &Options,
        server_of: impl FnOnce(u32) -> u32,
    ) -> Result<Self, Error> {
        Endpoint::mpi(options, server_of).map(Self)
    }

    /// A communicator for some of the ranks, numbered in the order given. Exactly those ranks call
    /// this, with the same list. Registered buffers serve both communicators.
    ///
    /// # Errors
    /// Also, a rank is out of range or listed twice, or the caller is not listed.
    pub fn subgroup(&mut self, ranks: &[u32]) -> Result<Self, Error> {
        self.0.subgroup(ranks).map(Self)
    }

    /// This rank.
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.shape().ranks()
    }

    /// Which ranks share a server.
    pub fn shape(&self) -> Shape<'_> {
        self.0.servers.shape()
    }

    /// A zeroed buffer that the other ranks of the machine can reach, so that a collective on it,
    /// or on part of it, copies nothing. That takes effect when all ranks pass such buffers. Only
    /// the caller takes part in this call.
    ///
    /// # Errors
    /// There is too little memory.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Registered<T>, Error> {
        self.0.allocate(len)
    }

    /// An accumulator for this rank's run of `leaves`, each of `len` elements. Use
    /// [`Partition::even`] unless some ranks are faster.
    ///
    /// # Errors
    /// There is no leaf, the type has no such reduction, or there is too little memory.
    pub fn accumulator<T: Element>(
        &self,
        leaves: Partition<'_>,
        len: usize,
        how: impl Into<Reduce>,
    ) -> Result<Accumulator<T>, Error> {
        Accumulator::new(leaves, self.rank(), len, how.into(), self.0.options.simd)
    }

    /// Replaces `buffer` by its reduction over all ranks.
    #[inline]
    pub fn all_reduce<T: Element>(
        &mut self,
        buffer: &mut [T],
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        self.0
            .all_reduce(T::DTYPE, how.into(), None, cast_slice_mut(buffer))
    }

    /// Writes the reduction of every rank's `input` to `output`.
    #[inline]
    pub fn all_reduce_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        self.0.all_reduce(
            T::DTYPE,
            how.into(),
            Some(cast_slice(input)),
            cast_slice_mut(output),
        )
    }

    /// Writes the reduction of the leaves of all ranks to `output`, and clears the accumulator.
    pub fn all_reduce_leaves<T: Element>(
        &mut self,
        leaves: &mut Accumulator<T>,
        output: &mut [T],
    ) -> Result<(), Error> {
        self.reduce_leaves(leaves, None, output)
    }

    /// Reduces this rank's run of `counts` in `buffer`, and leaves the rest as it is.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        buffer: &mut [T],
        counts: Partition<'_>,
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        self.0.run(
            Request::reducing(T::DTYPE, buffer.len(), Some(counts), how.into()),
            None,
            cast_slice_mut(buffer),
        )
    }

    /// Writes this rank's run of `counts`, of the reduction of every rank's `input`, to `output`.
    pub fn reduce_scatter_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: Partition<'_>,
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        let request = Request::reducing(T::DTYPE, input.len(), Some(counts), how.into());
        self.0
            .run(request, Some(cast_slice(input)), cast_slice_mut(output))
    }

    /// Writes this rank's run of `counts`, of the reduction of the leaves of all ranks, to
    /// `output`, and clears the accumulator.
    pub fn reduce_scatter_leaves<T: Element>(
        &mut self,
        leaves: &mut Accumulator<T>,
        output: &mut [T],
        counts: Partition<'_>,
    ) -> Result<(), Error> {
        self.reduce_leaves(leaves, Some(counts), output)
    }

    fn reduce_leaves<T: Element>(
        &mut self,
        leaves: &mut Accumulator<T>,
        counts: Option<Partition<'_>>,
        output: &mut [T],
    ) -> Result<(), Error> {
        let request =
            Request::reducing(T::DTYPE, leaves.elements, counts, leaves.how).and_then(|request| {
                let deal = leaves.deal()?;
                if deal.range(self.rank()) != leaves.leaves() {
                    return Err(Error::Setup(
                        "the accumulator was made for another rank".into(),
                    ));
                }
                leaves.partial_sums()?;
                Ok(Request {
                    leaves: Some(deal),
                    ..request
                })
            });
        self.0.run(
            request,
            Some(leaves.partial_sums().unwrap_or_default()),
            cast_slice_mut(output),
        )?;
        leaves.clear();
        Ok(())
    }

    /// Fills `buffer` with every rank's run of `counts`; this rank's is there already.
    pub fn all_gather<T: Element>(
        &mut self,
        buffer: &mut [T],
        counts: Partition<'_>,
    ) -> Result<(), Error> {
        self.0.run(
            Ok(Request::moving(
                Collective::AllGather,
                T::DTYPE,
                buffer.len(),
                Some(counts),
            )),
            None,
            cast_slice_mut(buffer),
        )
    }

    /// Joins every rank's `input`, of the length that `counts` gives it, in `output`.
    pub fn all_gather_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: Partition<'_>,
    ) -> Result<(), Error> {
        let request = Request::moving(Collective::AllGather, T::DTYPE, output.len(), Some(counts));
        self.0
            .run(Ok(request), Some(cast_slice(input)), cast_slice_mut(output))
    }

    /// Replaces `buffer` by that of `root`.
    pub fn broadcast<T: Element>(&mut self, buffer: &mut [T], root: u32) -> Result<(), Error> {
        self.0.run(
            Ok(Request::moving(
                Collective::Broadcast { root },
                T::DTYPE,
                buffer.len(),
                None,
            )),
            None,
            cast_slice_mut(buffer),
        )
    }

    /// Writes the `input` of `root` to `output`. The inputs of other ranks are ignored.
    pub fn broadcast_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: u32,
    ) -> Result<(), Error> {
        let request = Request::moving(Collective::Broadcast { root }, T::DTYPE, output.len(), None);
        let input = if root == self.rank() {
            cast_slice(input)
        } else {
            &[][..]
        };
        self.0.run(Ok(request), Some(input), cast_slice_mut(output))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.0.barrier()
    }

    /// Sends `data` to another rank, and returns once that has asked for it. Two ranks that both
    /// send first would wait for each other: use [`send_receive`](Self::send_receive).
    pub fn send<T: Element>(&mut self, data: &[T], to: u32) -> Result<(), Error> {
        self.0.transfer(
            Some((to, Call::message(T::DTYPE, data.len()), cast_slice(data))),
            None,
        )
    }

    /// Fills `buffer` with the next message from another rank, which must have its type and length.
    pub fn receive<T: Element>(&mut self, buffer: &mut [T], from: u32) -> Result<(), Error> {
        self.0.transfer(
            None,
            Some((
                from,
                Call::message(T::DTYPE, buffer.len()),
                cast_slice_mut(buffer),
            )),
        )
    }

    /// Sends and receives at once, as in a ring or a swap. If one of the two is a mismatch, the
    /// other still takes place.
    pub fn send_receive<T: Element>(
        &mut self,
        data: &[T],
        to: u32,
        buffer: &mut [T],
        from: u32,
    ) -> Result<(), Error> {
        let send = (to, Call::message(T::DTYPE, data.len()), cast_slice(data));
        self.0.transfer(
            Some(send),
            Some((
                from,
                Call::message(T::DTYPE, buffer.len()),
                cast_slice_mut(buffer),
            )),
        )
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("ranks", &self.ranks())
            .finish_non_exhaustive()
    }
}
