//! Layers that AWQ or GPTQ has packed, under tensor parallelism.

use std::fs;

use serde_json::{Value, json};
use shardwright_reshard_io::{Checkpoint, Dtype, Error, TensorFileWriter, TensorInfo};
use tempfile::TempDir;

use crate::support::{
    assert_shards, config, degrees, numbered, refused, reshard, split, tensor_files,
};
use crate::trainers::{expected, listing, open, sample};

const UP: &str = "model.layers.0.mlp.up_proj";
const DOWN: &str = "model.layers.0.mlp.down_proj";

/// A layer of 4 bits with 96 inputs and 16 outputs as GPTQ packs it, in a config with these changes.
fn gptq(module: &str, groups: u64, changes: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    let parts = [
        ("qweight", &[12, 16][..]),
        ("qzeros", &[groups, 2]),
        ("scales", &[groups, 16]),
        ("g_idx", &[96]),
    ];
    let infos = parts.map(|(part, shape)| {
        TensorInfo::new(&format!("{module}.{part}"), Dtype::I32, shape).unwrap()
    });
    let mut writer =
        TensorFileWriter::create(folder.path().join("model.safetensors"), infos.clone()).unwrap();
    for info in infos {
        writer
            .append(info.name(), &numbered(info.shape().iter().product()))
            .unwrap();
    }
    writer.finish().unwrap();
    let mut scheme = json!({"quant_method": "gptq", "bits": 4, "group_size": 16});
    scheme
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    let config = config("llama", json!({"quantization_config": scheme}));
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn at(source: &TempDir, words: &str) -> Result<TempDir, Error> {
    reshard(source, &degrees(words))
}

#[test]
fn a_rank_has_the_shards_that_the_quantisers_unpack_to_its_part() {
    for name in ["awq", "gptq-reordered"] {
        let cut = split(sample(name).join("checkpoint"), "tp 4");
        assert_eq!(
            listing(&Checkpoint::open(&cut).unwrap()),
            listing(&open(name))
        );
        let alone = Checkpoint::open(&tensor_files(&cut)[3]).unwrap();
        assert_eq!(listing(&alone), expected(name, "last_of_4.txt"), "{name}");
    }
}

#[test]
fn inputs_are_cut_with_their_groups_unless_any_rank_may_need_any() {
    let halves = |len: u64| [Vec::from_iter(0..len / 2), Vec::from_iter(len / 2..len)];
    for (groups, changes, has_all) in [
        (6, json!({}), false),
        (6, json!({"desc_act": true}), true),
        (1, json!({"group_size": -1}), true),
    ] {
        let cut = split(gptq(DOWN, groups, changes), "tp 2");
        assert_shards(&cut, &format!("{DOWN}.qweight"), 0, &halves(12));
        assert_shards(&cut, &format!("{DOWN}.g_idx"), 0, &halves(96));
        let rows = if has_all {
            [(); 2].map(|()| Vec::from_iter(0..groups))
        } else {
            halves(groups)
        };
        assert_shards(&cut, &format!("{DOWN}.scales"), 0, &rows);
        assert_shards(&cut, &format!("{DOWN}.qzeros"), 0, &rows);
    }
}

#[test]
fn a_cut_inside_a_group_or_a_word_is_refused() {
    refused(
        at(&gptq(DOWN, 6, json!({})), "tp 4"),
        &["24 of 96 inputs", "groups of 16"],
    );
    // The second group is short, so two groups are not two halves.
    refused(
        at(&gptq(DOWN, 2, json!({"group_size": 64})), "tp 2"),
        &["48 of 96 inputs", "groups of 64"],
    );
    refused(
        at(&gptq(UP, 6, json!({})), "tp 4"),
        &["4 of 16 outputs", "packed runs of 8"],
    );
}

#[test]
fn other_packings_are_refused() {
    for (changes, cause) in [
        (json!({"checkpoint_format": "marlin"}), "marlin"),
        (json!({"is_marlin_format": true}), "marlin"),
        (json!({"quant_method": "awq", "version": "GEMV"}), "gemv"),
        (
            json!({"quant_method": "awq"}),
            "not packed as the quantization_config says",
        ),
        (json!({"quant_method": "exl2"}), "only AWQ and GPTQ"),
        (
            json!({"group_size": 32}),
            "not packed as the quantization_config says",
        ),
        (
            json!({"dynamic": {"+:.*down.*": {"desc_act": true}}}),
            "desc_act",
        ),
    ] {
        refused(at(&gptq(DOWN, 6, changes), "tp 2"), &[cause]);
    }
}
