//! TensorRT-LLM and cann-recipes-infer, which take some or all of a worker in a YAML file.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use super::{DRAFT_MODEL, MODEL, WorkerLaunch};
use crate::serving::estimate::Priced;
use crate::serving::{CacheType, Role, Speculator, Worker};

/// Adds a line to a text, if it applies.
macro_rules! line {
    ($text:ident $(if $applies:expr)? => $($line:tt)+) => {
        if true $(&& $applies)? {
            $text.push_str(&format!($($line)+));
            $text.push('\n');
        }
    };
}

/// The two pools get files of different names, so that both can lie in one folder.
fn file_name(pool: &Priced) -> &'static str {
    match pool.separate_role() {
        None => "worker.yaml",
        Some(Role::Prefill) => "prefill.yaml",
        Some(Role::Decode) => "decode.yaml",
    }
}

pub fn tensorrt_llm(pool: &Priced) -> WorkerLaunch {
    let worker = pool.worker();
    let Worker { dp, pp, ep, .. } = *worker;
    let mut flags = Vec::new();
    add!(flags => "--tp_size", worker.stage(), "--pp_size", pp);
    add!(flags if pool.model().architecture().experts.is_some() => "--ep_size", ep);
    add!(flags => "--max_batch_size", pool.max_num_seqs, "--max_num_tokens", pool.max_batched_tokens);
    add!(flags => "--max_seq_len", pool.max_model_len, "--extra_llm_api_options", file_name(pool));

    let mut text = String::new();
    line!(text => "enable_attention_dp: {}", dp > 1);
    // Without chunks it refuses a prompt that is longer than a step.
    line!(text => "enable_chunked_prefill: true");
    line!(text => "cuda_graph_config:\n  enable_padding: true\n  max_batch_size: {}", pool.max_num_seqs);
    let cache = match pool.deployment.cache {
        CacheType::Bf16 | CacheType::Fp16 => "auto",
        narrow => narrow.name(),
    };
    line!(text => "kv_cache_config:\n  dtype: {cache}\n  free_gpu_memory_fraction: {}", pool.memory_fraction);
    if let Some(drafts) = pool.deployment.speculation {
        let tokens = drafts.draft_tokens;
        line!(text => "speculative_config:");
        match drafts.method {
            Speculator::Mtp => {
                line!(text => "  decoding_type: MTP\n  num_nextn_predict_layers: {tokens}")
            }
            other => {
                let name = if other == Speculator::Eagle3 {
                    "Eagle"
                } else {
                    "DFlash"
                };
                line!(text => "  decoding_type: {name}\n  max_draft_len: {tokens}");
                line!(text => "  speculative_model_dir: {DRAFT_MODEL}");
            }
        }
    }
    line!(text if pool.separate_role().is_some() => "cache_transceiver_config:\n  backend: DEFAULT");
    line!(text if pool.separate_role() == Some(Role::Prefill) => "disable_overlap_scheduler: true");
    // Across hosts, MPI or Slurm starts this once for every device.
    let launcher = (pool.hosts() > 1).then_some("trtllm-llmapi-launch");
    WorkerLaunch {
        release: "TensorRT-LLM 1.2 to 1.4",
        command: launcher
            .into_iter()
            .chain(["trtllm-serve", MODEL])
            .collect(),
        flags,
        file: Some((file_name(pool), text)),
        ..WorkerLaunch::default()
    }
}

/// Its scripts have no flags for any of this. The keys replace those of a model's own recipe.
pub fn cann_recipes(pool: &Priced) -> WorkerLaunch {
    let (worker, cuts) = (pool.worker(), &pool.holding.cuts);
    let mut text = String::new();
    line!(text => "parallel_config:\n  world_size: {}", worker.devices());
    let degrees = [
        ("attn", worker.tp),
        (
            "moe",
            pool.model()
                .architecture()
                .experts
                .map_or(1, |_| worker.stage() / worker.ep),
        ),
        ("dense", cuts.dense),
        ("shared", cuts.shared),
        // At 1 it is cut with the rest of attention.
        ("o_proj", if worker.tp > 1 { 1 } else { cuts.o_proj }),
        ("embed", cuts.embed),
        ("lmhead", cuts.lmhead),
    ];
    for (module, degree) in degrees {
        line!(text => "  {module}_tp_size: {degree}");
    }
    line!(text => "scheduler_config:\n  batch_size: {}", u64::from(pool.max_num_seqs) * u64::from(worker.dp));
    line!(text => "model_config:\n  next_n: {}", pool.deployment.draft_tokens());
    WorkerLaunch {
        release: "cann-recipes-infer of August 2026",
        command: vec![],
        file: Some((file_name(pool), text)),
        ..WorkerLaunch::default()
    }
}
