//! Which layers, and so which parameters, each pipeline stage holds.

use core::ops::Range;

use crate::Stages;
use crate::estimate::split::Split;
use crate::model::weights::Weights;

/// What one stage holds.
#[derive(Clone, Copy)]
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
#[derive(Clone, Copy)]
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
}

impl Blocks {
    pub fn new(split: &Split) -> Self {
        let (counts, model) = (&split.planner.counts, split.model());
        let (tp, kv_heads) = (f64::from(split.layout.tp), f64::from(model.kv_heads));
        let local = |w: Weights| {
            w.cut as f64 / tp + w.kv as f64 * split.kv_heads / kv_heads + w.copied as f64
        };
        let attention = local(counts.all_attention) / f64::from(model.layers);
        let expert =
            counts.expert.cut as f64 / f64::from(split.layout.etp) + counts.expert.copied as f64;
        Self {
            dense_layer: attention + counts.mlp_share * local(counts.mlp),
            expert_layer: Parameters {
                dense: attention + local(counts.beside_experts),
                experts: expert * split.local_experts(),
            },
            input: local(counts.input),
            output: local(counts.output),
            tied: counts.tied / tp,
        }
    }

    pub fn on(&self, stage: &Contents) -> Parameters {
        let ends = match (stage.first, stage.last) {
            (true, true) => self.input + self.output - self.tied,
            (true, false) => self.input,
            (false, true) => self.output,
            (false, false) => 0.0,
        };
        Parameters {
            dense: stage.dense_layers * self.dense_layer
                + stage.expert_layers * self.expert_layer.dense
                + ends,
            experts: stage.expert_layers * self.expert_layer.experts,
        }
    }

    /// The gradients that the first and last stages of a pipeline add up.
    pub fn tied(&self) -> f64 {
        self.tied
    }
}

impl Split<'_> {
    /// How the framework deals the layers.
    pub fn dealing(&self) -> Stages<'static> {
        let balances = self.planner.profile().framework().balances_stages();
        let head = balances.then_some(self.planner.counts.head_in_layers);
        Stages::dealt(self.model().layers, self.layout.pp, self.layout.vpp, head)
    }

    /// What some chunks hold together. `first` and `last` say whether they include the model's two
    /// ends.
    pub fn contents(
        &self,
        chunks: impl Iterator<Item = Range<u32>>,
        first: bool,
        last: bool,
    ) -> Contents {
        let model = self.model();
        let leading = model
            .experts
            .map_or(model.layers, |experts| experts.leading_dense_layers);
        let (mut layers, mut later) = (0, 0);
        for chunk in chunks {
            layers += chunk.end - chunk.start;
            later += chunk.end.max(leading) - chunk.start.max(leading);
        }
        let expert_layers = f64::from(later) * self.planner.counts.expert_share;
        Contents {
            dense_layers: f64::from(layers) - expert_layers,
            expert_layers,
            first,
            last,
        }
    }

    /// Every stage, with neighbours that must be equal joined, so that a long pipeline is as quick
    /// to price as a short one.
    pub fn stages(&self) -> impl Iterator<Item = EqualStages> {
        let (dealer, pp, vpp) = (self.dealing(), self.layout.pp, self.layout.vpp);
        let leading = self
            .model()
            .experts
            .map_or(0, |experts| experts.leading_dense_layers);
        let (first_longer, mut next) = (dealer.first_longer_stage(), 0);
        core::iter::from_fn(move || {
            let index = next;
            if index == pp {
                return None;
            }
            let (first, last) = (index == 0, index == pp - 1);
            next = match first_longer {
                _ if first || last || dealer.start(index) < leading => index + 1,
                None => index + 1,
                Some(longer) if index < longer => longer,
                Some(_) => pp - 1,
            };
            let chunks = (0..vpp).map(|round| dealer.layers(round * pp + index));
            Some(EqualStages {
                index,
                count: next - index,
                contents: self.contents(chunks, first, last),
            })
        })
    }
}
