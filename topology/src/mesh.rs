//! Named axes over ranks.

use crate::axis::MAX_AXES;
use crate::group::{Digit, Lattice};
use crate::{AxisName, Group, MeshError, Rank};

/// A rank's index on each axis, in the order of [`Mesh::axes`]. It dereferences to a slice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coordinates(heapless::Vec<u32, { Mesh::MAX_AXES }>);

impl core::ops::Deref for Coordinates {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.0
    }
}

/// A grid of ranks with named axes. Every query for one rank takes time in the number of axes.
///
/// ```
/// use shardwright_topology::{Mesh, Rank};
///
/// let mesh = Mesh::fastest_first(&[("tp", 2), ("cp", 2), ("ep", 1), ("dp", 3)])?;
/// assert_eq!(*mesh.coordinates(Rank(7))?, [1, 0, 1, 1]); // dp, ep, cp, tp
/// let fsdp = mesh.flatten(&["dp", "cp"], "fsdp")?;
/// assert_eq!(fsdp.axis_size("fsdp")?, 6);
/// assert_eq!(fsdp.coordinate(Rank(7), "fsdp")?, 3);
/// # Ok::<(), shardwright_topology::MeshError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mesh {
    pub(crate) lattice: Lattice,
    /// One name for each digit. A flattened axis gives its name to several.
    pub(crate) names: [AxisName; Self::MAX_AXES],
}

/// One bit for each digit of a mesh.
pub(crate) type DigitSet = u8;

impl Mesh {
    /// The most axes in a mesh.
    pub const MAX_AXES: usize = MAX_AXES;

    /// A row-major mesh over ranks `0..product`: the last axis is the fastest, as in PyTorch and
    /// JAX.
    ///
    /// # Errors
    /// If a size is 0, a name is bad or repeated, or there are too many axes or ranks.
    pub fn new(axes: &[(&str, u32)]) -> Result<Self, MeshError> {
        Self::dense(axes.iter().rev())
    }

    /// A mesh whose first axis is the fastest, as in Megatron's `tp-cp-ep-dp-pp`.
    ///
    /// # Errors
    /// As [`Mesh::new`].
    pub fn fastest_first(axes: &[(&str, u32)]) -> Result<Self, MeshError> {
        Self::dense(axes.iter())
    }

