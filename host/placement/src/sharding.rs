//! How a model's weights lie over a job's ranks.

use shardwright_comm_groups::{
    AxisOrder, Meshes, Parallelism, Rank, ServingDegrees, ServingMeshes, Sharded,
};
#[cfg(feature = "config-io")]
use shardwright_config_io::{SavedDeployment, SavedLayout};
use shardwright_cost_model::serving::{Deployment, Role};
use shardwright_cost_model::{Layout, Model, Planner, Stages, Zero};

use crate::error::{Error, Result};
use crate::served::Served;

/// vLLM's multiple, which tensor parallelism pads a vocabulary to unless told otherwise.
pub const USUAL_VOCAB_MULTIPLE: u64 = 64;

/// The part of a parallel layout that decides where weights lie.
///
/// Make one from a plan with [`Sharding::planned`], from a file with `Sharding::saved`, or from
/// meshes with [`Sharding::new`], and then set the fields that differ. For serving there are
/// [`Sharding::served`] and `Sharding::deployed`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sharding {
    /// The ranks, in any order of axes. For a deployment it has only the degrees, and
    /// [`Sharding::serving_meshes`] has the ranks.
    pub meshes: Meshes,
    /// Model chunks on each pipeline stage.
    pub vpp: u32,
    /// The layers in each of the `pp × vpp` chunks, in the model's order. `None` deals them evenly.
    pub stage_layers: Option<Vec<u32>>,
    /// Whether every second round of chunks runs back through the stages, as in DualPipeV. With two
    /// rounds, the output layer is then on the first stage.
    pub folded: bool,
    /// Whether each shard group cuts the first dimension of its weights, by PyTorch's rule.
    /// Otherwise every data-parallel replica holds a copy.
    pub fsdp: bool,
    /// The vocabulary is padded to a multiple of both this and `tp`. It is 64 under tensor
    /// parallelism, and otherwise 1.
    pub vocab_multiple: u64,
    /// The file that says which model this is for.
    #[cfg(feature = "config-io")]
    pub(crate) saved: Option<Box<SavedLayout>>,
    #[cfg(feature = "config-io")]
    deployed: Option<Box<SavedDeployment>>,
    pub(crate) served: Option<Served>,
}

impl Sharding {
    /// Whole copies on every data-parallel replica, and layers dealt evenly.
    pub fn new(meshes: Meshes) -> Self {
        Self {
            meshes,
            vpp: 1,
            stage_layers: None,
            folded: false,
            fsdp: false,
            vocab_multiple: match meshes.degrees().tp {
                1 => 1,
                _ => USUAL_VOCAB_MULTIPLE,
            },
            #[cfg(feature = "config-io")]
            saved: None,
            #[cfg(feature = "config-io")]
            deployed: None,
            served: None,
        }
    }

    /// Where a planner's estimate of `layout` puts the weights. Only ZeRO-3 shards them.
    ///
    /// # Errors
    /// If the planner cannot estimate the layout.
    pub fn planned(planner: &Planner, layout: &Layout) -> Result<Self> {
        let estimate = planner.estimate(layout).map_err(Error::options)?;
        let stages = planner.stages(layout).map_err(Error::options)?;
        let meshes = estimate.meshes().map_err(Error::options)?;
        Ok(Self::of_layout(meshes, layout, stages.sizes().collect()))
    }

    /// That of a saved layout. Placing another model with it is an error.
    #[cfg(feature = "config-io")]
    pub fn saved(saved: &SavedLayout) -> Self {
        Self {
            saved: Some(Box::new(saved.clone())),
            ..Self::of_layout(*saved.meshes(), saved.layout(), saved.stage_layers().into())
        }
    }

