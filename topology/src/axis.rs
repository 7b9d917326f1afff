//! The name of a mesh's axis, and what can be wrong with axes.

use core::fmt;

use crate::Rank;

pub(crate) const MAX_AXES: usize = 8;

/// The name of a mesh axis, held inline.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AxisName {
    bytes: [u8; Self::MAX_BYTES],
    len: u8,
}

impl AxisName {
    /// The longest name, in bytes of UTF-8.
    pub const MAX_BYTES: usize = 15;
    pub(crate) const UNUSED: Self = Self {
        bytes: [0; Self::MAX_BYTES],
        len: 0,
    };

    pub(crate) fn new(name: &str) -> Result<Self, MeshError> {
        if name.is_empty() || name.len() > Self::MAX_BYTES {
            return Err(MeshError::BadName { bytes: name.len() });
        }
        let mut bytes = [0; Self::MAX_BYTES];
        bytes[..name.len()].copy_from_slice(name.as_bytes());
        Ok(Self {
            bytes,
            len: name.len() as u8,
        })
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        core::str::from_utf8(&self.bytes[..usize::from(self.len)]).unwrap_or_default()
    }
}

impl fmt::Display for AxisName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for AxisName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.as_str())
    }
}

error_enum! {
    /// Why a mesh could not be built or queried.
    #[derive(Eq)]
    pub enum MeshError {
        /// An axis has size 0.
        #[non_exhaustive]
        Zero { axis: AxisName } => "axis {axis} has size 0; sizes start at 1";
        /// More than [`Mesh::MAX_AXES`](crate::Mesh::MAX_AXES) axes.
        #[non_exhaustive]
        TooManyAxes { given: usize } => "{given} axes given, but a mesh has at most {MAX_AXES}";
        /// The ranks do not fit in `u32`.
        TooManyRanks => "the mesh has more than {} ranks", u32::MAX;
        /// A name is empty or longer than [`AxisName::MAX_BYTES`].
        #[non_exhaustive]
        BadName { bytes: usize } => "an axis name has 1 to {} bytes, not {bytes}", AxisName::MAX_BYTES;
        /// A name is given twice.
        #[non_exhaustive]
        RepeatedAxis { axis: AxisName } => "axis {axis} is named twice";
        /// The mesh has no axis of this name.
        #[non_exhaustive]
        UnknownAxis { axis: AxisName } => "the mesh has no axis named {axis}";
        /// The rank is not in the mesh.
        #[non_exhaustive]
        NotAMember { rank: Rank } => "rank {rank} is not in the mesh";
        /// A coordinate is past the end of its axis.
        #[non_exhaustive]
        OutOfRange { axis: AxisName, index: u32, size: u32 }
            => "coordinate {index} is past the end of axis {axis}, of size {size}";
        /// A list of coordinates or ranks has the wrong length.
        #[non_exhaustive]
        WrongLength { given: usize, expected: usize }
            => "{given} entries given where the mesh needs {expected}";
        /// An explicit list holds a rank twice.
        #[non_exhaustive]
        RepeatedRank { rank: Rank } => "rank {rank} is listed twice";
        /// A stored stride is not a multiple of the span of the faster axes.
        #[non_exhaustive]
        BadStride { stride: u32 } => "stride {stride} is not a positive multiple of the faster axes' span";
    }
}
