//! The arithmetic that a run's arguments stand for.

use serde_json::Value as Json;
use shardwright_families::{
    AnyConfig, Arithmetic, ExpertGroups, Router, Scaling, SlidingWindow, Yarn,
};

use super::known::is_on;
use super::{Outline, Unaccounted, to_json};
use crate::megatron::Args;

/// transformers gives the two norms inside latent attention this epsilon, whatever the config says.
pub(super) const LATENT_EPSILON: f64 = 1e-6;

/// Megatron had this argument until 0.13. So long, its latent attention scaled scores by `mscale`, and took
/// `max_position_embeddings` for the length before the stretching.
pub(super) const MARK_OF_OLDER_YARN: &str = "pipeline_model_parallel_split_rank";

fn number(args: &Args, names: &[&str]) -> Option<f64> {
    names.iter().find_map(|name| args.get(name).number())
}

fn epsilon(args: &Args) -> Option<f64> {
    number(args, &["layernorm_epsilon", "norm_epsilon"])
}

pub(super) fn arithmetic(args: &Args, outline: Outline) -> Arithmetic {
    if args.holds_config() && !args.is_complete() {
        return of_copied_config(args);
    }
    // Only a whole set of arguments says that there is none.
    let scaling = Some(scaling(args, outline).simplified());
    let window = Some(window(args, outline.layers));
    Arithmetic {
        epsilon: epsilon(args),
        rotary_base: number(args, &["rotary_base"]),
        scaling: scaling.filter(|scaling| args.is_complete() || *scaling != Scaling::None),
        window: window.filter(|window| args.is_complete() || window.tokens > 0),
        top_k: args
            .count("moe_router_topk")
            .filter(|_| outline.has_experts),
        router: router(args).filter(|_| outline.has_experts),
    }
}

/// MindSpeed-LLM's converter copies a config among its arguments, but for its nulls and its objects.
pub(super) fn copied_config(args: &Args) -> Option<AnyConfig> {
    let keys = args
        .0
        .named()
        .filter_map(|(key, value)| Some((key, to_json(value)?)));
    // Megatron's list of layers has the name of a config's period.
    let keys = keys.filter(|(key, value)| {
        !(value.is_null() || (*key == "moe_layer_freq" && value.is_array()))
    });
    args.holds_config()
        .then(|| AnyConfig::new(Json::from_iter(keys), "its arguments").ok())?
}

fn of_copied_config(args: &Args) -> Arithmetic {
    let config = copied_config(args).unwrap_or_default();
    let copied = config.arithmetic().unwrap_or_default();
    Arithmetic {
        rotary_base: config.rope("rope_theta").as_f64(),
        scaling: copied.scaling.filter(|scaling| *scaling != Scaling::None),
        window: copied
            .window
            .filter(|window| window.tokens == 0 || args.has("sliding_window")),
        ..copied
    }
}

fn scaling(args: &Args, outline: Outline) -> Scaling {
    let stated = |names: &[&str], usual: f64| number(args, names).unwrap_or(usual);
    let llama3 = Scaling::Llama3 {
        factor: stated(&["rope_scaling_factor"], 8.0),
        low_freq_factor: 1.0,
        high_freq_factor: 4.0,
        original_positions: 8192.0,
    };
    let is_older = args.has(MARK_OF_OLDER_YARN);
    let positions = if is_older {
        "max_position_embeddings"
    } else {
        "original_max_position_embeddings"
    };
    let yarn = Yarn {
        factor: stated(&["rotary_scaling_factor"], 1.0),
        original_positions: stated(&[positions], 4096.0),
        beta_fast: 32.0,
        beta_slow: 1.0,
        truncate: true,
        mscale: stated(&["mscale"], 1.0),
        mscale_all_dim: stated(&["mscale_all_dim"], 0.0),
    };
    let mut all = Vec::new();
    match args.get("rope_scaling_type").text() {
        Some("llama3") => all.push(Scaling::Llama3 {
            factor: stated(&["rope_scaling_factor"], 8.0),
            low_freq_factor: stated(&["low_freq_factor"], 1.0),
            high_freq_factor: stated(&["high_freq_factor"], 4.0),
            original_positions: stated(&["original_max_position_embeddings"], 8192.0),
        }),
        Some("yarn") => all.push(Scaling::Yarn(Yarn {
            factor: stated(&["rope_scaling_factor"], 1.0),
            original_positions: stated(&["rope_scaling_original_max_position_embeddings"], 4096.0),
            beta_fast: stated(&["beta_fast", "rope_scaling_beta_fast"], 32.0),
            beta_slow: stated(&["beta_slow", "rope_scaling_beta_slow"], 1.0),
            truncate: true,
            mscale: stated(&["rope_scaling_mscale"], 1.0),
            mscale_all_dim: stated(&["rope_scaling_mscale_all_dim"], 0.0),
        })),
        Some(other) => all.push(Scaling::Other(other.into())),
        // Latent attention makes its own embedding, and heeds none of the others' settings.
        None if outline.is_latent && args.get("rope_type").text() != Some("rope") => {
            return Scaling::Yarn(yarn);
        }
        None if outline.is_latent => return Scaling::None,
        None => {}
    }
    if args.get("position_embedding_type").text() == Some("yarn") {
        return Scaling::Yarn(Yarn {
            original_positions: stated(&["yarn_original_max_position_embeddings"], 4096.0),
            beta_fast: stated(&["yarn_beta_fast"], 32.0),
            beta_slow: stated(&["yarn_beta_slow"], 1.0),
            truncate: args.flag("yarn_correction_range_round_to_int") != Some(false),
            ..yarn
        });
    }
    all.extend((args.is_set("use_rope_scaling") && !all.contains(&llama3)).then_some(llama3));
    let linear = number(args, &["rotary_seq_len_interpolation_factor"]);
    all.extend(linear.map(|factor| Scaling::Linear { factor }));
    all.retain(|scaling| scaling.clone().simplified() != Scaling::None);
    match &all[..] {
        [] => Scaling::None,
        [only] => only.clone(),
        _ => Scaling::Other("several at once".into()),
    }
}

