//! What stops an export to Hugging Face: a run's arguments, and a config that is not the run's.

use shardwright_tensor_files::pickle::Value;
use shardwright_tensor_files::publish::Target;

use super::settings::{exported, run_of};
use super::*;

/// The same model after a job with other arguments has saved it.
pub(super) fn trained_with(config: &serde_json::Value, changes: &[(&str, Value)]) -> TempDir {
    let (run, _) = run_of(config, Trainer::Megatron, &[]).unwrap();
    let source = Checkpoint::open(&run).unwrap();
    let mut common = source
        .read_entry("common_state/shard_0_1")
        .unwrap()
        .unwrap();
    let mut args = common.get("args").state().clone();
    for (name, value) in changes {
        args.set(name, value.clone());
    }
    common.set("args", Value::instance("argparse", "Namespace", args));
    let path = run.path().join("release/common.pt");
    let target = Target::new(File::create(&path).unwrap(), path);
    shardwright_tensor_files::torch::archive::write_value(&source, &target, &common).unwrap();
    run
}

#[test]
fn an_argument_that_may_change_the_model_stops_the_export() {
    for (family, name, value) in [
        ("llama", "a_later_releases_switch", Value::from(true)),
        ("llama", "scale_emb", 12.0.into()),
        ("llama", "rope_scaling_type", "longrope".into()),
        ("llama", "rotary_percent", 0.5.into()),
        (
            "llama",
            "window_size",
            Value::tuple([Value::Int(4), Value::Int(4)]),
        ),
        (
            "llama",
            "spec",
            Value::list(["my.layers".into(), "spec".into()]),
        ),
        (
            "qwen3_moe",
            "moe_router_load_balancing_type",
            "sinkhorn".into(),
        ),
        (
            "qwen3_moe",
            "moe_router_score_function",
            "sqrtsoftplus".into(),
        ),
    ] {
        let config = tiny(family, json!({}));
        let run = trained_with(&config, &[(name, value)]);
        let skipped = format!("args.{name}");
        for given in [None, Some(&config)] {
            refused(exported(&run, given, &[]), &[&format!("--skip {skipped} ")]);
        }
        // A pattern for tensors takes no setting along.
        refused(exported(&run, None, &[&format!("*{name}")]), &[name]);
        exported(
            &run,
            Some(&config),
            &[&skipped, "args.rope_scaling", "args.window_size"],
        )
        .unwrap();
        export(
            &Checkpoint::open(&run).unwrap(),
            Trainer::MegatronLegacy,
            "tp 2",
        )
        .unwrap();
    }
}

#[test]
fn routing_that_the_family_lacks_is_refused() {
    for (family, changes, name) in [
        (
            "deepseek_v2",
            vec![("moe_router_pre_softmax", false.into())],
            "moe_router_pre_softmax",
        ),
        (
            "mixtral",
            vec![("moe_router_load_balancing_type", "softmax_topk".into())],
            "moe_router_pre_softmax",
        ),
        (
            "qwen3_moe",
            vec![("moe_router_topk_scaling_factor", 2.5.into())],
            "moe_router_topk_scaling_factor",
        ),
        (
            "qwen3_moe",
            vec![("moe_router_score_function", "sigmoid".into())],
            "moe_router_score_function",
        ),
        (
            "deepseek_v2",
            vec![
                ("moe_router_num_groups", Value::Int(2)),
                ("moe_router_group_topk", Value::Int(1)),
            ],
            "moe_router_group_topk",
        ),
    ] {
        let config = tiny(family, json!({}));
        let run = trained_with(&config, &changes);
        for given in [None, Some(&config)] {
            refused(
                exported(&run, given, &[]),
                &[&format!("--skip args.{name}")],
            );
        }
    }
}

