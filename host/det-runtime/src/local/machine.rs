//! What a rank shares with the other ranks of its machine, once for all its groups.

#[cfg(target_os = "linux")]
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::inbox::Inbox;
#[cfg(target_os = "linux")]
use super::shm::Segments;
use super::{
    Area, Block, CachePadded, Caches, Location, Registered, SharedState, Span, SubgroupRegistry,
};
use crate::{Element, Error, lock};

/// Each barrier reads a flag of every rank, so there is a limit.
const MAX_RANKS: usize = 4096;

enum Memory {
    /// Threads reach all of each other's memory.
    Threads(Arc<SubgroupRegistry>),
    #[cfg(target_os = "linux")]
    Processes(Arc<Segments>),
}

/// A mapping of one area of all ranks, as far as a communicator has needed it.
#[derive(Default)]
pub struct Window(Option<Block>);

impl Window {
    fn span(&self) -> Span {
        self.0.as_ref().map_or(Span::EMPTY, Block::span)
    }
}

/// One rank's view of its machine. The ranks there are numbered from zero.
pub struct Machine {
    memory: Memory,
    inboxes: Block,
    ranks: usize,
    me: usize,
    scratch_bytes: u64,
    /// A call takes one and puts it back, so a rank has as many as it has had calls at one time.
    idle_scratch: Mutex<Vec<Block>>,
    retired_scratch: Mutex<Vec<Block>>,
}

impl Machine {
    fn inbox_bytes(ranks: usize) -> u64 {
        (ranks * size_of::<Inbox>()) as u64
    }

    pub fn check_size(ranks: usize) -> Result<(), Error> {
        if ranks > MAX_RANKS {
            return Err(Error::Setup(format!(
                "{ranks} ranks on one machine are more than {MAX_RANKS}"
            )));
        }
        Ok(())
    }

    /// # Safety
    /// `inboxes` is used for nothing else, by this rank or any other.
    unsafe fn new(
        memory: Memory,
        inboxes: Block,
        ranks: usize,
        me: usize,
        scratch_bytes: u64,
    ) -> Result<Self, Error> {
        assert!(inboxes.span().len() as u64 >= Self::inbox_bytes(ranks));
        // It is used in two halves, which must not share a pair of cache lines.
        let scratch_bytes = (scratch_bytes & !1)
            .checked_next_multiple_of(2 * align_of::<CachePadded<u8>>() as u64)
            .ok_or_else(|| {
                Error::Setup(format!("a scratch of {scratch_bytes} bytes is too large"))
            })?;
        let machine = Self {
            memory,
            inboxes,
            ranks,
            me,
            scratch_bytes,
            idle_scratch: Mutex::default(),
            retired_scratch: Mutex::default(),
        };
        // A job that has too little memory should fail now, and not in its first large call.
        machine.return_scratch(machine.take_scratch()?);
        // The system is asked now, so that no call allocates.
        machine.caches();
        Ok(machine)
    }

    /// The views of `ranks` threads of this process.
    pub fn of_threads(ranks: usize, scratch_bytes: u64) -> Result<Vec<Self>, Error> {
        Self::check_size(ranks)?;
        let inboxes = Block::private(Self::inbox_bytes(ranks))?;
        let registry = Arc::new(SubgroupRegistry::default());
        let view = |me| {
            let memory = Memory::Threads(registry.clone());
            // SAFETY: the block is new, and only these views get it.
            unsafe { Self::new(memory, inboxes.clone(), ranks, me, scratch_bytes) }
        };
        (0..ranks).map(view).collect()
    }

    pub fn caches(&self) -> Caches {
        Caches::agreed_through(&self.inbox(0).caches)
    }

    /// Where threads find each other's subgroups; `None` among processes.
    pub fn registry(&self) -> Option<&SubgroupRegistry> {
        match &self.memory {
            Memory::Threads(registry) => Some(registry),
            #[cfg(target_os = "linux")]
            Memory::Processes(_) => None,
        }
    }

    /// Whether a rank has ended, or dropped everything of the job. A thread cannot end unseen.
    pub fn has_died(&self, rank: usize) -> bool {
        match (&self.memory, rank) {
            (Memory::Threads(_), _) => false,
            #[cfg(target_os = "linux")]
            (Memory::Processes(segments), rank) => segments.has_died(rank),
        }
    }

    pub fn inbox(&self, rank: usize) -> &Inbox {
        assert!(rank < self.ranks);
        // SAFETY: `new` checked that all inboxes fit, and their fields are atomics or cells.
        unsafe { &*self.inboxes.span().as_ptr().cast::<Inbox>().add(rank) }
    }

    pub fn own_inbox(&self) -> &Inbox {
        self.inbox(self.me)
    }

    pub fn set_last_fault(&self, fault: u64) {
        self.own_inbox().last_fault.0.store(fault, Release);
    }

    pub fn last_fault(&self, rank: usize) -> u64 {
        self.inbox(rank).last_fault.0.load(Acquire)
    }

    /// A new block that lives until `holders` ranks have dropped it.
    fn create(&self, bytes: u64, holders: usize) -> Result<Block, Error> {
        match (&self.memory, holders) {
            (Memory::Threads(_), _) => Block::private(bytes),
            #[cfg(target_os = "linux")]
            (Memory::Processes(segments), holders) => {
                segments.create(Area::Internal, bytes, holders)
            }
        }
    }

