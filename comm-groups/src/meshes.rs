//! The dense and the expert mesh of a job, and their groups by name.

use shardwright_topology::order::expert_shard_group;
use shardwright_topology::{Mesh, Rank};

use crate::order::AXES;
use crate::sharding::{REPLICATE, SHARD, split_replicas};
use crate::{AxisOrder, Family, LayoutError, Text};

/// The degrees that a user chooses. Data parallelism takes the ranks that remain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct Parallelism {
    /// Tensor-parallel degree.
    pub tp: u32,
    /// Context-parallel degree.
    pub cp: u32,
    /// Pipeline stages.
    pub pp: u32,
    /// Expert-parallel degree.
    pub ep: u32,
    /// Tensor-parallel degree inside an expert; `None` means `tp`.
    pub etp: Option<u32>,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self {
            tp: 1,
            cp: 1,
            pp: 1,
            ep: 1,
            etp: None,
        }
    }
}

/// The two meshes that Megatron-Core lays over a job's ranks: one for dense layers and one for experts.
///
/// ```
/// use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism, Rank};
///
/// let degrees = Parallelism { tp: 2, cp: 2, pp: 2, ep: 4, etp: Some(1) };
/// let meshes = Meshes::new(16, degrees, AxisOrder::default())?;
/// let (_, replicas) = meshes.family("dp-cp")?.group_of(Rank(9)).unwrap();
/// assert_eq!(replicas.to_string(), "9, 11, 13, 15");
/// assert_eq!((meshes.dp(), meshes.edp()), (2, 2));
/// # Ok::<(), shardwright_comm_groups::LayoutError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meshes {
    dense: Mesh,
    expert: Mesh,
    order: AxisOrder,
    pub(crate) shard_group: Option<u32>,
    pub(crate) expert_shard_group: Option<u32>,
}

impl Meshes {
    /// The families that most training jobs create.
    pub const USUAL: &[&str] = &[
        "tp",
        "cp",
        "dp",
        "pp",
        "dp-cp",
        "ep",
        "etp",
        "edp",
        "embedding",
    ];

    /// Lays both meshes over ranks `0..world`.
    ///
    /// # Errors
    /// If a degree is 0 or does not divide `world`, the order lacks an axis, or it gives the meshes
    /// different pipelines.
    pub fn new(world: u32, degrees: Parallelism, order: AxisOrder) -> Result<Self, LayoutError> {
        let Parallelism { tp, cp, pp, ep, .. } = degrees;
        let etp = degrees.etp.unwrap_or(tp);
        let dp = remainder(world, [("tp", tp), ("cp", cp), ("pp", pp)])?;
        let edp = remainder(world, [("etp", etp), ("ep", ep), ("pp", pp)])?;
        let dense = order.mesh(tp, cp, 1, dp, pp)?;
        let expert = order.mesh(etp, 1, ep, edp, pp)?;
        let [dense_stride, expert_stride] = [dense, expert].map(|mesh| {
            let pipeline = mesh.group(&["pp"], Rank(0)).ok();
            pipeline.and_then(|group| group.stride()).unwrap_or(1)
        });
        if dense_stride != expert_stride {
            return Err(LayoutError::PipelineMismatch {
                dense_stride,
                expert_stride,
            });
        }
        Ok(Self {
            dense,
            expert,
            order,
            shard_group: None,
            expert_shard_group: None,
        })
    }

    /// The same meshes under HSDP: `shards` neighbours among the `dp × cp` replicas share one copy of the
    /// model. Experts are sharded within the same block of ranks.
    ///
    /// ```
    /// use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism, Rank};
    ///
    /// let meshes = Meshes::new(16, Parallelism::default(), AxisOrder::default())?.with_shard_group(8)?;
    /// let group = |name| meshes.family(name).map(|family| family.group_of(Rank(9)).unwrap().1.to_string());
    /// assert_eq!(group("dp-shard")?, "8-15");
    /// assert_eq!(group("dp-replicate")?, "1, 9");
    /// # Ok::<(), shardwright_comm_groups::LayoutError>(())
    /// ```
    ///
    /// # Errors
    /// If `shards` is 0 or does not divide the replicas, or the order parts `cp` from `dp` where it cannot follow.
    pub fn with_shard_group(self, shards: u32) -> Result<Self, LayoutError> {
        split_replicas(&self.dense, shards)?;
        Ok(Self {
            shard_group: Some(shards),
            ..self
        })
    }

    /// Sets how many of an expert's `edp` replicas share one copy of it, whatever the shard group is.
    ///
    /// # Errors
    /// If `shards` is 0 or does not divide `edp`.
    pub fn with_expert_shard_group(self, shards: u32) -> Result<Self, LayoutError> {
        split_replicas(&self.expert, shards)?;
        Ok(Self {
            expert_shard_group: Some(shards),
            ..self
        })
    }

    /// How many replicas share one copy of the dense layers: all `dp × cp`, unless a shard group is set.
    pub fn shard_group(&self) -> u32 {
        self.shard_group
            .unwrap_or_else(|| self.dp() * size(&self.dense, "cp"))
    }

    /// How many replicas share one copy of an expert.
    pub fn expert_shard_group(&self) -> u32 {
        self.expert_shard_group.unwrap_or_else(|| {
            let block = self.shard_group() * size(&self.dense, "tp");
            let replica = size(&self.expert, "tp") * size(&self.expert, "ep");
            expert_shard_group(block, replica, self.edp())
        })
    }

