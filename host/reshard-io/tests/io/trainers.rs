//! Reading what trainers write, and seeing it under Hugging Face's names.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardwright_reshard_io::{
    Checkpoint, Comparison, Dtype, Format, OpenOptions, Reshard, ReshardOptions, Selection,
};
use tempfile::TempDir;

use crate::support::{degrees, drop_checksums, edit, names, refused, replace, reshard};

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/trainers")
        .join(name)
}

/// The samples that have a list of this name.
pub fn samples_with(list: &str) -> Vec<String> {
    names(&sample(""))
        .into_iter()
        .filter(|name| sample(name).join(list).exists())
        .collect()
}

fn open_with(checkpoint: &Path, config: PathBuf) -> Checkpoint {
    let mut options = OpenOptions::default();
    options.config = Some(config).filter(|config| config.exists());
    Checkpoint::open_with(checkpoint, &options).unwrap()
}

pub fn open(name: &str) -> Checkpoint {
    open_with(
        &sample(name).join("checkpoint"),
        sample(name).join("config.json"),
    )
}

/// In the form of the samples' lists.
pub fn listing(checkpoint: &Checkpoint) -> String {
    let lines = checkpoint
        .tensors()
        .zip(checkpoint.sha256(|_| {}).unwrap())
        .map(|(tensor, hash)| {
            let digits = u64::from_be_bytes(*hash.first_chunk().unwrap());
            format!("{digits:016x} {:?} {}\n", tensor.shape(), tensor.name())
        });
    lines.collect()
}

pub fn expected(name: &str, list: &str) -> String {
    fs::read_to_string(sample(name).join(list)).unwrap()
}

pub fn compare(first: &Checkpoint, second: &Checkpoint) -> Comparison {
    first.diff(second, |_| {}).unwrap()
}

pub fn writable_copy(name: &str) -> TempDir {
    fn copy(from: &Path, to: &Path) {
        for name in names(from) {
            if from.join(&name).is_dir() {
                fs::create_dir(to.join(&name)).unwrap();
                copy(&from.join(&name), &to.join(&name));
            } else {
                fs::write(to.join(&name), fs::read(from.join(&name)).unwrap()).unwrap();
            }
        }
    }
    let folder = TempDir::new().unwrap();
    copy(&sample(name).join("checkpoint"), folder.path());
    folder
}

fn with_config(name: &str, changes: Value) -> Result<Checkpoint, shardwright_reshard_io::Error> {
    let mut config: Value = serde_json::from_str(&expected(name, "config.json")).unwrap();
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    open_with(
        &sample(name).join("checkpoint"),
        folder.path().join("config.json"),
    )
    .as_hf()
}

#[test]
fn every_sample_has_the_tensors_that_its_trainer_saved() {
    let all = samples_with("stored.txt");
    assert_eq!(all.len(), 27);
    for name in all {
        assert_eq!(
            listing(&open(&name)),
            expected(&name, "stored.txt"),
            "{name}"
        );
    }
}

#[test]
fn every_sample_gives_its_hugging_face_tensors() {
    let all = samples_with("hf.txt");
    assert_eq!(all.len(), 27);
    for name in all {
        assert_eq!(
            listing(&open(&name).as_hf().unwrap()),
            expected(&name, "hf.txt"),
            "{name}"
        );
    }
}

#[test]
fn a_file_from_before_zip_has_the_same_tensors() {
    let old = Checkpoint::open(sample("torch-pt-views/model-prezip.pt")).unwrap();
    let stored = expected("torch-pt-views", "stored.txt");
    assert_eq!(
        listing(&old),
        String::from_iter(
            stored
                .split_inclusive('\n')
                .filter(|line| !line.contains("fp8"))
        )
    );
    assert_eq!(
        (old.format(), Vec::from_iter(old.entries())),
        (Format::TorchSave, vec![])
    );
}

