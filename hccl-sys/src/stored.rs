//! Root info as bytes, for programs that carry it in their own messages.

use core::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{HCCL_ROOT_INFO_BYTES, HcclRootInfo};

impl Serialize for HcclRootInfo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.to_bytes())
    }
}

struct RootInfoBytes;

impl<'de> Visitor<'de> for RootInfoBytes {
    type Value = HcclRootInfo;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{HCCL_ROOT_INFO_BYTES} bytes")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<HcclRootInfo, E> {
        HcclRootInfo::from_bytes(bytes).ok_or_else(|| E::invalid_length(bytes.len(), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<HcclRootInfo, A::Error> {
        // One spare byte shows a sequence that is too long.
        let (mut bytes, mut len) = ([0; HCCL_ROOT_INFO_BYTES as usize + 1], 0);
        while len < bytes.len()
            && let Some(byte) = items.next_element()?
        {
            bytes[len] = byte;
            len += 1;
        }
        self.visit_bytes(&bytes[..len])
    }
}

impl<'de> Deserialize<'de> for HcclRootInfo {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(RootInfoBytes)
    }
}
