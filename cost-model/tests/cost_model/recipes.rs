//! The features of vendors' recipes, against figures worked out by hand.

use shardwright_cost_model::{
    Architecture, Constant, Dispatcher, Estimate, ExpertOverlap, Experts, Framework, GraphCapture,
    Job, Layout, LinearAttention, Lora, Model, Module, Offload, PipelineSchedule, Planner,
    Precision, Profile, QkNorm, Recompute, Saving, Space, SparseAttention, StageLayers, Zero,
};
use shardwright_topology::{Bytes, Preset};

use crate::models::{deepseek_v3, llama_70b};
use crate::{assert_near, changed, layout};

const TOKENS: f64 = 2048.0;
const HIDDEN: f64 = 1024.0;
const WIDTH: f64 = 4096.0;

fn small() -> Architecture {
    Architecture::dense(8, 1024, 16, 4096, 1024)
}

fn planner(model: Architecture, cluster: &str, job: Job, profile: Profile) -> Planner {
    let cluster = Preset::named(cluster).unwrap().cluster();
    Planner::new(&Model::new(model).unwrap(), &cluster, &job, &profile).unwrap()
}

/// Under textbook constants, with exactly the textbook's activations.
fn by_hand(framework: Framework, model: Architecture, job: Job, layout: Layout) -> Estimate {
    let profile = Profile::textbook()
        .with(Constant::ActivationFactor, 1.0)
        .unwrap();
    let planner = planner(model, "h100-sxm", job, profile.with_framework(framework));
    planner.estimate(&layout).unwrap()
}

fn on_one(change_job: impl FnOnce(&mut Job), change: impl FnOnce(&mut Layout)) -> Estimate {
    by_hand(
        Framework::MindSpeed,
        small(),
        changed(Job::bf16(1, 2048, 4), change_job),
        layout(change),
    )
}

#[test]
fn modules_and_layers_free_what_they_hold() {
    let plain = on_one(|_| {}, |_| {});
    let freed =
        |estimate: Estimate| (plain.memory.activations.0 - estimate.memory.activations.0) as f64;
    let with = |module| {
        on_one(
            |_| {},
            |l| l.recompute = l.recompute.with_modules([module].into_iter().collect()),
        )
    };
    // One layer of the eight is whole while the backward pass is in it.
    assert_eq!(freed(with(Module::Norm)), 7.0 * 4.0 * TOKENS * HIDDEN);
    assert_eq!(freed(with(Module::Activation)), 7.0 * 2.0 * TOKENS * WIDTH);
    assert_eq!(freed(with(Module::Mlp)), 7.0 * 6.0 * TOKENS * WIDTH);
    let in_megatron = by_hand(
        Framework::MegatronCore,
        small(),
        Job::bf16(1, 2048, 4),
        with(Module::Activation).layout,
    );
    assert_eq!(freed(in_megatron), 0.0);

    let [three, all] =
        [3, 8].map(|layers| on_one(|_| {}, |l| l.recompute = l.recompute.with_layers(layers)));
    let full = on_one(|_| {}, |l| l.recompute = Recompute::Full);
    assert_eq!((all.memory, all.time), (full.memory, full.time));
    assert_near(
        three.time.recompute.0,
        full.time.recompute.0 * 3.0 / 8.0,
        1e-12,
    );
    assert_near(freed(three), freed(full) * 2.0 / 7.0, 1e-9);
}

#[test]
fn lean_states_take_the_bytes_that_they_should() {
    let parameters = Model::new(small()).unwrap().parameters().0;
    let bytes = |estimate: Estimate| {
        [
            estimate.memory.weights,
            estimate.memory.gradients,
            estimate.memory.optimizer,
        ]
        .map(|size| size.0 / parameters)
    };
    assert_eq!(bytes(on_one(|_| {}, |_| {})), [2, 4, 12]);
    assert_eq!(
        bytes(on_one(|job| job.bf16_moments = true, |_| {})),
        [2, 4, 8]
    );
    assert_eq!(
        bytes(on_one(|_| {}, |l| l.reuse_fp32_param = true)),
        [2, 4, 10]
    );
    assert_eq!(
        bytes(on_one(|job| job.gradient_bytes = Some(2), |_| {})),
        [2, 2, 16]
    );
    let swapped = on_one(|_| {}, |l| l.offload = Offload::Optimizer);
    assert_eq!(swapped.memory.optimizer.0, 12 * parameters / 16);
    assert_near(
        swapped.time.offload.0,
        24.0 * parameters as f64 / Bytes::from_gib(40).0 as f64,
        1e-9,
    );
    let narrow = on_one(
        |job| (job.precision, job.fp8_weights) = (Precision::Fp8, true),
        |_| {},
    );
    assert_eq!(narrow.memory.weights.0, parameters + 2 * 1024 * 1024 + 1024);
}

