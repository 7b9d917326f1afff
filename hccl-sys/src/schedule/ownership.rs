//! Who may still touch a buffer or a communicator.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use super::Error;
use super::stream::Queue;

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
