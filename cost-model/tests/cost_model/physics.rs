//! Estimates against figures worked out another way.

use shardwright_cost_model::volume::{Layer, LayerSpec};
use shardwright_cost_model::{
    Architecture, Constant, ContextExchange, Experts, Framework, Job, JobError, Layout, Model,
    Offload, PipelineSchedule, Planner, Precision, Profile, Recompute, Window, Zero,
};
use shardwright_topology::{Bandwidth, Cluster, Levels, Link, Machine, Preset, Seconds, Wiring};

use crate::models::{deepseek_v3, llama_70b, on_h100};
use crate::{assert_near, changed, layout};

/// Servers of 8 at 100 GB/s on a network of 10 GB/s a device, with no latency, loss or overlap.
fn ideal(model: Architecture, mut job: Job, wiring: Wiring) -> Planner {
    let link = |gb| Link::new(Bandwidth::from_gb_per_s(gb).unwrap(), Seconds(0.0)).unwrap();
    let machine = Machine::new(
        Levels::new(&[Some(8), None]).unwrap(),
        &[link(100.0).with_wiring(wiring), link(10.0)],
    )
    .unwrap();
    let cluster = Cluster::new(
        machine,
        *Preset::named("h100-sxm").unwrap().cluster().device(),
    );
    let profile = Profile::textbook()
        .with(Constant::NetworkBandwidth, 1.0)
        .unwrap();
    job.overlap = false;
    Planner::new(
        &Model::new(model).unwrap(),
        &cluster,
        &job,
        &profile.with(Constant::ActivationFactor, 1.0).unwrap(),
    )
    .unwrap()
}

fn small() -> Architecture {
    Architecture::dense(8, 1024, 16, 4096, 1024)
}

#[test]
fn layer_traffic_takes_the_time_of_the_wire_formulas() {
    let time = |model, layout: Layout, devices, wiring| {
        let batch = devices / layout.tp / layout.cp;
        ideal(model, Job::bf16(devices, 2048, batch), wiring)
            .estimate(&layout)
            .unwrap()
            .time
    };
    let wire = |change: fn(&mut LayerSpec)| {
        Layer::new(changed(LayerSpec::dense(1024, 4096, 16, 2048), change))
            .unwrap()
            .wire()
    };
    let tp = layout(|l| (l.tp, l.sequence_parallel) = (4, false));
    // The embedding and the head add half a layer's collectives.
    let switched = 8.5 * wire(|s| s.tp = 4).tp.0 / 100e9;
    assert_near(time(small(), tp, 4, Wiring::Switched).tp.0, switched, 1e-9);
    assert_near(
        time(small(), tp, 4, Wiring::FullMesh).tp.0,
        switched * 7.0 / 3.0,
        1e-9,
    );

    assert_near(
        time(small(), layout(|l| l.cp = 4), 4, Wiring::Switched)
            .cp
            .0,
        8.0 * wire(|s| s.cp = 4).cp_ring.0 / 100e9,
        1e-9,
    );
    assert_near(
        time(small(), layout(|l| l.cp = 16), 16, Wiring::Switched)
            .cp
            .0,
        8.0 * wire(|s| s.cp = 16).cp_ring.0 / 10e9,
        1e-9,
    );
    let ulysses = layout(|l| (l.cp, l.cp_exchange) = (4, ContextExchange::Ulysses));
    assert_near(
        time(small(), ulysses, 4, Wiring::Switched).cp.0,
        8.0 * wire(|s| s.cp = 4).cp_ulysses.0 / 100e9,
        1e-9,
    );
    let sparse = changed(small(), |model| {
        model.experts = Some(Experts::routed(8, 2, 512))
    });
    let ep = wire(|s| (s.experts, s.top_k, s.ep) = (8, 2, 8)).ep.0;
    assert_near(
        time(sparse, layout(|l| l.ep = 8), 8, Wiring::Switched).ep.0,
        8.0 * ep / 100e9,
        1e-9,
    );
}

