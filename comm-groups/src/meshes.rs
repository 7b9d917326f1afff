//! The dense and the expert mesh of a job, and their groups by name.

use shardwright_topology::{Mesh, Rank};

use crate::order::AXES;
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
    /// If a degree is 0 or does not divide `world`, the order lacks an axis, or it gives the meshes different pipelines.
    pub fn new(world: u32, degrees: Parallelism, order: AxisOrder) -> Result<Self, LayoutError> {
        let Parallelism {
            tp,
            cp,
            pp,
            ep,
            etp,
        } = degrees;
        let etp = etp.unwrap_or(tp);
        let dp = remainder(world, [("tp", tp), ("cp", cp), ("pp", pp)])?;
        let edp = remainder(world, [("etp", etp), ("ep", ep), ("pp", pp)])?;
        let (dense, expert) = (
            order.mesh(tp, cp, 1, dp, pp)?,
            order.mesh(etp, 1, ep, edp, pp)?,
        );
        let [dense_stride, expert_stride] = [dense, expert].map(|mesh| {
            mesh.group(&["pp"], Rank(0))
                .ok()
                .and_then(|group| group.stride())
                .unwrap_or(1)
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
        })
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
            self.dense
                .group(&["tp", "cp", "dp"], Rank(rank))
                .ok()
                .map(Family::single)
        };
        let special = match name {
            "embedding" => Some(self.family("pp")?.ends()),
            "first-stage" => stage(0),
            "last-stage" => stage(self.world() - 1),
            _ => None,
        };
        if let Some(family) = special {
            return Ok(family);
        }
        let (mesh, known) = if name
            .split('-')
            .any(|axis| matches!(axis, "ep" | "etp" | "edp"))
        {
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
                "cp" if core::ptr::eq(mesh, &self.dense) => "cp",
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
