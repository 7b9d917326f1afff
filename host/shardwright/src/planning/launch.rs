//! The flags that make Megatron and torchtitan run a layout.

use serde_json::{Value, json};
use shardwright_cost_model::{
    ContextExchange, Estimate, Framework, Layout, Offload, PipelineSchedule, Planner, Precision,
    Recompute, Space, Zero,
};

use super::report::{duration, estimate_json};

/// A flag with its values, one word each.
type Flag = Vec<String>;

macro_rules! flag {
    ($($word:expr),+) => { vec![$($word.to_string()),+] };
}

pub struct Launch {
    pub name: &'static str,
    /// The release whose flags these are.
    release: &'static str,
    planner: Planner,
    /// Why this framework cannot run the winner.
    obstacle: Option<String>,
    /// The winner, or else a substitute that this framework can run.
    estimate: Option<Estimate>,
    flags: Vec<Flag>,
}

/// The layout's estimate under this planner's framework, or what stands in its way.
fn try_layout(planner: &Planner, space: &Space, layout: &Layout) -> Result<Estimate, String> {
    let estimate = planner
        .check(layout)
        .and_then(|()| planner.estimate(layout))
        .map_err(|rejection| rejection.to_string())?;
    let fits = estimate.fits() && estimate.headroom_gib() >= space.headroom.gib();
    fits.then_some(estimate)
        .ok_or_else(|| "the first layout would need too much memory there".to_owned())
}

/// The winner under FSDP, which is all that torchtitan offers, or else the framework's own best.
fn substitute(planner: &Planner, space: &Space, winner: &Layout) -> Option<Estimate> {
    let mut sharded = *winner;
    sharded.zero = space.zero.unwrap_or(Zero::Weights);
    let twin = try_layout(planner, space, &sharded)
        .ok()
        .filter(|_| winner.pp > 1);
    twin.or_else(|| {
        let mut best = [Estimate::default()];
        (planner.search(space, &mut best).found == 1).then_some(best[0])
    })
}

pub fn for_each_framework(planner: &Planner, space: &Space, winner: &Estimate) -> Vec<Launch> {
    let launch = |name, release, framework, flags: fn(&Planner, &Estimate) -> Vec<Flag>| {
        let planner = planner.with_profile(&planner.profile().with_framework(framework));
        let (estimate, obstacle) = match try_layout(&planner, space, &winner.layout) {
            Ok(estimate) => (Some(estimate), None),
            Err(obstacle) => (substitute(&planner, space, &winner.layout), Some(obstacle)),
        };
        let flags = estimate
            .map(|estimate| flags(&planner, &estimate))
            .unwrap_or_default();
        Launch {
            name,
            release,
            planner,
            obstacle,
            estimate,
            flags,
        }
    };
    vec![
        launch(
            "megatron",
            "Megatron-LM (Core 0.21)",
            Framework::MegatronCore,
            megatron,
        ),
        launch(
            "torchtitan",
            "torchtitan 0.2",
            Framework::Torchtitan,
            torchtitan,
        ),
    ]
}

impl Launch {
    pub fn heading(&self) -> String {
        let release = self.release;
        match (&self.obstacle, &self.estimate) {
            (None, _) => format!("Flags for {release}:"),
            (Some(obstacle), None) => {
                format!("No flags for {release}: {obstacle}, and no other layout suits it.")
            }
            (Some(obstacle), Some(other)) => {
                let step = duration(other.time.total());
                format!(
                    "Flags for {release}. As {obstacle},\nthese are for {} ({step} there):",
                    other.layout
                )
            }
        }
    }

    /// The flags as continued lines for a POSIX shell.
    pub fn shell_lines(&self) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for flag in &self.flags {
            // Only a pipeline's layout needs quotes, and it holds none itself.
            let words = flag.iter().map(|word| {
                if word.contains(['|', '*']) {
                    format!("'{word}'")
                } else {
                    word.clone()
                }
            });
            let text = words.collect::<Vec<_>>().join(" ");
            match lines.last_mut() {
                Some(line) if line.len() + text.len() < 100 => *line += &format!(" {text}"),
                Some(line) => {
                    *line += " \\";
                    lines.push(text);
                }
                None => lines.push(text),
            }
        }
        lines
    }

    pub fn json(&self) -> Value {
        json!({
            "release": self.release,
            "obstacle": self.obstacle,
            "layout": self.estimate.map(|estimate| estimate_json(&self.planner, &estimate)),
            "arguments": self.flags.concat(),
        })
    }
}

