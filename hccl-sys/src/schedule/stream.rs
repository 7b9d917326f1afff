//! Queues of work, and what they keep alive.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::ptr::null_mut;
use std::rc::{Rc, Weak};

use super::error::release;
use super::{Device, Error};
use crate::{ACL_EVENT_SYNC, aclrtEvent, aclrtStream};

/// A queue of work on a device.
///
/// It keeps the buffers and communicators of that work alive until [`synchronize`](Self::synchronize). Dropping it waits
/// for the work, or abandons it if the stream has failed. A schedule forks helper streams from it and joins them again.
pub struct Stream(pub(super) Rc<Queue>);

/// A buffer or a communicator, which one stream uses at a time.
pub(super) trait Resource {
    fn user(&self) -> &User;
}

/// The stream that last queued work on a resource.
#[derive(Debug, Default)]
pub(super) struct User {
    queue: RefCell<Weak<Queue>>,
    /// Its stream was dropped with the work undone.
    pub is_abandoned: Cell<bool>,
}

impl User {
    fn last(&self) -> Result<Option<Rc<Queue>>, Error> {
        if self.is_abandoned.get() {
            return Err(Error::StreamFailed);
        }
        Ok(self.queue.borrow().upgrade())
    }

    pub fn wait(&self) -> Result<(), Error> {
        self.last()?.map_or(Ok(()), |queue| queue.synchronize())
    }
}

pub(super) struct Queue {
    /// The caller's stream, then the helpers.
    lanes: RefCell<Vec<aclrtStream>>,
    /// One for forking, then one for each lane. A wait binds to the latest record, so they are reused.
    events: RefCell<Vec<aclrtEvent>>,
    held: RefCell<HashMap<*const User, Rc<dyn Resource>>>,
    has_failed: Cell<bool>,
    pub device: Device,
}

impl Device {
    /// A new stream.
    ///
    /// # Errors
    /// If the device has no stream or event left.
    pub fn stream(&self) -> Result<Stream, Error> {
        let queue = Queue {
            lanes: RefCell::default(),
            events: RefCell::default(),
            held: RefCell::default(),
            has_failed: Cell::new(false),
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
                let last = resource.user().last()?;
                if let Some(last) = last.filter(|last| !Rc::ptr_eq(last, &self.0)) {
                    last.guard(|| last.mark_fork())?;
                    self.0.wait(0, last.events.borrow()[0])?;
                }
                resource.user().queue.replace(Rc::downgrade(&self.0));
                self.0
                    .held
                    .borrow_mut()
                    .insert(resource.user(), resource.clone());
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

    /// Notes how far lane 0 has been queued.
    pub fn mark_fork(&self) -> Result<(), Error> {
        self.record(0, self.events.borrow()[0])
    }

    /// Holds `lane` back until lane 0 reaches the latest mark.
    pub fn fork(&self, lane: u8) -> Result<(), Error> {
        self.wait(lane, self.events.borrow()[0])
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

    fn synchronize(&self) -> Result<(), Error> {
        // Whatever queues on a helper joins it to lane 0 again, or fails the stream.
        // SAFETY: the handle is live.
        self.guard(|| unsafe { self.device.wait_for(self.lane(0)) })?;
        for resource in self.held.take().into_values() {
            resource.user().queue.replace_with(|last| {
                if std::ptr::eq(last.as_ptr(), self) {
                    Weak::new()
                } else {
                    last.clone()
                }
            });
        }
        Ok(())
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
        let (device, lanes) = (self.device.clone(), self.lanes.take());
        let library = device.library();
        // SAFETY: the handles are live.
        let is_idle = !self.has_failed.get()
            && lanes
                .iter()
                .all(|&lane| unsafe { device.wait_for(lane) }.is_ok());
        for resource in self.held.borrow().values().filter(|_| !is_idle) {
            resource.user().is_abandoned.set(true);
        }
        let destroy = |&lane: &aclrtStream| {
            // SAFETY: the handle is live, and is destroyed without force only when it has no work.
            release(|| unsafe {
                if is_idle {
                    call!(library, aclrtDestroyStream(lane))
                } else {
                    call!(library, aclrtDestroyStreamForce(lane))
                }
            })
        };
        if lanes
            .iter()
            .rev()
            .map(destroy)
            .filter(|&is_gone| !is_gone)
            .count()
            > 0
            && !is_idle
        {
            // Work may yet run, so it must find its memory.
            std::mem::forget(self.held.take());
            return;
        }
        for event in self.events.take() {
            // SAFETY: the handle is live, and the streams that record it are gone.
            release(|| unsafe { call!(library, aclrtDestroyEvent(event)) });
        }
    }
}
