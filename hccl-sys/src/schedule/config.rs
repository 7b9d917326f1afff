//! The settings of a new communicator.

use std::ffi::c_char;

use shardwright_comm_groups::ExpansionMode;

use super::{Device, Error};
use crate::abi::*;

/// The default of `HCCL_EXEC_TIMEOUT`.
const USUAL_DEVICE_WAIT_SECONDS: i32 = 1836;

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
    retry: Option<bool>,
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

    /// Turns HCCL's operator retry between servers on or off. Our schedules run either way, unless
    /// they are queued as [`OneBatch`](super::Queueing::OneBatch).
    pub fn with_retry(self, retry: bool) -> Self {
        Self {
            retry: Some(retry),
            ..self
        }
    }

    pub(super) fn to_raw(&self, device: &Device) -> Result<HcclCommConfig, Error> {
        // SAFETY: it takes nothing.
        let capability = unsafe { device.library().HcclGetCommConfigCapability() }.unwrap_or(0);
        let has = |feature: HcclCommConfigCapability| capability > feature.0.unsigned_abs();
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
        if self.mode != ExpansionMode::Default && !has(HCCL_COMM_CONFIG_OP_EXPANSION_MODE) {
            return Err(Error::Invalid(
                "this HCCL is too old to give a communicator its own expansion mode".into(),
            ));
        }
        raw.hcclBufferSize = self.buffer_mib.unwrap_or(raw.hcclBufferSize);
        raw.hcclDeterministic = self
            .determinism
            .map_or(raw.hcclDeterministic, |level| level as u32);
        raw.hcclOpExpansionMode = self.mode.code();
        write_text(&mut raw.hcclCommName, &self.name);
        if let Some(retry) = self.retry.map(u8::from) {
            if !has(HCCL_COMM_CONFIG_RETRY) {
                return Err(Error::Invalid(
                    "this HCCL is too old to give a communicator its own retry setting".into(),
                ));
            }
            write_text(&mut raw.hcclRetryEnable, &format!("L1:{retry}, L2:{retry}"));
        }
        // HCCL ends a wait on the device by itself, which must not come before our timeout.
        let seconds = device.timeout_ms() / 1000 + 1;
        if seconds > USUAL_DEVICE_WAIT_SECONDS && has(HCCL_COMM_CONFIG_EXEC_TIMEOUT) {
            raw.hcclExecTimeOut = seconds;
        }
        Ok(raw)
    }
}

fn write_text(field: &mut [c_char], text: &str) {
    for (slot, byte) in field.iter_mut().zip(text.bytes()) {
        *slot = c_char::from_ne_bytes([byte]);
    }
}
