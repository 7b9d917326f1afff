//! Memory, streams and events, and the vector clocks that find races between streams.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Condvar, MutexGuard};

use hccl_sys::*;

use crate::status::{Outcome, device, refuse, require};
use crate::work::{Access, Seat, Work};

pub type Locked = MutexGuard<'static, State>;

pub static CHANGED: Condvar = Condvar::new();

/// How many operations of each stream are known to come first.
pub type Clock = BTreeMap<usize, u64>;

pub fn merge(clock: &mut Clock, other: &Clock) {
    for (&stream, &count) in other {
        let known = clock.entry(stream).or_default();
        *known = count.max(*known);
    }
}

pub struct Block {
    pub size: usize,
    /// Empty in a hollow block, which lets a test use gigabytes that it never looks at.
    pub bytes: Vec<u8>,
    pub device: i32,
}

#[derive(Default)]
pub struct Stream {
    pub device: i32,
    pub queue: VecDeque<Work>,
    pub done: u64,
    /// A task has failed, which only a wait for this very stream reports.
    pub has_failed: bool,
    pub clock: Clock,
    /// What the operations touch that the host has not seen finish, each with its number.
    pub accesses: Vec<(u64, Access)>,
}

/// The stream that last recorded an event, and its clock then.
#[derive(Clone)]
pub struct Record {
    pub stream: usize,
    pub clock: Clock,
}

pub struct Comm {
    pub seat: Seat,
    /// Every stream that it has used.
    pub streams: BTreeSet<usize>,
    /// Whether operator retry is on, which makes its batches run in lockstep.
    pub retries: bool,
    pub device: i32,
    pub name: String,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    RootInfo,
    RankTable,
    CutFrom(usize),
}

/// The ranks that have come to make one communicator, and what they must agree on.
pub struct Meeting {
    pub group: usize,
    pub terms: String,
    pub arrived: BTreeSet<u32>,
}

/// One rank's half of a link. Collectives and transfers have links of their own.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkEnd {
    pub group: usize,
    pub is_for_transfers: bool,
    pub rank: u32,
    pub peer: u32,
}

#[derive(Default)]
pub struct State {
    pub is_started: bool,
    /// Threads that have set a device and not reset it.
    pub bound: usize,
    pub memory: BTreeMap<usize, Block>,
    pub streams: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Option<Record>>,
    pub comms: BTreeMap<usize, Comm>,
    /// The handle of each rank of each group.
    pub seats: BTreeMap<(usize, u32), usize>,
    pub meetings: BTreeMap<String, Meeting>,
    pub link_ends: BTreeSet<LinkEnd>,
    /// Rises whenever a thread has stayed away for longer than links wait.
    pub absences: u64,
    /// What each device's host thread has seen finish.
    pub host_clocks: BTreeMap<i32, Clock>,
    last_handle: usize,

    pub random: u64,
    pub options: BTreeMap<String, u64>,
    pub violations: Vec<String>,
    pub counts: BTreeMap<String, u64>,

    pub threads: Option<u64>,
    /// Rises whenever a wait may have ended.
    pub epoch: u64,
    /// Threads that found nothing to do in this epoch.
    pub stuck: u64,
    /// Rises whenever all threads were stuck.
    pub standstills: u64,
}

impl State {
    pub fn option(&self, name: &str) -> bool {
        self.options.contains_key(name)
    }

    pub fn count(&mut self, what: &str) -> u64 {
        let count = self.counts.entry(what.into()).or_default();
        *count += 1;
        *count
    }

    pub fn changed(&mut self) {
        self.epoch += 1;
        self.stuck = 0;
        CHANGED.notify_all();
    }

    /// An address with `size` bytes behind it, never used before and outside any process's memory.
    pub fn handle(&mut self, size: usize) -> usize {
        let handle = self.last_handle + 64;
        self.last_handle = (handle + size).next_multiple_of(64);
        handle + (usize::MAX / 4 + 1)
    }

    /// The block that holds all these bytes, and where they start in it.
    pub fn block(&mut self, bytes: &Range<usize>) -> Option<(&mut Block, usize)> {
        let (&base, block) = self.memory.range_mut(..=bytes.start).next_back()?;
        (bytes.end - base <= block.size).then_some((block, bytes.start - base))
    }

