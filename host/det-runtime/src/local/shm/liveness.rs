//! Knowing whether another process lives, without holding a descriptor for it.
//!
//! Rank `r` holds a POSIX lock on byte `r` of the job's segment. The kernel drops the lock when
//! the process ends, and a forked child, such as a data loader, does not inherit it.
//!
//! Such locks belong to a process: it cannot see its own, and closing any descriptor of the file
//! drops them all. So ranks that share a process are listed here, and close the file together.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use crate::local::Owner;
use crate::{Error, lock};

struct Holder {
    inode: u64,
    /// `None` once the rank has ended, while others of this process keep the file open.
    rank: Option<usize>,
    _file: Arc<OwnedFd>,
}

static HOLDERS: Mutex<Vec<Holder>> = Mutex::new(Vec::new());

pub struct LockedFile {
    /// Only `None` while it is dropped.
    file: Option<Arc<OwnedFd>>,
    inode: u64,
    rank: usize,
    owner: Owner,
}

/// Sets or tests a lock of some `kind` on the byte of `rank`, and returns the kind that results.
fn lock_byte(file: &OwnedFd, command: i32, kind: i32, rank: usize) -> std::io::Result<i32> {
    // SAFETY: the structure is plain integers, for which zero is valid.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    range.l_type = kind as _;
    range.l_whence = libc::SEEK_SET as _;
    range.l_start = rank as _;
    range.l_len = 1;
    // SAFETY: the descriptor is open, and the locking commands take a pointer to this structure.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(range.l_type.into()),
    }
}

impl LockedFile {
    pub fn new(file: OwnedFd, rank: usize) -> Result<Self, Error> {
        let status = rustix::fs::fstat(&file).map_err(Error::system("identify shared memory"))?;
        let inode = status.st_ino;
        let file = Arc::new(file);
        lock(&HOLDERS).push(Holder {
            inode,
            rank: Some(rank),
            _file: file.clone(),
        });
        let locked = Self {
            file: Some(file),
            inode,
            rank,
            owner: Owner::this_process(),
        };
        lock_byte(locked.file(), libc::F_SETLK, libc::F_WRLCK, rank)
            .map_err(Error::system("lock shared memory"))?;
        Ok(locked)
    }

    pub fn file(&self) -> &OwnedFd {
        self.file.as_ref().expect("an open file")
    }

    /// Whether `rank` still holds its lock. If the system will not say, it is taken to.
    pub fn is_held_by(&self, rank: usize) -> bool {
        let found = lock_byte(self.file(), libc::F_GETLK, libc::F_WRLCK, rank);
        let is_here = |holder: &Holder| holder.inode == self.inode && holder.rank == Some(rank);
        !found.is_ok_and(|kind| kind == libc::F_UNLCK) || lock(&HOLDERS).iter().any(is_here)
    }
}

impl Drop for LockedFile {
    fn drop(&mut self) {
        // In a forked child, the list may be locked for ever by a thread that is not there.
        if self.owner.is_forked() {
            return;
        }
        // If this fails, the lock goes with the file.
        let _ = lock_byte(self.file(), libc::F_SETLK, libc::F_UNLCK, self.rank);
        let mut holders = lock(&HOLDERS);
        // The file must close while the list is locked, or it could drop a newcomer's lock.
        self.file = None;
        let mut others_remain = false;
        for holder in holders
            .iter_mut()
            .filter(|holder| holder.inode == self.inode)
        {
            holder.rank.take_if(|rank| *rank == self.rank);
            others_remain |= holder.rank.is_some();
        }
        holders.retain(|holder| others_remain || holder.inode != self.inode);
    }
}
