//! Quantities that are easy to confuse, each with its own type.

use core::fmt;

use crate::HardwareError;
use crate::error::Allowed;

pub(crate) const GIB: f64 = (1u64 << 30) as f64;

/// A process's number in the whole job. A position within a group is a plain `u32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Rank(pub u32);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A size in bytes. It is shown in binary units, such as `1.50 GiB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Bytes(pub u64);

impl Bytes {
    /// Whole gibibytes (2^30 bytes).
    pub const fn from_gib(gib: u32) -> Self {
        Self((gib as u64) << 30)
    }

    /// The size in gibibytes (2^30 bytes).
    pub fn gib(self) -> f64 {
        self.0 as f64 / GIB
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.checked_ilog2().unwrap_or(0) / 10 {
            0 => write!(f, "{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
                let size = self.0 as f64 / (1u64 << (10 * power)) as f64;
                write!(f, "{size:.2} {unit}")
            }
        }
    }
}

/// A number of tensor elements or parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Elements(pub u64);

impl Elements {
    /// Their size when each takes `width`, or `None` on overflow.
    pub fn bytes(self, width: Bytes) -> Option<Bytes> {
        self.0.checked_mul(width.0).map(Bytes)
    }
}

/// A duration in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Seconds(pub f64);

/// An amount of arithmetic, in floating-point operations. A multiply-add is two.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Flops(pub f64);

/// A positive, finite rate of bytes in one direction. It is stored as bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Bandwidth(pub(crate) f64);

impl Bandwidth {
    /// From 10^9 bytes a second.
    ///
    /// # Errors
    /// If the rate is not positive and finite.
    pub fn from_gb_per_s(gb: f64) -> Result<Self, HardwareError> {
        Allowed::Positive.check("a bandwidth in GB/s", gb)?;
        Allowed::Positive
            .check("a bandwidth in bytes/s", gb * 1e9)
            .map(Self)
    }

    /// The rate in 10^9 bytes a second.
    pub fn gb_per_s(self) -> f64 {
        self.0 / 1e9
    }

    /// The rate in bytes a second.
    pub fn bytes_per_s(self) -> f64 {
        self.0
    }

    /// How long `size` takes at this rate.
    pub fn time_for(self, size: Bytes) -> Seconds {
        Seconds(size.0 as f64 / self.0)
    }
}

/// A positive, finite rate of arithmetic. It is stored as operations a second.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct FlopRate(pub(crate) f64);

impl FlopRate {
    /// From 10^12 operations a second.
    ///
    /// # Errors
    /// If the rate is not positive and finite.
    pub fn from_tflops(tflops: f64) -> Result<Self, HardwareError> {
        Allowed::Positive.check("a rate in TFLOP/s", tflops)?;
        Allowed::Positive
            .check("a rate in FLOP/s", tflops * 1e12)
            .map(Self)
    }

    /// The rate in 10^12 operations a second.
    pub fn tflops(self) -> f64 {
        self.0 / 1e12
    }

    /// The rate in operations a second.
    pub fn flops_per_s(self) -> f64 {
        self.0
    }

    /// How long `work` takes at this rate.
    pub fn time_for(self, work: Flops) -> Seconds {
        Seconds(work.0 / self.0)
    }
}