#[test]
fn a_config_that_contradicts_the_run_is_refused() {
    let (run, _) = run_of(&tiny("llama", json!({})), Trainer::Megatron, &[]).unwrap();
    for (family, changes, name) in [
        ("llama", json!({"rope_theta": 5e5}), "args.rotary_base"),
        (
            "llama",
            json!({"rms_norm_eps": 0.01}),
            "args.layernorm_epsilon",
        ),
        (
            "llama",
            json!({"rope_scaling": {"type": "linear", "factor": 2.0}}),
            "args.rope_scaling",
        ),
        ("llama", json!({"vocab_size": 20}), "args.vocab_size"),
        ("llama", json!({"hidden_act": "gelu"}), "config.hidden_act"),
        (
            "llama",
            json!({"quantization_config": {"quant_method": "fp8"}}),
            "config.quantization_config",
        ),
        ("mistral", json!({}), "args.window_size"),
    ] {
        let config = tiny(family, changes);
        refused(
            exported(&run, Some(&config), &[]),
            &["contradicts", &format!("--skip {name} ")],
        );
        let written = exported(&run, Some(&config), &[name]).unwrap();
        assert!(written["hidden_act"].is_null() && written["quantization_config"].is_null());
    }
    let with_a_tag = tiny("llama", json!({"trained_by": "us"}));
    assert_eq!(
        exported(&run, Some(&with_a_tag), &[]).unwrap()["trained_by"],
        "us"
    );
}

#[test]
fn what_a_config_needs_and_the_arguments_lack_is_asked_for() {
    let config = tiny("qwen3_moe", json!({}));
    for (name, value, words) in [
        ("rotary_base", Value::None, "the rotary base"),
        ("vocab_size", Value::None, "the vocabulary's size"),
        (
            "make_vocab_size_divisible_by",
            Value::Int(8),
            "the vocabulary's size",
        ),
        (
            "moe_router_load_balancing_type",
            "pai_megatron_aux_loss".into(),
            "how experts are chosen",
        ),
    ] {
        let run = trained_with(&config, &[(name, value)]);
        refused(exported(&run, None, &[]), &["no config.json", words]);
        exported(&run, Some(&config), &[]).unwrap();
    }
}

#[test]
fn rows_past_the_configs_vocabulary_are_dropped_only_on_request() {
    let model = model_of_distinct_elements(&tiny("llama", json!({"vocab_size": 16})));
    let config = tiny("llama", json!({}));
    refused(
        exported(&model, Some(&config), &[]),
        &["has 16 rows", "--skip config.padding_rows"],
    );
    fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    let trimmed = Checkpoint::open(&model)
        .unwrap()
        .as_hf_with(&skipping(&["config.padding_rows"]))
        .unwrap();
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        assert_eq!(trimmed.tensor(name).unwrap().shape(), [12, 4]);
    }
}

#[test]
fn torchtitans_rotations_must_be_the_configs() {
    use shardwright_reshard_io::{TensorFileWriter, TensorInfo};

    let (source, folder) = (open("torchtitan-llama3"), TempDir::new().unwrap());
    let config: serde_json::Value =
        serde_json::from_str(&expected("torchtitan-llama3", "config.json")).unwrap();
    let pairs = ModelConfig::parse(&config.to_string(), "")
        .unwrap()
        .model()
        .architecture()
        .head_dim
        / 2;
    let table = TensorInfo::new("freqs_cis", Dtype::C64, &[2, pairs.into()]).unwrap();
    let weights = Vec::from_iter(
        source
            .tensors()
            .filter(|tensor| !tensor.name().starts_with("optim"))
            .cloned(),
    );
    let all = weights.iter().cloned().chain([table]);
    let mut writer =
        TensorFileWriter::create(folder.path().join("model.safetensors"), all).unwrap();
    for tensor in &weights {
        writer
            .append(tensor.name(), &vec![0; tensor.bytes() as usize])
            .unwrap();
    }
    let angles = (0..2 * pairs)
        .map(|at| (at / pairs) as f32 * 777f32.powf(-((at % pairs) as f32) / pairs as f32));
    let parts = angles.flat_map(|angle| [angle.cos(), angle.sin()]);
    writer
        .append(
            "freqs_cis",
            &Vec::from_iter(parts.flat_map(f32::to_le_bytes)),
        )
        .unwrap();
    writer.finish().unwrap();
    let with_rope = |rope| {
        let mut config = config.clone();
        config["rope_parameters"] = rope;
        exported(&folder, Some(&config), &[])
    };
    with_rope(json!({"rope_type": "default", "rope_theta": 777})).unwrap();
    refused(
        with_rope(json!({"rope_type": "default", "rope_theta": 1e4})),
        &["--skip freqs_cis"],
    );
    refused(
        with_rope(json!({"rope_type": "linear", "rope_theta": 777, "factor": 2})),
        &["--skip freqs_cis"],
    );
}
