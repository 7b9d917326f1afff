//! Which ranks of a serving pool hold which boxes of one request's cache.

use std::collections::BTreeSet;

use shardwright_comm_groups::Seat;
use shardwright_cost_model::{Architecture, Extras, Recurrence};
use shardwright_reshard_math::{Layout, Mesh, Part, Split};

use crate::error::{Error, Result};
use crate::rules::Name;
use crate::{Dtype, ModelConfig, Placements, Sharding};

/// One tensor of a layer's cache. `tp` cuts its first dimension into these parts, or copies it if there are none.
struct Cached {
    name: &'static str,
    dtype: Dtype,
    shape: Vec<u64>,
    parts: Vec<Part>,
}

impl Placements {
    /// The cache of one request of so many `tokens`, on the attention replica that runs it. Replicas are numbered
    /// through the pool, `dp` to a worker.
    ///
    /// Syncing between the placements of a prefill and a decode pool hands the request over. The tensors are named
    /// `layers.N.` and then:
    ///
    /// | Name | Shape | Under `tp` |
    /// |---|---|---|
    /// | `keys`, `values` | KV heads × tokens × head size | cut by heads, and copied beyond them |
    /// | `latent` | tokens × (KV rank + rotary size) | copied |
    /// | `index` | tokens × the indexer's head size | copied |
    /// | `state`, in f32 | value heads × key size × value size | cut by heads |
    /// | `convolution`, in bf16 | channels × (kernel − 1) | cut by heads |
    ///
    /// A layer with a window has all the tokens too, of which an engine reads the last.
    ///
    /// # Errors
    /// If the sharding is not that of a deployment of this model, there is no such replica, or the model has a kind
    /// of cache that is not in the table.
    pub fn of_cache(
        config: &ModelConfig,
        dtype: Dtype,
        sharding: &Sharding,
        replica: u32,
        tokens: u64,
    ) -> Result<Self> {
        let meshes = sharding
            .serving_meshes()
            .ok_or_else(|| Error::options("only a deployment has a cache"))?;
        sharding.check_model(config.model())?;
        let (model, degrees) = (config.model().architecture(), meshes.degrees());
        let is_known = model.attention_only_layers.is_none()
            && model.global_heads.is_none()
            && model.extras == Extras::default()
            && model
                .linear_attention
                .is_none_or(|linear| linear.kind == Recurrence::GatedDelta);
        if !is_known {
            return Err(Error::options(format!(
                "the cache of {} is of no known kind",
                config.model_type()
            )));
        }
        let names = config.live_tensors()?;
        let layers_with = |module: &str| {
            let own = names.iter().filter(|(name, _)| name.contains(module));
            BTreeSet::from_iter(own.filter_map(|(name, _)| Name::new(name).layer()))
        };
        let (linear, indexed) = (layers_with(".linear_attn."), layers_with(".indexer."));
        let stages = sharding.stages(model.layers)?;
        let mesh = Mesh::new(&[degrees.tp]).map_err(Error::options)?;
        let replicas = degrees.workers * degrees.dp;
        let no_replica = || {
            Error::options(format!(
                "there is no attention replica {replica} among {replicas}"
            ))
        };
        let mut layouts = Vec::new();
        for layer in 0..model.layers {
            let rank_of = |shard| {
                let place = replica % degrees.dp * degrees.tp + shard;
                let seat = Seat {
                    worker: replica / degrees.dp,
                    stage: stages.stage_of(layer),
                    place,
                };
                meshes
                    .rank_at(seat)
                    .map(|rank| rank.0)
                    .ok_or_else(no_replica)
            };
            let ranks = (0..degrees.tp).map(rank_of).collect::<Result<Vec<_>>>()?;
            let cached = match linear.contains(&layer) {
                true => states(model),
                false => of_tokens(model, dtype, tokens, indexed.contains(&layer)),
            };
            for Cached {
                name,
                dtype,
                shape,
                parts,
            } in cached
            {
                let name = format!("layers.{layer}.{name}");
                let split = (!parts.is_empty())
                    .then(|| Split::fused(0, 0, &parts))
                    .transpose();
                let layout = split.and_then(|split| Layout::new(&shape, mesh, split.as_slice()));
                let layout = layout.map_err(|error| Error::tensor(&name, error))?;
                layouts.push((name, dtype, layout, ranks.clone()));
            }
        }
        Self::of_layouts(meshes.world(), layouts)
    }
}

fn of_tokens(model: &Architecture, dtype: Dtype, tokens: u64, has_indexer: bool) -> Vec<Cached> {
    let copied = |name, width: u32| Cached {
        name,
        dtype,
        shape: vec![tokens, width.into()],
        parts: Vec::new(),
    };
    let by_heads = |name| Cached {
        name,
        dtype,
        shape: vec![model.kv_heads.into(), tokens, model.head_dim.into()],
        parts: vec![Part::heads(model.kv_heads.into(), model.kv_heads)],
    };
    let mut cached = match model.latent {
        Some(latent) => vec![copied("latent", latent.kv_rank + latent.rope_dim)],
        None => vec![by_heads("keys"), by_heads("values")],
    };
    cached.extend(
        model
            .sparse_attention
            .filter(|_| has_indexer)
            .map(|sparse| copied("index", sparse.head_dim)),
    );
    cached
}

fn states(model: &Architecture) -> Vec<Cached> {
    let linear = model.linear_attention.unwrap_or_default();
    let keys = u64::from(linear.key_heads) * u64::from(linear.key_dim);
    let values = u64::from(linear.value_heads) * u64::from(linear.value_dim);
    let of_keys = Part::heads(keys, linear.key_heads);
    vec![
        Cached {
            name: "state",
            dtype: Dtype::F32,
            shape: [linear.value_heads, linear.key_dim, linear.value_dim]
                .map(u64::from)
                .into(),
            parts: vec![Part::even(linear.value_heads.into())],
        },
        Cached {
            name: "convolution",
            dtype: Dtype::Bf16,
            shape: vec![
                2 * keys + values,
                linear.convolution.saturating_sub(1).into(),
            ],
            parts: vec![of_keys, of_keys, Part::heads(values, linear.value_heads)],
        },
    ]
}
