//! The record of a family, and that of a multimodal model around one.

use shardwright_cost_model::Architecture;
use shardwright_input::Error;

use crate::module::{Module, group, vocabulary};
use crate::reader::{Defaults, Reader};
use crate::sizes::{HIDDEN, VOCAB};

/// Reads a config into the planner's terms, and states the facts that the family's shapes need besides.
type Read = fn(&mut Reader<'_>) -> Result<Architecture, Error>;

#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// Its `model_type`.
    pub name: &'static str,
    pub read: Read,
    pub defaults: Defaults,
    /// All but the output layer.
    pub body: Module,
    pub head: Module,
    /// Whether it has parameters that no field of an `Architecture` describes. They are counted from its tensors.
    pub has_extras: bool,
    /// Whether transformers saves it under a live model's names, unless a multimodal model holds it.
    pub saves_live_names: bool,
    pub megatron: Option<MegatronModel>,
}

pub(crate) const LM_HEAD: Module = vocabulary("lm_head", &[VOCAB, HIDDEN])
    .bias(|at| at.model.biases.logits)
    .megatron("output_layer");

/// A family whose `modules` lie under `model`.
pub(crate) const fn family(name: &'static str, read: Read, modules: &'static [Module]) -> Family {
    Family {
        name,
        read,
        defaults: Defaults::LLAMA,
        body: group("model", modules),
        head: LM_HEAD,
        has_extras: false,
        saves_live_names: false,
        megatron: None,
    }
}

impl Family {
    /// One that is built alike, and starts from the same defaults.
    pub const fn relative(self, name: &'static str) -> Self {
        Self {
            name,
            megatron: None,
            ..self
        }
    }

    pub const fn read_by(self, read: Read) -> Self {
        Self { read, ..self }
    }

    /// Puts its modules under another name than `model`, in files and in a live model.
    pub const fn under(mut self, saved: &'static str, live: &'static str) -> Self {
        self.body = self.body.named(saved).live(live);
        self
    }

    pub const fn head(self, head: Module) -> Self {
        Self { head, ..self }
    }

    pub const fn with_extras(self) -> Self {
        Self {
            has_extras: true,
            ..self
        }
    }

    pub const fn in_megatron(
        self,
        class: &'static str,
        mindspeed: &'static str,
        routing: Routing,
    ) -> Self {
        Self {
            megatron: Some(MegatronModel {
                class,
                mindspeed,
                routing,
            }),
            ..self
        }
    }

    // The rest set the defaults that transformers gives its sizes.

    pub const fn layers(mut self, layers: u32) -> Self {
        self.defaults.layers = layers;
        self
    }

    pub const fn hidden(mut self, hidden: u32) -> Self {
        self.defaults.hidden = hidden;
        self
    }

    pub const fn heads(mut self, heads: u32) -> Self {
        self.defaults.heads = heads;
        self
    }

    pub const fn vocab(mut self, vocab: u32) -> Self {
        self.defaults.vocab = vocab;
        self
    }

    pub const fn mlp(mut self, width: u32) -> Self {
        self.defaults.mlp_width = Some(width);
        self
    }

    pub const fn kv_heads(mut self, heads: u32) -> Self {
        self.defaults.kv_heads = Some(heads);
        self
    }

    pub const fn head_dim(mut self, width: u32) -> Self {
        self.defaults.head_dim = Some(width);
        self
    }

    pub const fn tied(mut self) -> Self {
        self.defaults.tied = true;
        self
    }
}

/// What Megatron needs to know of a family whose names are mapped to its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MegatronModel {
    /// The class of transformers, without its `ForCausalLM`.
    pub class: &'static str,
    /// MindSpeed-LLM's `model_type_hf`.
    pub mindspeed: &'static str,
    /// How its routers weigh experts.
    pub routing: Routing,
}

/// How a router turns scores into the weights of the chosen experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// The family has no experts.
    Dense,
    /// A softmax over the chosen experts.
    SoftmaxOfChosen,
    /// A softmax over all experts, or over the chosen ones if the config has `norm_topk_prob`.
    SoftmaxOfAll,
    /// A sigmoid, with a bias that steers the choice.
    Sigmoid,
}

/// A name in saved files and in a live model.
#[derive(Clone, Copy)]
pub(crate) struct Renamed {
    pub saved: &'static str,
    pub live: &'static str,
}

pub(crate) const fn renamed(saved: &'static str, live: &'static str) -> Renamed {
    Renamed { saved, live }
}

/// A multimodal model.
#[derive(Clone, Copy)]
pub(crate) struct Wrapper {
    pub name: &'static str,
    /// The family of its language model, unless its config names another.
    pub language_model: &'static str,
    pub tying: Tying,
    /// Where the language model's modules lie.
    pub body: Renamed,
    /// What comes before the output layer's name.
    pub head: Renamed,
    /// The starts of its towers' names, where they differ. Of two with the same live name, the first is saved.
    pub towers: &'static [Renamed],
}

/// Which of the two `tie_word_embeddings` of a multimodal config counts.
#[derive(Clone, Copy)]
pub(crate) enum Tying {
    /// The embeddings are tied if either says so.
    Either,
    /// The outer one, which has this default.
    Outer(bool),
    /// The inner one.
    Inner,
}

/// One that is saved under a live model's names.
pub(crate) const fn wrapper(
    name: &'static str,
    language_model: &'static str,
    tying: Tying,
) -> Wrapper {
    Wrapper {
        name,
        language_model,
        tying,
        body: renamed("model.language_model", "model.language_model"),
        head: renamed("", ""),
        towers: &[],
    }
}
