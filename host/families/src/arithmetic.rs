//! The settings that change what a model computes, and that its tensors do not show.

use std::fmt;

use serde_json::Value;

use crate::{AnyConfig, ModelConfig, Routing, Scaling};

/// What a config or a trainer says of a model's arithmetic. `None` is what it does not say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arithmetic {
    /// That of the norms.
    pub epsilon: Option<f64>,
    /// The base of the rotary embedding.
    pub rotary_base: Option<f64>,
    /// How that is stretched to longer sequences.
    pub scaling: Option<Scaling>,
    /// How far back attention looks.
    pub window: Option<SlidingWindow>,
    /// How many experts a token visits.
    pub top_k: Option<u32>,
    /// How they are chosen and weighed.
    pub router: Option<Router>,
}

/// Which layers attend only to the latest tokens. By default none does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlidingWindow {
    /// How many, the token itself included.
    pub tokens: u32,
    /// The layers' numbers.
    pub layers: Vec<u32>,
}

impl SlidingWindow {
    /// So many tokens, in those of `layers` layers that `has_it` picks.
    pub fn new(tokens: u32, layers: u32, has_it: impl Fn(u32) -> bool) -> Self {
        let layers = Vec::from_iter((0..layers).filter(|&layer| tokens > 0 && has_it(layer)));
        let tokens = if layers.is_empty() { 0 } else { tokens };
        Self { tokens, layers }
    }

    fn of(known: &ModelConfig, json: &Value) -> Self {
        let defaults = known.family.defaults;
        let count = |value: &Value| value.as_u64().and_then(|count| u32::try_from(count).ok());
        let tokens = json.get("sliding_window").map_or(defaults.window, count);
        let is_used = json["use_sliding_window"] == true;
        let bound = count(&json["max_window_layers"]).unwrap_or(28);
        let listed =
            |layer: u32| Some(json["layer_types"].get(layer as usize)? == "sliding_attention");
        let has_it = |layer: u32| match defaults.windows {
            Windows::Never => false,
            Windows::Everywhere => true,
            Windows::EverywhereIfUsed => is_used,
            Windows::InLateLayers => is_used && listed(layer).unwrap_or(layer >= bound),
            Windows::InEarlyEvenLayers => {
                is_used && listed(layer).unwrap_or(layer.is_multiple_of(2) && layer < bound)
            }
        };
        Self::new(
            tokens.unwrap_or(0),
            known.model.architecture().layers,
            has_it,
        )
    }
}

impl fmt::Display for SlidingWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tokens {
            0 => f.write_str("none"),
            tokens => write!(f, "{tokens} tokens in the layers {:?}", self.layers),
        }
    }
}

/// Where a family heeds its config's `sliding_window`.
#[derive(Clone, Copy)]
pub(crate) enum Windows {
    Never,
    Everywhere,
    /// The rest also need `use_sliding_window`.
    EverywhereIfUsed,
    /// By `layer_types`, or else from `max_window_layers` on.
    InLateLayers,
    /// By `layer_types`, or else in every second layer before `max_window_layers`.
    InEarlyEvenLayers,
}

/// How a router chooses and weighs experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    /// Whether scores come from a sigmoid, and not from a softmax.
    pub is_sigmoid: bool,
    /// Whether the chosen experts' weights are made to add up to 1.
    pub normalises: bool,
    /// What they are then multiplied by.
    pub scale: f64,
    /// `None` if a token may go to any experts.
    pub groups: Option<ExpertGroups>,
}

/// A token's experts come from its best few groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    /// How many groups there are.
    pub count: u32,
    /// How many are chosen.
    pub chosen: u32,
    /// A group's score is the sum of so many of its best experts'.
    pub scored_by: u32,
}

impl ExpertGroups {
    /// `None` if all are chosen.
    pub fn new(count: u32, chosen: u32, scored_by: u32) -> Option<Self> {
        (chosen < count).then_some(Self {
            count,
            chosen,
            scored_by,
        })
    }
}

impl Router {
    fn of(routing: Routing, experts: u32, json: &Value) -> Self {
        let count = |key: &str, usual| {
            json[key]
                .as_u64()
                .map_or(usual, |count| count.min(u32::MAX.into()) as u32)
        };
        let scale = json["routed_scaling_factor"].as_f64();
        // transformers runs no model whose experts do not fill its groups, so there is no arithmetic to keep.
        let are_filled = |groups: &ExpertGroups| experts.is_multiple_of(groups.count);
        let plain = Self {
            is_sigmoid: false,
            normalises: true,
            scale: 1.0,
            groups: None,
        };
        match routing {
            Routing::Dense | Routing::SoftmaxOfChosen => plain,
            Routing::SoftmaxOfAll => Self {
                normalises: json["norm_topk_prob"] == true,
                ..plain
            },
            Routing::SoftmaxInGroups => Self {
                is_sigmoid: false,
                normalises: false,
                scale: scale.unwrap_or(1.0),
                groups: ExpertGroups::new(count("n_group", 1), count("topk_group", 1), 1).filter(
                    |groups| are_filled(groups) && json["topk_method"] == "group_limited_greedy",
                ),
            },
            Routing::Sigmoid => Self {
                is_sigmoid: true,
                normalises: json
                    .get("norm_topk_prob")
                    .is_none_or(|stated| stated == true),
                scale: scale.unwrap_or(2.5),
                groups: ExpertGroups::new(count("n_group", 8), count("topk_group", 4), 2)
                    .filter(are_filled),
            },
        }
    }
}

impl fmt::Display for ExpertGroups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            count,
            chosen,
            scored_by,
        } = self;
        write!(
            f,
            "{chosen} of {count} groups, each scored by its best {scored_by}"
        )
    }
}

impl AnyConfig {
    /// What transformers makes of it, with the family's defaults. `None` unless Megatron's names are mapped for it.
    pub fn arithmetic(&self) -> Option<Arithmetic> {
        let known = self.known.as_ref()?;
        let routing = known.family.megatron?.routing;
        let (model, defaults) = (known.model.architecture(), known.family.defaults);
        Some(Arithmetic {
            epsilon: Some(
                self.json["rms_norm_eps"]
                    .as_f64()
                    .unwrap_or(defaults.epsilon),
            ),
            rotary_base: Some(
                self.rope("rope_theta")
                    .as_f64()
                    .unwrap_or(defaults.rotary_base),
            ),
            scaling: Some(Scaling::of(self, model.latent.is_some())),
            window: Some(SlidingWindow::of(known, &self.json)),
            top_k: model.experts.map(|experts| experts.top_k),
            router: model
                .experts
                .map(|experts| Router::of(routing, experts.routed, &self.json)),
        })
    }
}