#[test]
fn megatrons_arguments_stand_in_for_a_config() {
    for name in [
        "megatron-0.12",
        "megatron-0.16",
        "mindspeed-dense",
        "mindspeed-moe",
        "mindspeed-mla",
    ] {
        let without_config = Checkpoint::open(sample(name).join("checkpoint")).unwrap();
        refused(
            without_config.as_hf(),
            &["no config.json", "the rotary scaling"],
        );
    }
    for name in samples_with("hf.txt")
        .iter()
        .filter(|name| name.starts_with("megatron-dist") || name.starts_with("megatron-legacy"))
    {
        let (model, output) = (
            Checkpoint::open(sample(name).join("checkpoint"))
                .unwrap()
                .as_hf()
                .unwrap(),
            TempDir::new().unwrap(),
        );
        Reshard::new(&model, &output, &ReshardOptions::default())
            .unwrap()
            .write(|_| {})
            .unwrap();
        assert_eq!(names(output.path()), ["config.json", "model.safetensors"]);
        assert_eq!(
            listing(&Checkpoint::open(&output).unwrap()),
            expected(name, "hf.txt"),
            "{name}"
        );
        let [made, real] = [output.path(), &sample(name)]
            .map(|folder| shardwright_config_io::ModelConfig::read(folder).unwrap());
        assert_eq!(
            (made.model_type(), made.model()),
            (real.model_type(), real.model()),
            "{name}"
        );
    }
}

#[test]
fn stacked_layers_with_a_tied_and_padded_embedding_are_taken_apart() {
    let model = listing(&open("megatron-tied-without-args").as_hf().unwrap());
    assert_eq!(model.lines().count(), 20);
    for line in [
        "85676879f1b4cff5 [100, 16] model.embed_tokens.weight",
        "173a6d789fe172fe [16, 16] model.layers.1.self_attn.q_proj.weight",
        "cb011a1143f5aee7 [8, 16] model.layers.1.self_attn.k_proj.weight",
    ] {
        assert!(model.contains(line), "{line}");
    }
    refused(
        Checkpoint::open(sample("megatron-tied-without-args/checkpoint"))
            .unwrap()
            .as_hf(),
        &["no config.json", "num_attention_heads"],
    );
}

