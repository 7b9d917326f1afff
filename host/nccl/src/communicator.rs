//! Owning or borrowing a communicator, waiting for it, and ending it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result as driver};
use shardwright_det_pipeline::Shape;

use crate::kernel::Kernel;
use crate::library::{Config, Handle, Nccl, call};
use crate::{Error, lock};

/// How long a communicator that is dropped waits for the others to drop theirs, once its own work has run.
const FAREWELL: Duration = Duration::from_secs(10);

/// What the ranks of a new communicator find each other by. One rank makes it, and passes its bytes to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

impl UniqueId {
    /// A new one. This process must live until all ranks have joined.
    ///
    /// # Errors
    /// NCCL cannot be loaded, or finds no network.
    pub fn new() -> Result<Self, Error> {
        let nccl = Nccl::get()?;
        let mut id = Self([0; 128]);
        // SAFETY: it writes 128 bytes.
        unsafe { call!(nccl, ncclGetUniqueId(&mut id)) }?;
        Ok(id)
    }
}

/// One rank's handle on a group of devices. It may be shared between threads.
///
/// All ranks make the same calls in the same order, each from a thread of its own. Calls only queue work on the
/// caller's stream. Dropping it waits for that work, under the timeout.
pub struct Communicator {
    pub(crate) nccl: &'static Nccl,
    pub(crate) context: Arc<CudaContext>,
    pub(crate) kernel: Kernel,
    pub(crate) rank: u32,
    /// For each rank, a number that stands for its machine.
    pub(crate) hosts: Vec<u64>,
    server_ends: Vec<u64>,
    pub(crate) timeout: Duration,
    is_borrowed: bool,
    is_aborted: AtomicBool,
    link: Mutex<Link>,
}

/// What only one thread at a time may use.
pub(crate) struct Link {
    /// Null for a lone rank, and after an abort.
    pub handle: Handle,
    /// Follows the work that was queued last.
    last_work: CudaEvent,
    /// Stands in for a stream that only one thread can name. Null until it is needed.
    spare_stream: CUstream,
}

// SAFETY: NCCL and the driver let any thread use these handles, as long as only one does at a time.
unsafe impl Send for Link {}

impl Communicator {
    /// Joins the communicator of `id`, on the device of `context`. The `timeout` holds for this, and for every later
    /// wait that is given none.
    ///
    /// # Errors
    /// There is no such rank, a library is missing, or another rank does not come in time.
    pub fn join(
        context: &Arc<CudaContext>,
        id: UniqueId,
        rank: u32,
        ranks: u32,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let Some(count) = c_int::try_from(ranks).ok().filter(|_| rank < ranks) else {
            return Err(Error::Invalid(format!(
                "there is no rank {rank} among {ranks}"
            )));
        };
        let mut world = Self::unlinked(context, timeout)?;
        world.with_link(|link| {
            let (config, rank) = (&mut Config::non_blocking(), rank as c_int);
            // SAFETY: before it returns, it reads the configuration and writes one handle.
            unsafe {
                call!(
                    world.nccl,
                    ncclCommInitRankConfig(&mut link.handle, count, id, rank, config)
                )
            }?;
            world.settle(link, "ncclCommInitRankConfig", timeout)
        })?;
        world.find_servers(rank, ranks)?;
        Ok(world)
    }

    /// Works on a framework's own `ncclComm_t`, which it never destroys or aborts. All its ranks call this.
    ///
    /// If that communicator is a blocking one, NCCL's calls have no timeout while they make a connection.
    ///
    /// # Safety
    /// It is a live communicator of the device of `context`, from the NCCL that this process finds by name. It outlives
    /// this, and nothing else uses it during a call of this. After any error but [`Error::Job`] and [`Error::Invalid`],
    /// its owner aborts it before freeing a buffer that it was given.
    ///
    /// # Errors
    /// A library is missing, or another rank does not come in time.
    pub unsafe fn borrow_raw(
        context: &Arc<CudaContext>,
        communicator: *mut c_void,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let mut world = Self::unlinked(context, timeout)?;
        world.is_borrowed = true;
        lock(&world.link).handle = communicator;
        let (mut rank, mut ranks) = (0, 0);
        // SAFETY: the caller says that it is live, and each call writes one number.
        unsafe {
            call!(world.nccl, ncclCommUserRank(communicator, &mut rank))?;
            call!(world.nccl, ncclCommCount(communicator, &mut ranks))?;
        }
        world.find_servers(rank as u32, ranks as u32)?;
        Ok(world)
    }

