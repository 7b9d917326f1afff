//! Raw memory: blocks that keep it alive, and spans that point into it and know their length.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::Error;

/// Zeroed elements, or an error where `vec!` would abort.
pub fn zeroed<T: bytemuck::Zeroable>(len: u64) -> Result<Vec<T>, Error> {
    let elements = usize::try_from(len).ok().map(bytemuck::try_zeroed_vec);
    elements.and_then(Result::ok).ok_or_else(|| Error::System {
        doing: "allocate a buffer",
        cause: std::io::ErrorKind::OutOfMemory.into(),
    })
}

/// The two kinds of memory that a rank shows to the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Area {
    /// The library's own: inboxes, the shared state of groups, and scratch.
    Internal,
    /// Callers' registered buffers.
    Buffers,
}

/// Where some memory is, for another rank of the machine.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    /// An address among threads, and an offset in an area among processes.
    pub handle: u64,
    pub len: u64,
}

/// Page-aligned memory that started as zeros, and lives as long as any clone of this.
#[derive(Clone)]
pub struct Block {
    start: NonNull<u8>,
    len: usize,
    /// What another rank of the machine finds it by: an address, or an offset in a segment.
    pub handle: u64,
    _owner: Arc<dyn Send + Sync + RefUnwindSafe>,
}

// SAFETY: a block only hands out raw pointers, and whoever follows them answers for races.
unsafe impl Send for Block {}
// SAFETY: no method reads or writes the memory.
unsafe impl Sync for Block {}

impl Block {
    /// # Safety
    /// `start` is page-aligned, and `len` bytes from it stay mapped for as long as `owner` lives.
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        len: usize,
        handle: u64,
        owner: Arc<dyn Send + Sync + RefUnwindSafe>,
    ) -> Self {
        Self {
            start,
            len,
            handle,
            _owner: owner,
        }
    }

    /// A block in this process's ordinary memory, where its threads reach it.
    pub(super) fn private(len: u64) -> Result<Self, Error> {
        const PAGE: usize = 4096;
        let mut memory: Vec<u8> = zeroed(len.saturating_add(PAGE as u64))?;
        let start = memory
            .as_mut_ptr()
            .map_addr(|address| address.next_multiple_of(PAGE));
        let handle = start.expose_provenance() as u64;
        let start = NonNull::new(start).expect("an allocation is never at zero");
        // SAFETY: the vector has a page to spare for the alignment, and is never used again.
        Ok(unsafe { Self::new(start, len as usize, handle, Arc::new(memory)) })
    }

    #[inline]
    pub fn span(&self) -> Span {
        Span {
            start: self.start.as_ptr(),
            len: self.len,
            is_writable: true,
        }
    }
}

/// A pointer, with how far it reaches and whether writing through it is allowed.
///
/// It does not keep its memory alive. Every method checks, and panics rather than give out a
/// pointer past the end or a writable one to memory that may only be read.
#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    len: usize,
    is_writable: bool,
}

// SAFETY: a span is only numbers until someone follows its pointer, which is unsafe by itself.
unsafe impl Send for Span {}
// SAFETY: no method reads or writes the memory.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Self = Self {
        start: std::ptr::dangling_mut(),
        len: 0,
        is_writable: true,
    };

    pub fn reading(bytes: &[u8]) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            is_writable: false,
        }
    }

    pub fn writing(bytes: &mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            is_writable: true,
        }
    }

    /// The address by which another thread finds these bytes.
    pub(super) fn address(self) -> u64 {
        self.start.expose_provenance() as u64
    }

    pub(super) fn at_address(address: u64, len: u64) -> Self {
        let start = std::ptr::with_exposed_provenance_mut(address as usize);
        Self {
            start,
            len: len as usize,
            is_writable: true,
        }
    }

    pub fn read_only(self) -> Self {
        Self {
            is_writable: false,
            ..self
        }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    #[track_caller]
    pub fn slice(self, bytes: Range<u64>) -> Self {
        assert!(
            bytes.start <= bytes.end && bytes.end <= self.len as u64,
            "bytes {bytes:?} are outside a buffer of {}",
            self.len
        );
        Self {
            start: self.start.wrapping_add(bytes.start as usize),
            len: (bytes.end - bytes.start) as usize,
            ..self
        }
    }

    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    #[inline]
    #[track_caller]
    pub fn as_mut_ptr(self) -> *mut u8 {
        assert!(
            self.is_writable,
            "a write to a buffer that may only be read"
        );
        self.start
    }
}

#[cfg(test)]
mod tests {
    use super::Span;

    #[test]
    #[should_panic = "bytes 2..5 are outside a buffer of 4"]
    fn a_span_never_reaches_past_its_end() {
        Span::reading(&[0; 4]).slice(2..5);
    }

    #[test]
    #[should_panic = "may only be read"]
    fn part_of_a_read_only_span_is_read_only() {
        Span::writing(&mut [0; 4])
            .read_only()
            .slice(1..2)
            .as_mut_ptr();
    }
}
