//! The one API of all back ends. It checks arguments and leaves the rest to `execute` and `protocol`.

#![allow(
    clippy::missing_errors_doc,
    reason = "the type's documentation covers all calls"
)]

mod bytes;
mod messages;
mod moves;
mod reductions;
mod start;

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use shardwright_det_pipeline::Shape;

use crate::execute::Executor;
use crate::protocol::{Call, Endpoint, Fault, Group};
use crate::{Element, Error, Registered};
pub use bytes::Operation;
pub use messages::Transfer;

/// One rank's handle on a group of ranks.
///
/// All ranks make the same collective calls in the same order, and each call blocks until its
/// result is there; [`into_background`](Self::into_background) lets them overlap other work. Every
/// call takes ordinary slices or [`Registered`] buffers. A collective allocates nothing after the
/// first.
///
/// # Errors
/// Any call fails if its arguments are invalid on some rank, if ranks disagree about it, or if a
/// rank is gone or stalls. [`Error`] says what state each leaves behind.
pub struct Communicator {
    pub(crate) executor: Executor,
    /// Room for lists of counts, kept so that calls need not allocate.
    lists: Vec<u64>,
}

impl Communicator {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self {
            executor: Executor::new(endpoint),
            lists: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn group(&self) -> &Arc<Group> {
        &self.executor.endpoint.group
    }

    /// This rank.
    pub fn rank(&self) -> u32 {
        self.group().roster.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.group().roster.ranks()
    }

    /// Which ranks share a server.
    pub fn shape(&self) -> Shape<'_> {
        self.group().roster.shape()
    }

    /// A communicator for some of the ranks, numbered in the order given. Exactly those ranks call
    /// this, with the same list. Registered buffers serve both communicators.
    ///
    /// It waits for the other members, except on the thread that called [`threads`](Self::threads),
    /// which can thus cut the subgroups of all ranks before it hands them out.
    ///
    #[doc = example!(on 4 ranks)]
    /// let pair = [world.rank() / 2 * 2, world.rank() / 2 * 2 + 1];
    /// let mut value = [world.rank()];
    /// world.subgroup(&pair)?.all_reduce(&mut value, Op::Sum)?;
    /// assert_eq!(value, [pair[0] + pair[1]]);
    #[doc = example!(end)]
    ///
    /// # Errors
    /// Also, a rank is out of range or listed twice, or the caller is not listed.
    pub fn subgroup(&mut self, ranks: &[u32]) -> Result<Self, Error> {
        self.executor.endpoint.subgroup(ranks).map(Self::new)
    }

    /// Makes `calls` with another timeout than that of the [`Options`](crate::Options). With `Duration::MAX` they wait
    /// for ever, as a worker does for its next request; they still end when a rank is gone, or on an interruption.
    ///
    /// It is this rank's alone. A transfer keeps the timeout that it was started with.
    ///
    #[doc = example!(on 2 ranks)]
    /// let mut request = [world.rank() + 7];
    /// world.with_timeout(std::time::Duration::MAX, |world| world.broadcast(&mut request, 0))?;
    /// assert_eq!(request, [7]);
    #[doc = example!(end)]
    pub fn with_timeout<T>(&mut self, timeout: Duration, calls: impl FnOnce(&mut Self) -> T) -> T {
        /// Puts the timeout back, also after a panic.
        struct Restore(Weak<Group>, Duration);
        impl Drop for Restore {
            fn drop(&mut self) {
                if let Some(group) = self.0.upgrade() {
                    group.set_timeout(self.1);
                }
            }
        }
        let _restore = Restore(Arc::downgrade(self.group()), self.group().timeout());
        self.group().set_timeout(timeout);
        calls(self)
    }

    /// A zeroed buffer that the other ranks of the machine can reach, so that a collective on it, or
    /// on part of it, needs no copy in between. That takes effect when all ranks are on one machine
    /// and pass such buffers; for an all-reduce, a part must also start and end on a page boundary
    /// or with the buffer. Only the caller takes part in this call.
    ///
    #[doc = example!(on 2 ranks)]
    /// let mut gradients = world.allocate::<f32>(1 << 20)?;
    /// gradients.fill(1.0);
    /// world.all_reduce(&mut gradients, Op::Sum)?;
    /// assert_eq!(gradients[77], 2.0);
    #[doc = example!(end)]
    ///
    /// # Errors
    /// There is too little memory.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Registered<T>, Error> {
        self.group().check_owner()?;
        self.group().machine().allocate(len)
    }

    /// Returns once every rank has called it.
    ///
    #[doc = example!(on 3 ranks)]
    /// static ARRIVED: std::sync::Mutex<u32> = std::sync::Mutex::new(0);
    /// *ARRIVED.lock().unwrap() += 1;
    /// world.barrier()?;
    /// assert_eq!(*ARRIVED.lock().unwrap(), 3);
    #[doc = example!(end)]
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.group().check_usable()?;
        self.executor.endpoint.agree(Call::BARRIER, &[]).map(drop)
    }

    /// Takes the place of a collective call that this rank cannot make, for a reason that only the
    /// caller knows. The other ranks get [`Error::Refused`] at once, and do not wait for it.
    pub fn refuse(&mut self) {
        self.executor
            .endpoint
            .refuse(Error::Refused { rank: self.rank() });
    }

    /// A handle by which another thread can end this communicator's calls.
    ///
    #[doc = example!(on 2 ranks)]
    /// let interrupter = world.interrupter();
    /// if world.rank() == 0 {
    ///     std::thread::spawn(move || interrupter.interrupt());
    /// }
    /// // Nobody sends, so without the interruption both would wait.
    /// let message = world.start_receive(vec![0u8; 4], 1 - world.rank(), 0).wait();
    /// match world.rank() {
    ///     0 => assert!(matches!(message.unwrap_err().error, Error::Interrupted)),
    ///     _ => assert!(matches!(message.unwrap_err().error, Error::Gone { rank: 0, .. })),
    /// }
    #[doc = example!(end)]
    pub fn interrupter(&self) -> Interrupter {
        Interrupter(Arc::downgrade(self.group()))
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

/// Ends the calls of a communicator from any thread. [`Communicator::interrupter`] makes one.
#[derive(Clone, Debug)]
pub struct Interrupter(Weak<Group>);

impl Interrupter {
    /// Makes the current and all later calls fail with [`Error::Interrupted`]. To the other ranks,
    /// this one is gone.
    pub fn interrupt(&self) {
        if let Some(group) = self.0.upgrade().filter(|group| group.check_owner().is_ok()) {
            group.fail(Fault::interrupted(group.own_world_rank()));
        }
    }
}