    /// The dense mesh as FSDP sees it, with the axes `dp-shard` and `dp-replicate` in place of `cp` and `dp`.
    pub fn sharded_dense(&self) -> Mesh {
        split_replicas(&self.dense, self.shard_group()).unwrap_or(self.dense)
    }

    /// The same for the experts' mesh.
    pub fn sharded_expert(&self) -> Mesh {
        split_replicas(&self.expert, self.expert_shard_group()).unwrap_or(self.expert)
    }

    /// The names that HSDP adds to the usual ones. Experts have their own only where their mesh differs.
    pub(crate) fn hsdp_names(&self) -> &'static [&'static str] {
        let names = &[SHARD, REPLICATE, "edp-shard", "edp-replicate"];
        let Parallelism { tp, ep, etp, .. } = self.degrees();
        match (self.shard_group, self.expert_shard_group) {
            (None, None) => &[],
            (_, None) if ep == 1 && etp == Some(tp) => &names[..2],
            _ => names,
        }
    }

    /// The number of ranks.
    pub fn world(&self) -> u32 {
        self.dense.size()
    }

    /// The degrees, with `etp` filled in.
    pub fn degrees(&self) -> Parallelism {
        let [tp, cp, pp] = ["tp", "cp", "pp"].map(|axis| size(&self.dense, axis));
        Parallelism {
            tp,
            cp,
            pp,
            ep: size(&self.expert, "ep"),
            etp: Some(size(&self.expert, "tp")),
        }
    }

    /// The order of the axes.
    pub fn order(&self) -> AxisOrder {
        self.order
    }

    /// Replicas of the dense layers.
    pub fn dp(&self) -> u32 {
        size(&self.dense, "dp")
    }

    /// Replicas of each expert.
    pub fn edp(&self) -> u32 {
        size(&self.expert, "dp")
    }

    /// The mesh of the dense layers. Its `ep` is 1.
    pub fn dense(&self) -> &Mesh {
        &self.dense
    }

    /// The mesh of the experts. As in Megatron, its `tp` is `etp`, its `dp` is `edp` and its `cp` is 1.
    pub fn expert(&self) -> &Mesh {
        &self.expert
    }

    /// The groups with a name.
    ///
    /// | Name | Groups |
    /// |---|---|
    /// | `tp`, `cp`, `dp`, `pp`, or several joined in any order, as in `dp-cp` | along those axes of the dense mesh |
    /// | a name with `ep`, `etp` or `edp` in it | along the expert mesh, where `tp` and `dp` mean `etp` and `edp` |
    /// | `dp-shard`, `dp-replicate` | the replicas that share one copy of the dense layers; those with the same shard |
    /// | `edp-shard`, `edp-replicate` | the same for experts |
    /// | `embedding` | the first and the last rank of each pipeline |
    /// | `first-stage`, `last-stage` | one group: all the ranks of that stage |
    ///
    /// # Errors
    /// If an axis is unknown or repeated.
    pub fn family(&self, name: &str) -> Result<Family<'static>, LayoutError> {
        let unknown = |axis, known| LayoutError::UnknownAxis {
            axis: Text::new(axis),
            known,
        };
        let stage = |rank| {
            let ranks = self.dense.group(&["tp", "cp", "dp"], Rank(rank));
            ranks.ok().map(Family::single)
        };
        let special = match name {
            "embedding" => Some(self.family("pp")?.ends()),
            "first-stage" => stage(0),
            "last-stage" => stage(self.world() - 1),
            SHARD | REPLICATE => Family::along(&self.sharded_dense(), &[name]).ok(),
            "edp-shard" => Family::along(&self.sharded_expert(), &[SHARD]).ok(),
            "edp-replicate" => Family::along(&self.sharded_expert(), &[REPLICATE]).ok(),
            _ => None,
        };
        if let Some(family) = special {
            return Ok(family);
        }
        let is_of_experts = name
            .split('-')
            .any(|axis| matches!(axis, "ep" | "etp" | "edp"));
        let (mesh, known) = if is_of_experts {
            (&self.expert, "etp, ep, edp and pp for experts")
        } else {
            (&self.dense, "tp, cp, dp and pp, or etp, ep and edp")
        };
        let (mut axes, mut count) = ([""; AXES.len()], 0);
        for given in name.split('-') {
            let axis = match given {
                "tp" | "etp" => "tp",
                "dp" | "edp" => "dp",
                "pp" => "pp",
                "ep" => "ep",
                "cp" if !is_of_experts => "cp",
                _ => return Err(unknown(given, known)),
            };
            if axes.contains(&axis) {
                return Err(LayoutError::RepeatedAxis { axis });
            }
            axes[count] = axis;
            count += 1;
        }
        Family::along(mesh, &axes[..count]).map_err(|_| unknown(name, known))
    }
}

fn size(mesh: &Mesh, axis: &str) -> u32 {
    mesh.axis_size(axis).unwrap_or(1)
}

/// The degree of data parallelism that `factors` leave.
fn remainder(world: u32, factors: [(&'static str, u32); 3]) -> Result<u32, LayoutError> {
    let mut rest = world;
    for (what, factor) in [("the number of ranks", world)].into_iter().chain(factors) {
        if factor == 0 {
            return Err(LayoutError::Zero { what });
        }
    }
    for (_, factor) in factors {
        if !rest.is_multiple_of(factor) {
            return Err(LayoutError::SizeMismatch { world, factors });
        }
        rest /= factor;
    }
    Ok(rest)
}
