//! The splits and files that other systems are known to have got wrong.

use std::fs;

use serde_json::{Value, json};
use shardwright_reshard_io::{
    Checkpoint, Dtype, OpenOptions, TensorFile, TensorFileWriter, TensorInfo,
};
use tempfile::TempDir;

use crate::support::*;

fn runs(count: u64, len: u64, start: impl Fn(u64) -> u64) -> Vec<Vec<u64>> {
    (0..count)
        .map(|rank| (start(rank)..start(rank) + len).collect())
        .collect()
}

#[test]
fn fsdp_cuts_by_the_ceiling_rule() {
    let source = model(Value::Null, &[("five", &[5, 2]), ("seven", &[7])]);
    assert_shards(
        &split(&source, "fsdp 3"),
        "seven",
        0,
        &[&[0, 1, 2][..], &[3, 4, 5], &[6]],
    );
    assert_shards(
        &split(&source, "fsdp 4"),
        "five",
        0,
        &[&[0, 1][..], &[2, 3], &[4], &[]],
    );
}

#[test]
fn fsdp_over_tp_cuts_by_tp_first() {
    let source = model(Value::Null, &[("mlp.up_proj.weight", &[6, 2])]);
    assert_shards(
        &split(&source, "tp 2 fsdp 2"),
        "mlp.up_proj.weight",
        0,
        &[&[0, 1][..], &[3, 4], &[2], &[5]],
    );
}

#[test]
fn gate_and_up_are_cut_each_on_its_own() {
    let name = "model.layers.0.mlp.gate_up_proj.weight";
    let two = split(model(config("phi3", json!({})), &[(name, &[8, 4])]), "tp 2");
    assert_shards(&two, name, 0, &[[0, 1, 4, 5], [2, 3, 6, 7]]);
    let four = split(&two, "tp 4");
    assert_shards(&four, name, 0, &[[0, 4], [1, 5], [2, 6], [3, 7]]);
    assert_shards(&split(&four, ""), name, 0, &[[0, 1, 2, 3, 4, 5, 6, 7]]);
}

#[test]
fn fused_qkv_with_copied_kv_heads() {
    let name = "model.layers.0.self_attn.qkv_proj.weight";
    let four = split(model(config("phi3", json!({})), &[(name, &[8, 4])]), "tp 4");
    assert_shards(
        &four,
        name,
        0,
        &[[0, 4, 6], [1, 4, 6], [2, 5, 7], [3, 5, 7]],
    );
    assert_shards(
        &split(&four, "tp 2"),
        name,
        0,
        &[[0, 1, 4, 6], [2, 3, 5, 7]],
    );
}