#[test]
fn a_group_pools_the_network_of_its_members_in_a_server() {
    // Seconds for each byte of a rank's gradients and weights, which ZeRO-1 sends once each.
    let per_byte = |tp: u32, devices: u32, shard_group| {
        let layout = layout(|l| (l.tp, l.zero, l.shard_group) = (tp, Zero::Optimizer, shard_group));
        let estimate = ideal(small(), Job::bf16(devices, 2048, devices), Wiring::Switched)
            .estimate(&layout)
            .unwrap();
        estimate.time.dp.0 / (estimate.memory.gradients.0 + estimate.memory.weights.0) as f64
    };
    assert_near(per_byte(1, 8, None), 7.0 / 8.0 / 100e9, 1e-9);
    assert_near(per_byte(1, 32, None), 31.0 / 32.0 / 80e9, 1e-9);
    assert_near(per_byte(8, 32, None), 3.0 / 4.0 / 10e9, 1e-9);
    assert_near(per_byte(1, 10, None), 9.0 / 10.0 / 20e9, 1e-9);
    assert_near(
        per_byte(1, 32, Some(8)),
        7.0 / 8.0 / 100e9 + 2.0 * 0.75 * (4.0 / 6.0) / 80e9,
        1e-9,
    );
}

#[test]
fn activations_follow_korthikanti_and_the_pipelines_depth() {
    let gpt = changed(small(), |model| model.gated = false);
    let stored = |flash, layout: Layout| {
        let job = changed(Job::bf16(layout.tp * layout.pp, 2048, 16), |job| {
            job.flash_attention = flash
        });
        ideal(gpt, job, Wiring::Switched)
            .estimate(&layout)
            .unwrap()
            .memory
            .activations
            .0 as f64
    };
    // Their 34 + 5as/h bytes for each element of the stream, less the two dropout masks.
    let (stream, layer) = (2048.0 * 1024.0, 2048.0 * 1024.0 * (32.0 + 5.0 * 16.0 * 2.0));
    assert_eq!(stored(false, Layout::default()), 8.0 * layer);
    assert_eq!(stored(false, layout(|l| l.tp = 4)), 8.0 * layer / 4.0);
    assert_eq!(stored(false, layout(|l| l.pp = 4)), 8.0 * layer);
    assert_eq!(
        stored(false, layout(|l| (l.pp, l.vpp) = (4, 2))),
        8.0 * layer * (1.0 + 3.0 / 8.0)
    );
    assert_eq!(
        stored(
            false,
            layout(|l| (l.pp, l.schedule) = (4, PipelineSchedule::GPipe))
        ),
        16.0 * 2.0 * layer
    );
    assert_eq!(
        stored(false, layout(|l| l.recompute = Recompute::Selective)),
        7.0 * 32.0 * stream + layer
    );
    assert_eq!(
        stored(false, layout(|l| l.recompute = Recompute::Full)),
        7.0 * 2.0 * stream + layer
    );
    assert_near(stored(true, Layout::default()), 8.0 * 32.0 * stream, 0.01);
}

#[cfg(feature = "alloc")]
#[test]
fn the_closed_form_agrees_with_playing_the_pipeline_out() {
    let job = changed(Job::bf16(64, 4096, 32), |job| job.overlap = false);
    let pipeline = |pp, vpp| layout(|l| (l.tp, l.pp, l.vpp) = (8, pp, vpp));
    let gpipe = changed(pipeline(8, 1), |l| l.schedule = PipelineSchedule::GPipe);
    let even = [
        pipeline(8, 1),
        pipeline(8, 2),
        pipeline(8, 5),
        pipeline(4, 4),
        pipeline(2, 1),
        gpipe,
    ];
    let uneven = [
        pipeline(8, 1),
        pipeline(8, 2),
        pipeline(8, 4),
        pipeline(4, 8),
    ];
    for (model, layouts, tolerance) in [
        (llama_70b(), &even[..], 0.02),
        (deepseek_v3(), &uneven, 0.05),
    ] {
        let planner = on_h100(model, job);
        for layout in layouts {
            let (estimate, passes) = (
                planner.estimate(layout).unwrap(),
                planner.timeline(layout, u32::MAX).unwrap(),
            );
            assert_eq!(
                passes.len() as u32,
                2 * layout.pp * layout.vpp * estimate.micro_batches
            );
            let end = passes.iter().map(|pass| pass.end.0).fold(0.0, f64::max);
            assert_near(
                estimate.time.total().0 - estimate.time.dp.0 - estimate.time.optimizer.0,
                end,
                tolerance,
            );
        }
    }
}