    /// Where one pool of a deployment of `model` puts the weights: in its engine's order of ranks, with each
    /// module's own degree, and with redundant experts where the engine has them at its start.
    ///
    /// # Errors
    /// If there is no such pool, or its degrees do not divide a stage.
    pub fn served(model: &Model, deployment: &Deployment, role: Role) -> Result<Self> {
        let pool = deployment
            .pool(role)
            .ok_or_else(|| Error::options(format!("there is no {role} pool")))?;
        let (shape, engine) = (model.architecture(), deployment.engine);
        let served = Served {
            meshes: pool.meshes(engine).map_err(Error::options)?,
            routed: shape.experts.map_or(0, |experts| experts.routed),
            redundant: engine.redundant_experts(shape, &pool.worker),
        };
        let slots = served.routed.checked_add(served.redundant);
        if served.redundant > 0
            && !slots.is_some_and(|slots| served.routed > 0 && slots.is_multiple_of(pool.worker.ep))
        {
            return Err(Error::options(format!(
                "ep {} cannot share {} experts and {} redundant ones evenly",
                pool.worker.ep, served.routed, served.redundant
            )));
        }
        let sizes = engine
            .stages(shape.layers, pool.worker.pp)
            .map(|layers| layers.end - layers.start);
        Self::of_served(served, Some(sizes.collect()))
    }

    /// That of one pool of a saved deployment. Placing another model with it is an error.
    ///
    /// # Errors
    /// As [`Sharding::served`].
    #[cfg(feature = "config-io")]
    pub fn deployed(saved: &SavedDeployment, role: Role) -> Result<Self> {
        Ok(Self {
            deployed: Some(Box::new(saved.clone())),
            ..Self::served(&saved.planner().served().model, saved.deployment(), role)?
        })
    }

    fn of_served(served: Served, stage_layers: Option<Vec<u32>>) -> Result<Self> {
        let ServingDegrees {
            tp,
            pp,
            ep,
            embed,
            lmhead,
            ..
        } = served.meshes.degrees();
        let etp = (served.routed > 0).then(|| served.meshes.spread(Sharded::InsideExpert).size);
        let degrees = Parallelism {
            tp,
            cp: 1,
            pp,
            ep,
            etp,
        };
        let meshes = Meshes::new(served.meshes.world(), degrees, AxisOrder::default());
        Ok(Self {
            stage_layers,
            vocab_multiple: if embed.max(lmhead) > 1 {
                USUAL_VOCAB_MULTIPLE
            } else {
                1
            },
            served: Some(served),
            ..Self::new(meshes.map_err(Error::options)?)
        })
    }

    /// For a deployment, its ranks in its engine's order.
    pub fn serving_meshes(&self) -> Option<&ServingMeshes> {
        self.served.as_ref().map(|served| &served.meshes)
    }

    /// For a rank of a deployment, the routed expert in each of its slots. With redundant experts, one may fill
    /// two slots of a rank, which [`Placements`](crate::Placements) then gives it once.
    pub fn expert_slots(&self, rank: u32) -> Option<impl Iterator<Item = u32> + Clone + use<>> {
        let served = self.served?;
        let place = served.meshes.seat_of(Rank(rank))?.place;
        Some(served.experts_on(served.meshes.spread(Sharded::Experts).shard_at(place)))
    }

    /// Checks that a model is the one that its file, if it has one, was made for.
    #[cfg_attr(not(feature = "config-io"), allow(unused_variables))]
    pub(crate) fn check_model(&self, model: &Model) -> Result<()> {
        #[cfg(feature = "config-io")]
        {
            self.saved
                .iter()
                .try_for_each(|saved| saved.check_model(model))?;
            self.deployed
                .iter()
                .try_for_each(|saved| saved.check_model(model))?;
        }
        Ok(())
    }

    /// Checks that a deployment's public fields still agree with it, and that it can hold a tied embedding.
    pub(crate) fn check_served(&self, is_tied: bool) -> Result<()> {
        let Some(served) = self.served else {
            return Ok(());
        };
        let ServingDegrees { embed, lmhead, .. } = served.meshes.degrees();
        if Self::of_served(served, None)?.meshes != self.meshes || self.fsdp || self.vpp != 1 {
            Err(Error::options(
                "a deployment has meshes of its own, and no FSDP or virtual stages",
            ))
        } else if is_tied && embed != lmhead {
            Err(Error::options(format!(
                "the embedding is tied, but embed is {embed} and lmhead {lmhead}"
            )))
        } else {
            Ok(())
        }
    }

    fn of_layout(meshes: Meshes, layout: &Layout, stage_layers: Vec<u32>) -> Self {
        Self {
            vpp: layout.vpp,
            stage_layers: Some(stage_layers),
            folded: layout.is_folded(),
            fsdp: layout.zero == Zero::Weights,
            ..Self::new(meshes)
        }
    }

