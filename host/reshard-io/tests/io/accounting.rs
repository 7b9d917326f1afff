//! Every file of a source is carried, dispensable or refused, and `diff` sees the same list.

mod destination;
mod values;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;
use shardwright_reshard_io::{
    Checkpoint, Dtype, EntryKind, Error, Export, ExportOptions, Reshard, Selection,
    TensorFileWriter, TensorInfo, Trainer,
};
use tempfile::TempDir;

use crate::support::*;
use crate::trainers::{expected, listing, sample};

/// Adds files whose text is their name.
fn add(folder: impl AsRef<Path>, names: &[&str]) {
    for name in names {
        let path = folder.as_ref().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name).unwrap();
    }
}

fn llama_with(names: &[&str]) -> TempDir {
    let folder = copy_of("hf-tiny-llama");
    add(&folder, names);
    folder
}

fn skipping(pattern: &str) -> Selection {
    let mut selection = Selection::default();
    selection.skip.push(pattern.into());
    selection
}

fn written(source: &Checkpoint) -> Result<TempDir, Error> {
    let output = TempDir::new().unwrap();
    Reshard::new(source, &output, &degrees(""))?.write(|_| {})?;
    Ok(output)
}

fn exported(source: impl AsRef<Path>, trainer: Trainer) -> Result<TempDir, Error> {
    let (source, output) = (Checkpoint::open(source)?, TempDir::new().unwrap());
    Export::new(&source, &output, &ExportOptions::new(trainer), &degrees(""))?.write(|_| {})?;
    Ok(output)
}

fn to_hf(source: impl AsRef<Path>) -> TempDir {
    written(&Checkpoint::open(source).unwrap().as_hf().unwrap()).unwrap()
}

fn differences(first: impl AsRef<Path>, second: impl AsRef<Path>) -> Vec<(EntryKind, String)> {
    let (first, second) = (
        Checkpoint::open(&first).unwrap(),
        Checkpoint::open(&second).unwrap(),
    );
    let found = first.diff(&second, |_| {}).unwrap();
    assert_eq!(found.differences, []);
    Vec::from_iter(
        found
            .entries
            .into_iter()
            .map(|entry| (entry.kind, entry.name)),
    )
}

/// A file of zeros.
fn save(path: &Path, tensors: &[(&str, Dtype, &[u64])]) {
    let infos = tensors
        .iter()
        .map(|(name, dtype, shape)| TensorInfo::new(name, *dtype, shape).unwrap());
    let mut writer = TensorFileWriter::create(path, infos.clone()).unwrap();
    infos.for_each(|info| {
        writer
            .append(info.name(), &vec![0; info.bytes() as usize])
            .unwrap()
    });
    writer.finish_replacing().unwrap();
}

const CARRIED: [&str; 9] = [
    "README.md",
    "LICENSE",
    "figures/loss.png",
    "tokenizer.json",
    "additional_chat_templates/tool_use.jinja",
    "2_Dense/model.safetensors",
    "mm_projector.bin",
    "value_head.safetensors",
    "something-new.xyz",
];
const DISPENSABLE: [&str; 7] = [
    ".gitattributes",
    ".cache/huggingface/download/config.json.lock",
    "figures/.DS_Store",
    "pytorch_model.bin",
    "original/consolidated.00.pth",
    "runs/events.out.tfevents.1",
    "checkpoint-7/model.safetensors",
];

#[test]
fn all_that_a_model_has_beside_it_comes_through_every_form() {
    let source = llama_with(&[&CARRIED[..], &DISPENSABLE].concat());
    let odd = OsStr::from_bytes(b"caf\xe9.txt");
    fs::write(source.path().join(odd), "").unwrap();
    let forms = [Trainer::Megatron, Trainer::MegatronLegacy, Trainer::Dcp];
    let forms = forms.map(|trainer| exported(&source, trainer).unwrap());
    for form in forms.into_iter().chain([split(&source, "tp 2")]) {
        let back = to_hf(&form);
        for name in CARRIED {
            assert_eq!(fs::read_to_string(back.path().join(name)).unwrap(), name);
        }
        assert!(back.path().join(odd).exists());
        assert!(
            DISPENSABLE
                .iter()
                .all(|name| !back.path().join(name).exists())
        );
        assert_eq!(differences(&source, &back), []);
    }
}

