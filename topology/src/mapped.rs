//! A mesh over an explicit list of ranks.

use crate::{Coordinates, Group, Mesh, MeshError, Rank};

/// A [`Mesh`] whose positions hold the caller's ranks, in any order.
///
/// Groups keep that order. Finding a rank takes time in the length of the list.
///
/// ```
/// use shardwright_topology::{MappedMesh, Mesh, Rank};
///
/// let ranks = [7, 5, 3, 1].map(Rank);
/// let mesh = MappedMesh::new(Mesh::new(&[("dp", 2), ("tp", 2)])?, &ranks)?;
/// assert!(mesh.group(&["dp"], Rank(1))?.eq([Rank(5), Rank(1)]));
/// # Ok::<(), shardwright_topology::MeshError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MappedMesh<'a> {
    shape: Mesh,
    ranks: &'a [Rank],
}

impl<'a> MappedMesh<'a> {
    /// Puts `ranks` on the positions of `shape`, in row-major order.
    ///
    /// # Errors
    /// If the list's length is not the mesh's size, or it repeats a rank.
    pub fn new(shape: Mesh, ranks: &'a [Rank]) -> Result<Self, MeshError> {
        let given = ranks.len();
        let expected = shape.size() as usize;
        if given != expected {
            return Err(MeshError::WrongLength { given, expected });
        }
        match repeated(ranks) {
            Some(rank) => Err(MeshError::RepeatedRank { rank }),
            None => Ok(Self { shape, ranks }),
        }
    }

    /// The axes.
    pub fn shape(&self) -> &Mesh {
        &self.shape
    }

    /// The rank at some coordinates.
    ///
    /// # Errors
    /// As [`Mesh::rank_at`].
    pub fn rank_at(&self, coordinates: &[u32]) -> Result<Rank, MeshError> {
        Ok(self.mapped(self.shape.rank_at(coordinates)?))
    }

    /// A rank's index on every axis.
    ///
    /// # Errors
    /// If the rank is not in the list.
    pub fn coordinates(&self, rank: Rank) -> Result<Coordinates, MeshError> {
        self.shape.coordinates(self.unmapped(rank)?)
    }

    /// The ranks that differ from `rank` only on `axes`, in mesh order.
    ///
    /// # Errors
    /// As [`Mesh::group`].
    pub fn group(
        &self,
        axes: &[&str],
        rank: Rank,
    ) -> Result<impl ExactSizeIterator<Item = Rank> + Clone + use<'a>, MeshError> {
        Ok(self.ranks_of(self.shape.group(axes, self.unmapped(rank)?)?))
    }

    /// Every group along `axes`.
    ///
    /// # Errors
    /// As [`Mesh::groups`].
    pub fn groups(
        &self,
        axes: &[&str],
    ) -> Result<
        impl ExactSizeIterator<Item = impl ExactSizeIterator<Item = Rank> + Clone + use<'a>> + use<'a>,
        MeshError,
    > {
        let mesh = *self;
        Ok(self
            .shape
            .groups(axes)?
            .map(move |group| mesh.ranks_of(group)))
    }

    fn ranks_of(self, group: Group) -> impl ExactSizeIterator<Item = Rank> + Clone + use<'a> {
        group.ranks().map(move |member| self.mapped(member))
    }

    fn mapped(&self, member: Rank) -> Rank {
        self.ranks[self.shape.members().position(member).unwrap_or(0) as usize]
    }

    fn unmapped(&self, rank: Rank) -> Result<Rank, MeshError> {
        let position = self.ranks.iter().position(|&listed| listed == rank);
        position
            .and_then(|position| self.shape.members().get(position as u32))
            .ok_or(MeshError::NotAMember { rank })
    }
}

/// Finds a repeat by sliding a 2 KiB bitmap over the ranks' values: 64 passes for a million ranks.
fn repeated(ranks: &[Rank]) -> Option<Rank> {
    const WINDOW: u32 = 1 << 14;
    let mut next = ranks.iter().min().copied();
    while let Some(start) = next.take() {
        let mut seen = [0u64; WINDOW as usize / 64];
        for &rank in ranks.iter().filter(|&&rank| rank >= start) {
            let offset = rank.0 - start.0;
            match seen.get_mut(offset as usize / 64) {
                Some(word) if *word >> (offset % 64) & 1 == 1 => return Some(rank),
                Some(word) => *word |= 1 << (offset % 64),
                None => next = Some(next.map_or(rank, |lowest: Rank| lowest.min(rank))),
            }
        }
    }
    None
}
