//! The network over MPI's non-blocking point-to-point calls.
//!
//! A job uses one duplicate of `MPI_COMM_WORLD`, whose errors are returned, and a channel is a tag.
//! The duplicate is never freed: MPI could then give its number to a later one, which would receive
//! the farewell messages that were still on their way.

#[cfg(not(target_os = "linux"))]
compile_error!("the `mpi` feature needs Linux");

use std::ffi::{CStr, c_int};
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;

use mpi::environment::{is_finalized, is_initialized, threading_support};
use mpi::{Threading, ffi};

use super::{Connection, End, Network};
use crate::local::Span;
use crate::options::{Deadline, POLL_INTERVAL};
use crate::{Error, lock};

const HAS_ENDED: &str = "the program has ended MPI";

/// Turns one of MPI's return codes into its own words.
fn check(code: c_int) -> io::Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    // SAFETY: the buffer has room for MPI's longest text, and stays zero-terminated.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut 0) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    Err(io::Error::other(text.to_string_lossy().into_owned()))
}

/// MPI itself. If we started it, it ends with the last communicator.
struct Library {
    /// MPI must end on the thread that started it, so that is a thread of ours, which waits here to
    /// be told whether to.
    main_thread: Option<(Sender<()>, JoinHandle<()>)>,
    threading: Threading,
    has_failed: AtomicBool,
    /// Held during every call, for an MPI that takes only one at a time.
    turn: Mutex<()>,
}

impl Library {
    fn get(deadline: &mut Deadline) -> Result<Arc<Self>, Error> {
        static CURRENT: Mutex<Weak<Library>> = Mutex::new(Weak::new());
        static WAS_STARTED_BY_US: AtomicBool = AtomicBool::new(false);
        let mut current = lock(&CURRENT);
        if let Some(library) = current.upgrade() {
            return Ok(library);
        }
        if is_finalized() || WAS_STARTED_BY_US.load(Relaxed) {
            return Err(Error::Setup(
                "MPI has ended and cannot start again: keep one communicator alive".into(),
            ));
        }
        let mut main_thread = None;
        if !is_initialized() {
            WAS_STARTED_BY_US.store(true, Relaxed);
            main_thread = Some(Self::start(deadline)?);
        }
        let library = Arc::new(Self {
            main_thread,
            threading: threading_support(),
            has_failed: AtomicBool::new(false),
            turn: Mutex::new(()),
        });
        if library.main_thread.is_some() && library.threading < Threading::Serialized {
            // Only our idle helper could call it. Ending it would wait for the other ranks.
            library.never_end();
            return Err(Error::Setup(format!(
                "this MPI gives only the thread level {:?}, so it must be started by the thread that uses it: \
                 call MPI_Init in the program, before making a communicator",
                library.threading
            )));
        }
        *current = Arc::downgrade(&library);
        Ok(library)
    }

    fn start(deadline: &mut Deadline) -> Result<(Sender<()>, JoinHandle<()>), Error> {
        let (report, started) = mpsc::channel();
        let (end, told_to_end) = mpsc::channel();
        let run = move || {
            let no_arguments = std::ptr::null_mut();
            // SAFETY: MPI has not been started, and takes null for the program's arguments.
            let code = unsafe {
                ffi::MPI_Init_thread(
                    no_arguments,
                    std::ptr::null_mut(),
                    ffi::RSMPI_THREAD_MULTIPLE,
                    &mut 0,
                )
            };
            if report.send(code).is_ok() && told_to_end.recv().is_ok() && !is_finalized() {
                // SAFETY: this thread started MPI, and none of our communicators is left.
                unsafe { ffi::MPI_Finalize() };
            }
        };
        let thread = std::thread::Builder::new()
            .name("shardwright-mpi".into())
            .spawn(run);
        let thread = thread.map_err(Error::system("start a thread for MPI"))?;
        loop {
            match started.recv_timeout(POLL_INTERVAL) {
                Ok(code) => break check(code).map_err(Error::system("start MPI"))?,
                Err(RecvTimeoutError::Timeout) if !deadline.has_passed()? => {}
                Err(_) => return Err(late(deadline)),
            }
        }
        Ok((end, thread))
    }

