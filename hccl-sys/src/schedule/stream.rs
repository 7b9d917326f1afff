//! Queues of work, and what they keep alive.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::ptr::null_mut;
use std::rc::{Rc, Weak};

use super::error::release;

use super::{Device, Error};
use crate::{ACL_EVENT_SYNC, aclrtEvent, aclrtStream};

/// The place of the event that marks where helpers fork from the caller's stream.
const FORK_EVENT: usize = 0;

/// A queue of work on a device.
///
/// It keeps the buffers and communicators of that work alive until [`synchronize`](Self::synchronize). Dropping it
/// waits for the work, or abandons it if the stream has failed. A schedule forks helper streams from it and joins them
/// again.
pub struct Stream(pub(super) Rc<Queue>);

/// Another stream, and whether it has failed, which is still known once it is gone.
struct Source {
    queue: Weak<Queue>,
    has_failed: Rc<Cell<bool>>,
}

pub(super) struct Queue {
    /// The caller's stream, then the helpers.
    lanes: RefCell<Vec<aclrtStream>>,
    /// One for forking, then one for each lane. A wait binds to the latest record, so they are reused.
    events: RefCell<Vec<aclrtEvent>>,
    held: RefCell<HashMap<*const Users, Rc<dyn Resource>>>,
    /// The streams whose results this one has read since it was last synchronised.
    sources: RefCell<Vec<Source>>,
    has_failed: Rc<Cell<bool>>,
    /// Whether it has queued anything since then by which a peer writes to this device.
    awaits_peers: Cell<bool>,
    /// Whether lane 0 belongs to the caller.
    is_borrowed: bool,
    pub device: Device,
}

impl Device {
    /// A new stream.
    ///
    /// # Errors
    /// If the device has no stream or event left.
    pub fn stream(&self) -> Result<Stream, Error> {
        self.new_stream(None)
    }

    /// Wraps a stream that something else owns, such as a framework's current one. It is never
    /// destroyed here, so if its work fails, the memory of that work is never freed.
    ///
    /// # Errors
    /// If the device has no event left.
    ///
    /// # Safety
    /// `stream` is one of this device, and stays valid until the result is dropped.
    pub unsafe fn borrow_stream(&self, stream: aclrtStream) -> Result<Stream, Error> {
        self.new_stream(Some(stream))
    }

    fn new_stream(&self, borrowed: Option<aclrtStream>) -> Result<Stream, Error> {
        let queue = Queue {
            lanes: RefCell::new(borrowed.into_iter().collect()),
            events: RefCell::default(),
            held: RefCell::default(),
            sources: RefCell::default(),
            has_failed: Rc::default(),
            awaits_peers: Cell::new(false),
            is_borrowed: borrowed.is_some(),
            device: self.clone(),
        };
        queue.grow(1)?;
        Ok(Stream(Rc::new(queue)))
    }
}

impl Stream {
    /// Waits until all queued work has run, for at most the device's timeout.
    ///
    /// # Errors
    /// If the work fails or times out. The stream then takes no more.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.0.synchronize()
    }

    /// The C handle, to queue your own kernels before or after a collective.
    pub fn as_raw(&self) -> aclrtStream {
        self.0.lane(0)
    }

    /// Takes over `resources`, then lets `work` queue on them. If that fails, so has the stream.
    pub(super) fn enqueue(
        &self,
        resources: impl IntoIterator<Item = Rc<dyn Resource>>,
        work: impl FnOnce(&Queue) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.0.guard(|| {
            for resource in resources {
                let users = resource.users();
                for other in users.queues()? {
                    if !Rc::ptr_eq(&other, &self.0) {
                        self.0.take_over_from(&other)?;
                    }
                }
                users.add(&self.0);
                self.0.held.borrow_mut().insert(users, resource.clone());
            }
            work(&self.0)
        })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.as_raw()).finish()
    }
}

impl Queue {
    /// The stream counts as failed while `work` runs, so that a panic in it leaves the stream so too.
    fn guard(&self, work: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        if self.has_failed.replace(true) {
            return Err(Error::StreamFailed);
        }
        work().inspect(|()| self.has_failed.set(false))
    }

