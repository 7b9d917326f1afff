//! The flags of vLLM, and of its port to Ascend.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use shardwright_topology::Maker;

use super::{DRAFT_MODEL, FIRST_HOST, MODEL, WorkerLaunch};
use crate::launch::flags::Flag;
use crate::serving::estimate::Priced;
use crate::serving::{CacheType, Engine, Role, Speculator, WeightType, Worker};

fn is_ascend(pool: &Priced) -> bool {
    pool.deployment.engine == Engine::VllmAscend
}

fn redundant_experts(pool: &Priced) -> u32 {
    pool.worker().redundant_experts.unwrap_or(0)
}

pub fn launch(pool: &Priced) -> WorkerLaunch {
    let mut flags = Vec::new();
    degrees(pool, &mut flags);
    types(pool, &mut flags);
    add!(flags => "--max-model-len", pool.max_model_len, "--max-num-seqs", pool.max_num_seqs);
    add!(flags => "--max-num-batched-tokens", pool.max_batched_tokens);
    add!(flags => "--gpu-memory-utilization", pool.memory_fraction);
    if let Some(drafts) = pool.deployment.speculation {
        let model = match drafts.method {
            Speculator::Mtp => String::new(),
            _ => format!(r#", "model": "{DRAFT_MODEL}""#),
        };
        let (method, tokens) = (drafts.method, drafts.draft_tokens);
        add!(flags => "--speculative-config",
            format!(r#"{{"method": "{method}", "num_speculative_tokens": {tokens}{model}}}"#));
    }
    if let Some(role) = pool.separate_role() {
        add!(flags => "--kv-transfer-config", transfer(pool, role));
    }
    if let Some(config) = additional_config(pool) {
        add!(flags => "--additional-config", config);
    }
    let balances = is_ascend(pool) && redundant_experts(pool) > 0;
    WorkerLaunch {
        release: if is_ascend(pool) {
            "vLLM-Ascend 0.23"
        } else {
            "vLLM 0.36"
        },
        command: vec!["vllm", "serve", MODEL],
        flags,
        host_flags: pool.on_each_host(|host, flags| on_host(pool, host, flags)),
        environment: Vec::from_iter(balances.then_some(("DYNAMIC_EPLB", "true"))),
        file: None,
    }
}

fn degrees(pool: &Priced, flags: &mut Vec<Flag>) {
    let Worker { tp, dp, pp, ep, .. } = *pool.worker();
    add!(flags => "--tensor-parallel-size", tp);
    add!(flags if pp > 1 => "--pipeline-parallel-size", pp);
    add!(flags if dp > 1 => "--data-parallel-size", dp);
    add!(flags if ep > 1 => "--enable-expert-parallel");
    // By default every rank gathers all tokens, which beyond one host is far slower than what was priced.
    let backend = match pool.separate_role() {
        Some(Role::Decode) => "deepep_low_latency",
        _ => "deepep_high_throughput",
    };
    let has_deepep = pool.device().maker() == Maker::Nvidia;
    add!(flags if has_deepep && pool.dispatches() && pool.hosts() > 1 => "--all2all-backend", backend);
    let redundant = redundant_experts(pool);
    add!(flags if redundant > 0 && !is_ascend(pool)
        => "--enable-eplb", "--eplb-config", format!(r#"{{"num_redundant_experts": {redundant}}}"#));
}

fn types(pool: &Priced, flags: &mut Vec<Flag>) {
    if let Some(name) = pool.wide_type() {
        add!(flags => "--dtype", name);
    }
    let is_integer = matches!(pool.deployment.weights, WeightType::Int8 | WeightType::W4A8);
    add!(flags if is_ascend(pool) && is_integer => "--quantization", "ascend");
    add!(flags if pool.quantises() => "--quantization", "fp8");
    let cache = match pool.deployment.cache {
        CacheType::Fp8 => "fp8",
        // On Ascend the checkpoint's own description asks for that.
        CacheType::Int8 if is_ascend(pool) => "auto",
        CacheType::Int8 => "int8_per_token_head",
        // Left to itself, it takes the type that a quantised checkpoint suggests.
        CacheType::Bf16 if pool.deployment.weights.is_quantised() && !is_ascend(pool) => "bfloat16",
        CacheType::Bf16 | CacheType::Fp16 => "auto",
    };
    add!(flags => "--kv-cache-dtype", cache);
}

fn on_host(pool: &Priced, host: u32, flags: &mut Vec<Flag>) {
    let Worker { tp, dp, pp, .. } = *pool.worker();
    let local = pool.planner.per_host() / (tp * pp);
    if local == 0 {
        add!(flags => "--nnodes", pool.hosts(), "--node-rank", host, "--master-addr", FIRST_HOST);
    } else {
        let first = host * local;
        add!(flags => "--data-parallel-size-local", local.min(dp.saturating_sub(first)));
        // On the first host, this flag would ask for a balancer outside vLLM.
        add!(flags if host > 0 => "--data-parallel-start-rank", first);
        add!(flags => "--data-parallel-address", FIRST_HOST);
    }
    add!(flags if host > 0 => "--headless");
}

fn transfer(pool: &Priced, role: Role) -> String {
    let (side, port) = match role {
        Role::Prefill => ("kv_producer", 30_000),
        Role::Decode => ("kv_consumer", 31_000),
    };
    if !is_ascend(pool) {
        return format!(r#"{{"kv_connector": "NixlConnector", "kv_role": "{side}"}}"#);
    }
    let pools = pool.deployment.pools().map(|(role, pool)| {
        format!(
            r#""{role}": {{"dp_size": {}, "tp_size": {}}}"#,
            pool.worker.dp, pool.worker.tp
        )
    });
    let pools = Vec::from_iter(pools).join(", ");
    let connector =
        format!(r#""kv_connector": "MooncakeConnectorV1", "kv_role": "{side}", "kv_port": {port}"#);
    format!(r#"{{{connector}, "kv_connector_extra_config": {{{pools}}}}}"#)
}

fn additional_config(pool: &Priced) -> Option<String> {
    let cuts = &pool.holding.cuts;
    let modules = [
        ("oproj", cuts.o_proj),
        ("mlp", cuts.dense),
        ("embedding", cuts.embed),
        ("lmhead", cuts.lmhead),
    ];
    let own = modules
        .into_iter()
        .filter(|&(_, degree)| degree != pool.worker().tp);
    let own = Vec::from_iter(
        own.map(|(name, degree)| format!(r#""{name}_tensor_parallel_size": {degree}"#)),
    );
    let redundant = redundant_experts(pool);
    let parts = [
        (!own.is_empty()).then(|| format!(r#""finegrained_tp_config": {{{}}}"#, own.join(", "))),
        (redundant > 0).then(|| {
            format!(
                r#""eplb_config": {{"dynamic_eplb": true, "num_redundant_experts": {redundant}}}"#
            )
        }),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    (is_ascend(pool) && !parts.is_empty()).then(|| format!("{{{}}}", parts.join(", ")))
}