/// Such as `Et*2|(t*3|)*6t*2L`: the embedding, each chunk's layers, and the loss.
fn megatron_stages(planner: &Planner, layout: &Layout) -> String {
    let sizes: Vec<usize> = planner
        .chunks(layout)
        .into_iter()
        .flatten()
        .map(|layers| layers.len())
        .collect();
    let layers = |count: usize| {
        if count == 0 {
            String::new()
        } else {
            format!("t*{count}")
        }
    };
    let [first, middle @ .., last] = &sizes[..] else {
        return String::new();
    };
    let runs = middle.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => format!("{}|", layers(run[0])),
        times => format!("({}|)*{times}", layers(run[0])),
    });
    format!(
        "E{}|{}{}L",
        layers(*first),
        runs.collect::<String>(),
        layers(*last)
    )
}

fn megatron(planner: &Planner, estimate: &Estimate) -> Vec<Flag> {
    let (layout, job, model) = (
        &estimate.layout,
        planner.job(),
        planner.model().architecture(),
    );
    let Layout {
        tp,
        cp,
        pp,
        vpp,
        ep,
        etp,
        zero,
        ..
    } = *layout;
    let mut flags = vec![
        flag!["--tensor-model-parallel-size", tp],
        flag!["--pipeline-model-parallel-size", pp],
    ];
    let mut add = |applies: bool, flag: Flag| flags.extend(applies.then_some(flag));
    let even = model.layers.is_multiple_of(pp * vpp);
    add(
        even && vpp > 1,
        flag!["--num-virtual-stages-per-pipeline-rank", vpp],
    );
    add(
        !even,
        flag![
            "--pipeline-model-parallel-layout",
            megatron_stages(planner, layout)
        ],
    );
    let splits_tokens = tp > 1 && layout.sequence_parallel;
    add(splits_tokens, flag!["--sequence-parallel"]);
    add(splits_tokens && job.overlap, flag!["--tp-comm-overlap"]);

    let ulysses = planner.ulysses_degree(layout).unwrap_or(1);
    let exchange = match layout.cp_exchange {
        ContextExchange::Ulysses => "a2a",
        ContextExchange::Hybrid => "a2a+p2p",
        _ => "p2p",
    };
    add(
        cp > 1,
        flag!["--context-parallel-size", cp, "--cp-comm-type", exchange],
    );
    add(
        1 < ulysses && ulysses < cp,
        flag![
            "--hierarchical-context-parallel-sizes",
            ulysses,
            cp / ulysses
        ],
    );

    let sparse = model.experts.is_some();
    let leaves_server = planner
        .cluster()
        .machine()
        .levels()
        .per_server()
        .is_some_and(|devices| ep * etp > devices);
    add(
        sparse,
        flag![
            "--expert-model-parallel-size",
            ep,
            "--expert-tensor-parallel-size",
            etp
        ],
    );
    add(
        ep > 1,
        flag![
            "--moe-token-dispatcher-type",
            if leaves_server { "flex" } else { "alltoall" }
        ],
    );
    add(sparse, flag!["--moe-grouped-gemm"]);

    let replicas = estimate.dp * cp;
    let copies = replicas / layout.shard_group.unwrap_or(replicas);
    let strategy = if zero == Zero::Weights {
        "optim_grads_params"
    } else {
        "optim_grads"
    };
    add(zero > Zero::Off, flag!["--use-distributed-optimizer"]);
    add(
        zero > Zero::Optimizer,
        flag![
            "--use-megatron-fsdp",
            "--data-parallel-sharding-strategy",
            strategy
        ],
    );
    add(
        zero > Zero::Optimizer,
        flag!["--ckpt-format", "fsdp_dtensor"],
    );
    add(
        copies > 1,
        flag!["--num-distributed-optimizer-instances", copies],
    );
    add(job.overlap && replicas > 1, flag!["--overlap-grad-reduce"]);
    add(
        job.overlap && replicas > 1 && zero > Zero::Off,
        flag!["--overlap-param-gather"],
    );

    let (selective, full) = (
        layout.recompute == Recompute::Selective,
        layout.recompute == Recompute::Full,
    );
    let mut modules = flag!["--recompute-modules", "core_attn"];
    modules.extend(model.latent.map(|_| "mla_up_proj".to_owned()));
    modules.extend(model.experts.map(|_| "moe_act".to_owned()));
    add(
        selective || full,
        flag!["--recompute-granularity", layout.recompute],
    );
    add(selective, modules);
    add(
        full,
        flag!["--recompute-method", "uniform", "--recompute-num-layers", 1],
    );
    add(
        layout.offload == Offload::Activations,
        flag!["--cpu-offloading-num-layers", model.layers - 1],
    );
    add(
        layout.offload == Offload::Optimizer,
        flag!["--optimizer-cpu-offload", "--use-precision-aware-optimizer"],
    );

    add(
        true,
        flag![
            "--micro-batch-size",
            layout.micro_batch,
            "--global-batch-size",
            job.global_batch
        ],
    );
    add(
        true,
        flag![
            "--seq-length",
            job.seq_len,
            if job.precision == Precision::Fp16 {
                "--fp16"
            } else {
                "--bf16"
            }
        ],
    );
    add(
        job.precision == Precision::Fp8,
        flag!["--fp8-format", "hybrid"],
    );
    add(
        !job.flash_attention,
        flag!["--attention-backend", "unfused"],
    );
    flags
}

