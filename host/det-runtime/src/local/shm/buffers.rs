//! A process's registered buffers: where the others find them, and taking them back.
//!
//! A peer that is stopped in the middle of a call may write to a buffer long after the call has
//! failed. Its owner then *revokes* it: the pages at its address are replaced by private ones, and
//! its range of the segment is never used again. That works on whole pages, so peers may only write
//! to a slice that shares no page with other data.

use std::ops::Range;

use rustix::mm::{MapFlags, mmap_anonymous};
use rustix::param::page_size;

use super::segment::READ_WRITE;
use crate::local::{Location, Span};

struct Entry {
    addresses: Range<usize>,
    /// In the segment.
    offset: u64,
    is_revoked: bool,
}

#[derive(Default)]
pub struct BufferTable(Vec<Entry>);

impl Entry {
    fn holds(&self, buffer: Span) -> bool {
        let start = buffer.as_ptr().addr();
        self.addresses.start <= start && start + buffer.len() <= self.addresses.end
    }
}

impl BufferTable {
    pub fn insert(&mut self, addresses: Range<usize>, offset: u64) {
        self.0.push(Entry {
            addresses,
            offset,
            is_revoked: false,
        });
    }

    /// Forgets a buffer, and returns whether its range may be used again.
    pub fn remove(&mut self, offset: u64) -> bool {
        self.0
            .extract_if(.., |entry| entry.offset == offset)
            .all(|entry| !entry.is_revoked)
    }

    /// Where `buffer` is in the segment, if it is, and whether it can be revoked. An empty one is anywhere.
    pub fn locate(&self, buffer: Span) -> Option<(Location, bool)> {
        if buffer.len() == 0 {
            return Some((Location::default(), true));
        }
        let entry = self
            .0
            .iter()
            .find(|entry| !entry.is_revoked && entry.holds(buffer))?;
        let start = buffer.as_ptr().addr();
        let end = start + buffer.len();
        // What follows the end of a buffer, up to the end of its page, is unused.
        let ends_with_page = end.is_multiple_of(page_size()) || end == entry.addresses.end;
        let location = Location {
            handle: entry.offset + (start - entry.addresses.start) as u64,
            len: buffer.len() as u64,
        };
        let is_whole_pages = start.is_multiple_of(page_size()) && ends_with_page;
        Some((location, is_whole_pages))
    }

    /// Puts private zeros in the place of `buffer`, and returns whether that worked.
    ///
    /// # Safety
    /// `buffer` was located as writable, and the caller has it borrowed mutably.
    pub unsafe fn revoke(&mut self, buffer: Span) -> bool {
        let Some(entry) = self
            .0
            .iter_mut()
            .find(|entry| buffer.len() > 0 && entry.holds(buffer))
        else {
            return true;
        };
        entry.is_revoked = true;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: these pages hold nothing but the caller's bytes, for which any value is valid.
        unsafe { mmap_anonymous(buffer.as_mut_ptr().cast(), buffer.len(), READ_WRITE, flags) }
            .is_ok()
    }
}
