//! Where an inference engine puts weights: each module by its own degree, and experts in slots.

use shardwright_comm_groups::{EngineOrder, Rank, Seat, ServingMeshes, Sharded};
use shardwright_families::{CutKind, Stage};

use crate::grid::{Part, PerAxis};
use crate::rules::Ruling;

/// A pool of an engine's workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Served {
    pub meshes: ServingMeshes,
    /// The routed experts of a layer, and the further copies of them.
    pub routed: u32,
    pub redundant: u32,
}

/// The ranks of a stage that hold one tensor of a served model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ServedPart {
    served: Served,
    /// What cuts it.
    pub cut: Sharded,
    /// The routed expert that it belongs to, unless it stacks them all.
    expert: Option<u32>,
}

impl Served {
    /// The expert in each of an expert rank's slots, as the engine fills them at its start.
    pub fn experts_on(&self, index: u32) -> impl Iterator<Item = u32> + Clone + use<> {
        let (first, count) = self.slots(index);
        let routed = self.routed.max(1);
        (first..first + count).map(move |slot| slot % routed)
    }

    /// The first expert of a rank, and how many follow it, going round past the last.
    fn slots(&self, index: u32) -> (u32, u32) {
        let ep = self.meshes.degrees().ep;
        let start = |all: u32, index: u32| index * (all / ep) + index.min(all % ep);
        let all = self.routed + self.redundant;
        let first = match self.meshes.order() {
            // Each rank starts where it would without the copies, and takes the experts that follow its own.
            EngineOrder::VllmAscend => start(self.routed, index),
            // The copies follow the last expert.
            _ => start(all, index),
        };
        (first, start(all, index + 1) - start(all, index))
    }

    fn holds(&self, index: u32, expert: u32) -> bool {
        let (first, count) = self.slots(index);
        let routed = self.routed.max(1);
        (expert + routed - first % routed) % routed < count
    }

    /// The holders of a tensor, which `part` says to be dense or an expert's.
    pub fn part(self, part: Part, ruling: &Ruling<'_>) -> ServedPart {
        let cut = match part {
            Part::Dense => module(ruling),
            _ => Sharded::InsideExpert,
        };
        let expert = ruling
            .name
            .expert()
            .filter(|_| cut == Sharded::InsideExpert);
        ServedPart {
            served: self,
            cut,
            expert,
        }
    }
}

/// The module whose degree cuts a tensor that is no routed expert's.
fn module(ruling: &Ruling<'_>) -> Sharded {
    let names = |words: &[&str]| {
        let mut components = ruling.name.parameter().iter();
        components.any(|component| words.iter().any(|word| component.contains(word)))
    };
    match ruling.rule.map(|rule| rule.cut.kind) {
        Some(CutKind::Vocabulary) if ruling.stage == Some(Stage::First) || names(&["embed"]) => {
            Sharded::Embedding
        }
        Some(CutKind::Vocabulary) => Sharded::Head,
        _ if ruling.stage == Some(Stage::First) || names(&["linear_attn", "mixer"]) => {
            Sharded::Attention
        }
        _ if names(&["shared_expert", "shared_mlp"]) => Sharded::SharedExperts,
        Some(CutKind::Row) if names(&["attn", "attention"]) => Sharded::OutputProjection,
        _ if names(&["attn", "attention"]) => Sharded::Attention,
        _ => Sharded::DenseMlp,
    }
}

impl ServedPart {
    pub fn is_stacked(&self) -> bool {
        self.cut == Sharded::InsideExpert && self.expert.is_none()
    }

    /// The expert ranks that hold its one expert.
    fn expert_ranks(&self, expert: u32) -> impl Iterator<Item = u32> {
        (0..self.served.meshes.degrees().ep).filter(move |&index| self.served.holds(index, expert))
    }

    /// The copies of it in one worker.
    fn copies(&self) -> u32 {
        let meshes = &self.served.meshes;
        match self.expert {
            Some(expert) => self.expert_ranks(expert).count() as u32,
            None if self.is_stacked() => 1,
            None => meshes.stage_size() / meshes.spread(self.cut).size,
        }
    }

    /// The sizes of its mesh, if every stage held it.
    pub fn sizes(&self) -> PerAxis {
        let (meshes, degrees) = (&self.served.meshes, self.served.meshes.degrees());
        let ep = if self.is_stacked() { degrees.ep } else { 1 };
        [
            degrees.pp,
            degrees.workers * self.copies(),
            1,
            ep,
            meshes.spread(self.cut).size,
        ]
    }

    /// Where a rank stands in that mesh, if its place in its stage holds the tensor.
    pub fn coordinates(&self, rank: u32) -> Option<PerAxis> {
        let meshes = &self.served.meshes;
        let Seat {
            worker,
            stage,
            place,
        } = meshes.seat_of(Rank(rank))?;
        let spread = meshes.spread(self.cut);
        let index = meshes.spread(Sharded::Experts).shard_at(place);
        let (copy, ep) = match self.expert {
            Some(expert) if !self.served.holds(index, expert) => return None,
            Some(expert) => (
                self.expert_ranks(expert)
                    .take_while(|&other| other < index)
                    .count() as u32,
                0,
            ),
            None if self.is_stacked() => (0, index),
            None => (
                place / (spread.stride * spread.size) * spread.stride + place % spread.stride,
                0,
            ),
        };
        Some([
            stage,
            worker * self.copies() + copy,
            0,
            ep,
            spread.shard_at(place),
        ])
    }

    /// The rank at some coordinates of that mesh.
    pub fn rank_at(&self, [stage, replica, _, ep, shard]: PerAxis) -> Option<Rank> {
        let meshes = &self.served.meshes;
        let (worker, copy) = (replica / self.copies(), replica % self.copies());
        let spread = meshes.spread(self.cut);
        let experts_apart = meshes.spread(Sharded::Experts).stride;
        let first = match self.expert {
            Some(expert) => self.expert_ranks(expert).nth(copy as usize)? * experts_apart,
            None if self.is_stacked() => ep * experts_apart,
            None => copy / spread.stride * spread.stride * spread.size + copy % spread.stride,
        };
        let place = first + shard * spread.stride;
        meshes.rank_at(Seat {
            worker,
            stage,
            place,
        })
    }
}