#[test]
fn all_that_does_not_fit_the_config_is_listed() {
    refused(
        with_config(
            "dcp-appstate",
            json!({"num_hidden_layers": 1, "vocab_size": 60, "attention_bias": true}),
        ),
        &[
            "not in the model: \"model.layers.1.mlp.up_proj.weight\"",
            "\"lm_head.weight\" is [50, 16], and the config says [60, 16]",
            "missing: \"model.layers.0.self_attn.q_proj.bias\"",
        ],
    );
    refused(
        with_config("dcp-appstate", json!({"tie_word_embeddings": true})),
        &["lm_head.weight", "other values"],
    );
    // Each of these leaves the fused tensors' shapes as they are.
    let other_heads = json!({"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4});
    refused(
        with_config("megatron-dist-dense", other_heads),
        &["num_attention_heads is 8, and the config says 4"],
    );
    refused(
        with_config("megatron-dist-dense", json!({"vocab_size": 40})),
        &["vocab_size is 50"],
    );
}

#[test]
fn a_setting_that_the_mapping_lacks_is_refused_by_name() {
    let copy = writable_copy("megatron-0.16");
    // An argument that is true gets a shorter name, and opcodes that do nothing fill the rest.
    let renamed = [
        &b"\x12\0\0\0rotary_interleaved"[..],
        &b"N0".repeat(7),
        b"K\x000",
    ]
    .concat();
    replace(
        &copy.path().join("common.pt"),
        b"\x23\0\0\0untie_embeddings_and_output_weights",
        &renamed,
    );
    refused(
        Checkpoint::open(&copy).and_then(|source| source.as_hf()),
        &["rotary_interleaved is True"],
    );
}

#[test]
fn a_lost_or_stale_rank_is_named() {
    for (name, file, words) in [
        (
            "megatron-legacy-dense",
            "iter_0000002/mp_rank_01_001/model_optim_rng.pt",
            "mp_rank_01_001/model_optim_rng.pt is missing",
        ),
        (
            "verl-fsdp2",
            "model_world_size_2_rank_1.pt",
            "model_world_size_2_rank_1.pt is missing",
        ),
        (
            "deepspeed-zero3",
            "global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt",
            "rank 1's file",
        ),
        (
            "torch-bin",
            "pytorch_model-00002-of-00002.bin",
            "00002.bin is missing",
        ),
        (
            "torch-bin",
            "pytorch_model.bin.index.json",
            "index is missing",
        ),
        ("dcp-accelerate", "optimizer_0/.metadata", "no .metadata"),
    ] {
        let copy = writable_copy(name);
        fs::remove_file(copy.path().join(file)).unwrap();
        refused(Checkpoint::open(&copy), &["incomplete", words]);
    }
    let copy = writable_copy("mindspeed-dense");
    fs::copy(
        sample("mindspeed-moe/checkpoint/iter_0000001/mp_rank_01_001/model_optim_rng.pt"),
        copy.path()
            .join("iter_0000001/mp_rank_01_001/model_optim_rng.pt"),
    )
    .unwrap();
    refused(Checkpoint::open(&copy), &["different saves"]);
}

#[test]
fn the_tracker_is_read_as_editors_save_it() {
    let copy = writable_copy("megatron-dist-dense");
    let tracker = copy.path().join("latest_checkpointed_iteration.txt");
    for text in ["2\n", "\u{feff}2\r\n", " 0000002 "] {
        fs::write(&tracker, text).unwrap();
        assert_eq!(Checkpoint::open(&copy).unwrap().tensors().len(), 9);
    }
    fs::write(&tracker, "3").unwrap();
    refused(Checkpoint::open(&copy), &["iter_0000003", "missing"]);
    fs::write(&tracker, "../other").unwrap();
    refused(
        Checkpoint::open(&copy),
        &["an iteration or the word release"],
    );
}

#[test]
fn pickles_past_the_limits_are_refused() {
    let deep = [&b"\x80\x02N"[..], &[0x85; 200], b"."].concat();
    // Each tuple holds the last one twice.
    let doubling = (0..60).flat_map(|slot| [b'q', slot, b'h', slot, 0x86]);
    let huge = b"\x80\x02N"
        .iter()
        .copied()
        .chain(doubling)
        .chain(*b".")
        .collect();
    for (pickle, words) in [
        (deep, "100 nested"),
        (huge, "2 GiB"),
        (b"\x80\x02X\xff\xff\xff\x7fab".to_vec(), "truncated"),
    ] {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(".metadata"), pickle).unwrap();
        refused(Checkpoint::open(&folder), &[words]);
    }
}

#[test]
fn a_truncated_file_is_refused() {
    for file in ["model-prezip.pt", "checkpoint/model.pt"] {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.pt");
        fs::write(
            &path,
            fs::read(sample("torch-pt-views").join(file)).unwrap(),
        )
        .unwrap();
        edit(&path, |bytes| bytes.truncate(bytes.len() - 30));
        refused(Checkpoint::open(&path), &["model.pt"]);
    }
}

#[test]
fn entries_are_compared_and_kept() {
    let [early, late] =
        ["early", "late"].map(|name| Checkpoint::open(sample("dcp-entries").join(name)).unwrap());
    let found = compare(&early, &late);
    let entries = found.entries.iter().map(|entry| {
        (
            entry.name.as_str(),
            entry.first.as_deref().unwrap(),
            entry.second.as_deref().unwrap(),
        )
    });
    assert_eq!(
        Vec::from_iter(entries),
        [
            ("optimizer.param_groups.0.lr", "0.01", "0.5"),
            ("step", "3", "999")
        ]
    );
    assert!(found.differences.is_empty());

    let rewritten = reshard(sample("dcp-entries/early"), &degrees("fsdp 3")).unwrap();
    for folder in [rewritten.path(), &sample("resharded-with-entries")] {
        let kept = Checkpoint::open(folder).unwrap();
        assert_eq!(compare(&early, &kept), Comparison::default());
        assert_eq!(compare(&kept, &late).entries.len(), 2);
    }
}

#[test]
fn an_optimizer_that_is_not_listed_is_still_compared() {
    let copy = writable_copy("megatron-legacy-dense");
    // In the middle of the first moments.
    edit(
        &copy
            .path()
            .join("iter_0000002/mp_rank_01_001/distrib_optim.pt"),
        |bytes| {
            bytes[8000] ^= 1;
            drop_checksums(bytes);
        },
    );
    let found = compare(
        &open("megatron-legacy-dense"),
        &Checkpoint::open(&copy).unwrap(),
    );
    assert_eq!(
        Vec::from_iter(
            found
                .differences
                .iter()
                .map(|(difference, _)| difference.tensor())
        ),
        ["optimizer.state.output_layer.weight.exp_avg"]
    );
}

#[test]
fn a_trainers_names_are_not_passed_off_as_a_model() {
    for name in [
        "dcp-appstate/checkpoint",
        "megatron-dist-dense/checkpoint/iter_0000002",
    ] {
        let (source, output) = (
            Checkpoint::open(sample(name)).unwrap(),
            TempDir::new().unwrap(),
        );
        let plan = Reshard::new(&source, &output, &ReshardOptions::default()).unwrap();
        assert!(
            plan.notes()
                .iter()
                .any(|note| note.contains("random weights"))
        );
        plan.write(|_| {}).unwrap();
        assert_eq!(
            names(output.path()),
            ["model.safetensors", "shardwright-trainer-state.pt"]
        );
    }
}

#[test]
fn a_selection_picks_tensors_and_rounds_only_weights() {
    let mut selection = Selection::default();
    selection.only = vec!["*.norm.*".into()];
    selection.skip = vec!["*_sq".into(), "*.step".into()];
    selection.dtype = Some(Dtype::Bf16);
    let source = open("dcp-appstate");
    let selected = source.selected(&selection).unwrap();
    let found = Vec::from_iter(
        selected
            .tensors()
            .map(|tensor| (tensor.name(), tensor.dtype())),
    );
    assert_eq!(
        found,
        [
            ("app.model.model.norm.weight", Dtype::Bf16),
            ("app.optim.state.model.norm.weight.exp_avg", Dtype::F32)
        ]
    );

    let (mut wide, mut narrow) = ([0; 64], [0; 32]);
    source.load(found[0].0, Dtype::F32, &mut wide).unwrap();
    selected.load(found[0].0, Dtype::Bf16, &mut narrow).unwrap();
    for (wide, narrow) in wide.as_chunks().0.iter().zip(narrow.as_chunks().0) {
        let bits = u32::from_le_bytes(*wide);
        assert_eq!(
            u32::from(u16::from_le_bytes(*narrow)),
            (bits + 0x7fff + (bits >> 16 & 1)) >> 16
        );
    }
    assert_eq!(source.as_hf_with(&selection).unwrap().tensors().len(), 1);
    selection.only = vec!["decoder.*".into()];
    refused(
        source.selected(&selection),
        &["no tensor matches \"decoder.*\""],
    );
}

#[test]
fn dict_keys_that_print_alike_hide_no_difference() {
    use shardwright_tensor_files::pickle::Value;
    use shardwright_tensor_files::publish::Target;

    let folder = tempfile::tempdir().unwrap();
    let model = Checkpoint::open(crate::support::fixture("hf-tiny-llama")).unwrap();
    let [first, second] = [1, 2].map(|hidden| {
        let keys = [
            (Value::Int(1), Value::Int(hidden)),
            ("1".into(), Value::Int(0)),
        ];
        // An object is one entry, whatever it holds.
        let object = Value::instance("argparse", "Namespace", Value::dict(keys));
        let path = folder.path().join(format!("{hidden}.pt"));
        let file = std::fs::File::create(&path).unwrap();
        let target = Target::new(file, path);
        let saved = Value::dict([("args", object)]);
        shardwright_tensor_files::torch::archive::write_value(&model, &target, &saved).unwrap();
        Checkpoint::open(&target.path).unwrap()
    });
    let found = first.diff(&second, |_| {}).unwrap();
    assert_eq!(found.entries.len(), 1, "{found:?}");
    assert_eq!(found.entries[0].name, "args.1");
}