#[test]
fn fsdp_with_f32_shards_holds_sixteen_bytes_a_parameter() {
    let qwen = changed(
        Architecture::dense(64, 5120, 64, 25_600, 151_936),
        |model| (model.kv_heads, model.head_dim, model.qk_norm) = (8, 128, QkNorm::Shared),
    );
    let planner = planner(
        qwen,
        "h200",
        Job::bf16(8, 4096, 8),
        Profile::of(Framework::Torchtitan),
    );
    let memory = planner
        .estimate(&layout(|l| l.zero = Zero::Weights))
        .unwrap()
        .memory;
    assert_near(
        memory.weights.gib() + memory.gradients.gib() + memory.optimizer.gib(),
        61.0,
        1e-3,
    );
}

#[test]
fn a_chunked_loss_lets_a_reported_torchtitan_run_fit() {
    // Qwen3-30B-A3B on eight B200, whose user measured a peak of 141.79 GiB.
    let qwen = changed(Architecture::dense(48, 2048, 32, 6144, 151_936), |model| {
        model.kv_heads = 4;
        model.head_dim = 128;
        model.experts = Some(Experts::routed(128, 8, 768));
    });
    let planner = planner(
        qwen,
        "b200",
        Job::bf16(8, 8192, 64),
        Profile::of(Framework::Torchtitan),
    );
    let reported =
        layout(|l| (l.zero, l.micro_batch, l.recompute) = (Zero::Weights, 8, Recompute::Selective));
    let [usual, chunked, whole] = [None, Some(8), Some(1)].map(|chunks| {
        planner
            .estimate(&changed(reported, |l| l.loss_chunks = chunks))
            .unwrap()
    });
    assert!(chunked.fits() && !whole.fits() && usual.memory == chunked.memory);
    assert_near(
        chunked.memory.logits.gib(),
        whole.memory.logits.gib() / 8.0,
        1e-9,
    );
    assert_near(chunked.memory.total().gib(), 141.79, 0.12);
}

#[test]
fn lora_trains_only_its_adapters() {
    let (full, tuned) = (
        on_one(|_| {}, |_| {}),
        on_one(|job| job.lora = Some(Lora::of_rank(8)), |_| {}),
    );
    let sides = (HIDDEN + 3.0 * HIDDEN) + 2.0 * HIDDEN + (HIDDEN + 2.0 * WIDTH) + (WIDTH + HIDDEN);
    let adapters = (8.0 * 8.0 * sides) as u64;
    assert_eq!(tuned.memory.weights.0, full.memory.weights.0 + 2 * adapters);
    assert_eq!(
        [tuned.memory.gradients.0, tuned.memory.optimizer.0],
        [4 * adapters, 12 * adapters]
    );
    assert!((0.66..1.0).contains(&(tuned.time.matmul.0 / full.time.matmul.0)));
}

#[test]
fn prediction_layers_land_on_the_stage_with_the_loss() {
    let weights = |mtp_layers, layout: Layout, stage| {
        let job = changed(Job::bf16(2, 2048, 8), |job| job.mtp_layers = mtp_layers);
        let planner = planner(small(), "h100-sxm", job, Profile::textbook());
        planner
            .stage_memory(&layout, stage)
            .unwrap()
            .unwrap()
            .weights
            .0 as f64
            / 2.0
    };
    let added = |layout| [0, 1].map(|stage| weights(1, layout, stage) - weights(0, layout, stage));
    let layer = 4.0 * HIDDEN * HIDDEN + 3.0 * HIDDEN * WIDTH + 2.0 * HIDDEN;
    let (own, embedding) = (layer + 2.0 * HIDDEN * HIDDEN, 1024.0 * HIDDEN);
    assert_eq!(added(layout(|l| l.pp = 2)), [0.0, own + embedding]);
    assert_eq!(
        added(layout(
            |l| (l.pp, l.vpp, l.schedule) = (2, 2, PipelineSchedule::DualPipeV)
        )),
        [own, 0.0]
    );
}

