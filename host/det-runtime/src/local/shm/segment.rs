//! Anonymous shared memory: creating, reserving and mapping it.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::fs::{FallocateFlags, MemfdFlags, Mode, fallocate, fchmod, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use crate::Error;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub fn create() -> Result<OwnedFd, Error> {
    let segment = memfd_create("shardwright", MemfdFlags::CLOEXEC);
    let private =
        segment.and_then(|segment| fchmod(&segment, Mode::RUSR | Mode::WUSR).map(|()| segment));
    private.map_err(Error::system("create shared memory"))
}

/// Checks that there is room for `needed` bytes at `offset` of a segment. A memfd has no quota, so
/// asking for too much would end in a signal and not in an error.
pub fn check_room(offset: u64, needed: u64) -> Result<(), Error> {
    let file_limit = getrlimit(Resource::Fsize)
        .current
        .map(|limit| limit.saturating_sub(offset));
    let limits = [file_limit, free_memory(), cgroup_limit()];
    let available = limits.into_iter().flatten().min().unwrap_or(u64::MAX);
    if needed > available {
        return Err(Error::OutOfMemory { needed, available });
    }
    Ok(())
}

/// Backs a range with pages now, so that touching it later cannot raise SIGBUS.
pub fn reserve(segment: &OwnedFd, offset: u64, needed: u64) -> Result<(), Error> {
    check_room(offset, needed)?;
    rustix::io::retry_on_intr(|| fallocate(segment, FallocateFlags::empty(), offset, needed))
        .map_err(Error::system("reserve shared memory"))
}

/// Gives the pages of a range back, and returns whether it now reads as zeros.
pub fn release(segment: &OwnedFd, offset: u64, len: u64) -> bool {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fallocate(segment, flags, offset, len).is_ok()
}

fn free_memory() -> Option<u64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kib = info
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(kib.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

/// The container's limit, less what it holds that the kernel cannot evict.
fn cgroup_limit() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = std::path::Path::new(groups.lines().find_map(|line| line.strip_prefix("0::"))?);
    let room = own.ancestors().filter_map(|group| {
        let read = |file| {
            std::fs::read_to_string(format!("/sys/fs/cgroup{}/{file}", group.display())).ok()
        };
        let limit = read("memory.max")?.trim().parse::<u64>().ok()?;
        let stat = read("memory.stat")?;
        let held = stat
            .lines()
            .filter_map(|line| line.strip_prefix("anon ").or(line.strip_prefix("shmem ")));
        Some(limit.saturating_sub(held.filter_map(|bytes| bytes.parse::<u64>().ok()).sum()))
    });
    room.min()
}

/// Part of a segment in this process's address space.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping is only an address range; its users answer for what they do there.
unsafe impl Send for Mapping {}
// SAFETY: no method reads or writes the memory.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(segment: &OwnedFd, offset: u64, len: u64) -> Result<Self, Error> {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        let anywhere = std::ptr::null_mut();
        // SAFETY: the kernel picks an unused address, so no existing memory is affected.
        let start = unsafe { mmap(anywhere, len, READ_WRITE, MapFlags::SHARED, segment, offset) };
        let start = start.map_err(Error::system("map shared memory"))?;
        Ok(Self {
            start: NonNull::new(start.cast()).expect("a mapping is never at zero"),
            len,
        })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and whatever borrowed from it has ended.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
