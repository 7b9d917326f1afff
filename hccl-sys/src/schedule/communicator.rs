//! Making and owning communicators.

use std::cell::RefCell;
use std::ffi::CString;
use std::path::Path;
use std::ptr::null_mut;
use std::rc::Rc;

use super::error::release;
use super::links::Prepared;
use super::ownership::{Resource, Users};
use super::{Config, Device, Error, Queueing};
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
    pub(super) prepared: Vec<Prepared>,
}

/// The global communicator that another was cut from, and the ranks that its members have there.
type Parent = (Rc<Handle>, Vec<u32>);

pub(super) struct Handle {
    raw: HcclComm,
    users: Users,
    late_targets: RefCell<Vec<Rc<dyn Resource>>>,
    is_borrowed: bool,
    pub parent: Option<Parent>,
    pub device: Device,
}

impl Communicator {
    /// Joins the `ranks` that pass the same [`Device::root_info`], and blocks until all have come.
    ///
    /// # Errors
    /// If the rank or a setting is invalid, or a rank does not come within `HCCL_CONNECT_TIMEOUT`.
    pub fn from_root_info(
        device: &Device,
        root: &HcclRootInfo,
        rank: u32,
        ranks: u32,
        config: &Config,
    ) -> Result<Self, Error> {
        if rank >= ranks {
            return Err(Error::Invalid(format!(
                "there is no rank {rank} among {ranks}"
            )));
        }
        let (config, mut raw) = (config.to_raw(device)?, null_mut());
        // SAFETY: it reads the two structures and writes one handle.
        unsafe {
            call!(
                device.library(),
                HcclCommInitRootInfoConfig(ranks, root, rank, &config, &mut raw)
            )
        }?;
        Self::adopt(device, raw, None, false)?.connected()
    }

    /// Joins the ranks of a rank table, and blocks until all have come. A device has one such communicator
    /// at a time; if a framework holds it, [borrow](Self::borrow_raw) that.
    ///
    /// # Errors
    /// If the file is missing or HCCL refuses it, as it does when servers' ranks interleave; or as for root info.
    pub fn from_rank_table(
        device: &Device,
        table: impl AsRef<Path>,
        rank: u32,
        config: &Config,
    ) -> Result<Self, Error> {
        let table = table.as_ref();
        let unusable = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!("rank table {}: {why}", table.display()))
        };
        let path = CString::new(table.as_os_str().as_encoded_bytes())
            .map_err(|_| unusable(&"the path holds a NUL"))?;
        if path.as_bytes_with_nul().len() > 4096 {
            return Err(unusable(&"HCCL takes paths of up to 4,095 bytes"));
        }
        table.metadata().map_err(|cause| unusable(&cause))?;
        let (mut config, mut raw) = (config.to_raw(device)?, null_mut());
        // SAFETY: it reads a C string and the settings, and writes one handle.
        unsafe {
            call!(
                device.library(),
                HcclCommInitClusterInfoConfig(path.as_ptr(), rank, &mut config, &mut raw)
            )
        }?;
        Self::adopt(device, raw, None, false)?.connected()
    }

    /// Wraps a communicator that something else owns, such as a framework's. It is never destroyed
    /// here. All its ranks call this together, as it makes the links that schedules need.
    ///
    /// Only a global communicator can be cut into teams, so this one starts out queueing
    /// [by distance](Queueing::ByDistance).
    ///
    /// # Errors
    /// If HCCL does not know the handle, or a rank does not come in time.
    ///
    /// # Safety
    /// `raw` is a communicator of this device. It stays valid, and its owner has no work under way on
    /// it but on the streams that are passed here, until the result and those streams are dropped.
    pub unsafe fn borrow_raw(device: &Device, raw: HcclComm) -> Result<Self, Error> {
        let mut borrowed = Self::adopt(device, raw, None, true)?;
        borrowed.set_queueing(Queueing::ByDistance);
        borrowed.connected()
    }

    /// A communicator for some `members` of this one, this rank among them. They all give the same `id`.
    pub(super) fn cut(&self, members: &[u32], id: u64, config: &Config) -> Result<Self, Error> {
        let place = members
            .iter()
            .position(|&member| member == self.rank)
            .expect("a member") as u32;
        // HCCL only cuts from a global communicator.
        let (global, mut ranks) = match &self.handle.parent {
            Some((global, ranks)) => (
                global,
                members
                    .iter()
                    .map(|&member| ranks[member as usize])
                    .collect(),
            ),
            None => (&self.handle, members.to_vec()),
        };
        let device = &self.handle.device;
        let mut config = config.to_raw(device)?;
        let (size, mut parent, mut raw) = (ranks.len() as u32, global.raw, null_mut());
        // SAFETY: the parent is live, the list has `size` ranks, and it writes one handle.
        unsafe {
            call!(
                device.library(),
                HcclCreateSubCommConfig(
                    &mut parent,
                    size,
                    ranks.as_mut_ptr(),
                    id,
                    place,
                    &mut config,
                    &mut raw
                )
            )
        }?;
        Self::adopt(device, raw, Some((global.clone(), ranks)), false)?.connected()
    }

    fn adopt(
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
        let (mut rank, mut ranks, mut name) = (0, 0, [0u8; COMM_NAME_MAX_LENGTH as usize]);
        // SAFETY: the handle is live, and each output has the size that HCCL documents.
        unsafe {
            call!(device.library(), HcclGetRankId(raw, &mut rank))?;
            call!(device.library(), HcclGetRankSize(raw, &mut ranks))?;
            call!(
                device.library(),
                HcclGetCommName(raw, name.as_mut_ptr().cast())
            )?;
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
            prepared: Vec::new(),
        })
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
        let (library, mut status) = (self.handle.device.library(), HCCL_SUCCESS);
        // SAFETY: the handle is live, and it writes one status.
        unsafe { call!(library, HcclGetCommAsyncError(self.as_raw(), &mut status)) }?;
        super::error::check(library, "a queued transfer", Ok(status))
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
