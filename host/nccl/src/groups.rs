//! What ranks tell each other, and communicators for the named groups of a plan.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicPtr, Ordering::Acquire};

use cudarc::driver::{CudaStream, DevicePtrMut};
use shardwright_comm_groups::{Backend, Creation, Fingerprint, Rank, Settings};

use crate::library::{Config, NO_COLOR, UINT8, call};
use crate::{Communicator, Error};

impl Communicator {
    /// Waits for `stream`, and then for all ranks to say that their work has succeeded too.
    ///
    /// A rank that is aborted may still pass on what it has by then, which only it knows to be wrong. Where a result
    /// must not outlive such a failure, as before a checkpoint, call this in place of [`wait`](Self::wait).
    ///
    /// # Errors
    /// This rank's failure; or a timeout, as a rank that has failed stays away.
    pub fn confirm(&self, stream: &CudaStream) -> Result<(), Error> {
        self.wait(stream, None)?;
        self.gather(0, self.ranks()).map(drop)
    }

    /// One word from each of the `ranks`. NCCL's own all-gather needs no connection between every two of them.
    fn gather(&self, word: u64, ranks: u32) -> Result<Vec<u64>, Error> {
        const SIZE: usize = size_of::<u64>();
        let words = vec![word; ranks as usize];
        if ranks == 1 {
            return Ok(words);
        }
        let stream = self.context.default_stream();
        let mut all = stream.clone_htod(&words)?;
        let gathered = {
            let (start, _in_use) = all.device_ptr_mut(&stream);
            let own = start + u64::from(self.rank) * SIZE as u64;
            self.enqueue(&stream, |link, lane| {
                // SAFETY: the slice has a word for each rank, and is kept until the stream has run this.
                unsafe {
                    call!(
                        self.nccl,
                        ncclAllGather(own, start, SIZE, UINT8, link.handle, lane)
                    )
                }?;
                self.settle(link, "ncclAllGather", self.timeout)
            })
        };
        if let Err(error) = gathered.and_then(|()| self.wait(&stream, None)) {
            self.release_after_failure(all);
            return Err(error);
        }
        let words = stream.clone_dtoh(&all)?;
        self.wait(&stream, None)?;
        Ok(words)
    }

    pub(crate) fn find_servers(&mut self, rank: u32, ranks: u32) -> Result<(), Error> {
        // Containers on one machine share this. Without it, all ranks count as one server, which only costs speed.
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let mut hasher = DefaultHasher::new();
        boot.hash(&mut hasher);
        self.rank = rank;
        let hosts = self.gather(hasher.finish(), ranks)?;
        self.set_place(rank, hosts);
        Ok(())
    }

    /// Takes part in one `ncclCommSplit`, as one of `members`, which ascend, or in no group if it is not among them.
    fn split(&self, members: &[u32]) -> Result<Option<Self>, Error> {
        let place = members.binary_search(&self.rank).ok();
        let mut group = Self::unlinked(&self.context, self.timeout)?;
        // One rank needs no connection, and this may have no handle to split.
        if self.ranks() == 1 {
            return Ok(place.map(|_| group));
        }
        let color = place.map_or(NO_COLOR, |_| members[0] as c_int);
        // NCCL writes the new handle from a thread of its own, so after a failure this is never freed.
        let slot = ManuallyDrop::new(Box::new(AtomicPtr::default()));
        self.with_link(|link| {
            let (key, config) = (self.rank as c_int, &mut Config::non_blocking());
            // SAFETY: the handle is live, the configuration is read before it returns, and the slot outlives the work.
            unsafe {
                call!(
                    self.nccl,
                    ncclCommSplit(link.handle, color, key, slot.as_ptr(), config)
                )
            }?;
            self.settle(link, "ncclCommSplit", self.timeout)?;
            self.poll(self.timeout, || {
                Ok(place.is_none() || !slot.load(Acquire).is_null())
            })
        })?;
        let handle = ManuallyDrop::into_inner(slot).into_inner();
        let Some(place) = place else { return Ok(None) };
        let hosts = members.iter().map(|&member| self.hosts[member as usize]);
        group.set_place(place as u32, hosts.collect());
        group.with_link(|link| {
            link.handle = handle;
            group.settle(link, "ncclCommSplit", self.timeout)
        })?;
        Ok(Some(group))
    }
}

/// Lets [`Plan::realize`](shardwright_comm_groups::Plan::realize) make each family of groups with one `ncclCommSplit`.
/// A group of one rank gets a communicator too, and groups on the host get none.
impl Backend for Communicator {
    type Error = Error;

    fn place(&self) -> (Rank, u32) {
        (Rank(self.rank), self.ranks())
    }

    fn compare(&mut self, ours: Fingerprint) -> Result<Option<(Rank, Fingerprint)>, Error> {
        let all = self.gather(ours.0, self.ranks())?;
        let mut theirs = (0..).map(Rank).zip(all.into_iter().map(Fingerprint));
        Ok(theirs.find(|&(_, theirs)| theirs != ours))
    }

    fn create(&mut self, creation: &Creation<'_>) -> Result<Option<Self>, Error> {
        self.create_family([*creation].into_iter())
    }

    fn create_family<'p>(
        &mut self,
        creations: impl Iterator<Item = Creation<'p>>,
    ) -> Result<Option<Self>, Error> {
        let mut on_devices = creations.filter(|one| !one.settings.on_host).peekable();
        if on_devices.peek().is_none() {
            return Ok(None);
        }
        let own = on_devices.find(|one| one.members.position(Rank(self.rank)).is_some());
        let members = own.iter().flat_map(|own| own.members.ranks());
        let members = Vec::from_iter(members.map(|rank| rank.0));
        match members.last().filter(|&&last| last >= self.ranks()) {
            Some(last) => Err(Error::Invalid(format!(
                "there is no rank {last} among {}",
                self.ranks()
            ))),
            None => self.split(&members),
        }
    }

    fn duplicate(&mut self, _: Settings, _: usize) -> Result<Option<Self>, Error> {
        self.split(&Vec::from_iter(0..self.ranks()))
    }

    fn alone(&mut self) -> Result<Option<Self>, Error> {
        Self::unlinked(&self.context, self.timeout).map(Some)
    }
}
