//! What verl saves: both kinds of FSDP, adapters, and the folders of its Megatron engine.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shardwright_reshard_io::{
    Checkpoint, Error, Export, ExportOptions, OptimizerForm, Reshard, ReshardOptions, Selection,
    Trainer,
};
use tempfile::TempDir;

use crate::support::{names, refused, replace};
use crate::trainers::{expected, listing, open, sample, writable_copy};

const FSDP_SAMPLES: [&str; 5] = [
    "verl-fsdp1",
    "verl-fsdp1-no-mesh",
    "verl-fsdp1-lora",
    "verl-fsdp2-buffers",
    "verl-fsdp2-over-tp",
];
const ACTOR: &str = "global_step_2/actor";

pub fn selection(only: &[&str], skip: &[&str]) -> Selection {
    let mut selection = Selection::default();
    selection
        .only
        .extend(only.iter().map(|&pattern| pattern.into()));
    selection
        .skip
        .extend(skip.iter().map(|&pattern| pattern.into()));
    selection
}

pub fn exported(source: &Path, options: &ExportOptions) -> Result<(Checkpoint, TempDir), Error> {
    let output = TempDir::new().unwrap();
    Export::new(
        &Checkpoint::open(source)?,
        &output,
        options,
        &ReshardOptions::default(),
    )?
    .write(|_| {})?;
    Ok((Checkpoint::open(&output)?, output))
}

pub fn as_dcp(source: &Path, skip: &[&str]) -> Result<(Checkpoint, TempDir), Error> {
    let mut options = ExportOptions::new(Trainer::Dcp);
    options.selection = selection(&[], skip);
    exported(source, &options)
}

/// The optimizer's tensors that `--to dcp` writes, in the form of the samples' lists.
pub fn moments(source: &Path) -> String {
    let (written, _folder) = as_dcp(source, &[]).unwrap();
    listing(
        &written
            .selected(&selection(&["optimizer.state.*"], &["*.step"]))
            .unwrap(),
    )
}

fn as_hf(source: &Path, only: &[&str], skip: &[&str]) -> Result<TempDir, Error> {
    let output = TempDir::new().unwrap();
    let model = Checkpoint::open(source)?.as_hf_with(&selection(only, skip))?;
    Reshard::new(&model, &output, &ReshardOptions::default())?.write(|_| {})?;
    Ok(output)
}

fn adapter_config(folder: &TempDir) -> Value {
    serde_json::from_slice(&fs::read(folder.path().join("adapter_config.json")).unwrap()).unwrap()
}

#[test]
fn the_ranks_weights_and_moments_are_joined_as_pytorch_gathers_them() {
    for name in FSDP_SAMPLES {
        assert_eq!(
            listing(&open(name)),
            expected(name, "weights.txt"),
            "{name}"
        );
        assert_eq!(
            moments(&sample(name).join("checkpoint")),
            expected(name, "moments.txt"),
            "{name}"
        );
        if !name.ends_with("lora") {
            assert_eq!(
                listing(&open(name).as_hf().unwrap()),
                expected(name, "model.txt"),
                "{name}"
            );
        }
    }
}

#[test]
fn flat_state_of_another_model_is_refused_and_the_weights_still_convert() {
    let copy = writable_copy("verl-fsdp1-no-mesh");
    for rank in 0..2 {
        let name = format!("optim_world_size_2_rank_{rank}.pt");
        fs::copy(
            sample("verl-fsdp1-lora/checkpoint").join(&name),
            copy.path().join(name),
        )
        .unwrap();
    }
    let error = as_dcp(copy.path(), &[]).err().unwrap();
    assert!(matches!(error, Error::Optimizer(_)), "{error}");
    let mut options = ExportOptions::new(Trainer::Dcp);
    options.optimizer = OptimizerForm::None;
    let (written, _folder) = exported(copy.path(), &options).unwrap();
    assert_eq!(
        listing(&written),
        expected("verl-fsdp1-no-mesh", "weights.txt")
    );
}

#[test]
fn a_lora_run_gives_its_base_model_and_its_adapter_only_when_asked() {
    let name = "verl-fsdp1-lora";
    let run = sample(name).join("checkpoint");
    let flags = ["--only '*lora_*'", "--skip '*lora_*'"];
    refused(as_hf(&run, &[], &[]), &flags);
    refused(as_hf(&run, &["model.norm.*"], &[]), &flags);
    refused(as_hf(&run, &[], &["*lora_A*"]), &flags);
    refused(
        as_hf(&run, &["*lora_A*"], &[]),
        &["the adapter also has", "lora_B"],
    );

    let base = as_hf(&run, &[], &["*lora_*"]).unwrap();
    assert_eq!(
        listing(&Checkpoint::open(&base).unwrap()),
        expected(name, "base.txt")
    );
    let adapter = as_hf(&run, &["*lora_*"], &[]).unwrap();
    assert_eq!(
        listing(&Checkpoint::open(&adapter).unwrap()),
        expected(name, "adapter.txt")
    );
    assert!(names(adapter.path()).contains(&"adapter_model.safetensors".into()));
    let wanted = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 6, "bias": "none", "inference_mode": true,
        "target_modules": ["model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj"],
    });
    assert_eq!(adapter_config(&adapter), wanted);
}

