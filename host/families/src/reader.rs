//! The keys that most families share, with each family's defaults.

use shardwright_cost_model::{Architecture, Experts, Latent, Window};
use shardwright_input::{Error, Fields};

use crate::arithmetic::Windows;
use crate::sizes::Facts;

// Each list has the usual spelling first.
const HIDDEN: [&str; 4] = ["hidden_size", "n_embd", "d_model", "n_embed"];
const LAYERS: [&str; 4] = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"];
const HEADS: [&str; 3] = ["num_attention_heads", "n_head", "n_heads"];
const MLP_WIDTH: [&str; 4] = ["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"];
pub const POSITIONS: [&str; 4] = [
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "n_ctx",
];
pub const EXPERTS: [&str; 4] = [
    "num_local_experts",
    "num_experts",
    "n_routed_experts",
    "moe_num_experts",
];

/// With this limit, no product of three sizes overflows.
const MAX_FACT: u32 = 1 << 20;
/// Keeps an absurd count of layers quick. The model's own check refuses it.
pub const MAX_LAYERS: u32 = 1 << 13;

pub type Done = Result<(), Error>;
/// Reads some of a config into the planner's terms, and states the facts that the family's shapes need besides.
pub type Step = fn(&mut Reader<'_>) -> Done;

/// How many layers are of a kind.
pub fn how_many(layers: &[bool]) -> u32 {
    layers.iter().map(|&is| u32::from(is)).sum()
}

/// The sizes that transformers takes where a config is silent. `None` means that one follows from the others.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub layers: u32,
    pub hidden: u32,
    pub heads: u32,
    pub vocab: u32,
    pub mlp_width: Option<u32>,
    /// The spellings of the key for that width.
    pub mlp_keys: &'static [&'static str],
    pub kv_heads: Option<u32>,
    pub head_dim: Option<u32>,
    pub tied: bool,
    /// Whether transformers heeds `tie_word_embeddings`.
    pub may_tie: bool,
    pub has_attention_bias: bool,
    pub window: Option<u32>,
    /// This and the next two are recorded only for the families that have Megatron's names.
    pub windows: Windows,
    pub epsilon: f64,
    pub rotary_base: f64,
    pub latent: Latent,
    pub experts: u32,
    pub top_k: u32,
    pub expert_width: Option<u32>,
    pub shared_width: u32,
    pub shared_experts: u32,
    pub dense_layers: u32,
}

pub const DEEPSEEK_LATENT: Latent = Latent {
    q_rank: Some(1536),
    kv_rank: 512,
    rope_dim: 64,
    value_dim: 128,
};

impl Defaults {
    /// Llama's depth, width, heads and vocabulary, which many families kept.
    pub const LLAMA: Self = Self {
        layers: 32,
        hidden: 4096,
        heads: 32,
        vocab: 32_000,
        mlp_width: None,
        mlp_keys: &MLP_WIDTH,
        kv_heads: None,
        head_dim: None,
        tied: false,
        may_tie: true,
        has_attention_bias: false,
        window: None,
        windows: Windows::Never,
        epsilon: 1e-6,
        rotary_base: 10_000.0,
        latent: DEEPSEEK_LATENT,
        experts: 0,
        top_k: 0,
        expert_width: None,
        shared_width: 0,
        shared_experts: 1,
        dense_layers: 0,
    };
}

pub struct Reader<'a> {
    pub fields: &'a Fields<'a>,
    family: &'static str,
    pub defaults: Defaults,
    /// A nested `text_config` leaves out default values as a matter of course.
    omits_defaults: bool,
    /// What has been read so far.
    pub model: Architecture,
    /// The experts likewise, until they are placed in layers.
    pub experts: Experts,
    pub warnings: Vec<String>,
    pub facts: Facts,
}

impl<'a> Reader<'a> {
    pub fn new(
        fields: &'a Fields<'a>,
        family: &'static str,
        defaults: Defaults,
        omits_defaults: bool,
    ) -> Self {
        Self {
            fields,
            family,
            defaults,
            omits_defaults,
            model: Architecture::dense(0, 0, 0, 0, 0),
            experts: Experts::default(),
            warnings: Vec::new(),
            facts: Facts::new(),
        }
    }

    pub fn refuse<T>(&self, problem: String) -> Result<T, Error> {
        Err(self.fields.error(problem))
    }

    /// States a fact for the family's shapes: one value, or one for each layer.
    pub fn state(
        &mut self,
        fact: &'static str,
        values: impl IntoIterator<Item: Into<u32>>,
    ) -> Done {
        let values = Vec::from_iter(values.into_iter().map(Into::into));
        if let Some(value) = values.iter().find(|&&value| value > MAX_FACT) {
            return self.refuse(format!("{fact} is {value}, and the limit is {MAX_FACT}"));
        }
        self.facts.insert(fact, values);
        Ok(())
    }

    /// Reads a count, and states it under its key.
    pub fn keep(&mut self, key: &'static str, default: u32) -> Done {
        self.state(key, [self.count(key, default)?])
    }

    /// The first of some spellings that is there.
    pub fn given(&self, keys: &[&str]) -> Result<Option<u32>, Error> {
        keys.iter()
            .find_map(|key| self.fields.count(key).transpose())
            .transpose()
    }

    /// A size without which only a nested `text_config` describes a model.
    fn required(&self, keys: &[&str], default: u32) -> Result<u32, Error> {
        let default = self.omits_defaults.then_some(default);
        self.fields
            .required(keys[0], |_, _| Ok(self.given(keys)?.or(default)))
    }