    fn dense<'a>(
        axes: impl ExactSizeIterator<Item = &'a (&'a str, u32)>,
    ) -> Result<Self, MeshError> {
        if axes.len() > Self::MAX_AXES {
            return Err(MeshError::TooManyAxes { given: axes.len() });
        }
        let mut mesh = Self::point(0);
        for &(name, size) in axes {
            let axis = AxisName::new(name)?;
            if mesh.digits_named(axis) != 0 {
                return Err(MeshError::RepeatedAxis { axis });
            }
            let stride = mesh.size();
            mesh.try_push(axis, Digit { size, stride })?;
        }
        Ok(mesh)
    }

    pub(crate) fn point(rank: u32) -> Self {
        Self {
            lattice: Lattice::point(rank),
            names: [AxisName::UNUSED; Self::MAX_AXES],
        }
    }

    pub(crate) fn try_push(&mut self, axis: AxisName, digit: Digit) -> Result<(), MeshError> {
        if digit.size == 0 {
            return Err(MeshError::Zero { axis });
        }
        self.lattice.try_push(digit)?;
        self.names[self.lattice.digits().len() - 1] = axis;
        Ok(())
    }

    /// How many ranks it holds.
    pub fn size(&self) -> u32 {
        self.lattice.size()
    }

    /// All its ranks.
    pub fn members(&self) -> Group {
        Group::of(&self.lattice)
    }

    /// Each axis with its size, slowest first.
    pub fn axes(&self) -> impl Iterator<Item = (&str, u32)> + Clone {
        self.axis_digits()
            .map(|(name, set)| (name.as_str(), self.size_of(set)))
    }

    /// The size of one axis.
    ///
    /// # Errors
    /// If there is no such axis.
    pub fn axis_size(&self, axis: &str) -> Result<u32, MeshError> {
        Ok(self.size_of(self.select(&[axis])?))
    }

    /// A rank's index on one axis.
    ///
    /// # Errors
    /// If there is no such axis or rank.
    pub fn coordinate(&self, rank: Rank, axis: &str) -> Result<u32, MeshError> {
        Ok(self.index_in(self.select(&[axis])?, &self.indices(rank)?))
    }

    /// A rank's index on every axis.
    ///
    /// # Errors
    /// If the rank is not in the mesh.
    pub fn coordinates(&self, rank: Rank) -> Result<Coordinates, MeshError> {
        let indices = self.indices(rank)?;
        let sets = self.axis_digits().map(|(_, set)| set);
        Ok(Coordinates(
            sets.map(|set| self.index_in(set, &indices)).collect(),
        ))
    }

    /// The rank at some coordinates, given in the order of [`Mesh::axes`].
    ///
    /// # Errors
    /// If their number is wrong or one is out of range.
    pub fn rank_at(&self, coordinates: &[u32]) -> Result<Rank, MeshError> {
        let given = coordinates.len();
        let expected = self.axis_digits().count();
        if given != expected {
            return Err(MeshError::WrongLength { given, expected });
        }
        let mut rank = self.lattice.first;
        for ((&axis, set), &index) in self.axis_digits().zip(coordinates) {
            let size = self.size_of(set);
            if index >= size {
                return Err(MeshError::OutOfRange { axis, index, size });
            }
            rank += self.keep(set, 0).lattice.at(index).0;
        }
        Ok(Rank(rank))
    }

    /// The mesh of the ranks that differ from `rank` only on `axes`. Ranks keep their numbers.
    ///
    /// # Errors
    /// If an axis is unknown or repeated, or the rank is not in the mesh.
    pub fn submesh(&self, axes: &[&str], rank: Rank) -> Result<Self, MeshError> {
        let (set, indices) = (self.select(axes)?, self.indices(rank)?);
        let digits = self.digits_in(set);
        let offset: u32 = digits.map(|(i, digit)| indices[i] * digit.stride).sum();
        Ok(self.keep(set, rank.0 - offset))
    }

    /// The ranks that differ from `rank` only on `axes`, in whatever order those are named.
    ///
    /// # Errors
    /// As [`Mesh::submesh`].
    pub fn group(&self, axes: &[&str], rank: Rank) -> Result<Group, MeshError> {
        Ok(self.submesh(axes, rank)?.members())
    }

    /// Where the group of `rank` comes in [`Mesh::groups`].
    ///
    /// # Errors
    /// As [`Mesh::submesh`].
    pub fn group_index(&self, axes: &[&str], rank: Rank) -> Result<u32, MeshError> {
        Ok(self.index_in(!self.select(axes)?, &self.indices(rank)?))
    }

    /// The group that comes at `index` in [`Mesh::groups`], or `None` past the end.
    ///
    /// # Errors
    /// If an axis is unknown or repeated.
    pub fn group_at(&self, axes: &[&str], index: u32) -> Result<Option<Group>, MeshError> {
        let firsts = self.keep(!self.select(axes)?, self.lattice.first).members();
        firsts
            .get(index)
            .map(|first| self.group(axes, first))
            .transpose()
    }

    /// Every group along `axes`, lazily, ordered by lowest rank as Megatron orders them.
    ///
    /// # Errors
    /// If an axis is unknown or repeated.
    pub fn groups(
        &self,
        axes: &[&str],
    ) -> Result<impl ExactSizeIterator<Item = Group> + Clone + use<>, MeshError> {
        let set = self.select(axes)?;
        let shape = self.keep(set, 0).members();
        let firsts = self.keep(!set, self.lattice.first).members();
        Ok(firsts.ranks().map(move |first| {
            let mut group = shape;
            group.0.first = first.0;
            group
        }))
    }

    /// [`Mesh::groups`] as vectors, which is what a framework's `new_group` takes.
    ///
    /// # Errors
    /// If an axis is unknown or repeated.
    #[cfg(feature = "alloc")]
    pub fn group_lists(
        &self,
        axes: &[&str],
    ) -> Result<alloc::vec::Vec<alloc::vec::Vec<Rank>>, MeshError> {
        let groups = self.groups(axes)?;
        Ok(groups.map(|group| group.ranks().collect()).collect())
    }

    /// Joins `axes`, adjacent or not, into one called `name`, whose index rises with the rank.
    ///
    /// # Errors
    /// If `axes` is empty or has an unknown or repeated name, or `name` is bad or belongs to
    /// another axis.
    pub fn flatten(&self, axes: &[&str], name: &str) -> Result<Self, MeshError> {
        let set = self.select(axes)?;
        let axis = AxisName::new(name)?;
        if set == 0 {
            return Err(MeshError::Zero { axis });
        }
        if self.digits_named(axis) & !set != 0 {
            return Err(MeshError::RepeatedAxis { axis });
        }
        let mut flat = *self;
        self.digits_in(set).for_each(|(i, _)| flat.names[i] = axis);
        Ok(flat)
    }

    pub(crate) fn select(&self, axes: &[&str]) -> Result<DigitSet, MeshError> {
        axes.iter().try_fold(0, |chosen, name| {
            let axis = AxisName::new(name)?;
            match self.digits_named(axis) {
                0 => Err(MeshError::UnknownAxis { axis }),
                set if set & chosen != 0 => Err(MeshError::RepeatedAxis { axis }),
                set => Ok(chosen | set),
            }
        })
    }

    pub(crate) fn digits_in(
        &self,
        set: DigitSet,
    ) -> impl DoubleEndedIterator<Item = (usize, Digit)> {
        let digits = self.lattice.digits().iter().copied().enumerate();
        digits.filter(move |(i, _)| set >> i & 1 == 1)
    }

    fn digits_named(&self, axis: AxisName) -> DigitSet {
        let names = self.names.iter().enumerate();
        names.map(|(i, &name)| u8::from(name == axis) << i).sum()
    }

    /// The digits of each axis, slowest axis first. A flattened axis comes where its slowest digit does.
    fn axis_digits(&self) -> impl Iterator<Item = (&AxisName, DigitSet)> + Clone {
        (0..self.lattice.digits().len()).rev().filter_map(|i| {
            let set = self.digits_named(self.names[i]);
            (set >> i == 1).then_some((&self.names[i], set))
        })
    }

    fn size_of(&self, set: DigitSet) -> u32 {
        self.digits_in(set).map(|(_, digit)| digit.size).product()
    }

    fn indices(&self, rank: Rank) -> Result<[u32; Self::MAX_AXES], MeshError> {
        self.lattice
            .indices(rank)
            .ok_or(MeshError::NotAMember { rank })
    }

    fn index_in(&self, set: DigitSet, indices: &[u32; Self::MAX_AXES]) -> u32 {
        self.digits_in(set)
            .rev()
            .fold(0, |index, (i, digit)| index * digit.size + indices[i])
    }

    fn keep(&self, set: DigitSet, first: u32) -> Self {
        let mut kept = Self::point(first);
        for (slot, (i, digit)) in self.digits_in(set).enumerate() {
            kept.lattice.push(digit);
            kept.names[slot] = self.names[i];
        }
        kept
    }
}