    /// The state of a new group, which each of the other `members` attaches once.
    pub fn create_state(&self, members: usize) -> Result<SharedState, Error> {
        let block = self.create(SharedState::bytes(members), members)?;
        // SAFETY: the block is new, and its handle is only given out as that of a state.
        Ok(unsafe { SharedState::new(block, members) })
    }

    /// The state that another process created for this rank and others.
    pub fn attach_state(&self, handle: u64, members: usize) -> Result<SharedState, Error> {
        match (&self.memory, handle, members) {
            (Memory::Threads(_), ..) => unreachable!("threads find their groups in the registry"),
            #[cfg(target_os = "linux")]
            (Memory::Processes(segments), handle, members) => {
                let block = segments.attach(handle, SharedState::bytes(members))?;
                // SAFETY: its creator counted this rank as a holder, so the block is still a state.
                Ok(unsafe { SharedState::new(block, members) })
            }
        }
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.scratch_bytes
    }

    pub fn take_scratch(&self) -> Result<Block, Error> {
        let idle = lock(&self.idle_scratch).pop();
        idle.map_or_else(|| self.create(self.scratch_bytes, 1), Ok)
    }

    pub fn return_scratch(&self, scratch: Block) {
        lock(&self.idle_scratch).push(scratch);
    }

    /// Keeps the scratch of a failed call from ever being used again, as a late peer may write to it.
    pub fn retire_scratch(&self, scratch: Block) {
        lock(&self.retired_scratch).push(scratch);
    }

    pub fn allocate<T: Element>(&self, len: usize) -> Result<Registered<T>, Error> {
        match &self.memory {
            #[cfg(target_os = "linux")]
            Memory::Processes(segments) if len > 0 => {
                let bytes = (len as u64).saturating_mul(T::DTYPE.size());
                let block = segments.create(Area::Buffers, bytes, 1)?;
                // SAFETY: the block is new, and others only write to it while a call borrows it.
                Ok(unsafe { Registered::shared(block) })
            }
            _ => Registered::private(len),
        }
    }

    /// What the other ranks find a caller's buffer by, if they can reach it, and whether they may write to it. They may
    /// only write to what its owner can take back from them.
    pub fn locate(&self, buffer: Span) -> Option<(Location, bool)> {
        match &self.memory {
            Memory::Threads(_) => {
                let (handle, len) = (buffer.address(), buffer.len() as u64);
                Some((Location { handle, len }, true))
            }
            #[cfg(target_os = "linux")]
            Memory::Processes(segments) => lock(&segments.registered).locate(buffer),
        }
    }

    /// After a fault is recorded in `state`, makes sure that no member will write to `output` again.
    ///
    /// # Safety
    /// `output` was located as writable, or is empty, and the caller has it borrowed mutably.
    pub unsafe fn take_back(&self, state: &SharedState, output: Span) {
        let is_revoked = match (&self.memory, output) {
            // A thread's work ends by itself, and it may be reading our input too.
            (Memory::Threads(_), _) => false,
            #[cfg(target_os = "linux")]
            (Memory::Processes(segments), output) => {
                // SAFETY: this is our caller's promise.
                !state.is_anyone_working() || unsafe { lock(&segments.registered).revoke(output) }
            }
        };
        while !is_revoked && state.is_anyone_working() {
            std::thread::yield_now();
        }
    }

    /// The memory at a location that another rank posted. It stays mapped while `window` is
    /// unchanged, and only a call of `widen` changes that.
    pub fn resolve(&self, window: &Window, location: Location) -> Span {
        let Location { handle, len } = location;
        if self.registry().is_some() {
            return Span::at_address(handle, len);
        }
        window.span().slice(handle..handle + len)
    }

    /// Makes `window` cover the first `extent` bytes of an area.
    pub fn widen(&self, window: &mut Window, area: Area, extent: u64) -> Result<(), Error> {
        let covered = window.span().len() as u64;
        match (&self.memory, area) {
            #[cfg(target_os = "linux")]
            (Memory::Processes(segments), area) if covered < extent => {
                window.0 = Some(segments.map_start(area, extent)?);
            }
            _ => {}
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
impl Machine {
    /// Creates the shared memory of `ranks` processes, as the first of them.
    pub fn create_shared(ranks: usize, scratch_bytes: u64) -> Result<Self, Error> {
        let segments = Segments::create_files()?;
        let inboxes = segments.create(Area::Internal, Self::inbox_bytes(ranks), ranks)?;
        let memory = Memory::Processes(segments);
        // SAFETY: the block is new, and the other ranks attach it as their inboxes.
        unsafe { Self::new(memory, inboxes, ranks, 0, scratch_bytes) }
    }

    /// Joins the shared memory that the first process sent the `descriptors` of.
    pub fn join_shared(
        descriptors: [OwnedFd; 2],
        ranks: usize,
        me: usize,
        scratch_bytes: u64,
    ) -> Result<Self, Error> {
        let segments = Segments::new(descriptors, me)?;
        let inboxes = segments.attach(Segments::FIRST_BLOCK, Self::inbox_bytes(ranks))?;
        let memory = Memory::Processes(segments);
        // SAFETY: the inboxes are the first block after the header, and every rank is a holder.
        unsafe { Self::new(memory, inboxes, ranks, me, scratch_bytes) }
    }

    /// What another process needs to join; nothing among threads.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match &self.memory {
            Memory::Threads(_) => Vec::new(),
            Memory::Processes(segments) => [Area::Internal, Area::Buffers]
                .map(|area| segments.file(area).as_fd())
                .into(),
        }
    }
}