    /// A communicator of one rank, which needs none of NCCL's.
    pub(crate) fn unlinked(context: &Arc<CudaContext>, timeout: Duration) -> Result<Self, Error> {
        Ok(Self {
            nccl: Nccl::get()?,
            context: context.clone(),
            kernel: Kernel::of(context)?,
            rank: 0,
            hosts: vec![0],
            server_ends: vec![1],
            timeout,
            is_borrowed: false,
            is_aborted: AtomicBool::new(false),
            link: Mutex::new(Link {
                handle: null_mut(),
                last_work: context.new_event(None)?,
                spare_stream: null_mut(),
            }),
        })
    }

    /// Each run of ranks on one machine is a server.
    pub(crate) fn set_place(&mut self, rank: u32, hosts: Vec<u64>) {
        let servers = hosts.chunk_by(|a, b| a == b);
        let ends = servers.scan(0, |end, server| {
            *end += server.len() as u64;
            Some(*end)
        });
        self.server_ends = ends.collect();
        self.rank = rank;
        self.hosts = hosts;
    }

    /// This rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.hosts.len() as u32
    }

    /// Which ranks share a machine. It decides the routes of a job, and in the canonical order never its bits.
    #[allow(clippy::missing_panics_doc, reason = "every server has a rank")]
    pub fn shape(&self) -> Shape<'_> {
        Shape::from_ends(&self.server_ends).expect("the ends of a shape")
    }

    /// Waits until `stream` has run all that is queued on it, or else aborts. `None` is the communicator's own timeout,
    /// and `Duration::MAX` waits for ever.
    ///
    /// Wait here before you read a result: a plain synchronisation has no timeout, and does not tell of an abort.
    ///
    /// # Errors
    /// The time ran out, NCCL or the device reported a failure, or the communicator was aborted.
    pub fn wait(&self, stream: &CudaStream, timeout: Option<Duration>) -> Result<(), Error> {
        self.check_context(stream.context(), "stream")?;
        let waited = self.poll(timeout.unwrap_or(self.timeout), || {
            self.context.bind_to_thread()?;
            // SAFETY: the stream is live, as it is borrowed.
            let status = unsafe { sys::cuStreamQuery(stream.cu_stream()) };
            let is_done = status != CUresult::CUDA_ERROR_NOT_READY;
            // Work that failed also leaves the stream, so this comes second. A thread that is queuing looks for itself.
            match self.link.try_lock() {
                Ok(link) => self.is_settled(&link, "a queued transfer")?,
                Err(_) if is_done => self.is_settled(&lock(&self.link), "a queued transfer")?,
                Err(_) => false,
            };
            Ok(is_done && status.result().map(|()| true)?)
        });
        waited.inspect_err(|_| self.abort())
    }

    /// Ends the queued work, and makes the current and all later calls fail with [`Error::Aborted`]. Any thread may
    /// call it. The other ranks then fail or time out. A borrowed communicator's work is left to its owner.
    pub fn abort(&self) {
        // A thread that holds the link sees this, and lets go.
        self.is_aborted.store(true, SeqCst);
        if !self.is_borrowed {
            let mut link = lock(&self.link);
            let handle = std::mem::replace(&mut link.handle, null_mut());
            if !handle.is_null() {
                // SAFETY: the handle is ours, no other thread is in a call of it, and nothing has it any longer.
                unsafe { (self.nccl.ncclCommAbort)(handle) };
            }
        }
    }

    /// Frees our own device memory, unless the work of a borrowed communicator may yet reach it.
    pub(crate) fn release_after_failure<T>(&self, memory: T) {
        if self.is_borrowed && self.is_aborted.load(SeqCst) {
            std::mem::forget(memory);
        }
    }

    pub(crate) fn check_context(&self, other: &Arc<CudaContext>, what: &str) -> Result<(), Error> {
        if other.cu_ctx() == self.context.cu_ctx() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "the {what} belongs to a context of device {}, and not to the communicator's, of device {}",
            other.ordinal(),
            self.context.ordinal()
        )))
    }

    fn check_alive(&self) -> Result<(), Error> {
        match self.is_aborted.load(SeqCst) {
            true => Err(Error::Aborted),
            false => Ok(()),
        }
    }

    /// Lets `work` call NCCL, with the context current. The other ranks cannot follow a failure, so that aborts.
    pub(crate) fn with_link<T>(
        &self,
        work: impl FnOnce(&mut Link) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut link = lock(&self.link);
        let outcome = self.check_alive().and_then(|()| {
            self.context.bind_to_thread()?;
            work(&mut link)
        });
        self.is_aborted.fetch_or(outcome.is_err(), SeqCst);
        drop(link);
        outcome.inspect_err(|_| self.abort())
    }

    /// As [`with_link`](Self::with_link), for `work` that queues on the stream that it is given, in place of `stream`.
    pub(crate) fn enqueue(
        &self,
        stream: &CudaStream,
        work: impl FnOnce(&Link, CUstream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        /// `CU_STREAM_PER_THREAD`. NCCL may launch from a thread of its own, where that names another stream.
        const PER_THREAD: usize = 2;
        self.check_context(stream.context(), "stream")?;
        self.with_link(|link| {
            let callers = stream.cu_stream();
            if callers.addr() != PER_THREAD {
                work(link, callers)?;
                return Ok(link.last_work.record(stream)?);
            }
            if link.spare_stream.is_null() {
                link.spare_stream =
                    driver::stream::create(driver::stream::StreamKind::NonBlocking)?;
            }
            let event = link.last_work.cu_event();
            // SAFETY: the event and both streams are live, and belong to the current context.
            let hand_over = |from, to| unsafe {
                driver::event::record(event, from)?;
                driver::stream::wait_event(
                    to,
                    event,
                    sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
                )
            };
            hand_over(callers, link.spare_stream)?;
            work(link, link.spare_stream)?;
            Ok(hand_over(link.spare_stream, callers)?)
        })
    }

    /// Waits until NCCL has done what `function` began. Only then is that work on its stream.
    pub(crate) fn settle(
        &self,
        link: &Link,
        function: &'static str,
        timeout: Duration,
    ) -> Result<(), Error> {
        self.poll(timeout, || self.is_settled(link, function))
    }

    fn is_settled(&self, link: &Link, function: &'static str) -> Result<bool, Error> {
        let mut status = 0;
        if !link.handle.is_null() {
            // SAFETY: the handle is live, and it writes one status.
            unsafe { call!(self.nccl, ncclCommGetAsyncError(link.handle, &mut status)) }?;
        }
        self.nccl.check(function, status)
    }

    pub(crate) fn poll(
        &self,
        timeout: Duration,
        mut is_done: impl FnMut() -> Result<bool, Error>,
    ) -> Result<(), Error> {
        const BUSY: Duration = Duration::from_millis(2);
        let start = Instant::now();
        loop {
            let is_done = is_done()?;
            // An abort also ends the work, so this comes second.
            self.check_alive()?;
            match start.elapsed() {
                _ if is_done => return Ok(()),
                waited if waited >= timeout => return Err(Error::Timeout { timeout }),
                waited if waited < BUSY => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 128).min(Duration::from_millis(1))),
            }
        }
    }

    fn close(&self, link: &mut Link) -> Result<(), Error> {
        self.poll(self.timeout, || {
            self.is_settled(link, "a queued transfer")?;
            Ok(link.last_work.try_is_complete()?)
        })?;
        // SAFETY: the handle is ours and live, and is given no more work.
        unsafe { call!(self.nccl, ncclCommFinalize(link.handle)) }?;
        self.settle(link, "ncclCommFinalize", self.timeout.min(FAREWELL))?;
        let handle = std::mem::replace(&mut link.handle, null_mut());
        // SAFETY: it is finalised, and nothing has it any longer.
        unsafe { call!(self.nccl, ncclCommDestroy(handle)) }.map(drop)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort();
        } else if !self.is_borrowed && !lock(&self.link).handle.is_null() {
            // A failure has aborted it, which frees as much.
            let _ = self.with_link(|link| self.close(link));
        }
        let spare = lock(&self.link).spare_stream;
        if !spare.is_null() && self.context.bind_to_thread().is_ok() {
            // SAFETY: the stream is ours, and the driver keeps it until its work has run.
            let _ = unsafe { driver::stream::destroy(spare) };
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("ranks", &self.ranks())
            .finish_non_exhaustive()
    }
}
