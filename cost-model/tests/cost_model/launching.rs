//! The flags and the environment that each trainer gets.

use shardwright_cost_model::{
    Architecture, Caveat, ExpertOverlap, Experts, Framework, Job, Launch, Layout, Lora, Model,
    Obstacle, Offload, PipelineSchedule, Planner, Precision, Profile, Recompute, Space,
    StageLayers, Trainer, Zero,
};
use shardwright_topology::Preset;

use crate::models::{deepseek_v3, llama_70b, on_h100};
use crate::{changed, layout};

fn launch(
    trainer: Trainer,
    model: Architecture,
    cluster: &str,
    job: Job,
    layout: Layout,
) -> Launch {
    let (model, cluster) = (
        Model::new(model).unwrap(),
        Preset::named(cluster).unwrap().cluster(),
    );
    let planner = Planner::new(&model, &cluster, &job, &Profile::of(trainer.framework())).unwrap();
    planner.launch(trainer, &layout, &Space::tuned())
}

#[track_caller]
fn assert_has(launch: &Launch, present: &[&str], absent: &[&str]) {
    assert_eq!(launch.obstacle, None);
    let text = launch.arguments().join(" ") + " ";
    for flag in present {
        assert!(
            text.contains(&format!("{flag} ")),
            "{flag} is not in {text}"
        );
    }
    for flag in absent {
        assert!(!text.contains(flag), "{flag} is in {text}");
    }
}

fn small_mixture() -> Architecture {
    changed(Architecture::dense(4, 1024, 8, 2048, 1000), |model| {
        model.experts = Some(Experts::routed(8, 2, 512))
    })
}

#[test]
fn huaweis_deepseek_recipe_gets_huaweis_flags() {
    let recipe = layout(|l| {
        l.tp = 2;
        l.pp = 8;
        l.vpp = 2;
        l.ep = 32;
        l.zero = Zero::Optimizer;
        l.etp = Some(1);
        l.schedule = PipelineSchedule::DualPipeV;
        l.recompute = Recompute::Full;
        l.offload = Offload::Optimizer;
        l.stage_layers = StageLayers::new([4; 15].into_iter().chain([1])).ok();
        l.expert_overlap = ExpertOverlap::AcrossMicroBatches;
    });
    let job = changed(Job::bf16(512, 4096, 3840), |job| job.mtp_layers = 1);
    let launch = launch(Trainer::MindSpeed, deepseek_v3(), "ascend-a3", job, recipe);
    let present = [
        "--num-layers 64 --noop-layers 61,62,63",
        "--schedules-method dualpipev",
        "--moe-fb-overlap",
        "--swap-optimizer",
        "--mtp-num-layers 1",
        "--recompute-method uniform --recompute-num-layers 1",
    ];
    assert_has(
        &launch,
        &present,
        &["--overlap-grad-reduce", "virtual", "flex"],
    );
    assert_eq!(
        launch.shell_exports(),
        ["export CUDA_DEVICE_MAX_CONNECTIONS=1"]
    );
}

#[test]
fn mindspeed_lists_plain_stages_and_counts_recomputed_layers_by_stage() {
    let flags = |change: fn(&mut Layout)| {
        let layout = changed(
            layout(|l| (l.tp, l.pp, l.zero) = (8, 4, Zero::Optimizer)),
            change,
        );
        launch(
            Trainer::MindSpeed,
            llama_70b(),
            "ascend-a2",
            Job::bf16(64, 4096, 64),
            layout,
        )
    };
    assert_has(
        &flags(|l| l.stage_layers = StageLayers::new([17, 20, 22, 21]).ok()),
        &["--num-layer-list 17,20,22,21"],
        &["noop"],
    );
    let present = [
        "--num-layers-per-virtual-pipeline-stage 5",
        "block --recompute-num-layers 3",
        "--enable-recompute-layers-per-pp-rank",
    ];
    assert_has(
        &flags(|l| (l.vpp, l.recompute) = (4, l.recompute.with_layers(3))),
        &present,
        &["noop"],
    );
}

#[test]
fn megatrons_flags_and_environment_suit_the_device() {
    let selective = layout(|l| (l.tp, l.ep, l.recompute) = (2, 4, Recompute::Selective));
    let on = |cluster, precision, layout| {
        let job = changed(Job::bf16(8, 1024, 8), |job| job.precision = precision);
        launch(Trainer::Megatron, small_mixture(), cluster, job, layout)
    };
    let hopper = on("h100-sxm", Precision::Fp8, selective);
    assert_has(
        &hopper,
        &["moe_act", "--fp8-recipe tensorwise", "--moe-grouped-gemm"],
        &[],
    );
    assert_has(
        &on("v100", Precision::Fp16, selective),
        &["core_attn", "--no-moe-grouped-gemm"],
        &["moe_act", "--moe-grouped-gemm"],
    );
    assert_eq!(hopper.environment, [("CUDA_DEVICE_MAX_CONNECTIONS", "1")]);
    let sharded = changed(selective, |l| l.zero = Zero::Weights);
    for launch in [
        on("b200", Precision::Bf16, selective),
        on("h100-sxm", Precision::Bf16, sharded),
    ] {
        assert!(launch.obstacle.is_none() && launch.environment.is_empty());
    }
}

#[test]
fn what_a_release_cannot_be_told_gets_no_flags() {
    let job = changed(Job::bf16(8, 1024, 8), |job| {
        job.lora = Some(Lora::of_rank(8))
    });
    let launch = launch(
        Trainer::Megatron,
        small_mixture(),
        "h100-sxm",
        job,
        Layout::default(),
    );
    assert_eq!(
        (launch.obstacle, launch.flags.len()),
        (Some(Obstacle::NoFlag("LoRA")), 0)
    );
}

