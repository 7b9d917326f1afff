//! What verl's Megatron engine saves: the model, the optimizer and the generators as a `torch_dist` checkpoint each.
//! By default the model is in Hugging Face's files instead.

use std::path::Path;

use super::read_json;
use crate::error::{Error, Result};
use crate::format::Found;
use crate::formats::{read_folder, torch_dist};
use crate::megatron::COMMON_ENTRY;
use crate::pickle::Value;
use crate::state_dict::Entry;
use crate::torch::file as torch_file;
use crate::{Catalog, Format, files};

pub(in crate::formats) const HF_MODEL: &str = "model/huggingface";
const HF_ADAPTER: &str = "model/huggingface/adapter";
const MODEL: &str = "model/dist_ckpt";
/// Earlier releases put all three parts here.
const JOINT: &str = "dist_ckpt";
const OPTIMIZER: &str = "optimizer/dist_ckpt";
const GENERATORS: &str = "extra/dist_ckpt";
const MANIFEST: &str = "ckpt_contents.json";

/// The settings of the model's `TransformerConfig` that Megatron's own trainer has as arguments of the same name, and
/// that say how the optimizer's flat buffers are laid out or what the model computes.
const ARGUMENTS: [&str; 33] = [
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "moe_grouped_gemm",
    "moe_use_legacy_grouped_gemm",
    "transformer_impl",
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "multi_latent_attention",
    "normalization",
    "layernorm_epsilon",
    "layernorm_zero_centered_gamma",
    "apply_residual_connection_post_layernorm",
    "rotary_base",
    "rotary_interleaved",
    "no_rope_freq",
    "window_size",
    "window_attn_skip_freq",
    "softmax_scale",
    "softmax_type",
    "qk_l2_norm",
    "activation_func_clamp_value",
    "moe_router_topk",
    "moe_router_pre_softmax",
    "moe_router_score_function",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
];

pub(in crate::formats) fn is_one(folder: &Path) -> bool {
    [MODEL, HF_MODEL, JOINT]
        .iter()
        .any(|part| folder.join(part).is_dir())
}

pub(in crate::formats) fn read(catalog: &mut Catalog, folder: &Path) -> Result<Found> {
    let manifest = read_json(catalog, &folder.join(MANIFEST))?;
    let contents = manifest.get("contents");
    if folder.join(HF_ADAPTER).is_dir() || !contents.get("peft_adapters").is_none() {
        let problem = format!(
            "it holds an adapter of verl's Megatron engine, and not a whole model; peft's form of it is in {HF_ADAPTER}"
        );
        return Err(Error::invalid(folder, problem));
    }
    // verl makes the folders of the parts that it does not save, too.
    let is_saved = |part: &str| {
        let path = folder.join(part);
        Ok::<_, Error>(path.is_dir() && !files::list(&path)?.is_empty())
    };
    let mut parts = Vec::new();
    let mut format = Format::TorchNative;
    if is_saved(MODEL)? {
        parts.push(MODEL);
    } else if is_saved(JOINT)? {
        parts.push(JOINT);
    } else {
        let model = folder.join(HF_MODEL);
        let names = model.is_dir().then(|| files::list(&model)).transpose()?;
        let found = read_folder(catalog, &model, &names.unwrap_or_default(), None)?;
        let lack = || {
            Error::incomplete(
                folder,
                format!("neither {MODEL} nor {HF_MODEL} has weights"),
            )
        };
        format = found.ok_or_else(lack)?;
    }
    for part in [OPTIMIZER, GENERATORS] {
        parts.extend(is_saved(part)?.then_some(part));
    }
    let is_lost = |name: &str, part: &str| {
        contents.get(name).get("path").text() == Some(part) && !parts.contains(&part)
    };
    if is_lost("rng_state", GENERATORS) {
        catalog
            .state
            .lost
            .insert("rng_state".into(), GENERATORS.into());
    }

    let mut common = Value::empty_dict();
    for part in &parts {
        let part = folder.join(part);
        let metadata = part.join(".metadata");
        if !metadata.exists() {
            let problem = "it has no .metadata, which is hidden and is written last";
            return Err(Error::incomplete(&part, problem));
        }
        format = torch_dist::read(catalog, &[metadata])?;
        take_common(catalog, &part, &mut common)?;
    }
    let settings = read_json(catalog, &folder.join("transformer_config.json"))?;
    if settings.is_dict() && common.get("args").is_none() {
        let same = ARGUMENTS
            .iter()
            .map(|&name| (name, settings.get(name).clone()));
        let all = same.chain([("num_experts", settings.get("num_moe_experts").clone())]);
        let arguments = Value::dict(all.filter(|(_, value)| !value.is_none()));
        common.set("args", Value::instance("argparse", "Namespace", arguments));
        common.set("transformer_config", settings);
    }
    if let Some(step) = manifest.get("global_step").count() {
        common.set("iteration", step);
    }
    if !parts.is_empty() {
        let entry = Entry::Parsed(Value::list([common]));
        catalog.state.entries.insert(COMMON_ENTRY.into(), entry);
    }
    if !is_lost("optimizer", OPTIMIZER) {
        return Ok(format.into());
    }
    let folder = folder.to_owned();
    Ok(format.with_packed(move || {
        Err(Error::incomplete(
            &folder,
            format!("{OPTIMIZER} is missing"),
        ))
    }))
}

/// Moves the top dict of the part that was just read into `common`, which Megatron's trainer has as one.
fn take_common(catalog: &mut Catalog, part: &Path, common: &mut Value) -> Result<()> {
    let Some(Entry::Stored { file, offset, len }) = catalog.state.entries.remove(COMMON_ENTRY)
    else {
        return Ok(());
    };
    let path = catalog.sources.path(file);
    let (opened, _) = files::open(path)?;
    let value = torch_file::load(&catalog.sources, &opened, file, offset..offset + len);
    let value = value.map_err(|problem| Error::invalid(path, problem))?;
    let own = if value.is_dict() { &value } else { value.at(0) };
    for (key, value) in own.pairs() {
        let known = key.text().map(|name| (name, common.get(name)));
        match known {
            Some((name, known)) if known.is_none() => common.set(name, value.clone()),
            Some((_, known)) if known.is_same(value, &catalog.sources)? => {}
            _ => {
                return Err(Error::invalid(
                    part,
                    format!("its {key} is not that of the other parts"),
                ));
            }
        }
    }
    Ok(())
}