#[test]
fn an_adapters_scale_is_asked_for_if_the_run_did_not_record_it() {
    let copy = writable_copy("verl-fsdp1-lora");
    let [recorded, given] =
        ["lora_train_meta.json", "adapter_config.json"].map(|name| copy.path().join(name));
    let own = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 5, "use_rslora": true});
    fs::write(&given, own.to_string()).unwrap();
    refused(
        as_hf(copy.path(), &["*lora_*"], &[]),
        &["lora_alpha is 5, and the run recorded 6"],
    );

    fs::write(&recorded, r#"{"r": 2, "lora_alpha": 0}"#).unwrap();
    assert_eq!(
        adapter_config(&as_hf(copy.path(), &["*lora_*"], &[]).unwrap()),
        own
    );
    let base = as_hf(copy.path(), &[], &["*lora_*"]).unwrap();
    assert!(!base.path().join("adapter_config.json").exists());

    fs::remove_file(given).unwrap();
    refused(
        as_hf(copy.path(), &["*lora_*"], &[]),
        &["lora_alpha", "put the run's adapter_config.json"],
    );
    fs::write(&recorded, r#"{"r": 4, "lora_alpha": 8}"#).unwrap();
    refused(
        as_hf(copy.path(), &["*lora_*"], &[]),
        &["not of a plain adapter of rank 4"],
    );
}

#[test]
fn a_lost_file_of_the_runs_state_stops_only_what_would_carry_that() {
    let extra = |rank: u32| format!("extra_state_world_size_2_rank_{rank}.pt");
    for (name, files, skip) in [
        ("verl-fsdp2", vec![extra(1)], &["rng.rank_1"][..]),
        (
            "verl-fsdp1-no-mesh",
            vec![extra(0)],
            &["lr_scheduler", "rng.rank_0"],
        ),
        (
            "verl-fsdp1-no-mesh",
            vec![extra(0), extra(1)],
            &["lr_scheduler"],
        ),
        (
            "dcp-accelerate",
            vec!["scheduler.pt".into()],
            &["scheduler"],
        ),
    ] {
        let copy = writable_copy(name);
        files
            .iter()
            .for_each(|file| fs::remove_file(copy.path().join(file)).unwrap());
        let flags = String::from_iter(skip.iter().map(|name| format!(" --skip {name}")));
        refused(
            as_dcp(copy.path(), &[]),
            &["incomplete", "is missing", &flags],
        );
        as_dcp(copy.path(), skip).unwrap();
        if name.starts_with("verl") {
            as_hf(copy.path(), &[], &[]).unwrap();
        }
    }
}

#[test]
fn what_a_rank_saves_otherwise_than_the_first_is_kept_under_its_number() {
    let of_ranks = |folder: &Path| {
        let source = Checkpoint::open(folder).unwrap();
        Vec::from_iter(
            source
                .entries()
                .filter(|name| name.starts_with("rank_"))
                .map(String::from),
        )
    };
    let copy = writable_copy("verl-fsdp1-no-mesh");
    assert_eq!(of_ranks(copy.path()), [""; 0]);
    replace(
        &copy.path().join("extra_state_world_size_2_rank_1.pt"),
        b"eta_min",
        b"eta_max",
    );
    assert_eq!(of_ranks(copy.path()), ["rank_1.lr_scheduler.eta_max"]);
}

#[test]
fn a_megatron_run_has_its_optimizer_with_either_form_of_the_model() {
    let name = "verl-megatron";
    let copy = writable_copy(name);
    let actor = copy.path().join(ACTOR);
    for has_shards in [true, false] {
        if !has_shards {
            fs::remove_dir_all(actor.join("model/dist_ckpt")).unwrap();
        }
        let model = Checkpoint::open(&copy).unwrap().as_hf().unwrap();
        assert_eq!(listing(&model), expected(name, "model.txt"));
        assert_eq!(moments(copy.path()), expected(name, "moments.txt"));
        let (_, output) = exported(copy.path(), &ExportOptions::new(Trainer::Megatron)).unwrap();
        assert!(output.path().join("iter_0000002").is_dir());
    }
    fs::remove_file(actor.join("optimizer/dist_ckpt/.metadata")).unwrap();
    refused(Checkpoint::open(&copy), &["incomplete", "no .metadata"]);
    fs::remove_dir_all(actor.join("optimizer")).unwrap();
    refused(
        as_dcp(copy.path(), &[]),
        &["optimizer/dist_ckpt is missing"],
    );
    fs::create_dir(actor.join("model/huggingface/adapter")).unwrap();
    refused(
        Checkpoint::open(&copy),
        &["an adapter", "model/huggingface/adapter"],
    );
}
