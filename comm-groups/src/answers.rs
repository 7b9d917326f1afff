//! What a plan says about communicators and ranks.

use shardwright_topology::Bytes;

use crate::{Members, Settings};

/// Which communicator serves a group. It is the same on every rank, and later creations have greater ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommunicatorId {
    pub(crate) family: u32,
    pub(crate) group: u32,
}

impl CommunicatorId {
    /// The communicator of the whole job, which exists before any plan.
    pub const WORLD: Self = Self {
        family: 0,
        group: 0,
    };

    /// A number that no other communicator of the plan has. The world's is 0, and the others are not consecutive.
    pub fn to_u64(self) -> u64 {
        u64::from(self.family) << 32 | u64::from(self.group)
    }
}

/// One communicator to create. Every rank, member or not, meets the same ones in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Creation<'p> {
    /// Its identity.
    pub id: CommunicatorId,
    /// The first name that needs it.
    pub family: &'p str,
    /// The group's number under that name.
    pub group: u32,
    /// Its ranks.
    pub members: Members<'p>,
    /// How to create it.
    pub settings: Settings,
}

impl Creation<'_> {
    /// A name that no other communicator of the plan has, such as `tp_3`.
    pub fn name(&self) -> impl core::fmt::Display {
        struct Name<'p>(&'p str, u32);
        impl core::fmt::Display for Name<'_> {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, "{}_{}", self.0, self.1)
            }
        }
        Name(self.family, self.group)
    }
}

/// One rank's place under one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Membership<'p> {
    /// The family's name.
    pub family: &'p str,
    /// The number of the rank's group.
    pub group: u32,
    /// The group's ranks.
    pub members: Members<'p>,
    /// The rank's position among them.
    pub position: u32,
    /// The communicator. A lone rank has none, unless the group is exclusive or on the host.
    pub communicator: Option<CommunicatorId>,
    /// The family's settings.
    pub settings: Settings,
}

/// What one rank's communicators take on its device: twice the buffer of each, the world's included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BufferMemory {
    /// How many communicators the device has.
    pub communicators: u32,
    /// Their memory.
    pub with_reuse: Bytes,
    /// The memory if every name had its own.
    pub without_reuse: Bytes,
}
