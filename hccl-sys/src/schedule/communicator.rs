//! Making and owning communicators.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr::null_mut;
use std::rc::Rc;

use shardwright_comm_groups::ExpansionMode;

use super::error::release;
use super::stream::{Resource, User};
use super::{Device, Error};
use crate::abi::*;

/// How repeatable HCCL's own collectives are. Our schedules do not depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Determinism {
    /// The fastest algorithm.
    Off = 0,
    /// The same bits from run to run.
    Repeatable = 1,
    /// A fixed order, where the hardware has one.
    Strict = 2,
}

/// Settings of a new communicator. What is not set comes from HCCL's environment variables.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    buffer_mib: Option<u32>,
    determinism: Option<Determinism>,
    mode: ExpansionMode,
    name: String,
}

impl Config {
    /// Sets the size of the staging buffer. The communicator takes twice that.
    pub fn with_buffer_mib(self, mib: u32) -> Self {
        Self {
            buffer_mib: Some(mib),
            ..self
        }
    }

    /// Sets the determinism of HCCL's own collectives.
    pub fn with_determinism(self, determinism: Determinism) -> Self {
        Self {
            determinism: Some(determinism),
            ..self
        }
    }

    /// Sets where operations are planned.
    pub fn with_mode(self, mode: ExpansionMode) -> Self {
        Self { mode, ..self }
    }

    /// Sets a name of up to 127 bytes that no other communicator has.
    pub fn with_name(self, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }

    pub(super) fn to_raw(&self, device: &Device) -> Result<HcclCommConfig, Error> {
        // SAFETY: it takes nothing.
        let capability = unsafe { device.library().HcclGetCommConfigCapability() }.unwrap_or(0);
        let mut raw = HcclCommConfig::new(capability);
        if self.buffer_mib == Some(0) {
            return Err(Error::Invalid(
                "a communicator's buffer needs at least 1 MiB".into(),
            ));
        }
        if self.name.len() >= raw.hcclCommName.len() || self.name.contains('\0') {
            return Err(Error::Invalid(format!(
                "{:?} is no communicator name: use up to 127 bytes and no NUL",
                self.name
            )));
        }
        if self.mode != ExpansionMode::Default
            && capability <= HCCL_COMM_CONFIG_OP_EXPANSION_MODE.0.unsigned_abs()
        {
            return Err(Error::Invalid(
                "this HCCL is too old to give a communicator its own expansion mode".into(),
            ));
        }
        raw.hcclBufferSize = self.buffer_mib.unwrap_or(raw.hcclBufferSize);
        raw.hcclDeterministic = self
            .determinism
            .map_or(raw.hcclDeterministic, |level| level as u32);
        raw.hcclOpExpansionMode = self.mode.code();
        for (slot, byte) in raw.hcclCommName.iter_mut().zip(self.name.bytes()) {
            *slot = c_char::from_ne_bytes([byte]);
        }
        Ok(raw)
    }
}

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
}

#[derive(Debug)]
pub(super) struct Handle {
    raw: HcclComm,
    user: User,
    pub parent: Option<Rc<Handle>>,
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
        Self::adopt(device, raw, None)
    }

    /// Joins the ranks of a rank table, and blocks until all have come.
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
        Self::adopt(device, raw, None)
    }

    /// Takes a handle that HCCL has just returned.
    pub(super) fn adopt(
        device: &Device,
        raw: HcclComm,
        parent: Option<Rc<Handle>>,
    ) -> Result<Self, Error> {
        let handle = Rc::new(Handle {
            raw,
            user: User::default(),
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
        })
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
    fn user(&self) -> &User {
        &self.user
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: a stream with work on it, or a communicator cut from it, would still hold it.
        release(|| unsafe { call!(self.device.library(), HcclCommDestroy(self.raw)) });
    }
}
