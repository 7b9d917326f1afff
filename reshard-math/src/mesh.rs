//! Meshes of positions, and the ranks that stand on them.

use crate::list::List;
use crate::{LayoutError, MAX_AXES};

/// A coordinate for each mesh axis, and zero beyond them.
pub(crate) type Coords = [u32; MAX_AXES];

/// A grid of positions, numbered row-major: the last axis is fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(transparent))]
pub struct Mesh {
    pub(crate) sizes: List<u32, MAX_AXES>,
}

impl Mesh {
    /// A mesh with these axis sizes. No axes at all give one position.
    ///
    /// # Errors
    /// If there are more than [`MAX_AXES`], a size is zero, or the product overflows `u32`.
    pub fn new(sizes: &[u32]) -> Result<Self, LayoutError> {
        let too_many = LayoutError::too_many("mesh axes", sizes.len(), MAX_AXES);
        let sizes = List::from_slice(sizes).ok_or(too_many)?;
        match sizes
            .iter()
            .try_fold(1u32, |product, &size| product.checked_mul(size))
        {
            Some(0) => Err(LayoutError::zero("the size of a mesh axis")),
            Some(_) => Ok(Self { sizes }),
            None => Err(LayoutError::overflow("the number of mesh positions")),
        }
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &[u32] {
        &self.sizes
    }

    /// The number of positions.
    pub fn positions(&self) -> u32 {
        self.sizes.iter().product()
    }

    /// A position's coordinate on each axis.
    ///
    /// # Errors
    /// If the position is past the end.
    pub fn coordinates(
        &self,
        position: u32,
    ) -> Result<impl ExactSizeIterator<Item = u32> + use<>, LayoutError> {
        self.check(position)?;
        Ok(self.coords(position).into_iter().take(self.sizes.len()))
    }

    pub(crate) fn check(&self, position: u32) -> Result<(), LayoutError> {
        let positions = self.positions();
        if position < positions {
            Ok(())
        } else {
            Err(LayoutError::PositionRange {
                position,
                positions,
            })
        }
    }

    /// Checks that there is one of the `given` ranks for each position.
    pub(crate) fn check_rank_count(&self, given: usize) -> Result<(), LayoutError> {
        let expected = self.positions();
        if u32::try_from(given) == Ok(expected) {
            return Ok(());
        }
        Err(LayoutError::RankCount { given, expected })
    }

    pub(crate) fn coords(&self, mut position: u32) -> Coords {
        let mut coords = [0; MAX_AXES];
        for (axis, size) in self.sizes.iter().enumerate().rev() {
            coords[axis] = position % size;
            position /= size;
        }
        coords
    }

    pub(crate) fn position(&self, coords: &Coords) -> u32 {
        self.sizes
            .iter()
            .zip(coords)
            .fold(0, |position, (size, coord)| position * size + coord)
    }
}

/// The global rank at each position of a mesh.
#[derive(Clone, Copy, Debug)]
pub struct Ranks<'a> {
    count: u32,
    order: Order<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Order<'a> {
    Strided {
        first: u32,
        stride: u32,
    },
    Ascending(&'a [u32]),
    Any(&'a [u32]),
    #[cfg(feature = "topology")]
    Borrowed(&'a dyn RankList),
}

/// Another crate's mesh or group. The bounds keep [`Ranks`] as free to share as it is without one.
#[cfg(feature = "topology")]
pub(crate) trait RankList: core::fmt::Debug + Sync + core::panic::RefUnwindSafe {
    fn rank(&self, position: u32) -> Option<u32>;
    fn position(&self, rank: u32) -> Option<u32>;
}

impl<'a> Ranks<'a> {
    /// Position `p` is rank `first + p`.
    ///
    /// # Errors
    /// If the last rank overflows `u32`.
    pub fn starting_at(mesh: &Mesh, first: u32) -> Result<Self, LayoutError> {
        Self::strided(mesh, first, 1)
    }

    /// Position `p` is rank `first + p * stride`.
    ///
    /// # Errors
    /// If the stride is zero or the last rank overflows `u32`.
    pub fn strided(mesh: &Mesh, first: u32, stride: u32) -> Result<Self, LayoutError> {
        let count = mesh.positions();
        if stride == 0 {
            return Err(LayoutError::zero("the stride of ranks"));
        }
        let last = stride
            .checked_mul(count - 1)
            .and_then(|span| span.checked_add(first));
        last.ok_or(LayoutError::overflow("the last rank"))?;
        Ok(Self {
            count,
            order: Order::Strided { first, stride },
        })
    }

    /// Position `p` is rank `ranks[p]`. Finding a rank's position takes a binary search if the
    /// list ascends, and a scan if it does not.
    ///
    /// # Errors
    /// If there is not one rank for each position, or a rank is repeated.
    pub fn listed(mesh: &Mesh, ranks: &'a [u32]) -> Result<Self, LayoutError> {
        let count = mesh.positions();
        mesh.check_rank_count(ranks.len())?;
        let order = if ranks.is_sorted_by(|a, b| a < b) {
            Order::Ascending(ranks)
        } else if let Some(rank) = repeated(ranks) {
            return Err(LayoutError::RankRepeated { rank });
        } else {
            Order::Any(ranks)
        };
        Ok(Self { count, order })
    }

    /// The rank at a position, or `None` past the end.
    pub fn rank(&self, position: u32) -> Option<u32> {
        (position < self.count).then(|| self.at(position))
    }

    /// The position of a rank, or `None` if it is not here.
    pub fn position(&self, rank: u32) -> Option<u32> {
        match self.order {
            Order::Strided { first, stride } => {
                let offset = rank.checked_sub(first)?;
                (offset % stride == 0 && offset / stride < self.count).then_some(offset / stride)
            }
            Order::Ascending(ranks) => ranks.binary_search(&rank).ok().map(|found| found as u32),
            Order::Any(ranks) => ranks
                .iter()
                .position(|&r| r == rank)
                .map(|found| found as u32),
            #[cfg(feature = "topology")]
            Order::Borrowed(list) => list.position(rank),
        }
    }

    #[cfg(feature = "topology")]
    pub(crate) fn borrowed(list: &'a dyn RankList, count: u32) -> Self {
        let order = Order::Borrowed(list);
        Self { count, order }
    }

    pub(crate) fn identity(mesh: &Mesh) -> Self {
        Self {
            count: mesh.positions(),
            order: Order::Strided {
                first: 0,
                stride: 1,
            },
        }
    }

    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    pub(crate) fn at(&self, position: u32) -> u32 {
        match self.order {
            Order::Strided { first, stride } => first + position * stride,
            Order::Ascending(ranks) | Order::Any(ranks) => ranks[position as usize],
            #[cfg(feature = "topology")]
            Order::Borrowed(list) => list.rank(position).unwrap_or_default(),
        }
    }

    pub(crate) fn same_as(&self, other: &Ranks<'_>) -> bool {
        let both_strided = matches!(
            (self.order, other.order),
            (Order::Strided { .. }, Order::Strided { .. })
        );
        let deciding = if both_strided {
            self.count.min(2)
        } else {
            self.count
        };
        self.count == other.count
            && (0..deciding).all(|position| self.at(position) == other.at(position))
    }
}

/// Finds a repeated value without allocating: one pass for each occupied window of 8,192 values.
fn repeated(values: &[u32]) -> Option<u32> {
    const WORDS: usize = 256;
    let mut low = values.iter().copied().min();
    while let Some(base) = low.take() {
        let mut seen = [0u32; WORDS];
        for &value in values.iter().filter(|&&value| value >= base) {
            let (word, bit) = ((value - base) / 32, 1 << ((value - base) % 32));
            match seen.get_mut(word as usize) {
                Some(word) if *word & bit != 0 => return Some(value),
                Some(word) => *word |= bit,
                None => low = Some(low.map_or(value, |low| low.min(value))),
            }
        }
    }
    None
}
