//! The built-in split rules: those that follow from a family's modules, and those for any model.

use crate::blocks::{EMBEDDING, FINAL_NORM, attention, latent, mlp};
use crate::cut::{Cut, CutKind, Heads, Stage};
use crate::family::{Family, LM_HEAD};
use crate::lookup::family_named;
use crate::module::{Leaf, Module, copied, dotted, group, norm, vocabulary};

/// Says how the tensors whose names match are cut, or on which stage they lie, or both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitRule {
    /// The last whole components of a name. `*` is any one component, a leading `^` matches from
    /// the start, and a final `.**` lets anything follow.
    pub patterns: Vec<String>,
    /// `None` leaves the cut to other rules.
    pub cut: Option<Cut>,
    /// The heads of each fused part, if it is cut by heads.
    pub heads: Vec<Heads>,
    /// `None` leaves it to the number of the tensor's layer.
    pub stage: Option<Stage>,
}

/// Llama's and DeepSeek's names, and their usual variants. They mean the same in any family.
#[rustfmt::skip]
const USUAL_LAYER: &[Module] = &[
    attention::ATTENTION,
    group("self_attn", &[
        attention::QUERY_NORM.named("q_layernorm"), attention::QUERY_NORM.named("query_layernorm"),
        attention::KEY_NORM.named("k_layernorm"), attention::KEY_NORM.named("key_layernorm"),
        copied("indexer.**", &[]), copied("rotary_emb.inv_freq", &[]),
    ]),
    latent::ATTENTION,
    mlp::DENSE_MLP,
    group("experts.*", mlp::GATED),
    group("block_sparse_moe.experts.*", mlp::NUMBERED),
    group("shared_expert", mlp::GATED), group("shared_experts", mlp::GATED), group("shared_mlp", mlp::GATED),
    copied("mlp.gate", &[]), copied("mlp.gate.wg", &[]), copied("block_sparse_moe.gate", &[]),
    copied("e_score_correction_bias", &[]), copied("shared_expert_gate", &[]),
    norm("input_layernorm"), norm("post_attention_layernorm"),
    // Ascend's quantiser wraps those two.
    norm("input_layernorm.module"), norm("post_attention_layernorm.module"),
    norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm"),
    norm("post_self_attn_layernorm"), norm("post_mlp_layernorm"),
];

/// The parts of prediction layers that other layers lack. DeepSeek and GLM number theirs after the last
/// layer, which puts them on the last stage.
#[rustfmt::skip]
const PREDICTION: &[Module] = &[
    group("layers.*", &[
        norm("enorm"), norm("hnorm"), copied("eh_proj", &[]), norm("shared_head.norm"),
        vocabulary("embed_tokens", &[]), vocabulary("shared_head.head", &[]),
    ]),
    group("mtp", &[copied("fc", &[]), norm("norm"), norm("pre_fc_norm_embedding"), norm("pre_fc_norm_hidden")]),
    norm("mtp_emb_norm.*"), norm("mtp_hidden_norm.*"), copied("mtp_linear_proj.*", &[]),
];

/// The modules that hold the other families' prediction layers.
const PREDICTION_MODULES: [&str; 6] = [
    "mtp",
    "mtp_layers",
    "mtp_block",
    "mtp_emb_norm",
    "mtp_hidden_norm",
    "mtp_linear_proj",
];

/// Vision and audio towers, and their projectors.
#[rustfmt::skip]
const TOWERS: [&str; 25] = [
    "vision_tower", "vision_model", "vision_encoder", "vision_embedder", "vision_projection", "vision_resampler",
    "visual", "image_tower", "video_tower", "audio_tower", "audio_model", "audio_encoder", "embed_vision",
    "embed_audio", "multi_modal_projector", "mm_projector", "patch_merge_mlp", "model.connector", "model.aligner",
    "model.merger", "model.projector", "qformer", "language_projection", "query_tokens", "image_newline",
];

