//! A config whose family need not be known.

use serde_json::Value;
use shardwright_cost_model::Architecture;
use shardwright_input::{Error, Fields};

use crate::ModelConfig;
use crate::config::fp8_block;
use crate::lookup::family;

/// What any config says about the tensors beside it. Of an unknown family, that is only what it states under
/// the usual keys, so every size is optional. The default stands for no config at all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AnyConfig {
    /// The whole of it; null unless it was made by [`AnyConfig::new`].
    pub json: Value,
    /// `None` if its family is not known.
    pub known: Option<ModelConfig>,
    /// That of the language model.
    pub model_type: String,
    /// The number of layers.
    pub layers: Option<u32>,
    /// The width of the residual stream.
    pub hidden: Option<u32>,
    /// Query heads.
    pub heads: Option<u32>,
    /// Key and value heads.
    pub kv_heads: Option<u32>,
    /// The width of a head; `None` also for latent attention, whose projections differ in width.
    pub head_dim: Option<u32>,
    /// Whether the embedding is also the output layer.
    pub tied_embeddings: Option<bool>,
    /// The rows and columns of a weight that share an fp8 scale.
    pub fp8_block: Option<[u32; 2]>,
}

impl From<&ModelConfig> for AnyConfig {
    fn from(config: &ModelConfig) -> Self {
        let model = config.model().architecture();
        Self {
            json: Value::Null,
            known: Some(config.clone()),
            model_type: config.model_type().into(),
            layers: Some(model.layers),
            hidden: Some(model.hidden),
            heads: Some(model.heads),
            kv_heads: Some(model.kv_heads),
            head_dim: model.latent.is_none().then_some(model.head_dim),
            tied_embeddings: Some(model.tied_embeddings),
            fp8_block: model.fp8_block,
        }
    }
}

impl AnyConfig {
    /// Reads a parsed config. Errors name `place`.
    ///
    /// # Errors
    /// If a size is unsound, or its family is known and needs one that is missing.
    pub fn new(json: Value, place: &str) -> Result<Self, Error> {
        let top = Fields::new(&json, place)?;
        let fields = top.object("text_config")?.unwrap_or_else(|| top.clone());
        let mut config = match family(&fields, &top) {
            Ok(_) => Self::from(&ModelConfig::from_fields(&top)?),
            Err(_) => Self::stated(&fields, &top)?,
        };
        config.fp8_block = config.fp8_block.or(block_structure(&json));
        Ok(Self { json, ..config })
    }

    fn stated(fields: &Fields<'_>, top: &Fields<'_>) -> Result<Self, Error> {
        let count = |key| Ok::<_, Error>(fields.count(key)?.filter(|&count| count > 0));
        let heads = count("num_attention_heads")?;
        let hidden = count("hidden_size")?;
        let head_dim =
            count("head_dim")?.or(hidden.zip(heads).map(|(hidden, heads)| hidden / heads));
        let is_latent = count("kv_lora_rank")?.is_some();
        Ok(Self {
            model_type: fields
                .text("model_type")?
                .or(top.text("model_type")?)
                .unwrap_or_default()
                .into(),
            layers: count("num_hidden_layers")?,
            hidden,
            heads,
            kv_heads: count("num_key_value_heads")?.or(heads),
            head_dim: head_dim.filter(|_| !is_latent),
            tied_embeddings: fields
                .flag("tie_word_embeddings")?
                .or(top.flag("tie_word_embeddings")?),
            fp8_block: fp8_block(top)?,
            ..Self::default()
        })
    }

    /// Its sizes, if its family is known.
    pub fn architecture(&self) -> Option<&Architecture> {
        Some(self.known.as_ref()?.model().architecture())
    }

    /// Whether there is a config at all.
    pub fn exists(&self) -> bool {
        self.known.is_some() || !self.json.is_null()
    }

    /// The `model_type` of the whole model, towers and all.
    pub fn outer_model_type(&self) -> &str {
        self.json["model_type"]
            .as_str()
            .filter(|_| self.is_multimodal())
            .unwrap_or(&self.model_type)
    }

    /// Whether it describes more than a language model.
    pub fn is_multimodal(&self) -> bool {
        self.json["text_config"].is_object() || self.json["vision_config"].is_object()
    }

    /// Whether its weights are quantised.
    pub fn is_quantised(&self) -> bool {
        self.json["quantization_config"].is_object()
    }

    /// A setting of the rotary embedding, wherever this version of transformers keeps it.
    pub fn rope(&self, key: &str) -> &Value {
        let places = [
            &self.json["rope_parameters"],
            &self.json["rope_scaling"],
            &self.json,
        ];
        let mut values = places.into_iter().map(|place| &place[key]);
        values
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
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
