//! What the headers do inline, and no library exports.

use core::ffi::c_char;

use crate::abi::*;

impl HcclCommConfig {
    /// The defaults, for a library whose `HcclGetCommConfigCapability` returned `capability`.
    ///
    /// Libraries up to CANN 8.3 may not understand an unset buffer size or determinism, so they get 200 MiB and 0.
    pub fn new(capability: u32) -> Self {
        let mut prefix = [0; HCCL_COMM_CONFIG_INFO_BYTES as usize];
        prefix[..size_of::<usize>()].copy_from_slice(&size_of::<Self>().to_ne_bytes());
        prefix[size_of::<usize>()..][..4]
            .copy_from_slice(&HCCL_COMM_CONFIG_MAGIC_WORD.to_ne_bytes());
        prefix[size_of::<usize>() + 4..][..4]
            .copy_from_slice(&HCCL_COMM_CONFIG_VERSION.to_ne_bytes());
        let may_be_unset = capability > HCCL_COMM_CONFIG_SUPPORT_INIT_BY_ENV.0.unsigned_abs();
        Self {
            reserved: prefix.map(|byte| c_char::from_ne_bytes([byte])),
            hcclBufferSize: match may_be_unset {
                true => HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET,
                false => HCCL_COMM_DEFAULT_BUFFSIZE,
            },
            hcclDeterministic: match may_be_unset {
                true => HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET,
                false => HCCL_COMM_DEFAULT_DETERMINISTIC,
            },
            hcclCommName: [0; _],
            hcclUdi: [0; _],
            hcclOpExpansionMode: HCCL_COMM_DEFAULT_OP_EXPANSION_MODE,
            hcclRdmaTrafficClass: HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET,
            hcclRdmaServiceLevel: HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET,
            hcclWorldRankID: 0,
            hcclJobID: 0,
            aclGraphZeroCopyEnable: 0,
            hcclExecTimeOut: HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET,
            hcclAlgo: [0; _],
            hcclRetryEnable: [0; _],
            hcclRetryParams: [0; _],
            hcclBufferName: [0; _],
            hcclQos: HCCL_COMM_QOS_CONFIG_NOT_SET,
            hcclSymWinMaxMemSizePerRank: HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE,
        }
    }
}

/// Fills `config` as the newest header's inline function does. [`HcclCommConfig::new`] also serves older libraries.
///
/// # Safety
/// `config` is null, which does nothing, or valid for a write.
#[allow(non_snake_case, reason = "this is the C name")]
pub unsafe fn HcclCommConfigInit(config: *mut HcclCommConfig) {
    if !config.is_null() {
        // SAFETY: the caller's promise.
        unsafe { config.write(HcclCommConfig::new(u32::MAX)) }
    }
}

impl Default for HcclRootInfo {
    fn default() -> Self {
        Self { internal: [0; _] }
    }
}

impl HcclRootInfo {
    /// The bytes to send to the other ranks.
    pub fn to_bytes(&self) -> [u8; HCCL_ROOT_INFO_BYTES as usize] {
        self.internal.map(|byte| byte.to_ne_bytes()[0])
    }

    /// The reverse of [`to_bytes`](Self::to_bytes), or `None` for another length.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let bytes: &[u8; HCCL_ROOT_INFO_BYTES as usize] = bytes.try_into().ok()?;
        Some(Self {
            internal: bytes.map(|byte| c_char::from_ne_bytes([byte])),
        })
    }
}