    /// The same shards on the fewest ranks, in Megatron's order, without the data-parallel replicas
    /// that only hold copies. Of a deployment, that leaves one worker in its engine's order.
    ///
    /// # Errors
    /// Never for meshes that exist: the result has no more ranks than they do.
    pub fn without_replicas(self) -> Result<Self> {
        if let Some(mut served) = self.served {
            let degrees = ServingDegrees {
                workers: 1,
                ..served.meshes.degrees()
            };
            served.meshes =
                ServingMeshes::new(degrees, served.meshes.order()).map_err(Error::options)?;
            let meshes = Self::of_served(served, None)?.meshes;
            return Ok(Self {
                meshes,
                served: Some(served),
                ..self
            });
        }
        let [dense, experts] = self.shards();
        let meshes = smallest_meshes(self.meshes.degrees(), dense, experts)
            .ok_or_else(|| Error::options("the ranks of one replica cannot be counted"))?;
        Ok(Self { meshes, ..self })
    }

    /// Into how many pieces FSDP cuts a dense tensor, and an expert's.
    pub(crate) fn shards(&self) -> [u32; 2] {
        if self.fsdp {
            [self.meshes.shard_group(), self.meshes.expert_shard_group()]
        } else {
            [1, 1]
        }
    }

    /// How it deals so many layers to its chunks and stages.
    ///
    /// # Errors
    /// If they are too few, or are not those that `stage_layers` lists.
    pub fn stages(&self, layers: u32) -> Result<Stages<'_>> {
        let pp = self.meshes.degrees().pp;
        let stages = match &self.stage_layers {
            Some(sizes) => Stages::listed(layers, pp, self.vpp, sizes),
            None if layers < pp => {
                return Err(Error::options(format!(
                    "pp is {pp}, but the model has {layers} layers"
                )));
            }
            None => Stages::even(layers, pp, self.vpp),
        };
        let stages = stages.map_err(Error::options)?;
        Ok(if self.folded { stages.folded() } else { stages })
    }

    /// Tensor parallelism inside a routed expert.
    pub fn etp(&self) -> u32 {
        let degrees = self.meshes.degrees();
        degrees.etp.unwrap_or(degrees.tp)
    }

    /// Whether placing tensors needs their names and the model's config. Joining and FSDP do not.
    pub fn needs_model(&self) -> bool {
        self.needs_split_rules()
            || self.separates_experts()
            || self.meshes.degrees().pp > 1
            || self.stage_layers.is_some()
    }

    /// Whether tensors must be matched to split rules.
    pub(crate) fn needs_split_rules(&self) -> bool {
        self.meshes.degrees().tp > 1
            || self.etp() > 1
            || self.vocab_multiple != 1
            || self.has_wide_stage()
    }

    /// Whether experts lie differently from the dense layers, and so must be told apart from them.
    pub(crate) fn separates_experts(&self) -> bool {
        let (degrees, [dense, experts]) = (self.meshes.degrees(), self.shards());
        degrees.ep > 1 || self.etp() != degrees.tp || dense != experts || self.has_wide_stage()
    }

    /// Whether it is a deployment with several ranks in a stage, over which any module may be cut.
    fn has_wide_stage(&self) -> bool {
        self.serving_meshes()
            .is_some_and(|meshes| meshes.stage_size() > 1)
    }
}

/// The fewest ranks that hold a whole number of copies of both the dense layers and the experts, when
/// FSDP cuts those into `dense` and `experts` pieces.
/// `None` if a degree is 0, or they are too many to count.
pub fn smallest_meshes(degrees: Parallelism, dense: u32, experts: u32) -> Option<Meshes> {
    let dense_copy = degrees.tp.checked_mul(dense).filter(|&ranks| ranks > 0)?;
    let etp = degrees.etp.unwrap_or(degrees.tp);
    let expert_copy = etp.checked_mul(degrees.ep)?.checked_mul(experts)?;
    let common = shardwright_topology::factor::gcd(dense_copy, expert_copy);
    let stage = (dense_copy / common).checked_mul(expert_copy)?;
    let ranks = stage.checked_mul(degrees.pp)?;
    let degrees = Parallelism { cp: 1, ..degrees };
    let meshes = Meshes::new(ranks, degrees, AxisOrder::default()).ok()?;
    let meshes = meshes.with_shard_group(dense).ok()?;
    meshes.with_expert_shard_group(experts).ok()
}
