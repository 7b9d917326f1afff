//! What can be wrong with a mesh, a placement or a hardware figure.

use core::fmt;

use crate::{AxisName, Levels, Mesh, Rank};

/// Why a mesh could not be built or queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum MeshError {
    /// An axis has size 0.
    #[non_exhaustive]
    Zero { axis: AxisName },
    /// More than [`Mesh::MAX_AXES`] axes.
    #[non_exhaustive]
    TooManyAxes { given: usize },
    /// The ranks do not fit in `u32`.
    TooManyRanks,
    /// A name is empty or longer than [`AxisName::MAX_BYTES`].
    #[non_exhaustive]
    BadName { bytes: usize },
    /// A name is given twice.
    #[non_exhaustive]
    RepeatedAxis { axis: AxisName },
    /// The mesh has no axis of this name.
    #[non_exhaustive]
    UnknownAxis { axis: AxisName },
    /// The rank is not in the mesh.
    #[non_exhaustive]
    NotAMember { rank: Rank },
    /// A coordinate is past the end of its axis.
    #[non_exhaustive]
    OutOfRange {
        axis: AxisName,
        index: u32,
        size: u32,
    },
    /// A list of coordinates or ranks has the wrong length.
    #[non_exhaustive]
    WrongLength { given: usize, expected: usize },
    /// An explicit list holds a rank twice.
    #[non_exhaustive]
    RepeatedRank { rank: Rank },
    /// A stored stride is not a multiple of the span of the faster axes.
    #[non_exhaustive]
    BadStride { stride: u32 },
}

impl fmt::Display for MeshError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Zero { axis } => write!(f, "axis {axis} has size 0; sizes start at 1"),
            Self::TooManyAxes { given } => {
                write!(
                    f,
                    "{given} axes given, but a mesh has at most {}",
                    Mesh::MAX_AXES
                )
            }
            Self::TooManyRanks => write!(f, "the mesh has more than {} ranks", u32::MAX),
            Self::BadName { bytes } => {
                write!(
                    f,
                    "an axis name has 1 to {} bytes, not {bytes}",
                    AxisName::MAX_BYTES
                )
            }
            Self::RepeatedAxis { axis } => write!(f, "axis {axis} is named twice"),
            Self::UnknownAxis { axis } => write!(f, "the mesh has no axis named {axis}"),
            Self::NotAMember { rank } => write!(f, "rank {rank} is not in the mesh"),
            Self::OutOfRange { axis, index, size } => {
                write!(
                    f,
                    "coordinate {index} is past the end of axis {axis}, of size {size}"
                )
            }
            Self::WrongLength { given, expected } => {
                write!(f, "{given} entries given where the mesh needs {expected}")
            }
            Self::RepeatedRank { rank } => write!(f, "rank {rank} is listed twice"),
            Self::BadStride { stride } => {
                write!(
                    f,
                    "stride {stride} is not a positive multiple of the faster axes' span"
                )
            }
        }
    }
}

impl core::error::Error for MeshError {}

/// Why a job could not be placed on a machine's levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum LevelError {
    /// A count, a bound or a degree is 0.
    #[non_exhaustive]
    Zero { what: &'static str },
    /// No levels, or more than [`Levels::MAX`].
    #[non_exhaustive]
    LevelCount { given: usize },
    /// A level other than the last is unlimited.
    #[non_exhaustive]
    InnerUnlimited { level: usize },
    /// The devices do not fit in `u32`.
    TooManyDevices,
    /// Devices were counted through an unlimited level.
    #[non_exhaustive]
    Unbounded { level: usize },
    /// The job is larger than the machine.
    #[non_exhaustive]
    DoesNotFit { devices: u64, capacity: u32 },
    /// The devices fill several servers, and the last only in part.
    #[non_exhaustive]
    PartialServer { devices: u32, per_server: u32 },
    /// The mesh could not be queried.
    Mesh(MeshError),
}

impl From<MeshError> for LevelError {
    fn from(error: MeshError) -> Self {
        Self::Mesh(error)
    }
}

impl fmt::Display for LevelError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Zero { what } => write!(f, "{what} is 0, and must be at least 1"),
            Self::LevelCount { given } => {
                write!(f, "a machine has 1 to {} levels, not {given}", Levels::MAX)
            }
            Self::InnerUnlimited { level } => {
                write!(
                    f,
                    "level {level} needs a size: only the last level may be unlimited"
                )
            }
            Self::TooManyDevices => write!(f, "that is more than {} devices", u32::MAX),
            Self::Unbounded { level } => {
                write!(
                    f,
                    "level {level} is unlimited, so its devices cannot be counted"
                )
            }
            Self::DoesNotFit { devices, capacity } => {
                write!(f, "{devices} devices do not fit in a machine of {capacity}")
            }
            Self::PartialServer {
                devices,
                per_server,
            } => {
                write!(
                    f,
                    "{devices} devices do not fill whole servers of {per_server}"
                )
            }
            Self::Mesh(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for LevelError {}

/// Why a hardware description was refused.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum HardwareError {
    /// A figure is not finite, or is outside its range.
    #[non_exhaustive]
    OutOfRange {
        figure: &'static str,
        value: f64,
        allowed: &'static str,
    },
    /// A required figure was not given.
    #[non_exhaustive]
    Missing { figure: &'static str },
    /// The machine does not have one link for each level.
    #[non_exhaustive]
    LinkCount { links: usize, levels: usize },
    /// No preset has this name.
    UnknownPreset,
}

impl fmt::Display for HardwareError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OutOfRange {
                figure,
                value,
                allowed,
            } => {
                write!(f, "{figure} is {value:?}, and must be {allowed}")
            }
            Self::Missing { figure } => write!(f, "{figure} is required"),
            Self::LinkCount { links, levels } => {
                write!(
                    f,
                    "{levels} levels need one link each, but {links} were given"
                )
            }
            Self::UnknownPreset => f.write_str("no preset has that name"),
        }
    }
}

impl core::error::Error for HardwareError {}

/// The range that a figure must lie in.
#[derive(Clone, Copy)]
pub(crate) enum Allowed {
    /// Far wider than any hardware, yet narrow enough that no product or quotient overflows.
    Positive,
    NotNegative,
    Fraction,
}

impl Allowed {
    pub(crate) fn check(self, figure: &'static str, value: f64) -> Result<f64, HardwareError> {
        let (range, allowed) = match self {
            Self::Positive => (1e-30..=1e30, "positive (1e-30 to 1e30)"),
            Self::NotNegative => (0.0..=1e30, "from 0 to 1e30"),
            Self::Fraction => (1e-30..=1.0, "above 0 and at most 1"),
        };
        if range.contains(&value) {
            Ok(value)
        } else {
            Err(HardwareError::OutOfRange {
                figure,
                value,
                allowed,
            })
        }
    }
}
