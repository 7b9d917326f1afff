//! A rank's registered buffers: ranges of one sparse segment that its neighbours map whole.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::segment::{self, Mapping};
use crate::Error;

/// A multiple of every page size that Linux uses.
const GRANULE: u64 = 64 << 10;

/// A range of the segment, and its addresses in this process.
type Used = (Range<u64>, Range<usize>);

pub struct Heap {
    segment: OwnedFd,
    /// In ascending order.
    used: Mutex<Vec<Used>>,
}

/// One buffer's memory, given back when it is dropped.
pub struct Block {
    heap: Arc<Heap>,
    range: Range<u64>,
    mapping: Mapping,
}

impl Heap {
    pub fn new() -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            segment: segment::create()?,
            used: Mutex::default(),
        }))
    }

    fn used(&self) -> MutexGuard<'_, Vec<Used>> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn share(&self) -> Result<OwnedFd, Error> {
        self.segment
            .try_clone()
            .map_err(Error::system("share a segment"))
    }

    pub fn allocate(self: &Arc<Self>, bytes: u64) -> Result<Block, Error> {
        let mut used = self.used();
        let (mut place, mut start) = (0, 0);
        while let Some((next, _)) = used
            .get(place)
            .filter(|(next, _)| next.start - start < bytes)
        {
            (place, start) = (place + 1, next.end);
        }
        segment::reserve(&self.segment, start, bytes)?;
        let range = start..start + bytes.next_multiple_of(GRANULE);
        let mapping = Mapping::new(&self.segment, start, bytes).inspect_err(|_| {
            segment::release(&self.segment, start, range.end - start);
        })?;
        let address = mapping.start().addr().get();
        used.insert(place, (range.clone(), address..address + mapping.len()));
        Ok(Block {
            heap: self.clone(),
            range,
            mapping,
        })
    }

    /// Where `bytes` lie in the segment, if they do. An empty slice is anywhere.
    pub fn locate(&self, bytes: &[u8]) -> Option<Range<u64>> {
        if bytes.is_empty() {
            return Some(0..0);
        }
        self.used().iter().find_map(|(range, addresses)| {
            let skipped = bytes.as_ptr().addr().checked_sub(addresses.start)?;
            let start = range.start + skipped as u64;
            (skipped + bytes.len() <= addresses.len()).then(|| start..start + bytes.len() as u64)
        })
    }
}

impl Block {
    pub fn start(&self) -> *mut u8 {
        self.mapping.start().as_ptr()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Range { start, end } = self.range;
        let mut used = self.heap.used();
        let Some(place) = used.iter().position(|(range, _)| range.start == start) else {
            return;
        };
        if segment::release(&self.heap.segment, start, end - start) {
            used.remove(place);
        } else {
            // It still holds old data, so it is never handed out again.
            used[place].1 = 0..0;
        }
    }
}