#[test]
fn diff_sees_each_file_that_is_lost_or_changed() {
    let whole = llama_with(&CARRIED);
    for name in CARRIED
        .into_iter()
        .chain(["generation_config.json", "config.json"])
    {
        let other = llama_with(&CARRIED);
        if !name.contains("config") {
            fs::write(
                other.path().join(name),
                name.to_uppercase().replace('E', "e"),
            )
            .unwrap();
            assert_eq!(
                differences(&whole, &other),
                [(EntryKind::File, name.into())]
            );
        }
        fs::remove_file(other.path().join(name)).unwrap();
        assert_eq!(
            differences(&other, &whole),
            [(EntryKind::File, name.into())]
        );
    }
}

#[test]
fn diff_compares_settings_and_not_their_spelling() {
    let with = |changes| model(config("llama", changes), &[("w", &[2])]);
    let first =
        with(json!({"rope_theta": 10000, "torch_dtype": "float32", "transformers_version": "4.1"}));
    let respelt =
        with(json!({"rope_theta": 1e4, "dtype": "float32", "transformers_version": "5.0"}));
    assert_eq!(differences(&first, respelt), []);
    let other = with(json!({"rope_theta": 1e6, "dtype": "float16", "new": {"a": 1}}));
    let expected = ["config.new", "config.rope_theta", "config.dtype"]
        .map(|name| (EntryKind::Setting, name.into()));
    assert_eq!(differences(&first, other), expected);
}

#[test]
fn what_cannot_be_carried_stops_the_run_until_it_is_skipped() {
    for name in [
        ".env",
        "tokenizer.json",
        "data",
        "rank-00000-of-00002.safetensors",
    ] {
        let source = copy_of("hf-tiny-llama");
        match name {
            "tokenizer.json" => symlink("../blobs/gone", source.path().join(name)).unwrap(),
            "data" => symlink(source.path(), source.path().join(name)).unwrap(),
            _ => add(&source, &[name]),
        }
        let source = Checkpoint::open(&source).unwrap();
        refused(written(&source), &[&format!("--skip '{name}'")]);
        let without = source.selected(&skipping(name)).unwrap();
        assert_eq!(without.notes(), [""; 0]);
        assert!(!names(written(&without).unwrap().path()).contains(&name.into()));
    }
}

#[test]
fn a_pattern_for_tensors_leaves_the_tokenizer() {
    let folder = llama_with(&["modeling_mine.py", "tokenizer.model"]);
    let source = Checkpoint::open(&folder).unwrap();
    let output = written(&source.selected(&skipping("*model*")).unwrap()).unwrap();
    assert!(
        ["modeling_mine.py", "tokenizer.model"]
            .iter()
            .all(|name| output.path().join(name).exists())
    );
}

#[test]
fn an_adapter_beside_its_base_comes_along_or_is_refused() {
    let adapter = ["adapter_config.json", "adapter_model.safetensors"];
    let folder = llama_with(&adapter);
    assert_eq!(differences(&folder, to_hf(&folder)), []);
    refused(
        exported(&folder, Trainer::Megatron),
        &["without the adapter"],
    );
    let base = Checkpoint::open(&folder)
        .unwrap()
        .selected(&skipping(adapter[1]));
    assert_eq!(
        differences(written(&base.unwrap()).unwrap(), fixture("hf-tiny-llama")),
        []
    );
}

