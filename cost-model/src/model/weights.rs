//! The parameters of each block of a model.

use shardwright_topology::Elements;

use super::Model;
use crate::{GlobalHeads, LinearAttention, QkNorm, Recurrence};

/// Parameters, by how tensor parallelism treats them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weights {
    /// Cut `tp` ways.
    pub cut: u64,
    /// Cut by KV head, so copied once `tp` exceeds those.
    pub kv: u64,
    /// Whole on every rank.
    pub copied: u64,
}

impl Weights {
    pub fn total(self) -> u64 {
        self.cut.saturating_add(self.kv).saturating_add(self.copied)
    }

    /// These, and `count` more blocks.
    fn and(self, count: u32, block: Self) -> Self {
        let sum = |own: u64, each: u64| own.saturating_add(each.saturating_mul(count.into()));
        Self {
            cut: sum(self.cut, block.cut),
            kv: sum(self.kv, block.kv),
            copied: sum(self.copied, block.copied),
        }
    }
}

impl Model {
    /// Every parameter, if a layer had `routed` experts.
    pub(super) fn parameters_with(&self, routed: u32) -> Elements {
        let mixture = self.beside_experts().and(routed, self.expert());
        let all = self
            .all_attention()
            .and(self.mlp_layers(), self.mlp(self.0.mlp_width))
            .and(self.expert_layers(), mixture)
            .and(1, self.input())
            .and(1, self.output());
        Elements(all.total() - self.tied())
    }

    /// How many layers have a dense MLP.
    pub(crate) fn mlp_layers(&self) -> u32 {
        self.0.layers - self.0.attention_only_layers.unwrap_or(0) - self.expert_layers()
    }

    /// What the input and the output share.
    pub(crate) fn tied(&self) -> u64 {
        u64::from(self.0.tied_embeddings) * self.embedding().cut
    }

    fn norm(&self, width: u64) -> u64 {
        width * (1 + u64::from(self.0.biases.norm))
    }

    /// What all the layers hold apart from MLPs and experts: attention of every kind, and norms.
    pub(crate) fn all_attention(&self) -> Weights {
        let a = &self.0;
        let usual = self.usual_heads();
        let norms = Weights {
            copied: u64::from(a.norms_per_layer) * self.norm(a.hidden.into()),
            ..Weights::default()
        };
        let global = a.global_heads.unwrap_or(usual);
        let windowed = a.softmax_layers() - a.global_layers();
        let mut all = Weights::default()
            .and(a.layers, norms)
            .and(a.global_layers(), self.softmax(global, a.gated_attention))
            .and(windowed, self.softmax(usual, a.gated_attention));
        if let Some(linear) = &a.linear_attention {
            all = all.and(linear.layers, self.linear(linear));
        }
        if let Some(sparse) = a.sparse_attention {
            let [hidden, heads, head] = [a.hidden, sparse.heads, sparse.head_dim].map(u64::from);
            let queries = a
                .latent
                .and_then(|latent| latent.q_rank)
                .unwrap_or(a.hidden);
            let indexer = Weights {
                copied: u64::from(queries) * heads * head + hidden * (head + heads) + 2 * head,
                ..Weights::default()
            };
            all = all.and(sparse.indexers, indexer);
        }
        all.cut = all.cut.saturating_add_signed(a.extras.layers);
        all
    }

    fn usual_heads(&self) -> GlobalHeads {
        GlobalHeads {
            head_dim: self.0.head_dim,
            kv_heads: self.0.kv_heads,
            keys_are_values: false,
        }
    }

    /// One layer's softmax attention, with the usual heads and no gate.
    pub(crate) fn plain_attention(&self) -> Weights {
        self.softmax(self.usual_heads(), false)
    }

