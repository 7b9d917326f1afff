//! Every file of a source is carried, dispensable or refused, and `diff` sees the same list.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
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
fn force_keeps_a_models_card_code_and_tokenizer() {
    let own = [
        "README.md",
        "modeling_mine.py",
        "tokenizer.json",
        "additional_chat_templates/a.jinja",
    ];
    let mut options = degrees("tp 2");
    options.replace = true;
    let force = |source: &Path, taken: &TempDir| {
        Reshard::new(&Checkpoint::open(source)?, taken, &options)?.write(|_| {})
    };
    let taken = llama_with(&own);
    force(&fixture("hf-tiny-llama"), &taken).unwrap();
    assert_eq!(tensor_files(&taken).len(), 2);
    assert!(
        own.iter()
            .all(|name| fs::read_to_string(taken.path().join(name)).unwrap() == *name)
    );
    refused(
        force(llama_with(&["tokenizer.model"]).path(), &taken),
        &["tokenizer.json of another tokenizer"],
    );

    let data = TempDir::new().unwrap();
    save(
        &data.path().join("labels.safetensors"),
        &[("labels", Dtype::U8, &[4])],
    );
    refused(
        force(&fixture("hf-tiny-llama"), &data),
        &["labels.safetensors"],
    );
}

#[test]
fn a_copy_is_as_private_and_as_runnable_as_its_original() {
    let folder = llama_with(&["secret/notes.txt", "run.sh"]);
    for (name, mode) in [("", 0o755), ("secret", 0o700), ("run.sh", 0o755)] {
        fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    let output = split(&folder, "");
    let mode = |name| output.path().join(name).metadata().unwrap().mode();
    assert_eq!(
        [mode("secret/notes.txt") & 0o077, mode("run.sh") & 0o100],
        [0, 0o100]
    );
}

#[test]
fn a_source_that_one_group_may_read_is_not_opened_to_another() {
    let folder = model(json!(null), &[("w", &[2])]);
    let others = rustix::process::getgroups().unwrap().into_iter();
    for group in others.map(|group| group.as_raw()).chain([4242]) {
        let _ = std::os::unix::fs::chown(&folder, None, Some(group));
    }
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o750)).unwrap();
    let file = tensor_files(&split(&folder, "").keep())[0].clone();
    let found = file.metadata().unwrap();
    fs::remove_dir_all(file.parent().unwrap()).unwrap();
    assert_eq!(
        [found.gid(), found.mode() & 0o007],
        [folder.path().metadata().unwrap().gid(), 0]
    );
}

#[test]
fn a_flipped_bit_in_any_record_is_found() {
    // Large enough to be read in several parts, and cut so that they interleave.
    let source = model(json!(null), &[("a", &[600, 400]), ("b", &[3])]);
    let sound = exported(&source, Trainer::Dcp).unwrap();
    let data = sound.path().join("__0_0.distcp");
    let bytes = fs::read(&data).unwrap();
    let start = bytes
        .windows(64)
        .position(|window| window == numbered(16))
        .unwrap();
    for words in ["", "fsdp 7"] {
        split(&sound, words);
    }
    for offset in [0, 400_001, 959_999] {
        edit(&data, |bytes| bytes[start + offset] ^= 4);
        let damaged = Checkpoint::open(&sound).unwrap();
        refused(
            damaged.load("a", Dtype::U32, &mut vec![0; 960_000]),
            &["checksum"],
        );
        refused(
            Checkpoint::open(&sound).unwrap().sha256(|_| {}),
            &["checksum"],
        );
        refused(
            exported(&sound, Trainer::Dcp),
            &["__0_0.distcp", "checksum"],
        );
        let mut options = degrees("fsdp 7");
        refused(reshard(&sound, &options), &["checksum"]);
        options.processes = shardwright_reshard_io::Processes::new(0, 1).ok();
        refused(reshard(&sound, &options), &["checksum"]);
        fs::write(&data, &bytes).unwrap();
    }
}

fn rounded(folder: &TempDir, dtype: Dtype) -> Checkpoint {
    let mut selection = Selection::default();
    selection.dtype = Some(dtype);
    Checkpoint::open(folder)
        .unwrap()
        .selected(&selection)
        .unwrap()
}

