//! The CRCs of the records in `torch.save` archives.
//!
//! Reads that come anyway are summed as they pass, in any order, so most records are never read twice.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use crc32fast::Hasher;

/// Joining the sum of a shorter read to others costs more than reading it again.
const MIN_STRETCH_BYTES: usize = 32 << 10;
/// What lies beyond so many separate stretches of a record is read again.
const MAX_STRETCHES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Unread,
    /// Some of it was used.
    Read,
    /// Another process checks it.
    Delegated,
    Sound,
}

#[derive(Debug)]
struct Record {
    end: u64,
    crc: u32,
    state: State,
}

/// Bytes of a record, with their CRC.
#[derive(Clone, Debug)]
pub(super) struct Stretch {
    pub bytes: Range<u64>,
    crc: u32,
}

impl Stretch {
    pub fn of(bytes: &[u8], offset: u64) -> Self {
        Self {
            bytes: offset..offset + bytes.len() as u64,
            crc: crc32fast::hash(bytes),
        }
    }

    /// Adds the one that follows it.
    pub fn extend(&mut self, next: &Self) {
        let hasher =
            |part: &Self| Hasher::new_with_initial_len(part.crc, part.bytes.end - part.bytes.start);
        let mut joined = hasher(self);
        joined.combine(&hasher(next));
        self.crc = joined.finalize();
        self.bytes.end = next.bytes.end;
    }
}

/// The records of one file, by where they start.
#[derive(Debug, Default)]
struct Records {
    all: BTreeMap<u64, Record>,
    /// What has been summed of those that are partly read, in order.
    summed: HashMap<u64, Vec<Stretch>>,
}

#[derive(Debug, Default)]
pub(super) struct Checksums(Mutex<Records>);

impl Checksums {
    fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().expect("no thread panics while it holds this")
    }

    pub fn add(&self, bytes: Range<u64>, crc: u32) {
        let record = Record {
            end: bytes.end,
            crc,
            state: State::Unread,
        };
        self.records().all.entry(bytes.start).or_insert(record);
    }

    pub fn is_empty(&self) -> bool {
        self.records().all.is_empty()
    }

    /// The bytes of the record that holds this offset, unless it is known to be sound.
    pub fn unverified(&self, offset: u64) -> Option<Range<u64>> {
        let records = self.records();
        let (&start, record) = records.all.range(..=offset).next_back()?;
        (offset < record.end && record.state != State::Sound).then_some(start..record.end)
    }

    /// Where the records start that were read from, and are still to be checked.
    pub fn read_in_part(&self) -> Vec<u64> {
        let records = self.records();
        let read = records
            .all
            .iter()
            .filter(|(_, record)| record.state == State::Read);
        read.map(|(&start, _)| start).collect()
    }

    pub fn delegate(&self, offset: u64) {
        if let Some(bytes) = self.unverified(offset) {
            self.records()
                .all
                .entry(bytes.start)
                .and_modify(|record| record.state = State::Delegated);
        }
    }

    /// Takes note of a read. The error is a record that it completes, and whose CRC is wrong.
    pub fn saw(&self, bytes: &[u8], offset: u64) -> Result<(), Range<u64>> {
        let whole = {
            let mut records = self.records();
            match records.all.range_mut(..=offset).next_back() {
                Some((&start, record))
                    if offset + bytes.len() as u64 <= record.end
                        && matches!(record.state, State::Unread | State::Read) =>
                {
                    record.state = State::Read;
                    start..record.end
                }
                _ => return Ok(()),
            }
        };
        if bytes.len() as u64 == whole.end - whole.start {
            return self.settle(&Stretch::of(bytes, offset));
        }
        if bytes.len() < MIN_STRETCH_BYTES {
            return Ok(());
        }
        let stretch = Stretch::of(bytes, offset);
        insert(
            self.records().summed.entry(whole.start).or_default(),
            stretch,
        );
        Ok(())
    }

    /// What has been summed of the record that starts here.
    pub fn take_summed(&self, start: u64) -> Vec<Stretch> {
        self.records().summed.remove(&start).unwrap_or_default()
    }

    /// Compares the sum of a whole record with the stored one.
    pub fn settle(&self, whole: &Stretch) -> Result<(), Range<u64>> {
        match self.records().all.get_mut(&whole.bytes.start) {
            Some(record) if record.crc == whole.crc => record.state = State::Sound,
            _ => return Err(whole.bytes.clone()),
        }
        Ok(())
    }
}

/// Adds a stretch to sorted ones, and joins it to its neighbours. One that overlaps them is dropped.
fn insert(known: &mut Vec<Stretch>, mut new: Stretch) {
    let place = known.partition_point(|stretch| stretch.bytes.end <= new.bytes.start);
    match known.get(place) {
        Some(next) if next.bytes.start < new.bytes.end => return,
        Some(next) if next.bytes.start == new.bytes.end => new.extend(&known.remove(place)),
        _ => {}
    }
    let has_room = known.len() < MAX_STRETCHES;
    match known[..place].last_mut() {
        Some(before) if before.bytes.end == new.bytes.start => before.extend(&new),
        _ if has_room => known.insert(place, new),
        _ => {}
    }
}
