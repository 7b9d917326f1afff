//! Checkpoints written by other software, and by the first version of this crate.

use std::path::Path;

use serde_json::{Map, Value, json};
use shardwright_reshard_io::{Checkpoint, Format};

use crate::support::*;

#[track_caller]
fn assert_hashes(path: impl AsRef<Path>, name: &str) {
    let expected: Value =
        serde_json::from_slice(&std::fs::read(fixture(&format!("{name}.expected.json"))).unwrap())
            .unwrap();
    let checkpoint = Checkpoint::open(path).unwrap();
    let found = checkpoint
        .tensors()
        .zip(checkpoint.sha256(|_| {}).unwrap())
        .map(|(tensor, hash)| {
            let hex: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
            (
                tensor.name().to_owned(),
                json!({"dtype": tensor.dtype(), "shape": tensor.shape(), "sha256": hex}),
            )
        });
    assert_eq!(Value::Object(found.collect::<Map<_, _>>()), expected);
}

#[test]
fn hashes_survive_a_chain_of_reshards() {
    let any_model = ["fsdp 3", "fsdp 7", "", "fsdp 2"];
    let llama = ["tp 2", "tp 8 pp 2", "fsdp 5", "tp 4 fsdp 3", "tp 1", ""];
    for (name, format, chain) in [
        ("dcp-2x2", Format::TorchSafetensors, &any_model[..]),
        ("dcp-native-2x2", Format::TorchNative, &any_model),
        ("dcp-native-strided", Format::TorchNative, &any_model),
        ("hf-tiny-llama", Format::Safetensors, &llama),
    ] {
        assert_eq!(Checkpoint::open(fixture(name)).unwrap().format(), format);
        let mut folder = copy_of(name);
        assert_hashes(&folder, name);
        for words in chain {
            folder = split(&folder, words);
            assert_hashes(&folder, name);
        }
    }
}

#[test]
fn entries_that_are_not_tensors_are_listed() {
    let checkpoint = Checkpoint::open(fixture("dcp-native-2x2")).unwrap();
    assert_eq!(checkpoint.entries().len(), 12);
    assert!(
        checkpoint
            .entries()
            .any(|name| name == "optim.param_groups.0.lr")
    );
}

#[test]
fn version_1_rank_files_still_open_and_are_what_is_written() {
    assert_hashes(fixture("rank-files-v1"), "dcp-2x2");
    let fused = model(
        config("phi3", json!({})),
        &[
            ("lm_head.weight", &[5, 4]),
            ("self_attn.qkv_proj.weight", &[8, 4]),
        ],
    );
    let stored = Checkpoint::open(fixture("rank-files-v1-tp")).unwrap();
    assert_eq!(
        stored
            .diff(&Checkpoint::open(&fused).unwrap(), |_| {})
            .unwrap()
            .differences,
        []
    );

    let bytes = |folder: &Path| {
        tensor_files(folder)
            .iter()
            .map(|file| std::fs::read(file).unwrap())
            .collect::<Vec<_>>()
    };
    assert!(bytes(split(fixture("dcp-2x2"), "fsdp 3").path()) == bytes(&fixture("rank-files-v1")));
    assert!(bytes(split(&fused, "tp 2").path()) == bytes(&fixture("rank-files-v1-tp")));
}
