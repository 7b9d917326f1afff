//! Owning a communicator.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::ptr::null_mut;
use std::rc::Rc;

use shardwright_det_pipeline::Shape;
use shardwright_det_pipeline::queueing::Team;

use super::error::release;
use super::stream::{Queue, Resource, Users};
use super::{Config, Device, DeviceBuffer, Error, Queueing, Stream};
use crate::abi::*;

/// One rank's handle on a group of devices. It is destroyed once this is dropped and no queued work uses it.
///
/// All ranks make the same calls in the same order. [`Plan::realize`](shardwright_comm_groups::Plan::realize) cuts
/// sub-communicators from it.
#[derive(Debug)]
pub struct Communicator {
    pub(super) handle: Rc<Handle>,
    rank: u32,
    ranks: u32,
    name: String,
    pub(super) queueing: Queueing,
    pub(super) is_fully_linked: bool,
    /// The shapes whose links have been made, each by its [`server_ends`].
    pub(super) linked_shapes: HashSet<Vec<u32>>,
    /// The sub-communicators of each shape that has been queued by collectives.
    pub(super) teams: BTreeMap<Vec<u32>, Vec<(Team, Communicator)>>,
}

/// The global communicator that another was cut from, and the ranks that its members have there.
pub(super) struct Parent {
    pub global: Rc<Handle>,
    pub ranks: Vec<u32>,
}

pub(super) struct Handle {
    raw: HcclComm,
    users: Users,
    late_targets: RefCell<Vec<Rc<dyn Resource>>>,
    is_borrowed: bool,
    pub parent: Option<Parent>,
    pub device: Device,
}

pub(super) fn server_ends(shape: &Shape<'_>) -> Vec<u32> {
    (0..shape.servers())
        .map(|server| shape.ranks_of(server).end)
        .collect()
}

impl Communicator {
    pub(super) fn adopt(
        device: &Device,
        raw: HcclComm,
        parent: Option<Parent>,
        is_borrowed: bool,
    ) -> Result<Self, Error> {
        let handle = Rc::new(Handle {
            raw,
            users: Users::default(),
            late_targets: RefCell::default(),
            is_borrowed,
            parent,
            device: device.clone(),
        });
        let (mut rank, mut ranks) = (0, 0);
        let mut name = [0u8; COMM_NAME_MAX_LENGTH as usize];
        let library = device.library();
        // SAFETY: the handle is live, and each output has the size that HCCL documents.
        unsafe {
            call!(library, HcclGetRankId(raw, &mut rank))?;
            call!(library, HcclGetRankSize(raw, &mut ranks))?;
            call!(library, HcclGetCommName(raw, name.as_mut_ptr().cast()))?;
        }
        let name =
            String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default())
                .into_owned();
        Ok(Self {
            handle,
            rank,
            ranks,
            name,
            queueing: Queueing::default(),
            is_fully_linked: false,
            linked_shapes: HashSet::new(),
            teams: BTreeMap::new(),
        })
    }

    /// The communicator of this rank's team, in a shape that has been prepared.
    pub(super) fn team(&self, shape: &Shape<'_>, team: Team) -> &Self {
        if team == Team::World {
            return self;
        }
        let found = self.teams[&server_ends(shape)]
            .iter()
            .find(|(other, _)| *other == team);
        &found.expect("a prepared team").1
    }

    /// Lets `work` queue on `stream`, which then holds the buffers, this communicator and its teams.
    pub(super) fn enqueue(
        &self,
        buffers: &[&DeviceBuffer],
        stream: &Stream,
        work: impl FnOnce(&Queue) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let buffers = buffers
            .iter()
            .map(|buffer| buffer.0.clone() as Rc<dyn Resource>);
        let teams = self.teams.values().flatten().map(|(_, team)| team);
        let handles = teams
            .chain([self])
            .map(|team| team.handle.clone() as Rc<dyn Resource>);
        stream.enqueue(buffers.chain(handles), work)
    }

    /// Chooses how schedules hand their exchanges to HCCL. All ranks must choose alike.
    ///
    /// The default uses HCCL's own all-to-all and all-gather. For that, the first schedule of a shape
    /// cuts up to two more communicators, each of which takes 128 MiB of the device.
    pub fn set_queueing(&mut self, queueing: Queueing) {
        self.queueing = queueing;
    }

    /// This rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// HCCL's name for it, which fused kernels take.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The C handle.
    pub fn as_raw(&self) -> HcclComm {
        self.handle.raw
    }

    /// Asks whether the network has reported an error since work was queued.
    ///
    /// # Errors
    /// That error.
    pub fn check(&self) -> Result<(), Error> {
        let library = self.handle.device.library();
        let mut status = HCCL_SUCCESS;
        // SAFETY: the handle is live, and it writes one status.
        unsafe { call!(library, HcclGetCommAsyncError(self.as_raw(), &mut status)) }?;
        super::error::check(library, "a queued transfer", Ok(status))
    }
}

impl Handle {
    /// Takes part in cutting `size` ranks from this global communicator.
    ///
    /// # Safety
    /// `ranks` lists so many, or is null beside the `id` that says so.
    pub unsafe fn create_sub(
        &self,
        size: u32,
        ranks: *mut u32,
        id: u64,
        place: u32,
        config: &Config,
    ) -> Result<HcclComm, Error> {
        let config = &mut config.to_raw(&self.device)?;
        let (mut parent, mut new) = (self.raw, null_mut());
        // SAFETY: the parent is live, the caller vouches for the list, and it writes one handle.
        unsafe {
            call!(
                self.device.library(),
                HcclCreateSubCommConfig(&mut parent, size, ranks, id, place, config, &mut new)
            )
        }?;
        Ok(new)
    }
}

impl Resource for Handle {
    fn users(&self) -> &Users {
        &self.users
    }

    fn late_targets(&self) -> Option<&RefCell<Vec<Rc<dyn Resource>>>> {
        Some(&self.late_targets)
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.raw.fmt(f)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: a stream with work on it, or a communicator cut from it, would still hold it.
        let is_gone = !self.is_borrowed
            && release(|| unsafe { call!(self.device.library(), HcclCommDestroy(self.raw)) });
        for buffer in self.late_targets.take() {
            if is_gone {
                buffer.users().late_writers.update(|count| count - 1);
            } else {
                std::mem::forget(buffer);
            }
        }
    }
}
