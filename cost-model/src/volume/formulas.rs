//! The volume formulas.

use super::{LayerSpec, Part, Volume, VolumeError};
use crate::{ContextExchange, Zero};

/// Bytes that one rank sends for all the micro-batches counted, forward and backward, without
/// recomputation.
///
/// They rest on the ring counts: `(n-1)/n` of a buffer for an all-gather, a reduce-scatter or an
/// all-to-all.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Wire {
    /// All-reduces of the activations. Tensor splits inside experts are left out.
    pub tp: Volume,
    /// Keys and values going round a ring, and their gradients, with no causal saving.
    pub cp_ring: Volume,
    /// All-to-alls of queries, keys, values and the output.
    pub cp_ulysses: Volume,
    /// Dispatch and combine, half of it forward. It assumes that `tp` does not split the tokens.
    pub ep: Volume,
    /// Gathering parameters, scattering gradients and summing them among replicas: plain data
    /// parallelism, full sharding or anything between, as [`Part::stored_across`] has it.
    pub dp: Volume,
    /// The part of `dp` that is the all-reduce among replicas.
    pub dp_replicas: Volume,
}

/// HyperParallel's estimates of communication buffers. None grows with its own group, so none is
/// traffic.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Buffers {
    /// For ZeRO on the parameters outside experts.
    pub dp_dense: Volume,
    /// For ZeRO on experts.
    pub dp_experts: Volume,
    /// For tensor parallelism in attention.
    pub tp_attention: Volume,
    /// For tensor parallelism in the MLP.
    pub tp_mlp: Volume,
    /// For context parallelism in attention.
    pub cp_attention: Volume,
    /// For context parallelism in the MLP.
    pub cp_mlp: Volume,
    /// Blocks of keys and values in transit.
    pub cp_blocks: Volume,
}

/// A checked [`LayerSpec`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    spec: LayerSpec,
    /// Rows that reach the busiest rank's experts in a micro-batch, if routing is not balanced.
    busiest_load: Option<f64>,
}

fn in_range(what: &'static str, value: f64) -> Result<(), VolumeError> {
    if (0.0..=1e18).contains(&value) {
        Ok(())
    } else {
        Err(VolumeError::OutOfRange { what })
    }
}

/// The share of a buffer that belongs to the other ranks of a group.
fn others(degree: impl Into<f64>) -> f64 {
    let degree = degree.into();
    (degree - 1.0) / degree
}

impl Layer {
    /// A layer with balanced routing.
    ///
    /// # Errors
    /// If a degree is 0, a rate is negative or not finite, or `ep` does not divide the experts.
    pub fn new(spec: LayerSpec) -> Result<Self, VolumeError> {
        let LayerSpec { ep, experts, .. } = spec;
        let zero = first_of! {
            spec.dp == 0 => "dp",
            spec.tp == 0 => "tp",
            spec.cp == 0 => "cp",
            spec.pp == 0 => "pp",
            ep == 0 => "ep",
            spec.etp == 0 => "etp",
            experts == 0 => "the number of experts",
            spec.per_server == 0 => "the size of a server",
        };
        if let Some(what) = zero {
            return Err(VolumeError::Zero { what });
        }
        in_range("gathers", spec.gathers)?;
        in_range("reduces", spec.reduces)?;
        if !experts.is_multiple_of(ep) {
            return Err(VolumeError::ExpertsNotDivisible { experts, ep });
        }
        Ok(Self {
            spec,
            busiest_load: None,
        })
    }

    /// Sets the tokens that reach each expert in one micro-batch, summed over the `ep` group. Ranks
    /// hold experts in consecutive runs. An empty list changes nothing.
    ///
    /// # Errors
    /// If there is not one entry for each expert, or one is negative or not finite.
    pub fn with_routing(self, tokens: &[f64]) -> Result<Self, VolumeError> {
        let LayerSpec { experts, ep, .. } = self.spec;
        let given = tokens.len();
        if given != 0 && given != experts as usize {
            return Err(VolumeError::RoutingLength { given, experts });
        }
        tokens
            .iter()
            .try_for_each(|&count| in_range("an expert's tokens", count))?;
        let loads = tokens
            .chunks((experts / ep) as usize)
            .map(|held| held.iter().sum());
        Ok(Self {
            busiest_load: loads.reduce(f64::max).or(self.busiest_load),
            ..self
        })
    }

    /// A micro-batch's tokens on one rank.
    fn tokens(&self) -> f64 {
        f64::from(self.spec.seq_len) * f64::from(self.spec.micro_batch) / f64::from(self.spec.cp)
    }

    /// The width on a rank of some heads, as the mean of keys and values.
    fn width_of(&self, heads: u32) -> f64 {
        let s = &self.spec;
        f64::from(heads) * (f64::from(s.head_dim) + f64::from(s.rope_dim) / 2.0) / f64::from(s.tp)
    }

    fn kv_width(&self) -> f64 {
        let s = &self.spec;
        match (s.latent, s.kv_heads < s.heads) {
            (true, _) => self.width_of(s.kv_heads),
            (false, true) => f64::from(s.kv_heads) * f64::from(s.head_dim) / f64::from(s.tp),
            (false, false) => f64::from(s.hidden) / f64::from(s.tp),
        }
    }

