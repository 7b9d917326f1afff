//! A communicator on a thread of its own, so that its calls overlap the caller's computation.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::local::Owner;
use crate::options::POLL_INTERVAL;
use crate::{Communicator, Error, Failed, Interrupter, Options, lock};

type Work = Box<dyn FnOnce(&mut Communicator) + Send>;

/// A communicator whose calls run on a thread of its own, in the order in which they are started.
/// Give each group one, and their collectives run at the same time.
///
/// Dropping it waits for the calls that were started. [`Communicator::into_background`] makes one.
pub struct Background {
    /// Only `None` while it ends.
    worker: Option<(Sender<Work>, JoinHandle<Communicator>)>,
    waiting: Waiting,
}

/// What a thread needs in order to wait for a background call.
#[derive(Clone)]
struct Waiting {
    interrupter: Interrupter,
    options: Options,
    owner: Owner,
}

impl Communicator {
    /// Moves this communicator to a thread of its own.
    ///
    #[doc = example!(on 2 ranks)]
    /// let background = world.into_background()?;
    /// let mut buckets = Vec::new();
    /// for layer in 0..3 {
    ///     // Each layer's gradient is summed while the next one is computed.
    ///     let gradient = vec![layer as f32; 1000];
    ///     buckets.push(background.start(gradient, |world, gradient| world.all_reduce(gradient, Op::Sum)));
    /// }
    /// for (layer, bucket) in buckets.into_iter().enumerate() {
    ///     assert_eq!(bucket.wait()?, [2.0 * layer as f32; 1000]);
    /// }
    #[doc = example!(end)]
    ///
    /// # Errors
    /// The system has no thread to spare.
    pub fn into_background(mut self) -> Result<Background, Error> {
        self.group().check_owner()?;
        let waiting = Waiting {
            interrupter: self.interrupter(),
            options: *self.group().options(),
            owner: Owner::this_process(),
        };
        let (sender, queue) = mpsc::channel::<Work>();
        let work = move || {
            queue.into_iter().for_each(|work| work(&mut self));
            self
        };
        let thread = std::thread::Builder::new()
            .name("shardwright".into())
            .spawn(work);
        let thread = thread.map_err(Error::system("start a thread for collectives"))?;
        Ok(Background {
            worker: Some((sender, thread)),
            waiting,
        })
    }
}

impl Background {
    /// Queues `calls`, and returns at once. They get the communicator and the `buffers`, which the
    /// handle gives back when they are done.
    ///
    /// If they panic, the communicator is interrupted, and waiting resumes the panic.
    pub fn start<B: Send + 'static>(
        &self,
        mut buffers: B,
        calls: impl FnOnce(&mut Communicator, &mut B) -> Result<(), Error> + Send + 'static,
    ) -> Pending<B> {
        let completion = Arc::new(Completion {
            outcome: Mutex::new(None),
            changed: Condvar::new(),
        });
        let mut pending = Pending {
            completion: completion.clone(),
            waiting: self.waiting.clone(),
        };
        let is_forked = self.waiting.owner.is_forked();
        let Some((queue, _)) = self.worker.as_ref().filter(|_| !is_forked) else {
            completion.set(Ok(Err(Failed::new(Error::Forked, buffers))));
            pending.waiting.owner = Owner::this_process();
            return pending;
        };
        let work = move |world: &mut Communicator| {
            let outcome = catch_unwind(AssertUnwindSafe(|| calls(world, &mut buffers)));
            if outcome.is_err() {
                world.interrupter().interrupt();
            }
            completion.set(outcome.map(|result| match result {
                Ok(()) => Ok(buffers),
                Err(error) => Err(Failed::new(error, buffers)),
            }));
        };
        queue
            .send(Box::new(work))
            .expect("a thread that runs until its queue is closed");
        pending
    }

    /// A handle by which any thread can end the current call and all later ones.
    pub fn interrupter(&self) -> Interrupter {
        self.waiting.interrupter.clone()
    }

    /// Waits for the calls that were started, and gives the communicator back.
    ///
    /// # Panics
    /// In a forked child, which does not have the thread.
    pub fn into_inner(mut self) -> Communicator {
        self.end().unwrap_or_else(|| panic!("{}", Error::Forked))
    }

    fn end(&mut self) -> Option<Communicator> {
        let (queue, thread) = self.worker.take()?;
        if self.waiting.owner.is_forked() {
            std::mem::forget((queue, thread));
            return None;
        }
        drop(queue);
        thread.join().ok()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // The calls that are left may wait for ranks that wait for this one.
        if std::thread::panicking() {
            self.waiting.interrupter.interrupt();
        }
        self.end();
    }
}

impl fmt::Debug for Background {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Background").finish_non_exhaustive()
    }
}

/// The result of the calls, or their panic.
type Outcome<B> = std::thread::Result<Result<B, Failed<B>>>;

struct Completion<B> {
    outcome: Mutex<Option<Outcome<B>>>,
    changed: Condvar,
}

impl<B> Completion<B> {
    fn set(&self, outcome: Outcome<B>) {
        *lock(&self.outcome) = Some(outcome);
        self.changed.notify_all();
    }
}

/// Calls that were started in the [`Background`]. They own their buffers, so forgetting or dropping
/// this is safe, and does not stop them.
#[must_use = "only waiting shows whether the calls succeeded"]
pub struct Pending<B> {
    completion: Arc<Completion<B>>,
    waiting: Waiting,
}

impl<B> Pending<B> {
    /// Whether the calls have succeeded or failed, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits so long at most, and returns whether the calls [are done](Self::is_done). Running out of
    /// time does no harm.
    pub fn wait_timeout(&self, at_most: Duration) -> bool {
        if self.waiting.owner.is_forked() {
            return true;
        }
        let mut deadline = self.waiting.options.with_timeout(at_most).deadline();
        loop {
            let Completion { outcome, changed } = &*self.completion;
            let sleep = deadline.remaining().min(POLL_INTERVAL);
            let waited =
                changed.wait_timeout_while(lock(outcome), sleep, |outcome| outcome.is_none());
            if waited.unwrap_or_else(PoisonError::into_inner).0.is_some() {
                return true;
            }
            if deadline.is_interrupted() {
                self.waiting.interrupter.interrupt();
            }
            if deadline.remaining().is_zero() {
                return false;
            }
        }
    }

    /// Waits for the calls, and gives the buffers back.
    ///
    /// # Errors
    /// That of the calls; the buffers come back with it.
    ///
    /// # Panics
    /// If the calls did, and in a forked child of the process that started them.
    pub fn wait(self) -> Result<B, Failed<B>> {
        assert!(!self.waiting.owner.is_forked(), "{}", Error::Forked);
        self.wait_timeout(Duration::MAX);
        let outcome = lock(&self.completion.outcome)
            .take()
            .expect("calls that are done");
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("is_done", &self.is_done())
            .finish()
    }
}
