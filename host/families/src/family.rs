//! The record of a family, and that of a multimodal model around one.

use shardwright_cost_model::Latent;

use crate::arithmetic::Windows;
use crate::module::{Module, group, vocabulary};
use crate::reader::{Defaults, Step};
use crate::sizes::{HIDDEN, VOCAB};

#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// Its `model_type`.
    pub name: &'static str,
    /// Reads the sizes that every family has.
    pub sizes: Step,
    /// Read the rest of a config, in order.
    pub steps: &'static [Step],
    pub defaults: Defaults,
    /// All but the output layer.
    pub body: Module,
    pub head: Module,
    /// Whether it has parameters that no field of an `Architecture` describes. They are counted from its tensors.
    pub has_extras: bool,
    /// Whether transformers saves it under a live model's names, unless a multimodal model holds it.
    pub saves_live_names: bool,
    /// Whether its modules stand in the order of a live model's, which is how an optimizer numbers them.
    pub is_in_live_order: bool,
    pub megatron: Option<MegatronModel>,
    /// What the planner's estimates miss of it.
    pub caveat: Option<&'static str>,
}

pub(crate) const LM_HEAD: Module = vocabulary("lm_head", &[VOCAB, HIDDEN])
    .bias(|at| at.model.biases.logits)
    .megatron("output_layer");

/// A family whose `modules` lie under `model`.
pub(crate) const fn family(
    name: &'static str,
    steps: &'static [Step],
    modules: &'static [Module],
) -> Family {
    Family {
        name,
        sizes: |config| config.sizes(),
        steps,
        defaults: Defaults::LLAMA,
        body: group("model", modules),
        head: LM_HEAD,
        has_extras: false,
        saves_live_names: false,
        is_in_live_order: true,
        megatron: None,
        caveat: None,
    }
}

impl Family {
    /// One that is built alike, and starts from the same defaults.
    pub const fn relative(mut self, name: &'static str) -> Self {
        self.name = name;
        self.megatron = None;
        self
    }

    /// Puts its modules under another name than `model`, in files and in a live model.
    pub const fn under(mut self, saved: &'static str, live: &'static str) -> Self {
        self.body = self.body.named(saved).live(live);
        self
    }

    /// By default it has `count` routed experts, and a token visits `top_k` of them.
    pub const fn experts(mut self, count: u32, top_k: u32) -> Self {
        self.defaults.experts = count;
        self.defaults.top_k = top_k;
        self
    }

    setters! {
        sized_by(step: Step): sizes = step;
        read_by(steps: &'static [Step]): steps = steps;
        head(head: Module): head = head;
        caveat(text: &'static str): caveat = Some(text);
        with_extras(): has_extras = true;
        in_other_order(): is_in_live_order = false;
        saving_live_names(): saves_live_names = true;
        in_megatron(class: &'static str, mindspeed: &'static str, routing: Routing):
            megatron = Some(MegatronModel { class, mindspeed, routing });

        // The rest set the defaults that transformers gives it.
        layers(layers: u32): defaults.layers = layers;
        hidden(hidden: u32): defaults.hidden = hidden;
        heads(heads: u32): defaults.heads = heads;
        vocab(vocab: u32): defaults.vocab = vocab;
        mlp(width: u32): defaults.mlp_width = Some(width);
        mlp_keys(keys: &'static [&'static str]): defaults.mlp_keys = keys;
        kv_heads(heads: u32): defaults.kv_heads = Some(heads);
        head_dim(width: u32): defaults.head_dim = Some(width);
        tied(): defaults.tied = true;
        never_tied(): defaults.may_tie = false;
        biased(): defaults.has_attention_bias = true;
        window(tokens: u32): defaults.window = Some(tokens);
        windows(windows: Windows): defaults.windows = windows;
        epsilon(epsilon: f64): defaults.epsilon = epsilon;
        rotary_base(base: f64): defaults.rotary_base = base;
        latent(latent: Latent): defaults.latent = latent;
        expert_width(width: u32): defaults.expert_width = Some(width);
        shared_width(width: u32): defaults.shared_width = width;
        shared_experts(count: u32): defaults.shared_experts = count;
        dense_layers(count: u32): defaults.dense_layers = count;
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
    /// A softmax over all experts, of which the choice may be limited to the best groups.
    SoftmaxInGroups,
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
