//! Spreading parallel degrees over a machine's levels.

#![allow(deprecated, reason = "this is where `Degrees` is kept working")]

use core::num::NonZeroU32;

use crate::{LevelError, Levels, Mesh, MeshError, factor};

/// One of the five ways of splitting a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum ParallelAxis {
    /// Tensor parallelism.
    Tp,
    /// Expert parallelism.
    Ep,
    /// Context parallelism.
    Cp,
    /// Data parallelism.
    Dp,
    /// Pipeline parallelism.
    Pp,
}

impl ParallelAxis {
    /// All five, from the one that most needs a fast link to the one that needs it least.
    pub const ALL: [Self; 5] = [Self::Tp, Self::Ep, Self::Cp, Self::Dp, Self::Pp];

    /// `"tp"`, `"ep"`, `"cp"`, `"dp"` or `"pp"`.
    pub const fn name(self) -> &'static str {
        ["tp", "ep", "cp", "dp", "pp"][self as usize]
    }
}

/// The five degrees of a job, each 1 by default.
///
/// All five multiply into the device count. If experts live on data-parallel ranks, give `dp / ep`
/// as `dp`.
#[deprecated(
    note = "it counts `ep` as one more factor of the devices, but experts are a second mesh over the same ranks; use `shardwright_comm_groups::Meshes`"
)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Degrees([NonZeroU32; 5]);

impl Default for Degrees {
    fn default() -> Self {
        Self([NonZeroU32::MIN; 5])
    }
}

impl Degrees {
    /// Sets one degree.
    ///
    /// # Errors
    /// If it is 0, or the device count would not fit in `u32`.
    pub fn with(mut self, axis: ParallelAxis, degree: u32) -> Result<Self, LevelError> {
        self.0[axis as usize] =
            NonZeroU32::new(degree).ok_or(LevelError::Zero { what: axis.name() })?;
        let devices = self
            .0
            .iter()
            .try_fold(1u32, |product, degree| product.checked_mul(degree.get()));
        devices.map(|_| self).ok_or(LevelError::TooManyDevices)
    }

    /// One degree.
    pub fn get(&self, axis: ParallelAxis) -> u32 {
        self.0[axis as usize].get()
    }

    /// The product of the degrees.
    pub fn devices(&self) -> u32 {
        self.0.iter().map(|degree| degree.get()).product()
    }

    fn packed(&self) -> Result<Mesh, MeshError> {
        Mesh::fastest_first(&ParallelAxis::ALL.map(|axis| (axis.name(), self.get(axis))))
    }
}

/// For each axis, one factor on each level. See [`Levels::assign`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    factors: [[u32; Levels::MAX]; 5],
    levels: usize,
}

impl Placement {
    /// The factors of an axis, innermost level first. They multiply to its degree.
    pub fn factors(&self, axis: ParallelAxis) -> &[u32] {
        &self.factors[axis as usize][..self.levels]
    }
}

impl Levels {
    /// Factors each degree over the levels.
    ///
    /// From the inside out, the axes take turns in the order of [`ParallelAxis::ALL`], and each
    /// takes the largest divisor of its unplaced degree that the level still has room for. That may
    /// leave slots idle.
    ///
    /// ```
    /// # #![allow(deprecated)]
    /// use shardwright_topology::{Degrees, Levels, ParallelAxis::{Dp, Tp}};
    ///
    /// let levels = Levels::new(&[Some(16), Some(24), None])?;
    /// let placement = levels.assign(Degrees::default().with(Tp, 8)?.with(Dp, 64)?)?;
    /// assert_eq!(placement.factors(Dp), [2, 16, 2]);
    /// # Ok::<(), shardwright_topology::LevelError>(())
    /// ```
    ///
    /// # Errors
    /// If something is left after the last level.
    #[deprecated(
        note = "it takes `Degrees`; `Levels::crossed` says which level an axis of a mesh crosses"
    )]
    pub fn assign(&self, degrees: Degrees) -> Result<Placement, LevelError> {
        let mut unplaced = degrees.0;
        let mut factors = [[1; Self::MAX]; 5];
        for (level, bound) in self.bounds().enumerate() {
            let mut room = bound.unwrap_or(u32::MAX);
            for (rest, factors) in unplaced.iter_mut().zip(&mut factors) {
                let taken = factor::divisors(*rest, ..=room).next_back().unwrap_or(1);
                factors[level] = taken;
                room /= taken;
                *rest = NonZeroU32::new(rest.get() / taken).unwrap_or(NonZeroU32::MIN);
            }
        }
        if unplaced != Degrees::default().0 {
            return Err(self.does_not_fit(degrees.devices().into()));
        }
        Ok(Placement {
            factors,
            levels: self.count(),
        })
    }

    /// The highest level that `axis` crosses when ranks fill every slot, `tp` fastest, then `ep`,
    /// `cp`, `dp`, `pp`.
    ///
    /// `None` stands for degree 1. An axis stays inside its servers if this is at most `Some(0)`.
    /// It can differ from [`Levels::assign`]: with `tp` 3 on servers of 8, ranks 6, 7 and 8 form a
    /// group.
    ///
    /// # Errors
    /// If the job is larger than the machine.
    #[deprecated(
        note = "its order of ranks is not Megatron's; give `Levels::crossed` a mesh of `shardwright_comm_groups::Meshes`"
    )]
    pub fn crossed_when_packed(
        &self,
        degrees: Degrees,
        axis: ParallelAxis,
    ) -> Result<Option<usize>, LevelError> {
        self.crossed(&degrees.packed()?, &[axis.name()])
    }
}

/// How attention shares keys and values between heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum AttentionKind {
    /// Multi-head attention.
    Mha,
    /// Grouped-query attention.
    Gqa,
    /// Multi-head latent attention.
    Mla,
}

impl AttentionKind {
    /// Reads `mla` or `gqa` in either case. Anything else gets the most cautious advice, that of
    /// multi-head.
    pub fn from_name(name: &str) -> Self {
        let known = [("mla", Self::Mla), ("gqa", Self::Gqa)];
        known
            .iter()
            .find(|(known, _)| name.eq_ignore_ascii_case(known))
            .map_or(Self::Mha, |&(_, kind)| kind)
    }

    /// The advised upper limit on `cp`: smaller keys and values can go round a longer ring.
    pub fn advised_cp_limit(self) -> u32 {
        match self {
            Self::Mha => 4,
            Self::Gqa => 8,
            Self::Mla => 16,
        }
    }
}
