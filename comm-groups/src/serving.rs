//! Where the ranks of an inference engine's workers stand, and their groups by name.

use shardwright_topology::{Mesh, Rank};

use crate::{Family, LayoutError, Options, Plan, PlanError, Text};

/// Whose numbering of a worker's ranks is followed. Attention's tensor ranks are always neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EngineOrder {
    /// Stages come before attention's replicas.
    Vllm,
    /// As vLLM, but a module with a degree of its own is cut across attention's replicas.
    VllmAscend,
    /// Stages are slowest, and the ranks that cut one expert are neighbours.
    Sglang,
    /// As SGLang, and where experts are whole, their fused dispatch has a communicator of its own.
    CannRecipes,
    /// Stages are slowest, and the ranks that hold different experts are neighbours.
    TensorRtLlm,
}

/// A part of the model that has a degree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharded {
    /// Attention's heads.
    Attention,
    /// The requests, among attention's replicas.
    Requests,
    /// The set of routed experts.
    Experts,
    /// One routed expert.
    InsideExpert,
    /// The projection after attention.
    OutputProjection,
    /// A dense layer's MLP.
    DenseMlp,
    /// The shared experts.
    SharedExperts,
    /// The embedding.
    Embedding,
    /// The projection to the vocabulary.
    Head,
}

/// The name of each part's groups, in the order of [`Sharded`].
const NAMES: [(&str, Sharded); 9] = [
    ("tp", Sharded::Attention),
    ("dp", Sharded::Requests),
    ("ep", Sharded::Experts),
    ("etp", Sharded::InsideExpert),
    ("o_proj", Sharded::OutputProjection),
    ("dense", Sharded::DenseMlp),
    ("shared", Sharded::SharedExperts),
    ("embed", Sharded::Embedding),
    ("lmhead", Sharded::Head),
];

impl Sharded {
    /// The name of its degree, and of its groups.
    pub fn name(self) -> &'static str {
        NAMES[self as usize].0
    }
}

/// The degrees of a pool of equal workers. A stage has `tp × dp` ranks, which each other degree divides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[allow(missing_docs, reason = "fields are named as their groups are")]
pub struct ServingDegrees {
    pub workers: u32,
    pub tp: u32,
    pub dp: u32,
    pub pp: u32,
    pub ep: u32,
    pub o_proj: u32,
    pub dense: u32,
    pub shared: u32,
    pub embed: u32,
    pub lmhead: u32,
}

/// Where one rank stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    /// Its worker.
    pub worker: u32,
    /// Its pipeline stage.
    pub stage: u32,
    /// Its place among the `tp × dp` ranks of that stage, with `tp` fastest.
    pub place: u32,
}

/// Groups of `size` places of a stage, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spread {
    /// The degree.
    pub size: u32,
    /// The distance between a group's neighbours.
    pub stride: u32,
}

impl Spread {
    /// Which shard a place holds.
    pub fn shard_at(self, place: u32) -> u32 {
        (place.checked_div(self.stride))
            .and_then(|index| index.checked_rem(self.size))
            .unwrap_or(0)
    }
}

/// The ranks of a pool of workers, one worker after another, each in its engine's order.
///
/// ```
/// use shardwright_comm_groups::{EngineOrder, Rank, ServingDegrees, ServingMeshes};
///
/// let degrees = ServingDegrees {
///     workers: 1, tp: 2, dp: 2, pp: 2, ep: 4, o_proj: 2, dense: 2, shared: 2, embed: 2, lmhead: 2,
/// };
/// let experts = |order| -> Result<String, Box<dyn std::error::Error>> {
///     let family = ServingMeshes::new(degrees, order)?.family("ep")?;
///     Ok(family.group_of(Rank(0)).ok_or("no such rank")?.1.ranks().map(|rank| rank.0.to_string()).collect())
/// };
/// assert_eq!((experts(EngineOrder::Vllm)?, experts(EngineOrder::Sglang)?), ("0145".into(), "0123".into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServingMeshes {
    degrees: ServingDegrees,
    order: EngineOrder,
}

impl ServingMeshes {
    /// Checks the degrees.
    ///
    /// # Errors
    /// If one is 0, or its groups do not tile a stage in that engine's way.
    pub fn new(degrees: ServingDegrees, order: EngineOrder) -> Result<Self, LayoutError> {
        let ServingDegrees {
            workers,
            tp,
            dp,
            pp,
            ..
        } = degrees;
        let counts = [
            ("workers", workers),
            ("tp", tp),
            ("dp", dp),
            ("pp", pp),
            ("ep", degrees.ep),
        ];
        if let Some((what, _)) = counts.into_iter().find(|&(_, count)| count == 0) {
            return Err(LayoutError::Zero { what });
        }
        [tp, dp, pp]
            .into_iter()
            .try_fold(workers, u32::checked_mul)
            .ok_or(LayoutError::TooManyRanks)?;
        let meshes = Self { degrees, order };
        let stage = tp * dp;
        for (name, part) in NAMES {
            let Spread { size, stride } = meshes.spread(part);
            let span = size
                .checked_mul(stride)
                .filter(|&span| span > 0 && stage.is_multiple_of(span));
            // Where stages lie between attention's replicas, a group cannot take only some ranks of several.
            let is_regular = |span| {
                !meshes.is_interleaved() || tp.is_multiple_of(span) || span == stage || stride == tp
            };
            if !span.is_some_and(is_regular) {
                return Err(LayoutError::Untiled { name, size, stage });
            }
        }
        Ok(meshes)
    }

    /// Its degrees.
    pub fn degrees(&self) -> ServingDegrees {
        self.degrees
    }

    /// Whose order it has.
    pub fn order(&self) -> EngineOrder {
        self.order
    }