fn window(args: &Args, layers: u32) -> SlidingWindow {
    // Megatron's window does not count the token itself.
    let before = args.get("window_size").at(0).count();
    let tokens = before.and_then(|before| u32::try_from(before + 1).ok());
    let pattern = args.get("window_attn_skip_freq");
    let has_it = |layer: u32| match pattern.count() {
        _ if pattern.is_sequence() => is_on(pattern.at(layer as usize)),
        Some(period) => !u64::from(layer + 1).is_multiple_of(period),
        None => true,
    };
    SlidingWindow::new(
        tokens.or(args.count("sliding_window")).unwrap_or(0),
        layers,
        has_it,
    )
}

/// `None` if the arguments leave it open, or name a router of MindSpeed-LLM's whose arithmetic is not known.
fn router(args: &Args) -> Option<Router> {
    let is_sigmoid = args.get("moe_router_score_function").text()? == "sigmoid";
    let top_k = args.count("moe_router_topk")?;
    let pre_softmax = args.is_set("moe_router_pre_softmax");
    let scale = number(args, &["moe_router_topk_scaling_factor"]).filter(|&scale| scale != 0.0);
    let chosen = args.count("moe_router_group_topk");
    // MindSpeed-LLM also has transformers' keys, which only some of its routers heed.
    let has_other_words = (chosen.is_none() && args.count("topk_group").is_some())
        || (scale.is_none()
            && number(args, &["routed_scaling_factor"]).is_some_and(|scale| scale != 1.0))
        || (pre_softmax && args.is_set("norm_topk_prob"));
    let normalises = match args.get("moe_router_load_balancing_type").text() {
        _ if has_other_words && !args.holds_config() => return None,
        Some("group_limited_greedy" | "pai_megatron_aux_loss") => return None,
        Some("softmax_topk") if is_sigmoid => return None,
        Some("softmax_topk") => args.is_set("norm_topk_prob"),
        _ if is_sigmoid => top_k > 1,
        _ => !pre_softmax,
    };
    let groups = args.count("moe_router_num_groups").zip(chosen);
    Some(Router {
        is_sigmoid,
        normalises,
        scale: scale.unwrap_or(1.0),
        groups: groups.and_then(|(count, chosen)| ExpertGroups::new(count, chosen, top_k / chosen)),
    })
}

/// Lists the arguments that are read, but have a value that no arithmetic of a config stands for.
pub(super) fn account(args: &Args, outline: Outline, left: &mut Unaccounted<'_>) {
    let value = |name| number(args, &[name]);
    let is_stretched =
        outline.is_latent && value("rotary_scaling_factor").is_some_and(|factor| factor > 1.0);
    let is_unrotated = args.get("rope_type").text() == Some("rope");
    let scales_by_mscale = args.has(MARK_OF_OLDER_YARN);
    let latent_epsilon = value("attention_latent_norm_epsilon").filter(|_| outline.is_latent);
    let window = args.get("window_size");
    let is_window = window.at(0).int().is_some() && window.at(1).int() == Some(0);
    for (name, is_beyond) in [
        (
            "rope_scaling_type",
            matches!(scaling(args, outline), Scaling::Other(_))
                && is_on(args.get("rope_scaling_type")),
        ),
        (
            "use_rope_scaling",
            matches!(scaling(args, outline), Scaling::Other(_))
                && is_on(args.get("use_rope_scaling")),
        ),
        (
            "mscale_all_dim",
            is_stretched && is_unrotated && is_on(args.get("mscale_all_dim")),
        ),
        (
            "mscale",
            is_stretched && scales_by_mscale && value("mscale") != value("mscale_all_dim"),
        ),
        (
            "attention_latent_norm_epsilon",
            latent_epsilon.is_some_and(|own| own != LATENT_EPSILON && Some(own) != epsilon(args)),
        ),
        ("window_size", is_on(window) && !is_window),
    ] {
        if is_beyond {
            left.add(
                &format!("args.{name}"),
                format!("{name} is {}", args.get(name)),
            );
        }
    }
}