    fn softmax(&self, shape: GlobalHeads, gated: bool) -> Weights {
        let a = &self.0;
        let [hidden, heads, kv_heads, head] =
            [a.hidden, a.heads, shape.kv_heads, shape.head_dim].map(u64::from);
        let input = hidden + u64::from(a.biases.qkv);
        let mut weights = match a.latent {
            None => Weights {
                cut: heads * head * ((1 + u64::from(gated)) * input + hidden),
                kv: (2 - u64::from(shape.keys_are_values)) * kv_heads * head * input,
                copied: 0,
            },
            Some(latent) => {
                let [kv_rank, rope, value] =
                    [latent.kv_rank, latent.rope_dim, latent.value_dim].map(u64::from);
                let q_rank = latent.q_rank.map(u64::from);
                let up = q_rank.unwrap_or(hidden) * (head + rope) + kv_rank * (head + value);
                let ranks = q_rank.unwrap_or(0) + kv_rank;
                Weights {
                    cut: heads * (up + value * hidden),
                    kv: 0,
                    copied: input * (ranks + rope) + ranks,
                }
            }
        };
        match a.qk_norm {
            QkNorm::None => {}
            QkNorm::Shared => weights.copied += 2 * self.norm(head),
            QkNorm::PerHead => {
                weights.cut += heads * self.norm(head);
                weights.kv += kv_heads * self.norm(head);
            }
        }
        weights.cut += heads * u64::from(a.attention_sinks);
        weights.copied += hidden * u64::from(a.biases.attention_output);
        weights
    }

    fn linear(&self, linear: &LinearAttention) -> Weights {
        let [hidden, heads, head] =
            [self.0.hidden, linear.value_heads, linear.value_dim].map(u64::from);
        let (channels, values) = (linear.channels(), linear.values());
        // What each kind adds: the output's gate, the decay and step size of each head, and a norm.
        let (cut, copied) = match linear.kind {
            Recurrence::GatedDelta => (hidden * (values + 2 * heads) + 2 * heads, head),
            Recurrence::ChannelDelta => (
                (2 * head + 1) * values + (hidden + 1) * heads,
                (2 * hidden + 1) * head,
            ),
            Recurrence::Lightning => ((hidden + 1) * values, 0),
            Recurrence::Mamba2 => (hidden * (values + heads) + 3 * heads + values, 0),
        };
        Weights {
            cut: cut + channels * (hidden + u64::from(linear.convolution)) + values * hidden,
            kv: 0,
            copied,
        }
    }

    pub(crate) fn mlp(&self, width: u32) -> Weights {
        self.mlp_between(self.0.hidden.into(), width.into())
    }

    fn mlp_between(&self, hidden: u64, width: u64) -> Weights {
        let inputs = 1 + u64::from(self.0.gated);
        let bias = u64::from(self.0.biases.mlp && width > 0);
        Weights {
            cut: width * (inputs * (hidden + bias) + hidden),
            kv: 0,
            copied: hidden * bias,
        }
    }

    /// One routed expert.
    pub(crate) fn expert(&self) -> Weights {
        let width = self.0.experts.map_or(0, |experts| experts.width);
        self.mlp_between(self.0.expert_input().into(), width.into())
    }

    /// The router and the shared experts of a layer.
    pub(crate) fn beside_experts(&self) -> Weights {
        let experts = self.0.experts.unwrap_or_default();
        let hidden = u64::from(self.0.hidden);
        let mut weights = self.mlp(experts.shared_width);
        weights.copied += u64::from(experts.routed) * (hidden + u64::from(self.0.biases.mlp));
        weights.copied += hidden * u64::from(experts.shared_gate);
        weights.copied += 2 * hidden * u64::from(experts.latent_width.unwrap_or(0));
        weights
    }

    /// The vocabulary's matrix, and the projection between its width and the hidden size.
    fn embedding(&self) -> Weights {
        let a = &self.0;
        let cut = u64::from(a.vocab) * u64::from(a.embedding_width.unwrap_or(a.hidden));
        Weights {
            cut,
            kv: 0,
            copied: u64::from(a.embedding_width.unwrap_or(0)) * u64::from(a.hidden),
        }
    }

    /// What comes before the first layer.
    pub(crate) fn input(&self) -> Weights {
        let mut weights = self.embedding();
        weights.cut += self.0.extras.embedding;
        weights.copied += u64::from(self.0.learned_positions) * u64::from(self.0.hidden);
        weights
    }

    /// What comes after the last layer, with its own copy of a tied embedding.
    pub(crate) fn output(&self) -> Weights {
        let mut weights = self.embedding();
        weights.cut += u64::from(self.0.vocab) * u64::from(self.0.biases.logits);
        weights.copied += u64::from(self.0.outer_norms) * self.norm(self.0.hidden.into());
        weights
    }
}
