//! Which layers, and so which parameters, each pipeline stage holds.

use core::ops::Range;

use crate::estimate::split::Split;
use crate::layout::stages::place_in_round;
use crate::model::weights::Weights;
use crate::{LoraTarget, StageLayers, Stages};

/// What one stage holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Contents {
    pub dense_layers: f64,
    pub expert_layers: f64,
    pub first: bool,
    pub last: bool,
}

impl Contents {
    pub fn layers(&self) -> f64 {
        self.dense_layers + self.expert_layers
    }
}

/// A run of neighbouring stages with equal contents.
#[derive(Clone, Copy)]
pub(crate) struct EqualStages {
    pub index: u32,
    pub count: u32,
    pub contents: Contents,
}

/// Parameters on one rank, before any sharding by data parallelism.
#[derive(Clone, Copy, Default)]
pub(crate) struct Parameters {
    pub dense: f64,
    pub experts: f64,
}

/// The parameters on one rank of each kind of block.
pub(crate) struct Blocks {
    pub dense_layer: f64,
    pub expert_layer: Parameters,
    pub input: f64,
    pub output: f64,
    /// What `input` and `output` share when they are on one stage.
    tied: f64,
    /// What multi-token prediction adds beside its layers, and the copy of the embedding that it
    /// needs on a stage without one.
    prediction: f64,
    prediction_embedding: f64,
    /// Under LoRA, the adapters of a dense layer and of an expert layer.
    adapters: Option<(f64, Parameters)>,
}

/// An adapter has `rank × (inputs + outputs)` parameters, and `tp` cuts the side that it cuts in
/// the frozen matrix.
fn adapters(split: &Split) -> Option<(f64, Parameters)> {
    let lora = split.job().lora?;
    let model = split.model();
    let hidden = split.hidden();
    let adapter = |target, sides: f64| {
        f64::from(lora.targets.contains(target)) * f64::from(lora.rank) * sides
    };
    let qkv_sides = hidden + split.heads * split.qk_dim + split.kv_width();
    let attention = adapter(LoraTarget::Qkv, qkv_sides)
        + adapter(LoraTarget::Out, hidden + split.heads * split.value_dim);
    let mlp = |width: f64| {
        let both = adapter(LoraTarget::MlpIn, hidden + split.mlp_inputs() * width)
            + adapter(LoraTarget::MlpOut, hidden + width);
        if width > 0.0 { both } else { 0.0 }
    };
    let shared = model.experts.map_or(0, |experts| experts.shared_width);
    let expert_layer = Parameters {
        dense: attention + mlp(split.cut(shared)),
        experts: split.local_experts() * mlp(split.expert_width()),
    };
    Some((attention + mlp(split.cut(model.mlp_width)), expert_layer))
}

impl Blocks {
    pub fn new(split: &Split) -> Self {
        let (counts, model) = (&split.planner.counts, split.model());
        let tp = f64::from(split.layout.tp);
        let kv_heads = f64::from(model.kv_heads);
        let local = |w: Weights| {
            w.cut as f64 / tp + w.kv as f64 * split.kv_heads / kv_heads + w.copied as f64
        };
        let predicted = f64::from(split.job().mtp_layers);
        let attention = local(counts.all_attention) / f64::from(model.layers);
        let expert =
            counts.expert.cut as f64 / f64::from(split.layout.etp()) + counts.expert.copied as f64;
        Self {
            dense_layer: attention + counts.mlp_share * local(counts.mlp),
            expert_layer: Parameters {
                dense: attention + local(counts.beside_experts),
                experts: expert * split.local_experts(),
            },
            input: local(counts.input),
            output: local(counts.output),
            tied: counts.tied / tp,
            prediction: predicted * 2.0 * split.hidden() * split.hidden() / tp,
            prediction_embedding: predicted.min(1.0) * (local(counts.input) - counts.tied / tp),
            adapters: adapters(split),
        }
    }

    pub fn on(&self, stage: &Contents) -> Parameters {
        let ends = match (stage.first, stage.last) {
            (true, true) => self.input + self.output - self.tied + self.prediction,
            (true, false) => self.input,
            (false, true) => self.output + self.prediction + self.prediction_embedding,
            (false, false) => 0.0,
        };
        let adapters = self.adapters_on(stage).unwrap_or_default();
        Parameters {
            dense: stage.dense_layers * self.dense_layer
                + stage.expert_layers * self.expert_layer.dense
                + ends
                + adapters.dense,
            experts: stage.expert_layers * self.expert_layer.experts + adapters.experts,
        }
    }

