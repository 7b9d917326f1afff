//! The job that a checkpoint is written for: the usual one, the source's own, or a planned one.

use shardwright_config_io::{ClusterConfig, SavedLayout};
use shardwright_cost_model::{self as cost_model, Job, Layout, Planner, Profile, Space, Zero};
use shardwright_reshard_io::Sharding;

use super::*;

/// What `plan` would print and save for a model, and the conversion for it.
pub(super) struct Planned {
    pub printed: String,
    pub asked: Vec<String>,
    pub folder: TempDir,
}

pub(super) fn as_planned(
    source: &Checkpoint,
    config: &serde_json::Value,
    trainer: Trainer,
    change: impl Fn(&mut Job, &mut Layout),
) -> Result<Planned, Error> {
    let (theirs, cluster) = match trainer {
        Trainer::MindSpeed => (cost_model::Trainer::MindSpeed, "base = 'ascend-a3'"),
        _ => (cost_model::Trainer::Megatron, "base = 'h100-sxm'"),
    };
    let model = ModelConfig::parse(&config.to_string(), "config.json").unwrap();
    let cluster = ClusterConfig::parse(cluster, "lab").unwrap();
    let mut job = Job::bf16(4, 96, 48);
    let mut layout = Space::default().pinned_layout();
    layout.zero = Zero::Optimizer;
    change(&mut job, &mut layout);
    let planner = Planner::new(
        model.model(),
        cluster.cluster(),
        &job,
        &Profile::of(theirs.framework()),
    )
    .unwrap();
    let saved = SavedLayout::new("tiny", &cluster, &planner, &layout).unwrap();
    let mut options = ExportOptions::new(trainer);
    options.planned = Some((planner, layout));
    let mut degrees = degrees("");
    degrees.sharding = Some(Sharding::saved(&saved));
    let folder = TempDir::new().unwrap();
    let plan = Export::new(source, &folder, &options, &degrees)?;
    plan.write(|_| {})?;
    let launch = planner.launch(theirs, &layout, &Space::default());
    assert_eq!(launch.obstacle, None);
    Ok(Planned {
        printed: launch.arguments().join(" "),
        asked: plan.job_flags().into(),
        folder,
    })
}

impl Planned {
    #[track_caller]
    pub fn assert_both_have(&self, flags: &[&str]) {
        for flag in flags {
            assert!(self.printed.contains(flag), "{flag} in {}", self.printed);
            assert!(
                self.asked.iter().any(|asked| asked == flag),
                "{flag} in {:?}",
                self.asked
            );
        }
    }
}

fn flags_for(source: &Checkpoint, options: &ExportOptions, words: &str) -> String {
    let plan = Export::new(source, TempDir::new().unwrap(), options, &degrees(words));
    plan.unwrap().job_flags().join(" ")
}

#[test]
fn uneven_virtual_stages_get_the_empty_slots_that_plan_prints() {
    let config = tiny("qwen2", json!({"num_hidden_layers": 7}));
    let model = model_of_distinct_elements(&config);
    let source = Checkpoint::open(&model).unwrap();
    let planned = as_planned(&source, &config, Trainer::MindSpeed, |_, layout| {
        layout.pp = 2;
        layout.vpp = 2;
    });
    let planned = planned.unwrap();
    let slots = "--num-layers 8 --noop-layers 7";
    planned.assert_both_have(&[
        slots,
        "--num-layers-per-virtual-pipeline-stage 2",
        "--make-vocab-size-divisible-by 1",
    ]);
    assert!(
        !planned
            .asked
            .iter()
            .any(|flag| flag.contains("--num-layer-list") || flag == "--num-layers 7")
    );
    let last = listing(&rank_file(planned.folder.path(), "mp_rank_00_001"));
    assert!(
        last.contains("model1.decoder.layers.0.") && !last.contains("model1.decoder.layers.1.")
    );
    let written = Checkpoint::open(&planned.folder).unwrap();
    assert_eq!(listing(&written.as_hf().unwrap()), listing(&source));

    let options = ExportOptions::new(Trainer::MindSpeed);
    assert!(flags_for(&source, &options, "pp 2 vpp 2").contains(slots));
    let mut with_a_slot = options.clone();
    with_a_slot.noop_layers = vec![0, 8];
    let flags = flags_for(&source, &with_a_slot, "pp 2 vpp 2 stage-layers 3,2,2,2");
    assert!(
        flags.contains("--num-layers 12 --noop-layers 0,5,8,10,11"),
        "{flags}"
    );
    assert!(flags_for(&source, &options, "pp 2").contains("--num-layer-list 4,3"));
}