    /// Ending MPI waits for all ranks, so it is left running after a failure.
    fn never_end(self: &Arc<Self>) {
        if !self.has_failed.swap(true, Relaxed) {
            std::mem::forget(self.clone());
        }
    }

    fn check_thread(&self) -> Result<(), &'static str> {
        if matches!(self.threading, Threading::Serialized | Threading::Multiple) {
            return Ok(());
        }
        if is_finalized() {
            return Err(HAS_ENDED);
        }
        let mut is_main = 0;
        // SAFETY: MPI has been started, and any thread may ask this.
        unsafe { ffi::MPI_Is_thread_main(&raw mut is_main) };
        if is_main == 0 {
            return Err(
                "MPI was started without support for threads, and this is not its main thread",
            );
        }
        Ok(())
    }

    /// The right to call MPI.
    fn enter(&self) -> io::Result<MutexGuard<'_, ()>> {
        if self.main_thread.is_none() && is_finalized() {
            return Err(io::Error::other(HAS_ENDED));
        }
        self.check_thread().map_err(io::Error::other)?;
        Ok(lock(&self.turn))
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if let Some((end, thread)) = self.main_thread.take()
            && end.send(()).is_ok()
        {
            // There is nobody left to tell if it panicked.
            let _ = thread.join();
        }
    }
}

/// MPI's start-up does not say whom it waits for.
fn late(deadline: &Deadline) -> Error {
    Error::Setup(format!(
        "some rank did not start MPI within {:?}",
        deadline.timeout()
    ))
}

pub struct Mpi {
    library: Arc<Library>,
    world: ffi::MPI_Comm,
    channels: u64,
    requests: Mutex<Requests>,
}

/// A ticket is a place in `slots`.
struct Requests {
    slots: Vec<ffi::MPI_Request>,
    free: Vec<usize>,
}

// SAFETY: MPI's handles are valid on any thread, and `Library::enter` refuses a thread that the
// level of thread support does not allow.
unsafe impl Send for Mpi {}
// SAFETY: `Library::enter` lets one thread at a time call MPI.
unsafe impl Sync for Mpi {}

impl Mpi {
    /// Joins `MPI_COMM_WORLD`, starting MPI unless the program has.
    pub fn connect(deadline: &mut Deadline) -> Result<Arc<Connection>, Error> {
        let library = Library::get(deadline)?;
        let joined = Self::duplicate_world(&library, deadline).and_then(|world| {
            Self::describe(library.clone(), world)
                .map_err(Error::system("set up MPI's communicator"))
        });
        joined.inspect_err(|_| library.never_end())
    }