fn torchtitan(planner: &Planner, estimate: &Estimate) -> Vec<Flag> {
    let (layout, job, model) = (
        &estimate.layout,
        planner.job(),
        planner.model().architecture(),
    );
    let Layout {
        tp,
        cp,
        pp,
        vpp,
        ep,
        etp,
        ..
    } = *layout;
    let mut flags = Vec::new();
    let mut parallelism = |applies: bool, key: &str, value: &dyn ToString| {
        flags.extend(applies.then(|| vec![format!("--parallelism.{key}"), value.to_string()]));
    };
    // torchtitan shards over its cp ranks too, without counting them in this degree.
    let shards = layout.shard_group.map_or(estimate.dp, |ranks| ranks / cp);
    parallelism(true, "data_parallel_shard_degree", &shards);
    parallelism(
        true,
        "data_parallel_replicate_degree",
        &(estimate.dp / shards),
    );
    parallelism(true, "tensor_parallel_degree", &tp);
    parallelism(true, "context_parallel_degree", &cp);
    parallelism(cp > 1, "context_parallel_rotate_method", &"alltoall");
    parallelism(model.experts.is_some(), "expert_parallel_degree", &ep);
    parallelism(
        model.experts.is_some(),
        "expert_tensor_parallel_degree",
        &if ep > 1 { etp } else { 1 },
    );
    parallelism(true, "pipeline_parallel_degree", &pp);
    let schedule = match layout.schedule {
        PipelineSchedule::GPipe => "GPipe",
        _ if vpp > 1 => "Interleaved1F1B",
        _ => "1F1B",
    };
    // It deals layers evenly, counting the two ends as so many layers.
    let spare = model.layers.next_multiple_of(pp * vpp) - model.layers;
    parallelism(pp > 1, "pipeline_parallel_schedule", &schedule);
    parallelism(
        pp > 1,
        "pipeline_parallel_microbatch_size",
        &layout.micro_batch,
    );
    parallelism(
        pp > 1,
        "pipeline_parallel_first_stage_less_layers",
        &u32::from(spare > 1),
    );
    parallelism(
        pp > 1,
        "pipeline_parallel_last_stage_less_layers",
        &u32::from(spare > 0),
    );
    parallelism(
        vpp > 2,
        "pipeline_parallel_layers_per_stage",
        &model.layers.div_ceil(pp * vpp),
    );

    // A pipeline takes all its micro-batches as one local batch; otherwise gradients accumulate
    // over local batches.
    let local_batch = layout.micro_batch * if pp > 1 { estimate.micro_batches } else { 1 };
    flags.push(flag![
        "--training.local_batch_size",
        local_batch,
        "--training.global_batch_size",
        job.global_batch
    ]);
    flags.push(flag!["--training.seq_len", job.seq_len, "--compile.enable"]);
    flags.push(flag!["--activation_checkpoint.mode", layout.recompute]);
    flags.extend(
        (layout.recompute == Recompute::Selective)
            .then(|| flag!["--activation_checkpoint.selective_ac_option", "op"]),
    );
    flags.extend(
        (job.precision == Precision::Fp8)
            .then(|| flag!["--model.converters", "quantize.linear.float8"]),
    );
    flags
}
