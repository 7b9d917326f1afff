//! Ranks that are processes of one machine.
//!
//! A job has two memfds, one for each [`Area`], however many ranks and groups it has. They are
//! passed over a socket in the abstract namespace. Neither has a name in any file system, so the
//! kernel frees them with the last process, however that ends.

mod buffers;
mod free_list;
mod liveness;
mod segment;
mod socket;

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Mutex};

use super::{Area, Block, Owner};
use crate::{Error, lock};
use buffers::BufferTable;
use free_list::FreeList;
use liveness::LockedFile;
use segment::Mapping;
pub use socket::{Listener, Socket};

/// A multiple of every page size that Linux uses.
const BLOCK_ALIGNMENT: u64 = 64 << 10;
/// An internal block is followed by the number of ranks that still hold it.
const HOLDER_COUNT_BYTES: u64 = 8;

/// One process's view of a job's shared memory.
pub struct Segments {
    internal: LockedFile,
    buffers: OwnedFd,
    /// The first page of `internal`, which counts the bytes that have been handed out of each area.
    header: Mapping,
    /// For each area, ranges that this process has freed and will use again.
    free: [Mutex<FreeList>; 2],
    pub(super) registered: Mutex<BufferTable>,
    owner: Owner,
}

/// The mapping behind a block. The last rank to drop its own gives the range back.
struct Allocation {
    segments: Arc<Segments>,
    area: Area,
    offset: u64,
    mapping: Mapping,
}

/// The length of a block with its count of holders.
fn with_holder_count(bytes: u64) -> u64 {
    // The count is aligned.
    bytes.saturating_add(2 * HOLDER_COUNT_BYTES - 1) & !(HOLDER_COUNT_BYTES - 1)
}

impl Segments {
    /// Where the first block lies: after the header.
    pub(super) const FIRST_BLOCK: u64 = BLOCK_ALIGNMENT;

    /// New shared memory, as the first rank sees it.
    pub(super) fn create_files() -> Result<Arc<Self>, Error> {
        let internal = segment::create()?;
        segment::reserve(&internal, 0, BLOCK_ALIGNMENT)?;
        let segments = Self::new([internal, segment::create()?], 0)?;
        segments
            .used(Area::Internal)
            .store(Self::FIRST_BLOCK, Relaxed);
        Ok(segments)
    }

    pub(super) fn new([internal, buffers]: [OwnedFd; 2], me: usize) -> Result<Arc<Self>, Error> {
        let internal = LockedFile::new(internal, me)?;
        Ok(Arc::new(Self {
            header: Mapping::new(internal.file(), 0, BLOCK_ALIGNMENT)?,
            internal,
            buffers,
            free: Default::default(),
            registered: Mutex::default(),
            owner: Owner::this_process(),
        }))
    }

    pub(super) fn file(&self, area: Area) -> &OwnedFd {
        match area {
            Area::Internal => self.internal.file(),
            Area::Buffers => &self.buffers,
        }
    }

    fn used(&self, area: Area) -> &AtomicU64 {
        // SAFETY: the header is page-aligned, and all processes only use it as these two atomics.
        let counters = unsafe { self.header.start().cast::<[AtomicU64; 2]>().as_ref() };
        &counters[area as usize]
    }

    pub(super) fn has_died(&self, rank: usize) -> bool {
        !self.internal.is_held_by(rank)
    }

    /// A zeroed block that stays until `holders` ranks have dropped it.
    pub(super) fn create(
        self: &Arc<Self>,
        area: Area,
        bytes: u64,
        holders: usize,
    ) -> Result<Block, Error> {
        segment::check_room(0, bytes)?;
        let len = if area == Area::Internal {
            with_holder_count(bytes)
        } else {
            bytes
        };
        let aligned_len = len
            .checked_next_multiple_of(BLOCK_ALIGNMENT)
            .unwrap_or(u64::MAX);
        let reused = lock(&self.free[area as usize]).take(aligned_len);
        let offset = reused.unwrap_or_else(|| self.used(area).fetch_add(aligned_len, Relaxed));
        let allocation = segment::reserve(self.file(area), offset, len)
            .and_then(|()| self.map(area, offset, len))
            .inspect_err(|_| self.release(area, offset, len))?;
        let address = allocation.mapping.start().addr().get();
        match area {
            Area::Internal => allocation.holders().store(holders as u64, Relaxed),
            Area::Buffers => {
                lock(&self.registered).insert(address..address + bytes as usize, offset)
            }
        }
        Ok(allocation.into_block(bytes))
    }

    /// An internal block whose creator counted this rank among its holders.
    pub(super) fn attach(self: &Arc<Self>, offset: u64, bytes: u64) -> Result<Block, Error> {
        Ok(self
            .map(Area::Internal, offset, with_holder_count(bytes))?
            .into_block(bytes))
    }

    fn map(self: &Arc<Self>, area: Area, offset: u64, len: u64) -> Result<Allocation, Error> {
        let mapping = Mapping::new(self.file(area), offset, len)?;
        Ok(Allocation {
            segments: self.clone(),
            area,
            offset,
            mapping,
        })
    }

    fn release(&self, area: Area, offset: u64, len: u64) {
        let len = len.next_multiple_of(BLOCK_ALIGNMENT);
        // A range that still holds old data is never handed out again.
        if segment::release(self.file(area), offset, len) {
            lock(&self.free[area as usize]).insert(offset..offset + len);
        }
    }

    /// Maps at least the first `extent` bytes of an area, in which all ranks' blocks lie.
    pub(super) fn map_start(&self, area: Area, extent: u64) -> Result<Block, Error> {
        // Room to grow costs only addresses: the part past the file's end is never touched.
        let len = extent.next_power_of_two().max(64 << 20);
        let mapping = Mapping::new(self.file(area), 0, len)?;
        // SAFETY: a mapping is page-aligned, and lasts until it is dropped.
        Ok(unsafe { Block::new(mapping.start(), mapping.len(), 0, Arc::new(mapping)) })
    }
}

impl Allocation {
    fn holders(&self) -> &AtomicU64 {
        assert!(self.area == Area::Internal);
        let place = self.mapping.len() - HOLDER_COUNT_BYTES as usize;
        // SAFETY: these are the mapping's last eight bytes, aligned and outside the block itself.
        unsafe { self.mapping.start().add(place).cast().as_ref() }
    }

    fn into_block(self, bytes: u64) -> Block {
        let start = self.mapping.start();
        // SAFETY: a mapping is page-aligned, and this one has at least `bytes`.
        unsafe { Block::new(start, bytes as usize, self.offset, Arc::new(self)) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { area, offset, .. } = *self;
        let segments = &self.segments;
        if segments.owner.is_forked() {
            return;
        }
        let len = self.mapping.len() as u64;
        match area {
            Area::Internal if self.holders().fetch_sub(1, AcqRel) > 1 => {}
            // A late peer may still write there, so the pages are freed and the range is not.
            Area::Buffers if !lock(&segments.registered).remove(offset) => {
                segment::release(&segments.buffers, offset, len);
            }
            _ => segments.release(area, offset, len),
        }
    }
}