#[test]
fn dualpipe_folds_its_chunks_back_to_the_first_stage() {
    let planner = planner(
        small(),
        "h100-sxm",
        Job::bf16(4, 2048, 16),
        Profile::textbook(),
    );
    let interleaved = layout(|l| (l.pp, l.vpp) = (4, 2));
    let folded = changed(interleaved, |l| l.schedule = PipelineSchedule::DualPipeV);
    let stages = planner.stages(&folded).unwrap();
    assert!(
        (0..8)
            .map(|layer| stages.stage_of(layer))
            .eq([0, 1, 2, 3, 3, 2, 1, 0])
    );
    assert_eq!(stages.last_stage(), 0);
    // Every stage keeps 2 × pp + 1 chunks, here of one layer each.
    let layer = planner
        .estimate(&layout(|l| l.pp = 1))
        .unwrap()
        .memory
        .activations
        .0 as f64
        / 8.0;
    for stage in 0..4 {
        assert_near(
            planner
                .stage_memory(&folded, stage)
                .unwrap()
                .unwrap()
                .activations
                .0 as f64,
            9.0 * layer,
            1e-6,
        );
    }
    let bubble = |layout| planner.estimate(&layout).unwrap().time.bubble;
    assert!(bubble(folded) < bubble(interleaved));
    let refusal = planner
        .estimate(&changed(folded, |l| l.vpp = 1))
        .unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "DualPipeV has two chunks on each stage, but vpp is 1"
    );
    #[cfg(feature = "alloc")]
    assert_eq!(planner.timeline(&folded, 16).unwrap().len(), 2 * 8 * 16);
}

#[test]
fn chosen_stage_sizes_are_priced() {
    let sized = |sizes: [u32; 2]| {
        let layout = layout(|l| (l.pp, l.stage_layers) = (2, StageLayers::new(sizes).ok()));
        planner(
            small(),
            "h100-sxm",
            Job::bf16(2, 2048, 16),
            Profile::textbook(),
        )
        .estimate(&layout)
    };
    let (even, lopsided) = (sized([4, 4]).unwrap(), sized([6, 2]).unwrap());
    assert_near(
        lopsided.time.attention.0,
        1.5 * even.time.attention.0,
        1e-12,
    );
    assert_near(
        lopsided.memory.activations.gib(),
        1.5 * even.memory.activations.gib(),
        1e-6,
    );
    assert_eq!(
        sized([6, 3]).unwrap_err().to_string(),
        "the stage layers add up to 9, but the model has 8 layers"
    );
    assert!(StageLayers::new([256]).is_err() && StageLayers::new([1; 257]).is_err());
}

#[test]
fn overlaps_dispatchers_and_graphs_move_their_own_part_of_the_step() {
    let time = |change_job: fn(&mut Job), change: fn(&mut Layout)| {
        let base = layout(|l| {
            l.tp = 2;
            l.pp = 8;
            l.vpp = 2;
            l.ep = 32;
            l.etp = Some(1);
            l.expert_dispatcher = Some(Dispatcher::AllToAll);
        });
        let job = changed(Job::bf16(512, 4096, 1024), change_job);
        by_hand(
            Framework::MegatronCore,
            deepseek_v3(),
            job,
            changed(base, change),
        )
        .time
    };
    let plain = time(|_| {}, |_| {});
    let within = time(|_| {}, |l| l.expert_overlap = ExpertOverlap::WithinLayer);
    let across = time(
        |_| {},
        |l| l.expert_overlap = ExpertOverlap::AcrossMicroBatches,
    );
    assert!(across.ep < within.ep && within.ep < plain.ep);
    // Eight experts on four servers: a token crosses the network 2.7 times in place of 6.
    assert!(
        time(|_| {}, |l| l.expert_dispatcher = Some(Dispatcher::Fused))
            .ep
            .0
            < 0.5 * plain.ep.0
    );
    assert!(time(|_| {}, |l| l.tp_overlap = true).tp.0 < 0.5 * plain.tp.0);
    let [layer, step] = [
        time(|_| {}, |l| l.graph_capture = GraphCapture::Layer),
        time(|_| {}, |l| l.graph_capture = GraphCapture::Step),
    ];
    assert!(step.launch.0 == 0.0 && layer.launch < plain.launch);
    let real = time(|job| job.forced_balance = Some(false), |_| {});
    assert!(real.matmul > plain.matmul && real.ep > plain.ep);
    assert!(time(|job| job.expert_capacity = Some(0.5), |_| {}).ep.0 < 0.55 * plain.ep.0);
}

#[test]
fn packing_and_newer_kinds_of_attention_shorten_long_sequences() {
    let attention = |model, seq_len, document_len: Option<u32>| {
        let job = changed(Job::bf16(1, seq_len, 1), |job| {
            job.packed = true;
            job.document_len = document_len;
        });
        by_hand(Framework::Generic, model, job, Layout::default())
            .time
            .attention
            .0
    };
    let whole = attention(small(), 1 << 17, None);
    assert_near(
        attention(small(), 1 << 17, Some(1 << 14)),
        whole / 8.0,
        0.01,
    );
    let linear = changed(small(), |model| {
        model.linear_attention = Some(changed(LinearAttention::default(), |linear| {
            (
                linear.layers,
                linear.key_heads,
                linear.key_dim,
                linear.value_heads,
                linear.value_dim,
            ) = (8, 8, 64, 8, 64)
        }))
    });
    assert_near(
        attention(linear, 1 << 17, None),
        2.0 * attention(linear, 1 << 16, None),
        1e-9,
    );
    let sparse = changed(small(), |model| {
        model.sparse_attention = Some(changed(SparseAttention::default(), |sparse| {
            sparse.top_k = 2048;
            sparse.indexers = 8;
            sparse.heads = 4;
            sparse.head_dim = 64;
        }))
    });
    assert!((0.03..0.15).contains(&(attention(sparse, 1 << 17, None) / whole)));
}