#[test]
fn a_trainers_files_move_with_it_and_stay_out_of_a_published_model() {
    let state = [
        "optimizer.pt",
        "scheduler.pt",
        "rng_state_0.pth",
        "trainer_state.json",
        "global_step3/x.pt",
    ];
    let folder = llama_with(&state);
    let output = split(split(&folder, "fsdp 2"), "");
    assert!(state.iter().all(|name| output.path().join(name).exists()));
    assert_eq!(differences(to_hf(&folder), fixture("hf-tiny-llama")), []);
    assert_eq!(
        differences(&folder, fixture("hf-tiny-llama")).len(),
        state.len()
    );
    assert!(matches!(
        exported(&folder, Trainer::Dcp),
        Err(Error::Optimizer(_))
    ));
}

#[test]
fn a_trainers_numbered_moments_get_their_parameters_names() {
    let name = "transformers-trainer";
    let cut = split(sample(name).join("checkpoint"), "tp 2");
    let output = exported(&cut, Trainer::Dcp).unwrap();
    let found = listing(&Checkpoint::open(&output).unwrap());
    let moments = found
        .split_inclusive('\n')
        .filter(|line| line.contains(" optimizer.state."));
    assert_eq!(String::from_iter(moments), expected(name, "moments.txt"));
    assert_eq!(names(&output.path().join("trainer-state")).len(), 3);
}

#[test]
fn a_module_is_not_taken_for_an_optimizer_by_its_name() {
    let names = ["encoder.optimal_transport.weight", "step_embedding.weight"];
    let folder = model(
        json!({"model_type": "new"}),
        &names.map(|name| (name, &[2u64][..])),
    );
    assert_eq!(differences(&folder, to_hf(&folder)), []);
}

#[test]
fn a_packed_optimizer_survives_safetensors() {
    for name in ["verl-fsdp2", "deepspeed-zero3", "megatron-legacy-dense"] {
        let folder = sample(name).join("checkpoint");
        let through = split(&folder, "fsdp 3");
        let [direct, indirect] =
            [&folder, through.path()].map(|source| exported(source, Trainer::Dcp).unwrap());
        assert_eq!(differences(direct, indirect), [], "{name}");
        fs::remove_file(through.path().join("shardwright-optimizer.pt")).unwrap();
        assert_eq!(
            differences(&folder, through),
            [(EntryKind::Entry, "optimizer.state".into())]
        );
    }
}

#[test]
fn a_stray_file_never_hides_a_checkpoint() {
    let stray = |folder: &TempDir| {
        save(
            &folder.path().join("batch.safetensors"),
            &[("ids", Dtype::U8, &[4])],
        )
    };
    let run = exported(fixture("hf-tiny-llama"), Trainer::Megatron).unwrap();
    let ranks = split(fixture("hf-tiny-llama"), "tp 2");
    for folder in [run, ranks] {
        stray(&folder);
        assert_eq!(
            differences(to_hf(&folder), fixture("hf-tiny-llama")),
            [(EntryKind::File, "batch.safetensors".into())]
        );
    }
    let untracked = TempDir::new().unwrap();
    fs::rename(
        copy_of("hf-tiny-llama").keep(),
        untracked.path().join("checkpoint-3"),
    )
    .unwrap();
    stray(&untracked);
    refused(
        Checkpoint::open(&untracked),
        &["batch.safetensors", "checkpoint-3"],
    );
}

#[test]
fn shards_that_nothing_vouches_for_are_not_written() {
    let folder = TempDir::new().unwrap();
    torch_shard(folder.path(), 1, &[("w", [0, 0], [2, 4])]);
    refused(
        written(&Checkpoint::open(&folder).unwrap()),
        &["--source-ranks"],
    );
}

#[test]
fn a_gguf_file_is_called_by_its_name() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, b"GGUF\x03\0\0\0 and more").unwrap();
    refused(Checkpoint::open(&path), &["GGUF"]);
    refused(Checkpoint::open(&folder), &["GGUF"]);
}