    fn duplicate_world(library: &Library, deadline: &mut Deadline) -> Result<ffi::MPI_Comm, Error> {
        let failed = |cause| Error::System {
            doing: "duplicate MPI_COMM_WORLD",
            cause,
        };
        // SAFETY: the null handles are constants that MPI's shim defines.
        let (no_communicator, mut request) =
            unsafe { (ffi::RSMPI_COMM_NULL, ffi::RSMPI_REQUEST_NULL) };
        // MPI may write the handle after we have given up, so its place is leaked.
        let world = Box::into_raw(Box::new(no_communicator));
        let turn = library.enter().map_err(failed)?;
        // SAFETY: MPI is running, and both pointers are valid.
        check(unsafe { ffi::MPI_Comm_idup(ffi::RSMPI_COMM_WORLD, world, &raw mut request) })
            .map_err(failed)?;
        drop(turn);
        while !test(library, &mut request).map_err(failed)? {
            if deadline.has_passed()? {
                return Err(late(deadline));
            }
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        // SAFETY: the request is complete, so MPI is done with the box.
        Ok(*unsafe { Box::from_raw(world) })
    }

    fn describe(library: Arc<Library>, world: ffi::MPI_Comm) -> io::Result<Arc<Connection>> {
        let (mut rank, mut ranks) = (0, 0);
        let mut has_limit = 0;
        let mut limit: *const c_int = std::ptr::null();
        let turn = library.enter()?;
        // SAFETY: the communicator is live, and each pointer is to a variable of the right type. The
        // value of this attribute is a pointer to an integer that lasts as long as MPI.
        let highest_tag = unsafe {
            check(ffi::MPI_Comm_set_errhandler(
                world,
                ffi::RSMPI_ERRORS_RETURN,
            ))?;
            check(ffi::MPI_Comm_rank(world, &raw mut rank))?;
            check(ffi::MPI_Comm_size(world, &raw mut ranks))?;
            let (key, value) = (ffi::MPI_TAG_UB as c_int, (&raw mut limit).cast());
            check(ffi::MPI_Comm_get_attr(
                ffi::RSMPI_COMM_WORLD,
                key,
                value,
                &raw mut has_limit,
            ))?;
            // The standard promises at least this many.
            if has_limit == 0 { 32_767 } else { *limit }
        };
        drop(turn);
        // A stage has at most 64 messages each way, unless it has one for every rank.
        let most_requests = 256 + 2 * ranks as usize;
        let requests = Requests {
            slots: Vec::with_capacity(most_requests),
            free: Vec::with_capacity(most_requests),
        };
        let network = Self {
            library,
            world,
            channels: highest_tag as u64 + 1,
            requests: Mutex::new(requests),
        };
        let (rank, ranks) = (rank as u32, ranks as u32);
        Ok(Connection::new(Box::new(network), rank, ranks))
    }
}

/// Whether a request is complete, in which case MPI has freed it.
fn test(library: &Library, request: &mut ffi::MPI_Request) -> io::Result<bool> {
    let _turn = library.enter()?;
    let mut is_complete = 0;
    // SAFETY: the request is live or null, and the status may be ignored.
    check(unsafe { ffi::MPI_Test(request, &raw mut is_complete, ffi::RSMPI_STATUS_IGNORE) })?;
    Ok(is_complete != 0)
}

impl Network for Mpi {
    unsafe fn post(&self, end: End, channel: u64, bytes: Span) -> io::Result<usize> {
        let len = c_int::try_from(bytes.len()).map_err(io::Error::other)?;
        let tag = c_int::try_from(channel).map_err(io::Error::other)?;
        let mut requests = lock(&self.requests);
        let _turn = self.library.enter()?;
        // SAFETY: the communicator is live, and our caller keeps the bytes until the request ends.
        let request = unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let byte = ffi::RSMPI_UINT8_T;
            let peer = match end {
                End::SendTo(peer) | End::ReceiveFrom(peer) => peer as c_int,
                End::ReceiveFromAny => ffi::RSMPI_ANY_SOURCE,
            };
            let world = self.world;
            let out = &raw mut request;
            check(if let End::SendTo(_) = end {
                ffi::MPI_Isend(bytes.as_ptr().cast(), len, byte, peer, tag, world, out)
            } else {
                ffi::MPI_Irecv(bytes.as_mut_ptr().cast(), len, byte, peer, tag, world, out)
            })?;
            request
        };
        let ticket = requests.free.pop().unwrap_or(requests.slots.len());
        match requests.slots.get_mut(ticket) {
            Some(slot) => *slot = request,
            None => requests.slots.push(request),
        }
        Ok(ticket)
    }

    fn poll(&self, ticket: usize) -> io::Result<bool> {
        let mut requests = lock(&self.requests);
        let is_complete = test(&self.library, &mut requests.slots[ticket])?;
        if is_complete {
            requests.free.push(ticket);
        }
        Ok(is_complete)
    }

    fn abandon(&self, ticket: usize) -> bool {
        let cancel = || {
            let mut requests = lock(&self.requests);
            let _turn = self.library.enter()?;
            let request = &mut requests.slots[ticket];
            // SAFETY: a request that is not null is live. MPI nulls one that ended with an error.
            unsafe {
                if *request == ffi::RSMPI_REQUEST_NULL {
                    Ok(())
                } else {
                    check(ffi::MPI_Cancel(request))
                }
            }
        };
        // A transfer that has begun cannot be cancelled, and then stays incomplete.
        cancel().and_then(|()| self.poll(ticket)).unwrap_or(false)
    }

    fn channels(&self) -> u64 {
        self.channels
    }

    fn note_failure(&self) {
        self.library.never_end();
    }

    fn check_thread(&self) -> Result<(), &'static str> {
        self.library.check_thread()
    }

    fn allows_background_thread(&self) -> bool {
        matches!(self.library.threading, Threading::Multiple)
    }
}