#[test]
fn rounding_refuses_to_overflow() {
    for (value, dtype, fits) in [
        (65519.0, Dtype::F16, true),
        (-65520.0, Dtype::F16, false),
        (f32::INFINITY, Dtype::F16, true),
        (f32::MAX, Dtype::Bf16, false),
    ] {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.safetensors");
        raw_file(
            &path,
            r#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#,
            &value.to_le_bytes(),
        );
        match written(&rounded(&folder, dtype)) {
            Ok(_) => assert!(fits, "{value}"),
            failed => refused(
                failed.inspect_err(|_| assert!(!fits)),
                &["\"w\"", "infinite"],
            ),
        }
    }
}

#[test]
fn rounding_spares_all_that_a_quantiser_keeps_and_sets_every_type_in_the_config() {
    let stated = json!({"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "quantization_config": {"dtype": "int4"}});
    let folder = model(stated, &[("w", &[1])]);
    let floats = [
        "a.weight",
        "a.weight.absmax",
        "a.weight.nested_quant_map",
        "b.SCB",
        "b.bias",
        "b.new",
        "c.weight",
    ];
    let mut tensors = Vec::from_iter(floats.map(|name| (name, Dtype::F32, &[2u64][..])));
    tensors.push(("b.weight", Dtype::I8, &[2]));
    save(&tensor_files(&folder)[0], &tensors);
    let narrow = rounded(&folder, Dtype::Bf16);
    let changed = narrow
        .tensors()
        .filter(|tensor| tensor.dtype() == Dtype::Bf16);
    assert_eq!(
        Vec::from_iter(changed.map(TensorInfo::name)),
        ["b.bias", "c.weight"]
    );
    let text = fs::read_to_string(written(&narrow).unwrap().path().join("config.json")).unwrap();
    assert_eq!(
        [
            text.matches("bfloat16").count(),
            text.matches("int4").count()
        ],
        [2, 1]
    );
}

#[test]
fn a_quantised_model_needs_every_part_of_every_weight() {
    let plain = Checkpoint::open(fixture("hf-tiny-llama")).unwrap();
    let module = "model.layers.1.mlp.up_proj.";
    let forms: [&[(&str, Dtype)]; 2] = [
        &[("weight", Dtype::I8), ("weight_scale_inv", Dtype::F32)],
        &[
            ("qweight", Dtype::I32),
            ("qzeros", Dtype::I32),
            ("scales", Dtype::F16),
        ],
    ];
    for (parts, lost) in forms
        .into_iter()
        .flat_map(|parts| (0..=parts.len()).map(move |lost| (parts, lost)))
    {
        let mut stated: serde_json::Value =
            serde_json::from_slice(&fs::read(fixture("hf-tiny-llama/config.json")).unwrap())
                .unwrap();
        stated["quantization_config"] = json!({});
        let folder = model(stated, &[("w", &[1])]);
        let others = plain
            .tensors()
            .filter(|tensor| !tensor.name().starts_with(module));
        let mut tensors =
            Vec::from_iter(others.map(|tensor| (tensor.name(), tensor.dtype(), tensor.shape())));
        let own = Vec::from_iter(
            parts
                .iter()
                .map(|(name, dtype)| (format!("{module}{name}"), *dtype)),
        );
        let kept = own.iter().enumerate().filter(|(index, _)| *index != lost);
        tensors.extend(kept.map(|(_, (name, dtype))| (name.as_str(), *dtype, &[88u64, 64][..])));
        save(&tensor_files(&folder)[0], &tensors);
        match Checkpoint::open(&folder).unwrap().as_hf() {
            found if lost == parts.len() => drop(found.unwrap()),
            found => refused(found, &["missing", module]),
        }
    }
}

#[test]
fn a_gguf_file_is_called_by_its_name() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, b"GGUF\x03\0\0\0 and more").unwrap();
    refused(Checkpoint::open(&path), &["GGUF"]);
    refused(Checkpoint::open(&folder), &["GGUF"]);
}