    pub fn adapters_on(&self, stage: &Contents) -> Option<Parameters> {
        self.adapters.map(|(dense, sparse)| Parameters {
            dense: stage.dense_layers * dense + stage.expert_layers * sparse.dense,
            experts: stage.expert_layers * sparse.experts,
        })
    }

    /// The parameters that have gradients and an optimizer.
    pub fn trained_on(&self, stage: &Contents) -> Parameters {
        self.adapters_on(stage).unwrap_or_else(|| self.on(stage))
    }

    /// The gradients that the first and last stages of a pipeline add up.
    pub fn tied(&self) -> f64 {
        match self.adapters {
            Some(_) => 0.0,
            None => self.tied + self.prediction_embedding,
        }
    }
}

impl Split<'_> {
    /// The layout's own stage sizes, or else those that the framework deals.
    pub fn dealing(&self) -> Stages<'static> {
        let balances = self.framework().balances_stages();
        let head = balances.then_some(self.planner.counts.head_in_layers);
        let mut stages = Stages::dealt(self.model().layers, self.layout.pp, self.layout.vpp, head);
        if let Some(sizes) = self.layout.stage_layers {
            stages = stages.chosen(sizes);
        }
        if self.layout.is_folded() {
            stages.folded()
        } else {
            stages
        }
    }

    /// The layers before the first that has experts, if any has.
    fn leading_layers(&self) -> u32 {
        self.model()
            .experts
            .map_or(0, |experts| experts.leading_dense_layers)
    }

    /// What some chunks hold together. `first` and `last` say whether they include the model's two
    /// ends.
    pub fn contents(
        &self,
        chunks: impl Iterator<Item = Range<u32>>,
        first: bool,
        last: bool,
    ) -> Contents {
        let leading = self.leading_layers();
        let (mut layers, mut later) = (0, 0);
        for chunk in chunks {
            layers += chunk.end - chunk.start;
            later += chunk.end.max(leading) - chunk.start.max(leading);
        }
        // Prediction layers are built like the model's last ones.
        let predicted = u32::from(last) * self.job().mtp_layers;
        let expert_layers = f64::from(later + predicted) * self.planner.counts.expert_share;
        Contents {
            dense_layers: f64::from(layers + predicted) - expert_layers,
            expert_layers,
            first,
            last,
        }
    }

    /// Every stage, with neighbours that must be equal joined, so that a long pipeline is as quick
    /// to price as a short one.
    pub fn stages(&self) -> impl Iterator<Item = EqualStages> {
        let dealer = self.dealing();
        let pp = self.layout.pp;
        let vpp = self.layout.vpp;
        let folded = self.layout.is_folded();
        let last_stage = dealer.last_stage();
        let leading = self.leading_layers();
        let sizes = self.layout.stage_layers.as_ref().map(StageLayers::as_slice);
        let chunk = move |stage, round| round * pp + place_in_round(stage, round, pp, folded);
        let may_join = !self.layout.recompute.differs_by_stage();
        let first_longer = dealer.first_longer_stage().filter(|_| !folded);
        // These chunks start among the leading dense layers. For later ones only the size matters, which
        // saves adding up the sizes before them.
        let mut early = 0;
        while early < pp * vpp && dealer.start(early) < leading {
            early += 1;
        }
        let mut next = 0;
        core::iter::from_fn(move || {
            let index = next;
            if index == pp {
                return None;
            }
            let (first, last) = (index == 0, index == last_stage);
            next = index + 1;
            if may_join && !first && !last && index >= early && early <= pp {
                if let Some(sizes) = sizes {
                    let size = |stage, round| sizes[chunk(stage, round) as usize];
                    while next < pp
                        && next != last_stage
                        && (0..vpp).all(|round| size(next, round) == size(index, round))
                    {
                        next += 1;
                    }
                } else if let Some(longer) = first_longer {
                    next = if index < longer { longer } else { pp - 1 };
                }
            }
            let chunks = (0..vpp).map(|round| match (chunk(index, round), sizes) {
                (chunk, Some(sizes)) if chunk >= early => {
                    leading..leading + u32::from(sizes[chunk as usize])
                }
                (chunk, _) => dealer.layers(chunk),
            });
            Some(EqualStages {
                index,
                count: next - index,
                contents: self.contents(chunks, first, last),
            })
        })
    }
}