#[test]
fn with_more_ranks_than_kv_heads_neighbours_share_one() {
    let name = "model.layers.0.self_attn.k_proj.weight";
    let sizes = json!({"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128});
    let eight = split(
        model(config("llama", sizes), &[(name, &[512, 2048])]),
        "tp 8",
    );
    assert_shards(&eight, name, 0, &runs(8, 128, |rank| rank / 2 * 128));
    assert_shards(&split(&eight, ""), name, 0, &runs(1, 512, |_| 0));
}

#[test]
fn replicas_are_not_shards() {
    let state = |what| format!("optim.state.model.layers.0.mlp.down_proj.weight.{what}");
    let (first, second, step) = (state("exp_avg"), state("exp_avg_sq"), state("step"));
    let (norm, bias) = ("model.norm.weight", "model.layers.0.mlp.down_proj.bias");
    let tensors: [(&str, &[u64]); 5] = [
        (norm, &[4]),
        (bias, &[2]),
        (&first, &[2, 4]),
        (&second, &[2, 4]),
        (&step, &[]),
    ];
    let two = split(model(config("llama", json!({})), &tensors), "tp 2");
    assert_shards(&two, norm, 0, &[[0, 1, 2, 3]; 2]);
    assert_shards(&two, bias, 0, &[[0, 1]; 2]);
    assert_shards(&two, &first, 1, &[[0, 1], [2, 3]]);
    assert_shards(&two, &second, 1, &[[0, 1], [2, 3]]);
    assert_eq!(holders(&two, &step), [0, 1]);
    assert_shards(&split(&two, ""), norm, 0, &[[0, 1, 2, 3]]);

    replace(
        &tensor_files(&two)[1],
        &numbered(4),
        &[1, 2, 3, 5].map(u32::to_le_bytes).concat(),
    );
    let words = [norm, "(rank 0)", "(rank 1)", "disagree"];
    let checkpoint = Checkpoint::open(&two).unwrap();
    refused(reshard(&two, &degrees("")), &words);
    refused(checkpoint.sha256(|_| {}), &words);
    refused(checkpoint.diff(&checkpoint, |_| {}), &words);
    refused(checkpoint.load(norm, Dtype::U32, &mut [0; 16]), &words);
}

#[test]
fn vocabulary_padding_is_stripped_and_added_again() {
    let mut folder = model(Value::Null, &[("lm_head.weight", &[50_257, 2])]);
    for (tp, multiple, per_rank) in [(2, 256, 25_216), (8, 1024, 6_400), (2, 64, 25_152)] {
        let mut options = degrees(&format!("tp {tp}"));
        options.vocab_multiple = multiple;
        folder = reshard(&folder, &options).unwrap();
        assert_shards(
            &folder,
            "lm_head.weight",
            0,
            &runs(tp, per_rank, |rank| rank * per_rank),
        );
    }
    assert_shards(
        &split(&folder, ""),
        "lm_head.weight",
        0,
        &runs(1, 50_257, |_| 0),
    );
}

#[test]
fn fp8_scales_follow_whole_blocks() {
    let (weight, scales) = (
        "layers.0.mlp.up_proj.weight",
        "layers.0.mlp.up_proj.weight_scale_inv",
    );
    let (uncut, its_scales) = (
        "self_attn.kv_a_proj_with_mqa.weight",
        "self_attn.kv_a_proj_with_mqa.weight_scale_inv",
    );
    let fp8 = config(
        "llama",
        json!({"quantization_config": {"weight_block_size": [128, 128]}}),
    );
    // The rows of DeepSeek-V3's matrices; one block of its 56 columns is enough.
    let source = model(
        fp8,
        &[
            (weight, &[18_432, 2]),
            (scales, &[144, 1]),
            (uncut, &[576, 2]),
            (its_scales, &[5, 1]),
        ],
    );
    let sixteen = split(&source, "tp 16");
    assert_shards(&sixteen, weight, 0, &runs(16, 1152, |rank| rank * 1152));
    assert_shards(&sixteen, scales, 0, &runs(16, 9, |rank| rank * 9));
    assert_shards(&sixteen, its_scales, 0, &runs(16, 5, |_| 0));
    refused(
        reshard(&source, &degrees("tp 32")),
        &[scales, "576", "blocks of 128"],
    );
}

#[test]
fn tensor_parallel_sizes_that_do_not_divide_are_refused() {
    let sizes = json!({"hidden_size": 28, "num_attention_heads": 28, "num_key_value_heads": 4});
    let source = model(
        config("qwen2", sizes),
        &[
            ("self_attn.q_proj.bias", &[28]),
            ("self_attn.k_proj.bias", &[4]),
        ],
    );
    let legal = (1..=56).filter(|tp| reshard(&source, &degrees(&format!("tp {tp}"))).is_ok());
    assert!(legal.eq([1, 2, 4, 28]));
    refused(reshard(&source, &degrees("tp 7")), &["4 KV heads"]);
    refused(reshard(&source, &degrees("tp 8")), &["28 query heads"]);
}

#[test]
fn a_missing_shard_is_named() {
    let without = |lost: u32, name: &str| {
        let folder = TempDir::new().unwrap();
        for (rank, (row, rows)) in (0..)
            .zip([(0, 2), (2, 2), (4, 1), (5, 0)])
            .filter(|(rank, _)| rank + 1 != lost)
        {
            torch_shard(
                folder.path(),
                rank + 1,
                &[
                    ("w", [row, 0], [rows, 3]),
                    (name, [0, u64::from(rank) * 2], [2, 2]),
                ],
            );
        }
        folder
    };
    let mut rows = [0; 15];
    Checkpoint::open(split(without(0, "c"), ""))
        .unwrap()
        .load("w", Dtype::U8, &mut rows)
        .unwrap();
    assert_eq!(rows, [1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3]);
    refused(
        Checkpoint::open(without(2, "c")),
        &[
            "shard-00002",
            "rows [2,4) of tensor \"w\"",
            "columns [2,4) of tensor \"c\"",
        ],
    );

    let short = Checkpoint::open(without(4, "c")).unwrap();
    assert_eq!(short.tensor("c").unwrap().shape(), [2, 6]);
    assert!(short.notes()[0].contains("inferred"));
    let mut four_ranks = OpenOptions::default();
    four_ranks.ranks = Some(4);
    refused(
        Checkpoint::open_with(without(4, "c"), &four_ranks),
        &["shard-00004", "missing"],
    );
    let with_config = without(4, "lm_head.weight");
    fs::write(
        with_config.path().join("config.json"),
        config("llama", json!({"hidden_size": 8, "vocab_size": 2})).to_string(),
    )
    .unwrap();
    refused(
        Checkpoint::open(&with_config),
        &["lm_head.weight", "[2, 6]", "[2, 8]"],
    );
}

#[test]
fn unusual_safetensors_files_are_read_or_refused() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.safetensors");
    let open = |dtype: &str, shape: &str, end: usize, data: &[u8]| {
        let mut header =
            format!(r#"{{"t":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,{end}]}}}}"#);
        while header.len() % 4 != 2 {
            header.insert(1, ' ');
        }
        raw_file(&path, &header, data);
        TensorFile::open(&path)
    };
    let mut value = [0; 4];
    open("F32", "[]", 4, &1.5f32.to_le_bytes())
        .unwrap()
        .read("t", 0, &mut value)
        .unwrap();
    assert_eq!(f32::from_le_bytes(value), 1.5);
    assert_eq!(
        open("F32", "[0,3]", 0, &[])
            .unwrap()
            .tensor("t")
            .unwrap()
            .bytes(),
        0
    );
    refused(
        open("F32", "[1000,1000]", 4, &[0; 4]),
        &["\"t\"", "4000000 bytes"],
    );
    refused(open("F32", "[1]", 4, &[0; 3]), &["truncated", "\"t\""]);
    refused(open("F32", "[1]", 4, &[0; 5]), &["1 bytes follow"]);

    fs::write(&path, 132_095_296u64.to_le_bytes()).unwrap();
    refused(TensorFile::open(&path), &["132095296", "limit"]);
    let long_names = (0..2)
        .map(|n| TensorInfo::new(&n.to_string().repeat(50_000_001), Dtype::U8, &[0]).unwrap());
    refused(
        TensorFileWriter::create(folder.path().join("long"), long_names),
        &["limit is 100000000"],
    );

    let mut columns = degrees("tp 2");
    columns
        .rules
        .add_toml("[[rule]]\nmatch = 't'\nsplit = 'row'", "rules")
        .unwrap();
    open("F4", "[2,4]", 4, &[10, 11, 12, 13]).unwrap();
    let halves = reshard(&folder, &columns).unwrap();
    assert!(
        tensor_files(&halves)
            .iter()
            .map(|file| stored(file, "t").unwrap().1)
            .eq([[10, 12], [11, 13]])
    );
    open("F4", "[2,6]", 6, &[0; 6]).unwrap();
    refused(reshard(&folder, &columns), &["\"t\"", "inside a byte"]);
}
