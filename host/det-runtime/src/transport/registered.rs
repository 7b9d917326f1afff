//! Buffers that the other ranks of a machine can reach.

use std::ops::{Deref, DerefMut};

use crate::{Element, Error};

/// A buffer from [`Communicator::allocate`](crate::Communicator::allocate), used as a slice. It
/// may outlive the communicator.
///
/// After a call on it has timed out, a stalled process that wakes up may still write to it, so
/// drop it.
pub struct Registered<T>(Storage<T>);

enum Storage<T> {
    Ordinary(Vec<T>),
    #[cfg(target_os = "linux")]
    Shared(super::shm::Block, usize),
}

/// Zeroed elements, or an error where `vec!` would abort.
pub fn zeroed<T: Element>(len: u64) -> Result<Vec<T>, Error> {
    let refused = || Error::System {
        doing: "allocate a buffer",
        cause: std::io::ErrorKind::OutOfMemory.into(),
    };
    usize::try_from(len)
        .ok()
        .and_then(|len| bytemuck::try_zeroed_vec(len).ok())
        .ok_or_else(refused)
}

impl<T: Element> Registered<T> {
    pub(super) fn ordinary(len: usize) -> Result<Self, Error> {
        Ok(Self(Storage::Ordinary(zeroed(len as u64)?)))
    }

    #[cfg(target_os = "linux")]
    pub(super) fn shared(
        heap: &std::sync::Arc<super::shm::Heap>,
        len: usize,
    ) -> Result<Self, Error> {
        let bytes = (len as u64).saturating_mul(T::DTYPE.size());
        if len == 0 {
            Self::ordinary(0)
        } else {
            Ok(Self(Storage::Shared(heap.allocate(bytes)?, len)))
        }
    }
}

impl<T: Element> Deref for Registered<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.0 {
            Storage::Ordinary(elements) => elements,
            // SAFETY: the block is page-aligned, initialised and long enough, any bits are a `T`,
            // and other ranks only write to it while a call holds it mutably.
            #[cfg(target_os = "linux")]
            Storage::Shared(block, len) => unsafe {
                std::slice::from_raw_parts(block.start().cast(), *len)
            },
        }
    }
}

impl<T: Element> DerefMut for Registered<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            Storage::Ordinary(elements) => elements,
            // SAFETY: as for `deref`, and `self` is the block's only owner.
            #[cfg(target_os = "linux")]
            Storage::Shared(block, len) => unsafe {
                std::slice::from_raw_parts_mut(block.start().cast(), *len)
            },
        }
    }
}

impl<T: Element> std::fmt::Debug for Registered<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Registered({} {})", self.len(), T::DTYPE)
    }
}
