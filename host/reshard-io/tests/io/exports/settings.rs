//! Settings that change what a model computes, between a config and a trainer's arguments.

use shardwright_families::{AnyConfig, Arithmetic};
use shardwright_reshard_io::{OpenOptions, Reshard};

use super::*;

fn arithmetic(config: serde_json::Value) -> Arithmetic {
    AnyConfig::new(config, "config.json")
        .unwrap()
        .arithmetic()
        .unwrap()
}

/// A model as a trainer saves it, with no config beside it, and the flags of its job.
pub(super) fn run_of(
    config: &serde_json::Value,
    trainer: Trainer,
    skip: &[&str],
) -> Result<(TempDir, String), Error> {
    let (model, folder) = (model_of_distinct_elements(config), TempDir::new().unwrap());
    let mut options = ExportOptions::new(trainer);
    options.selection = skipping(skip);
    let plan = Export::new(&Checkpoint::open(&model)?, &folder, &options, &degrees(""))?;
    plan.write(|_| {})?;
    fs::remove_file(folder.path().join("config.json")).unwrap();
    Ok((folder, plan.job_flags().join(" ")))
}

/// The config that `--to hf` writes.
pub(super) fn exported(
    run: &TempDir,
    config: Option<&serde_json::Value>,
    skip: &[&str],
) -> Result<serde_json::Value, Error> {
    let mut options = OpenOptions::default();
    options.config_text = config.map(ToString::to_string);
    let model = Checkpoint::open_with(run, &options)?.as_hf_with(&skipping(skip))?;
    let folder = TempDir::new().unwrap();
    Reshard::new(&model, &folder, &degrees(""))?.write(|_| {})?;
    Ok(serde_json::from_slice(&fs::read(folder.path().join("config.json")).unwrap()).unwrap())
}

fn llama3(positions: u32) -> serde_json::Value {
    json!({"rope_theta": 5e5, "rope_scaling": {
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": positions,
    }})
}

#[test]
fn scaling_windows_and_routing_survive_in_the_arguments() {
    use Trainer::{Megatron, MindSpeed};
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}});
    let deepseek = json!({"n_group": 2, "rope_scaling": {
        "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0,
    }});
    let linear =
        json!({"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}});
    let late_windows =
        json!({"use_sliding_window": true, "sliding_window": 8, "max_window_layers": 3});
    let groups = json!({"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2});
    for (family, changes, trainer, flags) in [
        (
            "llama",
            linear,
            Megatron,
            "--rotary-seq-len-interpolation-factor 8",
        ),
        (
            "llama",
            llama3(8192),
            Megatron,
            "--use-rope-scaling --rope-scaling-factor 32",
        ),
        (
            "llama",
            llama3(16),
            MindSpeed,
            "--rope-scaling-type llama3 --rope-scaling-factor 32",
        ),
        (
            "qwen3",
            yarn.clone(),
            Megatron,
            "--rotary-scaling-factor 4 --yarn-original-max-position-embeddings 16",
        ),
        (
            "qwen3",
            yarn,
            MindSpeed,
            "--rope-scaling-type yarn --rope-scaling-factor 4",
        ),
        ("mistral", json!({}), Megatron, "--window-size 4095,0"),
        (
            "mistral",
            json!({"sliding_window": 8}),
            MindSpeed,
            "--sliding-window 8",
        ),
        (
            "qwen2",
            late_windows,
            Megatron,
            "--window-size 7,0 --window-attn-skip-freq [0,0,0,1]",
        ),
        ("mixtral", json!({}), Megatron, "--rotary-base 1000000"),
        (
            "qwen3_moe",
            json!({}),
            MindSpeed,
            "--moe-router-pre-softmax",
        ),
        (
            "deepseek_v2",
            groups,
            Megatron,
            "--moe-router-num-groups 4 --moe-router-group-topk 2",
        ),
        (
            "deepseek_v3",
            deepseek.clone(),
            Megatron,
            "--mscale 1 --mscale-all-dim 1",
        ),
        (
            "deepseek_v3",
            deepseek,
            MindSpeed,
            "--moe-router-topk-scaling-factor 2.5",
        ),
    ] {
        let config = tiny(family, changes);
        let (run, asked) = run_of(&config, trainer, &[]).unwrap();
        assert!(asked.contains(flags), "{asked}");
        let made = exported(&run, None, &[]).unwrap();
        assert_eq!(made["model_type"], family);
        assert_eq!(arithmetic(made), arithmetic(config.clone()));
        exported(&run, Some(&config), &[]).unwrap();
    }
}

#[test]
fn a_run_is_put_into_the_other_trainers_words() {
    let config = tiny("mistral", llama3(8192));
    let (run, _) = run_of(&config, Trainer::MindSpeed, &[]).unwrap();
    let (options, folder) = (
        ExportOptions::new(Trainer::Megatron),
        TempDir::new().unwrap(),
    );
    let plan = Export::new(
        &Checkpoint::open(&run).unwrap(),
        &folder,
        &options,
        &degrees(""),
    )
    .unwrap();
    let flags = plan.job_flags().join(" ");
    assert!(
        flags.contains("--use-rope-scaling") && flags.contains("--window-size 4095,0"),
        "{flags}"
    );
    assert!(
        !flags.contains("--rope-scaling-type") && !flags.contains("--sliding-window"),
        "{flags}"
    );
    let (run, _) = run_of(&tiny("llama", llama3(16)), Trainer::MindSpeed, &[]).unwrap();
    refused(
        export(&Checkpoint::open(&run).unwrap(), Trainer::Megatron, ""),
        &["--skip args.rope_scaling"],
    );
}

#[test]
fn what_the_arguments_cannot_say_is_refused_unless_it_is_skipped() {
    let scaling = |scaling| json!({"rope_scaling": scaling});
    for (family, changes, key) in [
        ("llama", llama3(16), "rope_scaling"),
        (
            "llama",
            scaling(json!({"type": "dynamic", "factor": 2.0})),
            "rope_scaling",
        ),
        (
            "llama",
            scaling(json!({"type": "linear", "factor": 2.5})),
            "rope_scaling",
        ),
        (
            "llama",
            scaling(json!({"type": "linear", "factor": 2.0, "novel": 3})),
            "novel",
        ),
        ("llama", json!({"rope_theta": 10_000.5}), "rope_theta"),
        ("llama", json!({"hidden_act": "gelu"}), "hidden_act"),
        (
            "llama",
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor",
        ),
        (
            "llama",
            json!({"residual_multiplier": 0.2}),
            "residual_multiplier",
        ),
        (
            "deepseek_v3",
            scaling(json!({"type": "linear", "factor": 2.0})),
            "rope_scaling",
        ),
        (
            "deepseek_v3",
            json!({"rope_interleave": false}),
            "rope_interleave",
        ),
        (
            "deepseek_v3",
            json!({"norm_topk_prob": false}),
            "norm_topk_prob",
        ),
        (
            "deepseek_v2",
            json!({"norm_topk_prob": true}),
            "norm_topk_prob",
        ),
        (
            "deepseek_v2",
            json!({"topk_method": "group_limited_greedy", "n_group": 2}),
            "topk_group",
        ),
    ] {
        let (config, name) = (tiny(family, changes), format!("config.{key}"));
        refused(
            run_of(&config, Trainer::Megatron, &[]),
            &[&format!("--skip {name} ")],
        );
        run_of(&config, Trainer::Megatron, &[&name]).unwrap();
    }
}