    /// Checks that bytes are aligned and on this thread's device.
    pub fn on_device(
        &mut self,
        start: usize,
        size: usize,
        alignment: usize,
    ) -> Outcome<Range<usize>> {
        let bytes = start..start.saturating_add(size);
        let here = device()?;
        let is_here = self
            .block(&bytes)
            .is_some_and(|(block, _)| block.device == here);
        require(
            is_here,
            ACL_ERROR_RT_PARAM_INVALID,
            "a buffer is not within one block of this device's memory",
        )?;
        require(
            start.is_multiple_of(alignment),
            ACL_ERROR_RT_PARAM_INVALID,
            "a buffer is not aligned to its element",
        )?;
        Ok(bytes)
    }

    pub fn read(&mut self, bytes: &Range<usize>) -> Vec<u8> {
        let found = self.block(bytes).map(|(block, at)| {
            block
                .bytes
                .get(at..at + bytes.len())
                .unwrap_or_default()
                .to_vec()
        });
        found.unwrap_or_else(|| vec![0xdd; bytes.len()])
    }

    pub fn write(&mut self, start: usize, bytes: &[u8]) {
        if let Some((block, at)) = self
            .block(&(start..start + bytes.len()))
            .filter(|(block, _)| !block.bytes.is_empty())
        {
            block.bytes[at..at + bytes.len()].copy_from_slice(bytes);
        }
    }

    pub fn comm(&mut self, handle: HcclComm) -> Outcome<&mut Comm> {
        let here = device()?;
        let comm = self
            .comms
            .get_mut(&handle.addr())
            .filter(|comm| comm.device == here);
        comm.ok_or_else(|| refuse(HCCL_E_PTR, "this device has no such communicator"))
    }

    pub fn stream(&mut self, handle: usize) -> Outcome<&mut Stream> {
        let here = device()?;
        let stream = self
            .streams
            .get_mut(&handle)
            .filter(|stream| stream.device == here);
        stream.ok_or_else(|| {
            refuse(
                ACL_ERROR_RT_STREAM_CONTEXT,
                "this device has no such stream",
            )
        })
    }

    /// The earlier accesses on this device that `clock` does not put first.
    fn unordered<'s>(&'s self, here: i32, clock: &'s Clock) -> impl Iterator<Item = &'s Access> {
        self.streams
            .iter()
            .filter(move |(_, stream)| stream.device == here)
            .flat_map(|(handle, stream)| {
                let known = clock.get(handle).copied().unwrap_or(0);
                stream
                    .accesses
                    .iter()
                    .rev()
                    .take_while(move |(number, _)| *number > known)
                    .map(|(_, access)| access)
            })
    }

    fn check_race(&mut self, here: i32, clock: &Clock, new: &Access, what: &str) {
        if self.unordered(here, clock).any(|old| old.clashes_with(new)) {
            self.violations.push(format!(
                "race on device {here}: {what} while other work on the same object is queued"
            ));
        }
    }

    /// Notes a violation if the host touches what queued work uses.
    pub fn touch(&mut self, bytes: Range<usize>, writes: bool, what: &str) -> Outcome {
        let here = device()?;
        let clock = self.host_clocks.entry(here).or_default().clone();
        self.check_race(here, &clock, &Access { bytes, writes }, what);
        Ok(())
    }

    pub fn enqueue(&mut self, handle: usize, work: Work, accesses: Vec<Access>) -> Outcome {
        let here = device()?;
        let mut clock = self.stream(handle)?.clock.clone();
        merge(&mut clock, self.host_clocks.entry(here).or_default());
        for access in &accesses {
            self.check_race(here, &clock, access, "work was queued");
        }
        if matches!(work, Work::Reduce { .. })
            && self
                .unordered(here, &clock)
                .any(|old| self.comms.contains_key(&old.bytes.start))
        {
            self.count("additions beside a transfer");
        }
        let stream = self.stream(handle)?;
        stream.queue.push_back(work);
        let number = stream.done + stream.queue.len() as u64;
        clock.insert(handle, number);
        stream.clock = clock;
        stream
            .accesses
            .extend(accesses.into_iter().map(|access| (number, access)));
        Ok(())
    }

    /// The host has seen everything in `clock` finish.
    pub fn observe(&mut self, here: i32, clock: &Clock) {
        merge(self.host_clocks.entry(here).or_default(), clock);
        for (handle, &known) in clock {
            if let Some(stream) = self.streams.get_mut(handle) {
                stream.accesses.retain(|&(number, _)| number > known);
            }
        }
    }

    pub fn has_reached(&self, stream: usize, number: u64) -> bool {
        self.streams
            .get(&stream)
            .is_none_or(|stream| stream.done >= number)
    }
}