    /// The axes of a worker, fastest first.
    pub fn axis_order(&self) -> &'static str {
        if self.is_like_vllm() {
            "tp-pp-dp"
        } else {
            "tp-dp-pp"
        }
    }

    /// The ranks of one stage.
    pub fn stage_size(&self) -> u32 {
        self.degrees.tp * self.degrees.dp
    }

    /// The ranks of all workers.
    pub fn world(&self) -> u32 {
        self.stage_size() * self.degrees.pp * self.degrees.workers
    }

    fn is_like_vllm(&self) -> bool {
        matches!(self.order, EngineOrder::Vllm | EngineOrder::VllmAscend)
    }

    fn is_interleaved(&self) -> bool {
        self.is_like_vllm() && self.degrees.pp > 1
    }

    /// How a part is spread over a stage.
    pub fn spread(&self, part: Sharded) -> Spread {
        let ServingDegrees { tp, dp, ep, .. } = self.degrees;
        let etp = self.stage_size() / ep;
        let experts_first = self.order == EngineOrder::TensorRtLlm;
        let module = |degree| match self.order {
            EngineOrder::VllmAscend if degree != tp => (degree, tp),
            _ => (degree, 1),
        };
        let (size, stride) = match part {
            Sharded::Attention => (tp, 1),
            Sharded::Requests => (dp, tp),
            Sharded::Experts => (ep, if experts_first { 1 } else { etp }),
            Sharded::InsideExpert => (etp, if experts_first { ep } else { 1 }),
            Sharded::OutputProjection => module(self.degrees.o_proj),
            Sharded::DenseMlp => module(self.degrees.dense),
            Sharded::SharedExperts => module(self.degrees.shared),
            Sharded::Embedding => module(self.degrees.embed),
            Sharded::Head => module(self.degrees.lmhead),
        };
        Spread {
            size,
            stride: if size == 1 { 1 } else { stride },
        }
    }

    /// The rank in a seat, if there is such a seat.
    pub fn rank_at(
        &self,
        Seat {
            worker,
            stage,
            place,
        }: Seat,
    ) -> Option<Rank> {
        let ServingDegrees {
            workers, tp, pp, ..
        } = self.degrees;
        let size = self.stage_size();
        if worker >= workers || stage >= pp || place >= size {
            return None;
        }
        let inside = match self.is_like_vllm() {
            true => (place / tp * pp + stage) * tp + place % tp,
            false => stage * size + place,
        };
        Some(Rank(worker * size * pp + inside))
    }

    /// The seat of a rank, or `None` past the last.
    pub fn seat_of(&self, Rank(rank): Rank) -> Option<Seat> {
        let ServingDegrees { tp, pp, .. } = self.degrees;
        let size = self.stage_size();
        let (worker, inside) = (rank / (size * pp), rank % (size * pp));
        let (stage, place) = match self.is_like_vllm() {
            true => (inside / tp % pp, inside / (tp * pp) * tp + inside % tp),
            false => (inside / size, inside % size),
        };
        (rank < self.world()).then_some(Seat {
            worker,
            stage,
            place,
        })
    }

    /// The groups with a name: `tp`, `dp`, `pp`, `ep`, `etp`, a module's (`o_proj`, `dense`, `shared`, `embed` or
    /// `lmhead`), `stage` or `worker`.
    ///
    /// # Errors
    /// For any other name.
    pub fn family(&self, name: &str) -> Result<Family<'static>, LayoutError> {
        let ServingDegrees {
            workers,
            tp,
            dp,
            pp,
            ..
        } = self.degrees;
        let (world, stage) = (self.world(), self.stage_size());
        let strided = |size, stride| Family::strided(world, world / size, size, stride).ok();
        let over_stage = |Spread { size, stride }| match self.is_interleaved() {
            true if size == stage => {
                let axes = [("tp", tp), ("pp", pp), ("dp", dp), ("worker", workers)];
                Family::along(&Mesh::fastest_first(&axes).ok()?, &["tp", "dp"]).ok()
            }
            true if stride == tp => strided(size, stride * pp),
            _ => strided(size, stride),
        };
        let family = match name {
            "pp" => strided(pp, if self.is_like_vllm() { tp } else { stage }),
            "stage" => over_stage(Spread {
                size: stage,
                stride: 1,
            }),
            "worker" => strided(stage * pp, 1),
            _ => NAMES
                .iter()
                .find(|known| known.0 == name)
                .and_then(|&(_, part)| over_stage(self.spread(part))),
        };
        family.ok_or(LayoutError::UnknownGroups {
            name: Text::new(name),
        })
    }
}

impl Plan<'_> {
    /// Adds the groups that an engine's workers create: those of attention, the pipeline and the experts, and of
    /// each module that is not cut as attention is.
    ///
    /// # Errors
    /// As [`add`](Self::add).
    pub fn add_serving(&mut self, meshes: &ServingMeshes) -> Result<(), PlanError> {
        let attention = meshes.spread(Sharded::Attention);
        let modules = NAMES[4..]
            .iter()
            .filter(|&&(_, part)| meshes.spread(part) != attention);
        let pool = (meshes.degrees.workers > 1).then_some("worker");
        let names = ["tp", "dp", "pp", "ep", "etp"]
            .into_iter()
            .chain(modules.map(|known| known.0))
            .chain(pool);
        let named = |name| Some((name, meshes.family(name).ok()?));
        self.add_all(names.filter_map(named), Options::default())?;
        let ep = meshes.degrees.ep;
        let is_fused =
            meshes.order == EngineOrder::CannRecipes && ep > 1 && ep == meshes.stage_size();
        let dispatch = named("ep")
            .filter(|_| is_fused)
            .map(|(_, family)| ("dispatch", family));
        self.add_all(dispatch.into_iter(), Options::default().exclusive())
    }
}
