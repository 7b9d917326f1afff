//! SGLang's flags.

use alloc::vec::Vec;
use alloc::{format, vec};

use shardwright_topology::Maker;

use super::{DRAFT_MODEL, FIRST_HOST, MODEL, WorkerLaunch};
use crate::launch::flags::Flag;
use crate::serving::estimate::Priced;
use crate::serving::{CacheType, Speculator, Worker};

pub fn launch(pool: &Priced) -> WorkerLaunch {
    let is_ascend = pool.device().maker() == Maker::Huawei;
    let mut flags = Vec::new();
    degrees(pool, &mut flags);
    if let Some(name) = pool.wide_type() {
        add!(flags => "--dtype", name);
    }
    add!(flags if pool.quantises() => "--quantization", "fp8");
    let cache = match pool.deployment.cache {
        CacheType::Fp8 => "fp8_e4m3",
        CacheType::Bf16 => "bfloat16",
        CacheType::Fp16 | CacheType::Int8 => "auto",
    };
    add!(flags => "--kv-cache-dtype", cache);
    // It divides both limits among attention's ranks.
    let of_all = |limit: u32| u64::from(limit) * u64::from(pool.worker().dp);
    add!(flags => "--context-length", pool.max_model_len, "--max-running-requests", of_all(pool.max_num_seqs));
    add!(flags => "--chunked-prefill-size", of_all(pool.max_batched_tokens));
    add!(flags => "--mem-fraction-static", pool.memory_fraction);
    speculation(pool, &mut flags);
    if let Some(role) = pool.separate_role() {
        add!(flags => "--disaggregation-mode", role);
        add!(flags if is_ascend => "--disaggregation-transfer-backend", "ascend");
    }
    add!(flags if is_ascend => "--device", "npu", "--attention-backend", "ascend");
    WorkerLaunch {
        release: if pool.deployment.is_before([1, 0]) {
            "SGLang 0.5"
        } else {
            "SGLang 1.0"
        },
        command: vec![
            "python",
            "-m",
            "sglang.launch_server",
            "--model-path",
            MODEL,
        ],
        flags,
        host_flags: pool.on_each_host(|host, flags| {
            add!(flags => "--nnodes", pool.hosts(), "--node-rank", host);
            add!(flags => "--dist-init-addr", format!("{FIRST_HOST}:5000"));
        }),
        ..WorkerLaunch::default()
    }
}

fn degrees(pool: &Priced, flags: &mut Vec<Flag>) {
    let (worker, cuts) = (pool.worker(), &pool.holding.cuts);
    let Worker { tp, dp, pp, ep, .. } = *worker;
    let is_old = pool.deployment.is_before([1, 0]);
    add!(flags => "--tp-size", worker.stage());
    add!(flags if dp > 1 && !is_old => "--attn-dp-size", dp);
    add!(flags if dp > 1 && is_old => "--dp-size", dp, "--enable-dp-attention");
    add!(flags if ep > 1 => "--ep-size", ep);
    add!(flags if pp > 1 => "--pp-size", pp);
    let backend = if pool.device().maker() == Maker::Amd {
        "mori"
    } else {
        "deepep"
    };
    add!(flags if dp > 1 && ep == worker.stage() => "--moe-a2a-backend", backend);
    add!(flags if cuts.dense != worker.stage() => "--moe-dense-tp-size", 1);
    add!(flags if dp > 1 && cuts.lmhead == tp => "--enable-dp-lm-head");
    let redundant = pool
        .deployment
        .engine
        .redundant_experts(pool.model().architecture(), worker);
    add!(flags if redundant > 0 => "--ep-num-redundant-experts", redundant);
}

fn speculation(pool: &Priced, flags: &mut Vec<Flag>) {
    let Some(drafts) = pool.deployment.speculation else {
        return;
    };
    let algorithm = match drafts.method {
        Speculator::Mtp => "EAGLE",
        Speculator::Eagle3 => "EAGLE3",
        Speculator::Dflash => "DFLASH",
    };
    add!(flags => "--speculative-algorithm", algorithm);
    add!(flags if drafts.method != Speculator::Mtp => "--speculative-draft-model-path", DRAFT_MODEL);
    add!(flags if drafts.method != Speculator::Dflash
        => "--speculative-num-steps", drafts.draft_tokens, "--speculative-eagle-topk", 1);
    add!(flags => "--speculative-num-draft-tokens", drafts.draft_tokens + 1);
}