fn has_module(name: &str, modules: &[&str]) -> bool {
    let starts = name.match_indices('.').map(|(dot, _)| dot + 1).chain([0]);
    let mut rests = starts.flat_map(|start| {
        modules
            .iter()
            .filter_map(move |module| name[start..].strip_prefix(module))
    });
    rests.any(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether a tensor is of a vision or audio tower, or of its projector.
pub fn is_tower(name: &str) -> bool {
    has_module(name, &TOWERS)
}

/// Whether a tensor is of a prediction layer that is not numbered among the other layers.
pub fn is_in_prediction_module(name: &str) -> bool {
    has_module(name, &PREDICTION_MODULES)
}

fn rule(patterns: Vec<String>, module: &Module, stage: Option<Stage>) -> SplitRule {
    SplitRule {
        patterns,
        cut: Some(module.cut),
        heads: module.heads.into(),
        stage,
    }
}

fn by_saved_names(modules: &'static [Module]) -> impl Iterator<Item = SplitRule> {
    Leaf::all(modules)
        .into_iter()
        .map(|leaf| rule(vec![leaf.saved()], leaf.module(), None))
}

/// The rules for what lies in no layer. Layers have modules called `norm` too, so only a vocabulary is
/// known by its last name alone.
fn outside_layers(leaf: &Leaf, bodies: &[&str], stage: Stage) -> SplitRule {
    let mut patterns = Vec::new();
    for name in [leaf.saved(), leaf.live(), leaf.alias()] {
        if leaf.module().cut.kind == CutKind::Vocabulary {
            patterns.push(name);
        } else {
            for body in bodies
                .iter()
                .chain(&["model", "language_model", "text_model"])
            {
                patterns.push(dotted([body.rsplit('.').next().unwrap_or(body), &name]));
            }
            patterns.push(format!("^{name}"));
        }
    }
    patterns.sort();
    patterns.dedup();
    rule(patterns, leaf.module(), Some(stage))
}

/// The rules for neighbours in a layer that a live model holds as one tensor, and for that tensor.
fn in_layers(run: &[Leaf]) -> Vec<SplitRule> {
    // A stack of experts is known by its own name, whatever holds it.
    let inner = |name: String| {
        let in_layer = name.split_once(".*.").map_or(&*name, |(_, inner)| inner);
        let stack = in_layer
            .find(".experts.")
            .filter(|_| !in_layer.contains('*'));
        in_layer[stack.map_or(0, |dot| dot + 1)..].to_owned()
    };
    let mut rules = Vec::new();
    for leaf in run {
        let mut patterns = vec![inner(leaf.saved()), inner(leaf.alias())];
        patterns.dedup();
        rules.push(rule(patterns, leaf.module(), None));
    }
    let (first, live) = (&run[0], inner(run[0].live()));
    if live != inner(first.saved()) {
        let mut cut = first.module().cut;
        let heads = Vec::from_iter(run.iter().flat_map(|leaf| leaf.module().heads).copied());
        cut.stacked_experts |= first.is_stacked_live();
        if heads.is_empty() {
            cut.parts *= run.len() as u32;
        }
        rules.push(SplitRule {
            patterns: vec![live],
            cut: Some(cut),
            heads,
            stage: None,
        });
    }
    rules
}

fn of_family(family: &'static Family) -> Vec<SplitRule> {
    let leaves = Leaf::all(family.body.children);
    let body = family.body_names();
    let first_layer = leaves.iter().position(Leaf::is_in_layer).unwrap_or(0);
    let layers = first_layer..first_layer + leaves.iter().filter(|leaf| leaf.is_in_layer()).count();
    let runs =
        leaves[layers.clone()].chunk_by(|a, b| a.live() == b.live() && a.saved() != b.saved());
    let mut rules = Vec::from_iter(runs.flat_map(in_layers));
    let outside = |leaf, stage| outside_layers(leaf, &[body.saved, body.live], stage);
    for leaf in &leaves[..layers.start] {
        rules.push(outside(leaf, Stage::First));
    }
    let head = Leaf::alone(&family.head);
    for leaf in leaves[layers.end..].iter().chain([&head]) {
        rules.push(outside(leaf, Stage::Last));
    }
    rules
}

/// The rules for a `model_type`, which need not be known, under the names that transformers saves and those
/// of its live models. Of two that match, the later wins.
pub fn split_rules(model_type: &str) -> Vec<SplitRule> {
    const ENDS: &[(Module, Stage)] = &[
        (EMBEDDING, Stage::First),
        (FINAL_NORM, Stage::Last),
        (LM_HEAD, Stage::Last),
        (copied("rotary_emb.inv_freq", &[]), Stage::All),
    ];
    let mut rules = Vec::from_iter(by_saved_names(USUAL_LAYER));
    for (module, stage) in ENDS {
        rules.push(outside_layers(&Leaf::alone(module), &[], *stage));
    }
    let whole = copied("", &[]);
    rules.push(rule(vec!["^score".into()], &whole, Some(Stage::Last)));
    rules.extend(family_named(model_type).into_iter().flat_map(of_family));

    // What lies beside the language model comes last, since it reuses the same names. Its stage has a
    // rule of its own, so that it still holds when a user's rules cut a tower.
    rules.extend(by_saved_names(PREDICTION));
    let within =
        |modules: &[&str]| Vec::from_iter(modules.iter().map(|module| format!("{module}.**")));
    let on = |patterns, stage| SplitRule {
        patterns,
        cut: None,
        heads: Vec::new(),
        stage: Some(stage),
    };
    rules.push(on(within(&PREDICTION_MODULES), Stage::Last));
    rules.push(rule(within(&TOWERS), &whole, None));
    rules.push(on(within(&TOWERS), Stage::First));
    rules
}
