//! The ways to get a job's first communicator.

use std::ffi::CString;
use std::path::Path;
use std::ptr::null_mut;

use super::{Communicator, Config, Device, Error, Queueing};
use crate::{HcclComm, HcclRootInfo};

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
        let config = config.to_raw(device)?;
        let mut raw = null_mut();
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
        let mut config = config.to_raw(device)?;
        let mut raw = null_mut();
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
}
