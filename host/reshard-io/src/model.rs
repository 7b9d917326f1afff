//! The facts from a model's config that splitting needs.

use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_config_io::ModelConfig;
use shardwright_config_io::input::{self, CONFIG_LIMIT, Fields};

use crate::error::{At, Error, Result, shown};
use crate::placement::Decoder;
use crate::{Checkpoint, Rules};

pub(crate) const CONFIG_NAME: &str = "config.json";

/// Every fact is optional, so that only a rule which needs one asks for a config.
#[derive(Debug, Default)]
pub(crate) struct Model {
    pub has_config: bool,
    /// All its sizes, if its family is known.
    pub known: Option<shardwright_cost_model::Model>,
    pub model_type: String,
    pub layers: Option<u32>,
    pub heads: Option<u32>,
    pub kv_heads: Option<u32>,
    /// `None` also for latent attention, whose projections differ in width.
    pub head_dim: Option<u32>,
    pub experts: Option<u32>,
    pub hidden: Option<u32>,
    /// `None` if neither the config nor its family says.
    pub tied_embeddings: Option<bool>,
    pub fp8_block: Option<[u32; 2]>,
    pub warnings: Vec<String>,
    /// The shapes of weights, by the end of their names.
    pub shapes: Vec<(&'static str, Vec<u64>)>,
}

pub(crate) fn find_config(folder: &Path, given: Option<&Path>) -> Result<Option<PathBuf>> {
    let Some(given) = given else {
        return Ok(Some(folder.join(CONFIG_NAME)).filter(|path| path.is_file()));
    };
    let path = if given.is_dir() {
        given.join(CONFIG_NAME)
    } else {
        given.into()
    };
    path.metadata().at(&path).map(|_| Some(path))
}

impl Model {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let Some(path) = checkpoint.config() else {
            let made = checkpoint
                .config_text
                .as_ref()
                .map(|text| ModelConfig::parse(text, CONFIG_NAME));
            return Ok(made
                .transpose()?
                .map(|config| Self::known(&config))
                .unwrap_or_default());
        };
        let read = ModelConfig::read(path);
        let (json, place) = (input::read_json(path, CONFIG_LIMIT)?, shown(path));
        let error = match read {
            Ok(config) => {
                let mut model = Self::known(&config);
                model.fp8_block = model.fp8_block.or(block_structure(&json));
                return Ok(model);
            }
            Err(error) => error,
        };
        let top = Fields::new(&json, &place)?;
        let fields = top.object("text_config")?.unwrap_or_else(|| top.clone());
        let model_type = fields.text("model_type")?.unwrap_or_default();
        if ModelConfig::model_types().any(|known| known == model_type) {
            return Err(error.into());
        }
        Self::stated(model_type, &fields, &top)
    }

    pub fn known(config: &ModelConfig) -> Self {
        let model = config.model().architecture();
        let [hidden, vocab, mlp] = [model.hidden, model.vocab, model.mlp_width].map(u64::from);
        let [queries, keys] =
            [model.heads, model.kv_heads].map(|heads| u64::from(heads) * u64::from(model.head_dim));
        let embedding = vec![vocab, model.embedding_width.map_or(hidden, u64::from)];
        let mut shapes = vec![
            ("embed_tokens", embedding.clone()),
            ("wte", embedding.clone()),
            ("lm_head", embedding),
            ("input_layernorm", vec![hidden]),
            ("post_attention_layernorm", vec![hidden]),
            ("model.norm", vec![hidden]),
            ("mlp.gate_proj", vec![mlp, hidden]),
            ("mlp.up_proj", vec![mlp, hidden]),
            ("mlp.down_proj", vec![hidden, mlp]),
        ];
        if model.latent.is_none() && model.global_heads.is_none() {
            shapes.extend([
                (
                    "self_attn.q_proj",
                    vec![queries * (1 + u64::from(model.gated_attention)), hidden],
                ),
                ("self_attn.k_proj", vec![keys, hidden]),
                ("self_attn.v_proj", vec![keys, hidden]),
                ("self_attn.o_proj", vec![hidden, queries]),
            ]);
        }
        Self {
            has_config: true,
            known: Some(*config.model()),
            model_type: config.model_type().into(),
            layers: Some(model.layers),
            heads: Some(model.heads),
            kv_heads: Some(model.kv_heads),
            head_dim: model.latent.is_none().then_some(model.head_dim),
            experts: model.experts.map(|experts| experts.routed),
            hidden: Some(model.hidden),
            tied_embeddings: Some(model.tied_embeddings),
            fp8_block: model.fp8_block,
            warnings: config.warnings().to_vec(),
            shapes,
        }
    }