    pub fn layers(&self) -> Result<u32, Error> {
        self.required(&LAYERS, self.defaults.layers)
    }

    /// Whether each layer is of one of some `kinds`, by the list under `key` or else by `usual`.
    pub fn layers_of(
        &self,
        key: &str,
        kinds: &[&str],
        usual: impl Fn(u32) -> bool,
    ) -> Result<Vec<bool>, Error> {
        let layers = self.model.layers.min(MAX_LAYERS);
        let Some(listed) = self.fields.texts(key)? else {
            return Ok((0..layers).map(usual).collect());
        };
        // A model cut to fewer layers often keeps the whole list.
        match listed.get(..layers as usize) {
            Some(listed) => Ok(listed.iter().map(|kind| kinds.contains(kind)).collect()),
            None => Err(self.fields.error(format!(
                "{key} lists {} layers, but the model has {layers}",
                listed.len()
            ))),
        }
    }

    /// A size that real configs state, so that falling back on the family's default deserves a
    /// warning.
    pub fn size(&mut self, keys: &[&str], default: u32) -> Result<u32, Error> {
        let given = self.given(keys)?;
        if given.is_none() && !self.omits_defaults {
            let (key, family) = (keys[0], self.family);
            self.warnings.push(format!(
                "the config has no {key}; using {default}, the default for {family}"
            ));
        }
        Ok(given.unwrap_or(default))
    }

    pub fn count(&self, key: &str, default: u32) -> Result<u32, Error> {
        Ok(self.fields.count(key)?.unwrap_or(default))
    }

    /// A count that published configs have under `inner` in the object `nest`, and transformers under `key`.
    pub fn nested_count(
        &self,
        nest: &str,
        inner: &str,
        key: &str,
        default: u32,
    ) -> Result<u32, Error> {
        let nested = self.fields.object(nest)?.map(|nest| nest.count(inner));
        nested
            .transpose()?
            .flatten()
            .map_or_else(|| self.count(key, default), Ok)
    }

    /// A key for which null means "none" and absence means the default.
    pub fn nullable(&self, key: &str, default: Option<u32>) -> Result<Option<u32>, Error> {
        Ok(if self.fields.is_null(key) {
            None
        } else {
            self.fields.count(key)?.or(default)
        })
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool, Error> {
        Ok(self.fields.flag(key)?.unwrap_or(default))
    }

    /// The sizes that every family has, in a model of Llama's style.
    pub fn sizes(&mut self) -> Done {
        self.required(&HIDDEN, 0)?;
        self.sizes_with(self.layers()?)
    }

    /// The same, for a family that counts its layers in another way.
    pub fn sizes_with(&mut self, layers: u32) -> Done {
        let defaults = self.defaults;
        let hidden = self.required(&HIDDEN, defaults.hidden)?;
        let heads = self.size(&HEADS, defaults.heads)?;
        let mlp_keys = defaults.mlp_keys;
        let mlp_width = match defaults.mlp_width {
            Some(width) if mlp_keys.is_empty() => width,
            Some(width) => self.size(mlp_keys, width)?,
            None => self.given(mlp_keys)?.unwrap_or(hidden.saturating_mul(4)),
        };
        let vocab = self.size(&["vocab_size"], defaults.vocab)?;
        let mut model = Architecture::dense(layers, hidden, heads, mlp_width, vocab);
        model.kv_heads = match defaults.kv_heads {
            Some(default) if !self.fields.is_null("num_key_value_heads") => {
                self.size(&["num_key_value_heads"], default)?
            }
            _ => self.count("num_key_value_heads", heads)?,
        };
        match self.fields.count("head_dim")?.or(defaults.head_dim) {
            Some(head_dim) => model.head_dim = head_dim,
            None if heads > 0 && !hidden.is_multiple_of(heads) => {
                return self.refuse(format!(
                    "{heads} attention heads do not divide the hidden size {hidden}, and \
                    head_dim is not given"
                ));
            }
            None => {}
        }
        model.tied_embeddings = defaults.tied;
        self.model = model;
        Ok(())
    }

    /// The sliding window, on the layers that `layer_types` lists or else on `usual_layers`.
    pub fn window(&mut self, usual_layers: u32) -> Done {
        let fields = self.fields;
        if fields
            .get("sliding_window")
            .is_some_and(|tokens| tokens == "Infinity")
        {
            return Ok(());
        }
        let layers = match fields.get("layer_types").and_then(|kinds| kinds.as_array()) {
            Some(kinds) => kinds
                .iter()
                .filter(|kind| *kind == "sliding_attention")
                .count() as u32,
            None => usual_layers,
        };
        // A model cut to fewer layers often keeps the whole list.
        let layers = layers.min(self.model.layers);
        let tokens = self.nullable("sliding_window", self.defaults.window)?;
        let tokens = tokens.filter(|&tokens| tokens > 0 && layers > 0);
        self.model.window = tokens.map(|tokens| Window { tokens, layers });
        Ok(())
    }

    /// The same, where by default every `period`th layer attends to the whole sequence.
    pub fn window_except_every(&mut self, period: u32) -> Done {
        self.window(self.model.layers - self.model.layers / period.max(1))
    }

    pub fn warn_of_unread_experts(&mut self) {
        if let (None, Ok(Some(experts @ 2..))) = (self.model.experts, self.given(&EXPERTS)) {
            let family = self.family;
            self.warnings.push(format!(
                "the config mentions {experts} experts, but this {family} model has no layer that uses them"
            ));
        }
    }
}