    /// Holds this stream back until all that is now queued on `other` has run.
    fn take_over_from(&self, other: &Rc<Self>) -> Result<(), Error> {
        other.guard(|| other.mark_fork())?;
        self.wait(0, other.events.borrow()[FORK_EVENT])?;
        let mut sources = self.sources.borrow_mut();
        let is_other = |source: &Source| Rc::ptr_eq(&source.has_failed, &other.has_failed);
        if !sources.iter().any(is_other) {
            sources.push(Source {
                queue: Rc::downgrade(other),
                has_failed: other.has_failed.clone(),
            });
        }
        Ok(())
    }

    /// Makes sure that there are so many lanes.
    pub fn grow(&self, count: u8) -> Result<(), Error> {
        let (mut lanes, mut events) = (self.lanes.borrow_mut(), self.events.borrow_mut());
        let mut handle = null_mut();
        while lanes.len() < count.into() {
            // SAFETY: it writes one handle.
            unsafe { call!(self.device.library(), aclrtCreateStream(&mut handle)) }?;
            lanes.push(handle);
        }
        while events.len() <= count.into() {
            // SAFETY: it writes one handle.
            unsafe {
                call!(
                    self.device.library(),
                    aclrtCreateEventExWithFlag(&mut handle, ACL_EVENT_SYNC)
                )
            }?;
            events.push(handle);
        }
        Ok(())
    }

    pub fn lane(&self, lane: u8) -> aclrtStream {
        self.lanes.borrow()[usize::from(lane)]
    }

    /// Lane 0, for a call that involves other ranks.
    pub fn lane_for_peers(&self) -> aclrtStream {
        self.awaits_peers.set(true);
        self.lane(0)
    }

    /// Notes how far lane 0 has been queued.
    pub fn mark_fork(&self) -> Result<(), Error> {
        self.record(0, self.events.borrow()[FORK_EVENT])
    }

    /// Holds `lane` back until lane 0 reaches the latest mark.
    pub fn fork(&self, lane: u8) -> Result<(), Error> {
        self.wait(lane, self.events.borrow()[FORK_EVENT])
    }

    /// Holds `lane` back until all that is now queued on `other` has run.
    pub fn follow(&self, lane: u8, other: u8) -> Result<(), Error> {
        let event = self.events.borrow()[1 + usize::from(other)];
        self.record(other, event)?;
        self.wait(lane, event)
    }

    fn record(&self, lane: u8, event: aclrtEvent) -> Result<(), Error> {
        // SAFETY: both handles are live.
        unsafe {
            call!(
                self.device.library(),
                aclrtRecordEvent(event, self.lane(lane))
            )
        }
    }

    fn wait(&self, lane: u8, event: aclrtEvent) -> Result<(), Error> {
        // SAFETY: both handles are live.
        unsafe {
            call!(
                self.device.library(),
                aclrtStreamWaitEvent(self.lane(lane), event)
            )
        }
    }

    /// A stream carries on after a failed task, and only a wait for that very stream reports it. So
    /// the helpers are waited for too, although lane 0 has joined them.
    fn wait_for_lanes(&self) -> Result<(), Error> {
        // SAFETY: the handles of our lanes are live.
        let wait = |&lane: &aclrtStream| unsafe { self.device.wait_for(lane) };
        self.guard(|| self.lanes.borrow().iter().try_for_each(wait))
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        self.wait_for_lanes()?;
        self.awaits_peers.set(false);
        // What was computed from the results of a failed stream is worthless too.
        for Source { queue, has_failed } in self.sources.take() {
            let outcome = match queue.upgrade() {
                Some(source) => source.synchronize(),
                None if has_failed.get() => Err(Error::StreamFailed),
                None => Ok(()),
            };
            outcome.inspect_err(|_| self.has_failed.set(true))?;
        }
        self.held
            .take()
            .into_values()
            .for_each(|resource| resource.users().remove(self));
        Ok(())
    }