#[test]
fn torchtitan_gets_a_recipe_that_counts_tokens_and_no_flags() {
    let chosen = layout(|l| {
        l.tp = 2;
        l.ep = 4;
        l.etp = Some(1);
        l.zero = Zero::Weights;
        l.micro_batch = 2;
        l.loss_chunks = Some(4);
    });
    let launch = |layout| {
        launch(
            Trainer::Torchtitan,
            small_mixture(),
            "h200",
            Job::bf16(8, 1024, 32),
            layout,
        )
    };
    let recipe = launch(chosen).recipe.join("\n");
    for line in [
        "per_dp_rank = 2048",
        "per_train_step = 32768",
        "expert_parallel_degree=4,",
        "num_chunks=4,",
    ] {
        assert!(recipe.contains(line), "{line} is not in {recipe}");
    }
    assert!(launch(chosen).arguments().is_empty());
    assert!(
        launch(changed(chosen, |l| l.etp = Some(2)))
            .obstacle
            .is_some()
    );
}

#[test]
fn megatron_gets_the_flags_that_really_part_documents_and_spare_the_logits() {
    let job = changed(Job::bf16(8, 1024, 32), |job| {
        job.packed = true;
        job.fused_loss = true;
    });
    assert_has(
        &launch(
            Trainer::Megatron,
            small_mixture(),
            "h200",
            job,
            Layout::default(),
        ),
        &[
            "--dataloader-inter-document-masking",
            "--cross-entropy-fusion-impl te",
        ],
        &["--reset-attention-mask"],
    );
}

#[test]
fn a_fused_loss_holds_only_the_16_bit_logits() {
    let job = changed(Job::bf16(8, 1024, 32), |job| job.fused_loss = true);
    let estimate = on_h100(small_mixture(), job)
        .estimate(&Layout::default())
        .unwrap();
    assert_eq!(estimate.memory.logits.0, 2 * 1024 * 1000);
}

#[test]
fn mindspeed_is_offered_fsdp_only_when_it_is_asked_for_and_then_with_a_caveat() {
    let planner = on_h100(llama_70b(), Job::bf16(64, 4096, 64))
        .with_profile(&Profile::of(Framework::MindSpeed));
    let open = changed(Space::untuned(), |space| space.pp = Some(1));
    planner.for_each_layout(&open, |found| assert!(found.layout.zero <= Zero::Optimizer));
    let pinned = planner
        .best(&changed(open, |space| space.zero = Some(Zero::Weights)))
        .unwrap();
    assert!(
        planner
            .caveats(&[pinned])
            .any(|caveat| caveat == Caveat::UnadaptedFsdp)
    );
}

#[test]
fn lora_gets_no_tp_overlap_on_an_a3() {
    let job = changed(Job::bf16(16, 1024, 16), |job| {
        job.lora = Some(Lora::of_rank(8))
    });
    let chosen = layout(|l| (l.tp, l.tp_overlap) = (2, true));
    let on = |cluster| {
        launch(
            Trainer::MindSpeed,
            Architecture::dense(4, 1024, 8, 2048, 1000),
            cluster,
            job,
            chosen,
        )
    };
    assert_has(&on("ascend-a2"), &["--use-ascend-mc2"], &[]);
    let a3 = on("ascend-a3");
    assert!(a3.obstacle.is_some() && !a3.arguments().contains(&"--use-ascend-mc2".into()));
}

#[test]
fn a_plan_leaves_the_error_of_its_estimate_free_unless_told_otherwise() {
    let planner = on_h100(llama_70b(), Job::bf16(32, 4096, 256));
    let first = |space| planner.best(&space).unwrap();
    assert!(first(changed(Space::default(), |space| space.margin = false)).is_within_error());
    let careful = first(Space::default());
    assert!(careful.fits() && !careful.is_within_error());
}

#[test]
fn no_trainers_substitute_beats_the_fastest_layout() {
    for devices in [32, 64, 256] {
        let plan = on_h100(llama_70b(), Job::bf16(devices, 4096, 1024))
            .plan(&Space::tuned(), 1)
            .unwrap();
        let gpu_trainers = plan
            .launches
            .iter()
            .filter(|launch| !launch.trainer.framework().is_for_ascend());
        let offered: Vec<_> = gpu_trainers.filter_map(|launch| launch.estimate).collect();
        assert_eq!(offered.len(), 2);
        assert!(
            offered
                .iter()
                .all(|other| other.time.total() >= plan.layouts[0].time.total()),
            "{devices}"
        );
    }
}

#[test]
fn a_pick_that_no_recipe_backs_comes_with_one_that_they_do() {
    let mut unbacked = 0;
    for (devices, batch) in [(16, 32), (32, 64), (64, 64), (64, 512)] {
        let model = changed(llama_70b(), |model| model.layers = 16);
        let planner = on_h100(model, Job::bf16(devices, 4096, batch));
        let space = changed(Space::tuned(), |space| space.pp = Some(1));
        let plan = planner.plan(&space, 1).unwrap();
        let backed = planner
            .best(&changed(space, |space| space.backed_only = true))
            .unwrap();
        assert!(backed.layout.zero != Zero::Gradients && backed.layout.shard_group.is_none());
        assert_eq!(plan.backed, (backed != plan.layouts[0]).then_some(backed));
        unbacked += u32::from(plan.backed.is_some());
    }
    assert!(unbacked > 0);
}