#[test]
fn tuning_recomputes_just_enough_and_says_so() {
    let planner = planner(
        llama_70b(),
        "h100-sxm",
        Job::bf16(64, 8192, 128),
        Profile::of(Framework::MegatronCore),
    );
    let space = changed(Space::tuned(), |s| {
        s.tp = Some(4);
        s.pp = Some(4);
        s.vpp = Some(1);
        s.cp = Some(1);
        s.micro_batch = Some(2);
        s.margin = false;
    });
    let best = planner.best(&space).unwrap();
    let layers = best.layout.recompute.layers().unwrap();
    let one_fewer = changed(best.layout, |l| {
        l.recompute = l.recompute.with_layers(layers - 1)
    });
    assert!(best.fits() && !planner.estimate(&one_fewer).unwrap().fits());
    let savings = |layout| {
        planner
            .savings(layout, Bytes(0))
            .map(|(saving, _)| saving)
            .collect::<Vec<_>>()
    };
    assert!(savings(&best.layout).contains(&Saving::RecomputeLayers));
    assert_eq!(savings(&one_fewer), []);
}

#[test]
fn tuning_leaves_the_last_chunk_room_for_the_loss_as_huawei_does() {
    let job = changed(Job::bf16(512, 4096, 3840), |job| job.mtp_layers = 1);
    let planner = planner(
        deepseek_v3(),
        "ascend-a3",
        job,
        Profile::of(Framework::MindSpeed),
    );
    let space = changed(Space::tuned(), |s| {
        s.pp = Some(8);
        s.schedule = Some(PipelineSchedule::DualPipeV);
        s.offload = Some(Offload::Optimizer);
    });
    let best = planner.best(&space).unwrap().layout;
    assert_eq!(
        best.stage_layers.unwrap().to_string(),
        "4,".repeat(15) + "1"
    );
    assert_eq!(best.expert_overlap, ExpertOverlap::AcrossMicroBatches);
}

#[test]
fn mindspeed_refuses_what_its_own_checks_do() {
    let base = layout(|l| {
        l.tp = 2;
        l.pp = 4;
        l.vpp = 2;
        l.ep = 16;
        l.etp = Some(1);
        l.zero = Zero::Optimizer;
    });
    type Change = fn(&mut Layout);
    let cases: [(Change, &str); 9] = [
        (|_| {}, ""),
        (
            |l| l.expert_dispatcher = Some(Dispatcher::Fused),
            "a fused dispatcher",
        ),
        (
            |l| (l.offload, l.reuse_fp32_param) = (Offload::Optimizer, true),
            "also reuses the weights",
        ),
        (
            |l| (l.schedule, l.cp) = (PipelineSchedule::DualPipeV, 2),
            "DualPipeV with context parallelism",
        ),
        (
            |l| (l.schedule, l.micro_batch) = (PipelineSchedule::DualPipeV, 4),
            "fewer than 2 × pp - 1",
        ),
        (
            |l| l.expert_overlap = ExpertOverlap::AcrossMicroBatches,
            "a short chunk before the last",
        ),
        (
            |l| (l.tp, l.recompute) = (1, Recompute::Selective),
            "up-projections without sequence parallelism",
        ),
        (
            |l| (l.pp, l.vpp, l.ep) = (16, 1, 8),
            "no more layers than the leading dense ones",
        ),
        (|l| l.graph_capture = GraphCapture::Layer, "captured graphs"),
    ];
    let planner = planner(
        deepseek_v3(),
        "ascend-a3",
        Job::bf16(256, 4096, 512),
        Profile::of(Framework::MindSpeed),
    );
    for (change, reason) in cases {
        let said = planner
            .check(&changed(base, change))
            .err()
            .map(|why| why.to_string())
            .unwrap_or_default();
        assert!(
            said.contains(reason) && said.is_empty() == reason.is_empty(),
            "{said:?} for {reason:?}"
        );
    }
}

#[test]
fn a_job_of_several_racks_keeps_its_experts_inside_one() {
    let exchange = |devices| {
        let planner = planner(
            deepseek_v3(),
            "gb200",
            Job::bf16(devices, 4096, devices),
            Profile::textbook(),
        );
        planner.estimate(&layout(|l| l.ep = 64)).unwrap().time.ep
    };
    assert_eq!(exchange(256), exchange(64));
}