    /// Marks all that the stream holds as spoilt. A receive runs on a stream of its communicator,
    /// which outlives ours, so that communicator now keeps the buffers.
    fn abandon_work(&self) {
        let held = self.held.borrow();
        held.values()
            .for_each(|resource| resource.users().is_abandoned.set(true));
        let buffers = held
            .values()
            .filter(|resource| resource.late_targets().is_none());
        for targets in held
            .values()
            .filter_map(|resource| resource.late_targets())
            .filter(|_| self.awaits_peers.get())
        {
            for buffer in buffers.clone() {
                buffer.users().late_writers.update(|count| count + 1);
                targets.borrow_mut().push(buffer.clone());
            }
        }
    }
}

impl Device {
    /// `stream` is live.
    pub(super) unsafe fn wait_for(&self, stream: aclrtStream) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.library(),
                aclrtSynchronizeStreamWithTimeout(stream, self.timeout_ms())
            )
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let is_idle = self.synchronize().is_ok();
        if !is_idle {
            self.abandon_work();
        }
        let library = self.device.library();
        let destroy = |&lane: &aclrtStream| {
            // SAFETY: the handle is live and ours, and is destroyed without force only when it has no work.
            release(|| unsafe {
                if is_idle {
                    call!(library, aclrtDestroyStream(lane))
                } else {
                    call!(library, aclrtDestroyStreamForce(lane))
                }
            })
        };
        let lanes = self.lanes.take();
        let ours = &lanes[usize::from(self.is_borrowed)..];
        let destroyed = ours.iter().rev().filter(|lane| destroy(lane)).count();
        if !is_idle && destroyed < lanes.len() {
            // Work may yet run, so it must find its memory, and nobody may count on what that holds.
            for resource in self.held.take().into_values() {
                resource.users().late_writers.update(|count| count + 1);
                std::mem::forget(resource);
            }
            return;
        }
        for event in self.events.take() {
            // SAFETY: the handle is live, and the streams that record it are gone or idle.
            release(|| unsafe { call!(library, aclrtDestroyEvent(event)) });
        }
    }
}

/// A buffer or a communicator, which streams take turns to use.
pub(super) trait Resource {
    fn users(&self) -> &Users;

    /// For a communicator, the buffers that its abandoned receives may still write to.
    fn late_targets(&self) -> Option<&RefCell<Vec<Rc<dyn Resource>>>> {
        None
    }
}

#[derive(Debug, Default)]
pub(super) struct Users {
    /// Every stream that has work on it and has not been synchronised since; the latest is last.
    queues: RefCell<Vec<Weak<Queue>>>,
    /// A stream was dropped with its work undone.
    pub is_abandoned: Cell<bool>,
    /// How many live communicators have an abandoned receive that may write to it.
    pub late_writers: Cell<u32>,
}

impl Users {
    /// The streams that have work on it, unless some of that was abandoned.
    pub fn queues(&self) -> Result<Vec<Rc<Queue>>, Error> {
        if self.is_abandoned.get() {
            return Err(Error::StreamFailed);
        }
        Ok(self
            .queues
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .collect())
    }

    pub fn add(&self, queue: &Rc<Queue>) {
        self.remove(queue);
        self.queues.borrow_mut().push(Rc::downgrade(queue));
    }

    pub fn remove(&self, queue: &Queue) {
        self.queues
            .borrow_mut()
            .retain(|other| other.strong_count() > 0 && !std::ptr::eq(other.as_ptr(), queue));
    }

    pub fn wait(&self) -> Result<(), Error> {
        self.queues()?
            .iter()
            .try_for_each(|queue| queue.synchronize())
    }

    /// Waits until nothing can write to it any more, whatever became of earlier work.
    pub fn wait_to_overwrite(&self) -> Result<(), Error> {
        if self.late_writers.get() > 0 {
            return Err(Error::Invalid(
                "a late peer may still write to this buffer: drop the communicator whose call failed first".into(),
            ));
        }
        let was_abandoned = self.is_abandoned.replace(false);
        self.wait()
            .inspect_err(|_| self.is_abandoned.set(was_abandoned))
    }
}