    /// For a family whose defaults are unknown: only what the config states under the usual keys.
    fn stated(model_type: &str, fields: &Fields<'_>, top: &Fields<'_>) -> Result<Self> {
        let count = |key| {
            fields
                .count(key)
                .map(|count| count.filter(|&count| count > 0))
        };
        let heads = count("num_attention_heads")?;
        let head_dim = count("head_dim")?.or(count("hidden_size")?
            .zip(heads)
            .map(|(hidden, heads)| hidden / heads));
        let block = top
            .object("quantization_config")?
            .map(|fields| fields.counts("weight_block_size"))
            .transpose()?;
        let is_latent = count("kv_lora_rank")?.is_some();
        Ok(Self {
            has_config: true,
            model_type: model_type.into(),
            layers: count("num_hidden_layers")?,
            heads,
            kv_heads: count("num_key_value_heads")?.or(heads),
            head_dim: head_dim.filter(|_| !is_latent),
            tied_embeddings: fields
                .flag("tie_word_embeddings")?
                .or(top.flag("tie_word_embeddings")?),
            hidden: count("hidden_size")?,
            fp8_block: block.flatten().and_then(|sides| sides.try_into().ok()),
            ..Self::default()
        })
    }
}

/// compressed-tensors states the block of its fp8 scales with each group of layers.
fn block_structure(config: &Value) -> Option<[u32; 2]> {
    let groups = config["quantization_config"]["config_groups"].as_object()?;
    let mut blocks = groups.values().filter_map(|group| {
        serde_json::from_value(group["weights"]["block_structure"].clone()).ok()
    });
    let first = blocks.next()?;
    blocks.all(|other| other == first).then_some(first)
}

/// Refuses shapes that were inferred from shards and are smaller than the config says.
pub(crate) fn check_inferred_shapes(checkpoint: &Checkpoint) -> Result<()> {
    // Joining needs no config, so one that cannot be read only means that there is no check.
    let model = Model::of(checkpoint).unwrap_or_default();
    let rules = Rules::builtin().for_model(&model.model_type);
    let decoder = Decoder::find(checkpoint.tensors(), &rules, None);
    for tensor in checkpoint.tensors() {
        let (name, found) = (tensor.name(), tensor.shape());
        let Some(module) = name.strip_suffix(".weight") else {
            continue;
        };
        let ruling = rules.find(name);
        if ruling.is_set_aside || decoder.is_other_stack(&ruling.name) {
            continue;
        }
        // A quantised weight may pack several inputs into one element.
        let is_quantised = checkpoint.tensor(&format!("{name}_scale")).is_some();
        let compared = found.len().min(if is_quantised { 1 } else { 2 });
        let names_it = |ending: &str| {
            module
                .strip_suffix(ending)
                .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        if let Some((_, expected)) = model.shapes.iter().find(|(ending, _)| names_it(ending))
            && found.len() == expected.len()
            && found[..compared] != expected[..compared]
            && found
                .iter()
                .zip(expected)
                .all(|(found, expected)| found <= expected)
        {
            let problem = format!(
                "the shards of tensor {name:?} make up {found:?}, and the config says {expected:?}"
            );
            return Err(Error::incomplete(checkpoint.path(), problem));
        }
    }
    Ok(())
}