#[test]
fn up_projections_are_split_for_a_job_that_recomputes_them() {
    let config = tiny("deepseek_v3", json!({}));
    let model = model_of_distinct_elements(&config);
    let source = Checkpoint::open(&model).unwrap();
    let planned = as_planned(&source, &config, Trainer::MindSpeed, |_, layout| {
        layout.ep = 2;
        layout.tp = 2;
        layout.etp = Some(1);
        layout.sequence_parallel = true;
        layout.recompute = layout
            .recompute
            .with_modules([cost_model::Module::MlaUp].into_iter().collect());
    });
    let planned = planned.unwrap();
    planned.assert_both_have(&["--mla-mm-split"]);
    let file = rank_file(planned.folder.path(), "mp_rank_00_000");
    let rows = |checkpoint: &Checkpoint, name: &str| {
        let tensor = checkpoint.tensor(name).unwrap();
        let mut bytes = vec![0; tensor.bytes() as usize];
        checkpoint.load(name, Dtype::U32, &mut bytes).unwrap();
        Vec::from_iter(
            bytes
                .chunks(4 * tensor.shape()[1] as usize)
                .map(<[u8]>::to_vec),
        )
    };
    // Each of the first rank's two heads has 2 rows that are not rotated, and then 4 that are, or 3 of its value.
    for (part, whole, of_head, own) in [
        ("linear_qk_nope", "q_b_proj", 6, 0..2),
        ("linear_qk_rope", "q_b_proj", 6, 2..6),
        ("linear_kv_nope", "kv_b_proj", 5, 0..2),
        ("linear_v", "kv_b_proj", 5, 2..5),
    ] {
        let whole = rows(&source, &format!("model.layers.1.self_attn.{whole}.weight"));
        let expected = Vec::from_iter(
            whole
                .chunks(of_head)
                .take(2)
                .flat_map(|head| head[own.clone()].to_vec()),
        );
        assert_eq!(
            rows(
                &file,
                &format!("model.decoder.layers.1.self_attention.{part}.weight")
            ),
            expected
        );
    }
    let written = Checkpoint::open(&planned.folder).unwrap();
    assert_eq!(listing(&written.as_hf().unwrap()), listing(&source));
    assert!(
        flags_for(&written, &ExportOptions::new(Trainer::MindSpeed), "tp 2")
            .contains("--mla-mm-split")
    );
}

#[test]
fn a_plan_whose_job_could_not_load_the_output_is_refused() {
    let config = tiny("deepseek_v3", json!({}));
    let model = model_of_distinct_elements(&config);
    let source = Checkpoint::open(&model).unwrap();
    let plan = |config, change: fn(&mut Job, &mut Layout)| {
        as_planned(&source, config, Trainer::Megatron, change)
    };
    refused(
        plan(&config, |_, layout| layout.zero = Zero::Weights),
        &["--zero 1"],
    );
    refused(
        plan(&config, |job, _| job.mtp_layers = 1),
        &["--mtp-layers 0"],
    );
    let other = tiny("deepseek_v3", json!({"num_experts": 8}));
    refused(plan(&other, |_, _| {}), &["8 experts"]);
    let chunked = as_planned(&source, &config, Trainer::MegatronLegacy, |_, layout| {
        layout.loss_chunks = Some(4)
    });
    refused(chunked, &["a chunked loss", "--framework megatron-core"]);
}

#[test]
fn a_run_keeps_its_own_vocabulary_and_a_plan_gets_the_usual_one() {
    let source = open("megatron-legacy-dense");
    let flags = flags_for(
        &source,
        &ExportOptions::new(Trainer::MegatronLegacy),
        "tp 2",
    );
    assert!(
        flags.contains("--make-vocab-size-divisible-by 8 --padded-vocab-size 64"),
        "{flags}"
    );
    let config = serde_json::from_str(&expected("megatron-legacy-dense", "config.json")).unwrap();
    let planned = as_planned(&source, &config, Trainer::Megatron, |_, layout| {
        layout.tp = 2
    })
    .unwrap();
    let written = Checkpoint::open(&planned.folder).unwrap();
    assert_eq!(
        written.tensor("output_layer.weight").unwrap().shape(),
        [256, 16]
    );
    assert!(
        planned
            .asked
            .contains(&"--transformer-impl transformer_engine".into())
    );
}

#[test]
fn torch_dist_has_the_entries_that_any_release_asks_for() {
    let (written, _folder) = export(&open("megatron-dist-dense"), Trainer::Megatron, "").unwrap();
    for name in [
        "decoder.final_layernorm._extra_state/shard_0_1",
        "decoder.layers.self_attention.core_attention._extra_state/shard_1_2",
    ] {
        assert!(written.entries().any(|own| own == name), "{name}");
    }
}

#[test]
fn numbered_layers_and_a_lost_optimizer_get_their_flags() {
    let mut options = ExportOptions::new(Trainer::Megatron);
    options.numbered_layers = true;
    options.optimizer = OptimizerForm::None;
    let flags = flags_for(&open("megatron-legacy-moe"), &options, "");
    assert!(
        flags.contains("--moe-layer-freq [1,1]") && flags.contains("--no-load-optim"),
        "{flags}"
    );
}

