//! From the job's meshes to the mesh of one tensor's holders, and back.
//!
//! Every tensor's layout lies on a mesh with the five [`AXES`]. Along `pp` it has only the stages
//! that hold the tensor, and along `ep` only the expert ranks that do.

use shardwright_comm_groups::{Mesh as NamedMesh, Meshes, Rank};
use shardwright_reshard_math::Mesh;

use crate::served::ServedPart;

const AXES: [&str; 5] = ["pp", "dp-replicate", "dp-shard", "ep", "tp"];
const PP_AXIS: usize = 0;
pub(crate) const FSDP_AXIS: usize = 2;
pub(crate) const EP_AXIS: usize = 3;
pub(crate) const TP_AXIS: usize = 4;

/// A number for each of the [`AXES`].
pub(crate) type PerAxis = [u32; AXES.len()];

#[derive(Clone, Copy, Debug)]
pub(crate) enum OnStages {
    One(u32),
    FirstAndLast,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Dense,
    /// All the experts of a layer, stacked in one tensor.
    Experts,
    /// One expert, at this index along `ep`.
    Expert(u32),
    /// Any tensor of a deployment, whose ranks stand in its engine's order and not in the job's meshes.
    Served(ServedPart),
}

/// The ranks that hold some of a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Holders {
    pub stages: OnStages,
    pub part: Part,
}

/// Where one rank stands in both meshes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RankCoordinates {
    rank: u32,
    dense: PerAxis,
    expert: PerAxis,
}

#[derive(Clone, Debug)]
pub(crate) struct Grid {
    dense: JobMesh,
    expert: JobMesh,
}

#[derive(Clone, Debug)]
struct JobMesh {
    mesh: NamedMesh,
    sizes: PerAxis,
    /// For each axis of `mesh`, in its own order, the index in [`AXES`].
    order: [usize; AXES.len()],
}

impl JobMesh {
    fn new(mesh: NamedMesh) -> Self {
        let mut sizes = [1; AXES.len()];
        let mut order = [0; AXES.len()];
        for (slot, (name, size)) in order.iter_mut().zip(mesh.axes()) {
            let axis = AXES.iter().position(|&axis| axis == name);
            *slot = axis.expect("a sharded mesh has these five axes");
            sizes[*slot] = size;
        }
        Self { mesh, sizes, order }
    }

    fn coordinates(&self, rank: u32) -> Option<PerAxis> {
        let mut ours = [0; AXES.len()];
        let theirs = self.mesh.coordinates(Rank(rank)).ok()?;
        for (&axis, &index) in self.order.iter().zip(theirs.iter()) {
            ours[axis] = index;
        }
        Some(ours)
    }
}

impl Grid {
    pub fn new(meshes: &Meshes) -> Self {
        Self {
            dense: JobMesh::new(meshes.sharded_dense()),
            expert: JobMesh::new(meshes.sharded_expert()),
        }
    }

    pub fn ranks(&self) -> u32 {
        self.dense.mesh.size()
    }

    pub fn pp(&self) -> u32 {
        self.dense.sizes[PP_AXIS]
    }

    /// `None` past the last rank.
    pub fn locate(&self, rank: u32) -> Option<RankCoordinates> {
        Some(RankCoordinates {
            rank,
            dense: self.dense.coordinates(rank)?,
            expert: self.expert.coordinates(rank)?,
        })
    }

    fn job_mesh(&self, part: Part) -> &JobMesh {
        match part {
            Part::Dense | Part::Served(_) => &self.dense,
            Part::Experts | Part::Expert(_) => &self.expert,
        }
    }

    fn sizes(&self, holders: Holders) -> PerAxis {
        let mut sizes = match holders.part {
            Part::Served(part) => part.sizes(),
            part => self.job_mesh(part).sizes,
        };
        sizes[PP_AXIS] = match holders.stages {
            OnStages::One(_) => 1,
            OnStages::FirstAndLast => 2,
            OnStages::All => self.pp(),
        };
        if let Part::Expert(_) = holders.part {
            sizes[EP_AXIS] = 1;
        }
        sizes
    }

    pub fn mesh(&self, holders: Holders) -> Mesh {
        Mesh::new(&self.sizes(holders)).expect("a part of the job's mesh")
    }

    /// A rank's position in [`Grid::mesh`], if it is among the holders.
    pub fn position(&self, holders: Holders, rank: &RankCoordinates) -> Option<u32> {
        let mut at = match holders.part {
            Part::Dense => rank.dense,
            Part::Experts | Part::Expert(_) => rank.expert,
            Part::Served(part) => part.coordinates(rank.rank)?,
        };
        at[PP_AXIS] = match (holders.stages, at[PP_AXIS]) {
            (OnStages::All, stage) => stage,
            (OnStages::One(only), stage) if stage == only => 0,
            (OnStages::FirstAndLast, 0) => 0,
            (OnStages::FirstAndLast, stage) if stage == self.pp() - 1 => 1,
            _ => return None,
        };
        if let Part::Expert(only) = holders.part {
            at[EP_AXIS] = (at[EP_AXIS] == only).then_some(0)?;
        }
        let digits = self.sizes(holders).into_iter().zip(at);
        Some(digits.fold(0, |position, (size, index)| position * size + index))
    }

    /// The rank at each position of [`Grid::mesh`].
    pub fn ranks_of(&self, holders: Holders) -> Vec<u32> {
        let (job, sizes) = (self.job_mesh(holders.part), self.sizes(holders));
        let rank_at = |mut position: u32| {
            let mut at = [0; AXES.len()];
            for (index, size) in at.iter_mut().zip(sizes).rev() {
                *index = position % size;
                position /= size;
            }
            at[PP_AXIS] = match holders.stages {
                OnStages::One(only) => only,
                OnStages::FirstAndLast => at[PP_AXIS] * (self.pp() - 1),
                OnStages::All => at[PP_AXIS],
            };
            if let Part::Expert(only) = holders.part {
                at[EP_AXIS] = only;
            }
            let rank = match holders.part {
                Part::Served(part) => part.rank_at(at),
                _ => job.mesh.rank_at(&job.order.map(|axis| at[axis])).ok(),
            };
            rank.expect("every index is below its size").0
        };
        (0..sizes.iter().product()).map(rank_at).collect()
    }
}
