//! Families with multi-head latent attention.

use shardwright_cost_model::{Architecture, Latent, SparseAttention};

use super::mixtures::{narrow, with_shared};
use super::modern;
use super::reader::{Reader, how_many};
use crate::Error;

/// The defaults are the queries' rank, and the widths of a head's rotary part and of its values.
pub fn latent(config: &mut Reader, defaults: [u32; 3]) -> Result<Architecture, Error> {
    let [q_rank, rope_dim, value_dim] = defaults;
    let mut model = modern::llama(config)?;
    let head_dim = config.family.defaults.head_dim.unwrap_or(128);
    model.head_dim = config.size(&["qk_nope_head_dim"], head_dim)?;
    model.kv_heads = model.heads;
    model.latent = Some(Latent {
        q_rank: config
            .nullable("q_lora_rank", Some(q_rank))?
            .filter(|&rank| rank > 0),
        kv_rank: config.size(&["kv_lora_rank"], 512)?,
        rope_dim: config.size(&["qk_rope_head_dim"], rope_dim)?,
        value_dim: config.size(&["v_head_dim"], value_dim)?,
    });
    Ok(model)
}

/// Sparse attention, with so many indexers. `heads` is a default.
pub fn sparse(config: &mut Reader, heads: u32, indexers: u32) -> Result<SparseAttention, Error> {
    let mut sparse = SparseAttention::default();
    sparse.top_k = config.size(&["index_topk"], 2048)?;
    sparse.heads = config.size(&["index_n_heads"], heads)?;
    sparse.head_dim = config.size(&["index_head_dim"], 128)?;
    sparse.indexers = indexers;
    Ok(sparse)
}

/// The layers of GLM-5 that choose their own keys. It has three ways to list them.
pub fn glm_indexers(config: &Reader) -> Result<Vec<bool>, Error> {
    let pattern = config.fields.get("index_topk_pattern");
    if config.fields.get("indexer_types").is_none() && pattern.is_some_and(|value| value.is_array())
    {
        return config.layers_of("index_topk_pattern", &["full"], |_| true);
    }
    let letters = pattern.and_then(|value| value.as_str());
    let period = config.count("index_topk_freq", 1)?.max(1);
    let offset = config.count("index_skip_topk_offset", 2)?;
    config.layers_of("indexer_types", &["full"], |layer| match letters {
        Some(letters) => letters.as_bytes().get(layer as usize) != Some(&b'S'),
        None => (layer + 1).saturating_sub(offset).is_multiple_of(period),
    })
}

pub fn deepseek_v2(config: &mut Reader) -> Result<Architecture, Error> {
    let model = latent(config, [1536, 64, 128])?;
    let experts = narrow(config, 64, 6, 1407)?;
    with_shared(config, model, experts, 2, 0)
}

pub fn deepseek_v3(config: &mut Reader) -> Result<Architecture, Error> {
    let model = latent(config, [1536, 64, 128])?;
    let experts = narrow(config, 256, 8, 2048)?;
    with_shared(config, model, experts, 1, 3)
}

pub fn deepseek_v32(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = deepseek_v3(config)?;
    model.sparse_attention = Some(sparse(config, 64, model.layers)?);
    Ok(model)
}

pub fn glm4_lite(config: &mut Reader) -> Result<Architecture, Error> {
    let model = latent(config, [768, 64, 256])?;
    let experts = narrow(config, 64, 4, 1536)?;
    with_shared(config, model, experts, 1, 1)
}

pub fn glm5(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = latent(config, [2048, 64, 256])?;
    let indexers = glm_indexers(config)?;
    model.sparse_attention = Some(sparse(config, 32, how_many(&indexers))?);
    let experts = narrow(config, 256, 8, 2048)?;
    with_shared(config, model, experts, 1, 3)
}