#[test]
fn a_model_gets_the_names_of_a_default_megatron_job() {
    let write = |source: &Checkpoint, options: &ExportOptions| {
        let folder = TempDir::new().unwrap();
        let plan = Export::new(source, &folder, options, &degrees(""))?;
        plan.write(|_| {})?;
        let files = contents(folder.path());
        let file = files.iter().find(|file| file.0.ends_with(".pt")).unwrap();
        let stored = Checkpoint::open(folder.path().join(&file.0))?;
        Ok::<_, Error>((listing(&stored), plan.job_flags().join(" ")))
    };
    let mut options = ExportOptions::new(Trainer::MegatronLegacy);
    // MindSpeed-LLM's job has local layers, which says nothing of Megatron's.
    for name in ["live-qwen3_moe", "mindspeed-moe"] {
        let (names, flags) = write(&open(name), &options).unwrap();
        assert!(names.contains("layers.0.self_attention.linear_qkv.layer_norm_weight"));
        assert!(names.contains("mlp.experts.linear_fc1.weight1"), "{names}");
        assert!(!names.contains("input_layernorm") && !names.contains("local_experts"));
        assert!(flags.contains("--moe-grouped-gemm --transformer-impl transformer_engine"));
    }
    let (names, flags) = write(&open("megatron-legacy-moe"), &options).unwrap();
    assert!(names.contains("input_layernorm") && names.contains("local_experts.1."));
    assert!(flags.contains("--no-moe-grouped-gemm --transformer-impl local"));

    options.transformer_engine = Some(true);
    let (names, _) = write(&open("megatron-legacy-moe"), &options).unwrap();
    assert!(names.contains("mlp.experts.linear_fc1.weight1"));
    options.transformer_engine = Some(false);
    options.grouped_gemm = Some(true);
    refused(write(&open("live-qwen3_moe"), &options), &["0.17"]);
}

#[test]
fn under_dualpipev_mindspeeds_first_stage_has_both_ends() {
    let source = model_of_distinct_elements(&support::config(
        "llama",
        json!({"num_hidden_layers": 4, "head_dim": 2}),
    ));
    let mut sharding = degrees("pp 2 vpp 2").to_sharding().unwrap();
    sharding.folded = true;
    let mut layout = degrees("");
    layout.sharding = Some(sharding);
    let folder = TempDir::new().unwrap();
    let checkpoint = Checkpoint::open(&source).unwrap();
    let write = |trainer| {
        Export::new(&checkpoint, &folder, &ExportOptions::new(trainer), &layout)?.write(|_| {})
    };
    refused(write(Trainer::MegatronLegacy), &["DualPipeV"]);
    write(Trainer::MindSpeed).unwrap();
    let first = Checkpoint::open(
        folder
            .path()
            .join("iter_0000001/mp_rank_00_000/model_optim_rng.pt"),
    )
    .unwrap();
    for name in [
        "model0.embedding.word_embeddings.weight",
        "model1.output_layer.weight",
    ] {
        assert!(
            first.tensors().any(|tensor| tensor.name() == name),
            "{name}"
        );
    }
    assert_eq!(
        listing(&Checkpoint::open(&folder).unwrap().as_hf().unwrap()),
        listing(&checkpoint)
    );
}

#[test]
fn a_list_of_layers_counts_the_empty_slots() {
    let config = tiny(
        "qwen2_moe",
        json!({"num_hidden_layers": 3, "mlp_only_layers": [1], "shared_expert_intermediate_size": 4}),
    );
    let model = model_of_distinct_elements(&config);
    let mut options = ExportOptions::new(Trainer::MindSpeed);
    options.noop_layers = vec![0];
    let source = Checkpoint::open(&model).unwrap();
    assert!(flags_for(&source, &options, "").contains("--moe-layer-freq [1,1,0,1]"));
    let (_, folder) = export_with(&source, &options, "").unwrap();
    fs::remove_file(folder.path().join("config.json")).unwrap();
    let flags = flags_for(
        &Checkpoint::open(&folder).unwrap(),
        &ExportOptions::new(Trainer::Megatron),
        "",
    );
    assert!(
        flags.contains("--moe-layer-freq [1,0,1]") && flags.contains("--moe-shared-expert-gate"),
        "{flags}"
    );
}

#[test]
fn local_experts_are_grouped_only_for_a_release_that_had_them_so() {
    let config = tiny("qwen3_moe", json!({}));
    let mut args = vec![
        ("transformer_impl", "local".into()),
        ("moe_grouped_gemm", true.into()),
    ];
    for key in [
        "experts.local_experts.0.linear_fc1.weight",
        "experts.weight1",
    ] {
        let run = super::arguments::trained_with(&config, &args);
        let (_, folder) = export(
            &Checkpoint::open(&run).unwrap(),
            Trainer::MegatronLegacy,
            "",
        )
        .unwrap();
        let name = format!("model.decoder.layers.0.mlp.{key}");
        assert!(
            rank_file(folder.path(), "mp_rank_00")
                .tensor(&name)
                .is_some(),
            "{name}"
        );
        args.push(("moe_use_legacy_grouped_gemm", false.into()));
    }
}