#[test]
fn published_runs_are_met() {
    // Meta, The Llama 3 Herd of Models, table 4: 430 TFLOP/s a device, or 12.5 s a step.
    let llama = changed(
        Architecture::dense(126, 16_384, 128, 53_248, 128_256),
        |model| model.kv_heads = 8,
    );
    let estimate = on_h100(llama, Job::bf16(8192, 8192, 2048)).estimate(&layout(|l| {
        l.tp = 8;
        l.pp = 16;
        l.vpp = 4;
        l.zero = Zero::Optimizer;
    }));
    assert_near(estimate.unwrap().time.total().0, 12.5, 0.12);

    // Moore Threads, SimuMax v1.2: twelve layers of Llama 3 70B on eight B200 under Megatron-Core.
    let model = Model::new(changed(llama_70b(), |model| model.layers = 12)).unwrap();
    let job = changed(Job::bf16(8, 4096, 32), |job| job.overlap = false);
    let planner = Planner::new(
        &model,
        &Preset::named("b200").unwrap().cluster(),
        &job,
        &Profile::of(Framework::MegatronCore),
    );
    let estimate = planner
        .unwrap()
        .estimate(&layout(|l| (l.tp, l.zero) = (2, Zero::Optimizer)))
        .unwrap();
    assert_near(estimate.time.total().0, 1.387, 0.08);
    assert_near(estimate.memory.total().gib(), 60.68, 0.03);
}

#[test]
fn each_setting_moves_the_part_that_it_should() {
    let (job, base) = (
        Job::bf16(512, 8192, 512),
        layout(|l| (l.pp, l.ep, l.zero) = (8, 32, Zero::Optimizer)),
    );
    let estimate = |model, job, layout| on_h100(model, job).estimate(&layout).unwrap();
    let plain = estimate(deepseek_v3(), job, base);
    assert!(
        estimate(
            deepseek_v3(),
            changed(job, |job| job.precision = Precision::Fp8),
            base
        )
        .time
        .matmul
        .0 < 0.7 * plain.time.matmul.0
    );
    let skewed = estimate(
        deepseek_v3(),
        changed(job, |job| job.expert_skew = 2.0),
        base,
    );
    assert!(
        skewed.time.ep.0 > 1.9 * plain.time.ep.0
            && skewed.memory.activations > plain.memory.activations
    );
    let windowed = changed(deepseek_v3(), |model| {
        model.window = Some(Window {
            tokens: 4096,
            layers: 61,
        })
    });
    assert_near(
        estimate(windowed, job, base).time.attention.0,
        0.75 * plain.time.attention.0,
        0.01,
    );

    let [activations, optimizer] = [Offload::Activations, Offload::Optimizer]
        .map(|what| estimate(deepseek_v3(), job, changed(base, |l| l.offload = what)));
    assert!(
        activations.memory.activations.0 < plain.memory.activations.0 / 10
            && activations.time.offload.0 > 0.0
    );
    assert!(optimizer.memory.optimizer.0 == 0 && optimizer.time.optimizer > plain.time.optimizer);
}

#[test]
fn model_flops_are_six_for_each_active_weight_and_token() {
    let planner = on_h100(deepseek_v3(), Job::bf16(1, 1, 1000));
    let multiplied = planner.model().active_parameters().0 - 129_280 * 7168;
    assert_eq!(planner.model().parameters().0, 671_026_404_352);
    assert_near(planner.model_flops().0, 6e3 * multiplied as f64, 1e-3);
}

#[test]
fn bad_jobs_and_models_are_refused() {
    let (model, a100) = (
        Model::new(small()).unwrap(),
        Preset::named("a100-80g")
            .unwrap()
            .cluster()
            .or_devices(8)
            .unwrap(),
    );
    let refusal = |job| Planner::new(&model, &a100, &job, &Profile::default()).unwrap_err();
    let good = Job::bf16(8, 128, 8);
    assert!(matches!(
        refusal(Job::bf16(8, 0, 8)),
        JobError::OutOfRange {
            what: "the sequence length",
            ..
        }
    ));
    assert!(matches!(
        refusal(Job::bf16(9, 128, 9)),
        JobError::TooFewDevices {
            needed: 9,
            present: 8,
            ..
        }
    ));
    assert_eq!(
        refusal(changed(good, |job| job.precision = Precision::Fp8)),
        JobError::NoFp8
    );
    assert!(matches!(
        refusal(changed(good, |job| job.expert_skew = f64::NAN)),
        JobError::Skew { .. }
    ));

    let why = |change: fn(&mut Architecture)| {
        Model::new(changed(small(), change))
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        why(|model| model.kv_heads = 3),
        "3 KV heads do not divide 16 attention heads"
    );
    assert!(why(|model| model.layers = 0).contains("layers is 0"));
    assert!(
        why(|model| model.experts = Some(Experts::routed(4, 5, 64)))
            .contains("experts a token is 5")
    );
}
