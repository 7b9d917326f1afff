//! Serialisation. What is read goes through the validating constructors.

use core::fmt;

use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{AxisOrder, Family, Members, Meshes, Parallelism};

/// Written as a list of ranks.
impl Serialize for Members<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.ranks())
    }
}

/// Written as a list of lists of ranks, one group at a time.
impl Serialize for Family<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeSeq;
        let mut groups = serializer.serialize_seq(Some(self.count() as usize))?;
        self.groups()
            .try_for_each(|group| groups.serialize_element(&group))?;
        groups.end()
    }
}

impl Serialize for AxisOrder {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for AxisOrder {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Parser;
        impl Visitor<'_> for Parser {
            type Value = AxisOrder;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an axis order such as tp-cp-ep-dp-pp")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<AxisOrder, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_str(Parser)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredMeshes {
    world: u32,
    degrees: Parallelism,
    order: AxisOrder,
    shard_group: Option<u32>,
    expert_shard_group: Option<u32>,
}

impl Serialize for Meshes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        StoredMeshes {
            world: self.world(),
            degrees: self.degrees(),
            order: self.order(),
            shard_group: self.shard_group,
            expert_shard_group: self.expert_shard_group,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Meshes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredMeshes::deserialize(deserializer)?;
        let mut meshes = Self::new(stored.world, stored.degrees, stored.order);
        if let Some(shards) = stored.shard_group {
            meshes = meshes.and_then(|meshes| meshes.with_shard_group(shards));
        }
        if let Some(shards) = stored.expert_shard_group {
            meshes = meshes.and_then(|meshes| meshes.with_expert_shard_group(shards));
        }
        meshes.map_err(D::Error::custom)
    }
}
