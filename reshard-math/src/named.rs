//! Meshes and lists of ranks from `shardwright-topology` and `shardwright-comm-groups`.

use shardwright_topology::{Group, MappedMesh, MeshError, Rank};

use crate::list::List;
use crate::mesh::RankList;
use crate::{LayoutError, MAX_AXES, Mesh, Ranks};

type NamedMesh = shardwright_topology::Mesh;

const _: () = assert!(NamedMesh::MAX_AXES == MAX_AXES);

/// The same sizes, slowest axis first. [`Ranks::of_mesh`] gives the ranks that stand on it.
impl From<&NamedMesh> for Mesh {
    fn from(mesh: &NamedMesh) -> Self {
        let mut sizes = List::default();
        for (_, size) in mesh.axes() {
            // Both kinds of mesh have the same limit on axes.
            let _ = sizes.push(size);
        }
        Self { sizes }
    }
}

impl Mesh {
    /// The same mesh over ranks from 0, with a name for each axis.
    ///
    /// # Errors
    /// If a name is bad or repeated. Axes without a name count as having an empty one, and names
    /// without an axis stand for axes of size 0.
    pub fn named(&self, names: &[&str]) -> Result<NamedMesh, MeshError> {
        let mut axes = [("", 0); MAX_AXES + 1];
        for (axis, &size) in axes.iter_mut().zip(self.sizes()) {
            axis.1 = size;
        }
        for (axis, &name) in axes.iter_mut().zip(names) {
            axis.0 = name;
        }
        let count = names.len().max(self.sizes().len());
        NamedMesh::new(&axes[..count.min(axes.len())])
    }

    fn position_at(&self, coordinates: &[u32]) -> u32 {
        let mut coords = [0; MAX_AXES];
        coords[..coordinates.len()].copy_from_slice(coordinates);
        self.position(&coords)
    }
}

impl<'a> Ranks<'a> {
    /// The ranks of a named mesh, on the positions of [`Mesh::from`] it. A sub-mesh keeps its
    /// ranks' numbers, so a plan can run between two parts of one job.
    ///
    /// ```
    /// use shardwright_reshard_math::{Layout, Mesh, Plan, Ranks, Split};
    /// use shardwright_topology::Rank;
    ///
    /// let job = shardwright_topology::Mesh::new(&[("pp", 2), ("dp", 2), ("tp", 2)])?;
    /// let first = job.submesh(&["dp", "tp"], Rank(0))?;
    /// let last = job.submesh(&["tp"], Rank(7))?;
    /// let rows = Layout::new(&[8, 8], Mesh::from(&first), &[Split::chunks(0, 0)])?;
    /// let columns = Layout::new(&[8, 8], Mesh::from(&last), &[Split::chunks(1, 0)])?;
    /// let plan = Plan::new(&rows, &columns)?.with_ranks(Ranks::of_mesh(&first), Ranks::of_mesh(&last))?;
    /// assert!(plan.receives(7)?.map(|transfer| transfer.from).eq([0, 2]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn of_mesh(mesh: &'a NamedMesh) -> Self {
        Self::borrowed(mesh, mesh.size())
    }

    /// As [`Ranks::of_mesh`], for a mesh over an explicit list of ranks.
    pub fn of_mapped_mesh(mesh: &'a MappedMesh<'a>) -> Self {
        Self::borrowed(mesh, mesh.shape().size())
    }

    /// The ranks of a group, ascending, on the positions of `mesh`.
    ///
    /// # Errors
    /// If there is not one rank for each position.
    pub fn of_group(mesh: &Mesh, group: &'a Group) -> Result<Self, LayoutError> {
        mesh.check_rank_count(group.size() as usize)?;
        Ok(Self::borrowed(group, group.size()))
    }

    /// The members of a process group, ascending, on the positions of `mesh`.
    ///
    /// # Errors
    /// If there is not one rank for each position.
    #[cfg(feature = "comm-groups")]
    pub fn of_members(
        mesh: &Mesh,
        members: &'a shardwright_comm_groups::Members<'a>,
    ) -> Result<Self, LayoutError> {
        mesh.check_rank_count(members.size() as usize)?;
        Ok(Self::borrowed(members, members.size()))
    }
}

impl RankList for NamedMesh {
    fn rank(&self, position: u32) -> Option<u32> {
        let mesh = Mesh::from(self);
        let coordinates = &mesh.coords(position)[..mesh.sizes().len()];
        self.rank_at(coordinates).ok().map(|rank| rank.0)
    }

    fn position(&self, rank: u32) -> Option<u32> {
        Some(Mesh::from(self).position_at(&self.coordinates(Rank(rank)).ok()?))
    }
}

impl RankList for MappedMesh<'_> {
    fn rank(&self, position: u32) -> Option<u32> {
        let mesh = Mesh::from(self.shape());
        let coordinates = &mesh.coords(position)[..mesh.sizes().len()];
        self.rank_at(coordinates).ok().map(|rank| rank.0)
    }

    fn position(&self, rank: u32) -> Option<u32> {
        Some(Mesh::from(self.shape()).position_at(&self.coordinates(Rank(rank)).ok()?))
    }
}

impl RankList for Group {
    fn rank(&self, position: u32) -> Option<u32> {
        self.get(position).map(|rank| rank.0)
    }

    fn position(&self, rank: u32) -> Option<u32> {
        Group::position(self, Rank(rank))
    }
}

#[cfg(feature = "comm-groups")]
impl RankList for shardwright_comm_groups::Members<'_> {
    fn rank(&self, position: u32) -> Option<u32> {
        self.get(position).map(|rank| rank.0)
    }

    fn position(&self, rank: u32) -> Option<u32> {
        Self::position(self, Rank(rank))
    }
}
