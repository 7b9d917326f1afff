//! Buffers that the other ranks of a machine can reach.

use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use super::{Block, Owner, zeroed};
use crate::{Element, Error};

/// A buffer from [`Communicator::allocate`](crate::Communicator::allocate), used as a slice. It
/// may outlive the communicator.
///
/// Other processes only write to it during a call that has it borrowed. If that fails while one of
/// them may still be at work, the buffer is moved to private memory, where it goes on working as an
/// ordinary one. A forked child gets a copy of its own when it first uses the buffer, so nothing
/// that it does there reaches the parent.
pub struct Registered<T> {
    shared: Option<(Block, Owner)>,
    /// The elements among threads, and in a forked child.
    private: OnceLock<Vec<T>>,
}

impl<T: Element> Registered<T> {
    pub(super) fn private(len: usize) -> Result<Self, Error> {
        Ok(Self {
            shared: None,
            private: zeroed(len as u64)?.into(),
        })
    }

    /// # Safety
    /// Nothing else writes to the block, except during a call that borrows it mutably.
    #[cfg(target_os = "linux")]
    pub(super) unsafe fn shared(block: Block) -> Self {
        Self {
            shared: Some((block, Owner::this_process())),
            private: OnceLock::new(),
        }
    }

    /// The elements in shared memory, unless this process has them in `private`.
    fn shared_elements(&self) -> Option<*mut [T]> {
        let (block, owner) = self.shared.as_ref()?;
        let start = block.span().as_mut_ptr().cast::<T>();
        let len = block.span().len() / size_of::<T>();
        if owner.is_forked() {
            // SAFETY: the child inherited the mapping. The parent may be writing meanwhile, so each
            // element is read once through the pointer, and any bits are a `T`.
            let read = |index| unsafe { start.add(index).read_volatile() };
            self.private.get_or_init(|| (0..len).map(read).collect());
            return None;
        }
        Some(std::ptr::slice_from_raw_parts_mut(start, len))
    }
}

impl<T: Element> Deref for Registered<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self.shared_elements() {
            // SAFETY: the block is page-aligned and initialised, any bits are a `T`, and whoever
            // writes to it, here or in another process, does so under a borrow from `deref_mut`.
            Some(elements) => unsafe { &*elements },
            None => self.private.get().map_or(&[], Vec::as_slice),
        }
    }
}

impl<T: Element> DerefMut for Registered<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self.shared_elements() {
            // SAFETY: the block is page-aligned and initialised, any bits are a `T`, and `self` is
            // borrowed mutably. A process that reads it after a failed call throws away what it got.
            Some(elements) => unsafe { &mut *elements },
            None => self.private.get_mut().map_or(&mut [], Vec::as_mut_slice),
        }
    }
}

impl<T: Element> std::fmt::Debug for Registered<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Registered({} {})", self.len(), T::DTYPE)
    }
}