    /// In one micro-batch: the bytes among shards, and those among replicas.
    fn data_parallel(
        &self,
        part: Part,
        parameters: f64,
        tensor_split: u32,
        holders: f64,
    ) -> (f64, f64) {
        let s = &self.spec;
        let split = f64::from(tensor_split);
        let across = f64::from(part.stored_across.max(1));
        let shards = (across / split).max(1.0);
        let replicas = (holders / across).max(1.0);
        let elements = parameters / split;
        let (parameter, gradient) = (s.parameter_width.0 as f64, s.gradient_width.0 as f64);
        let among_shards = others(shards) * elements * (s.gathers * parameter + gradient);
        let among_replicas = 2.0 * others(replicas) * elements / shards * gradient * s.reduces;
        (among_shards, among_replicas)
    }

    /// What it sends.
    pub fn wire(&self) -> Wire {
        let s = &self.spec;
        let [m, hidden, cp] = [s.micro_batches, s.hidden, s.cp].map(f64::from);
        let per_column = m * self.tokens() * s.activation_width.0 as f64;
        let replicas = f64::from(s.dp) * cp;
        let count = |part: Part| part.parameters.0 as f64;
        let routed = count(s.routed) / f64::from(s.ep);
        let holders = |split: u32| replicas * f64::from(split);
        let parts = [
            self.data_parallel(s.dense, count(s.dense), s.tp, holders(s.tp)),
            self.data_parallel(s.routed, routed, s.etp, s.edp.into()),
            self.data_parallel(s.shared, count(s.shared), s.etp, holders(s.etp)),
        ];
        let among_shards = parts.iter().fold(0.0, |sum, (shards, _)| sum + shards);
        let among_replicas = parts.iter().fold(0.0, |sum, (_, replicas)| sum + replicas);
        let load = self
            .busiest_load
            .unwrap_or(f64::from(s.top_k) * self.tokens());
        let all_heads = self.width_of(s.heads) + self.kv_width();
        Wire {
            tp: Volume(f64::from(s.tp_collectives) * 2.0 * others(s.tp) * per_column * hidden),
            cp_ring: Volume(6.0 * (cp - 1.0) * per_column * self.kv_width()),
            cp_ulysses: Volume(4.0 * others(cp) * per_column * all_heads),
            ep: Volume(4.0 * m * load * hidden * s.activation_width.0 as f64 * others(s.ep)),
            dp: Volume(m * (among_shards + among_replicas)),
            dp_replicas: Volume(m * among_replicas),
        }
    }

    /// The buffers that it needs.
    pub fn buffers(&self) -> Buffers {
        let s = &self.spec;
        let [tp, cp, ep, etp, hidden] = [s.tp, s.cp, s.ep, s.etp, s.hidden].map(f64::from);
        let [attention_matrices, mlp_matrices, mlp_width] =
            [s.attention_matrices, s.mlp_matrices, s.mlp_width].map(f64::from);
        let (parameter, activation) = (s.parameter_width.0 as f64, s.activation_width.0 as f64);
        let sharding =
            |zero: Zero, parameters: f64, with_optimizer: f64, with_gradients: f64| match zero {
                Zero::Off => Volume(0.0),
                Zero::Optimizer => Volume(parameter * parameters * with_optimizer),
                Zero::Gradients | Zero::Weights => Volume(parameter * parameters * with_gradients),
            };
        let experts = s.routed.parameters.0 as f64 + s.shared.parameters.0 as f64;
        let expert_share = 1.0 / (cp * etp * ep);

        let all_tokens = f64::from(s.seq_len) * f64::from(s.micro_batch);
        let gathered =
            f64::from(s.tp > 1 && s.keeps_gathered) * activation * f64::from(s.tp_collectives)
                / (4.0 * cp);
        let (tp_attention, tp_mlp) = if s.experts > 1 {
            let held = f64::from(s.experts / s.ep) + f64::from(s.shared_experts);
            let mlps = mlp_matrices * hidden * f64::from(s.expert_width) * held;
            (attention_matrices * hidden * hidden, mlps)
        } else {
            let rows = f64::from(s.micro_batches) * all_tokens;
            (rows * hidden, rows * mlp_width)
        };

        let exchanged = f64::from(s.cp > 1) * activation * all_tokens / tp;
        let kept = f64::from(s.keeps_gathered && s.pp == 1);
        let (copies, blocks) = match s.cp_exchange {
            ContextExchange::Ulysses => (1.0 + kept, 2.0 * f64::from(s.cp > 1)),
            _ if s.cp <= s.per_server => (1.0 + 2.0 * kept, cp - 1.0),
            _ => (1.0 + 2.0 * kept, 2.0 * f64::from(s.per_server) - 1.0),
        };
        let dense = s.dense.parameters.0 as f64;
        let with_optimizer = expert_share + 1.0 / ep.max(etp);
        Buffers {
            dp_dense: sharding(s.dense_zero, dense, 1.0 / (cp * tp) + 1.0 / tp, 1.0 / tp),
            dp_experts: sharding(s.expert_zero, experts, with_optimizer, expert_share),
            tp_attention: Volume(gathered * tp_attention),
            tp_mlp: Volume(gathered * tp_mlp),
            cp_attention: Volume(exchanged * attention_matrices * hidden * copies),
            cp_mlp: Volume(2.0 * exchanged * mlp_matrices * mlp_width),
            cp_blocks: Volume(blocks * 2.0 * self.tokens() * self.kv_width() * activation),
        }
    }
}
