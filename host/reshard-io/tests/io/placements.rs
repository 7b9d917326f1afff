//! The degrees that planned layouts need.

use std::fs;

use serde_json::{Value, json};
use shardwright_config_io::ModelConfig;
use shardwright_reshard_io::{Checkpoint, Dtype, ExpertStorage, model_tensors};
use tempfile::TempDir;

use crate::support::{
    config, degrees, fixture, holders, model, refused, reshard, split, stored, tensor_files,
};

fn parsed(json: &Value) -> ModelConfig {
    ModelConfig::parse(&json.to_string(), "config.json").unwrap()
}

/// Five layers, of which all but the first have four experts.
fn glm() -> Value {
    let sizes = json!({
        "num_hidden_layers": 5, "hidden_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    });
    config("glm4_moe", sizes)
}

fn checkpoint_of(json: Value) -> TempDir {
    let tensors = model_tensors(&parsed(&json), Dtype::U32, ExpertStorage::Separate).unwrap();
    let shapes = tensors.iter().map(|tensor| (tensor.name(), tensor.shape()));
    model(json, &Vec::from_iter(shapes))
}

fn stages_of_layers(output: &TempDir) -> Vec<usize> {
    let norm = |layer| format!("model.layers.{layer}.input_layernorm.weight");
    (0..5)
        .flat_map(|layer| holders(output, &norm(layer)))
        .collect()
}

#[test]
fn experts_without_tensor_parallelism_lie_whole_on_the_tp_ranks() {
    let output = split(checkpoint_of(glm()), "tp 2 pp 2 ep 4 etp 1");
    let files = tensor_files(&output);
    assert_eq!(files.len(), 8);
    for (rank, file) in files.iter().enumerate() {
        let layer = format!("model.layers.{}", [1, 4][rank / 4]);
        let expert = format!("{layer}.mlp.experts.{}.gate_proj.weight", rank % 4);
        assert_eq!(holders(&output, &expert), [rank]);
        assert_eq!(stored(file, &expert).unwrap().0, [8, 16]);
        for (name, shape) in [
            ("self_attn.q_proj", [2, 16]),
            ("mlp.shared_experts.up_proj", [4, 16]),
        ] {
            assert_eq!(
                stored(file, &format!("{layer}.{name}.weight")).unwrap().0,
                shape
            );
        }
    }
}

#[test]
fn the_ranks_are_the_fewest_that_hold_whole_copies_of_both_meshes() {
    let source = checkpoint_of(glm());
    let name = "model.layers.1.mlp.experts.3.up_proj.weight";
    for (words, ranks, expert_ranks, shape) in [
        ("tp 2 etp 1", 2, vec![0, 1], [8, 16]),
        ("etp 2", 2, vec![0, 1], [4, 16]),
        ("tp 2 etp 4 ep 2", 8, vec![4, 5, 6, 7], [2, 16]),
        ("tp 4 etp 1 ep 2 fsdp 2", 8, vec![1, 3, 5, 7], [2, 16]),
        ("tp 2 fsdp 3 etp 1 ep 4", 12, vec![3, 7, 11], [3, 16]),
    ] {
        let output = split(&source, words);
        let files = tensor_files(&output);
        assert_eq!(
            (files.len(), &holders(&output, name)),
            (ranks, &expert_ranks),
            "{words}"
        );
        assert_eq!(
            stored(&files[expert_ranks[0]], name).unwrap().0,
            shape,
            "{words}"
        );
    }
}

#[test]
fn chunks_go_round_the_stages_and_may_be_empty() {
    let source = checkpoint_of(glm());
    for (words, stages) in [
        ("pp 2 vpp 2", [0, 1, 0, 0, 1]),
        ("pp 2 vpp 3", [0, 1, 0, 1, 0]),
        ("pp 2 vpp 2 stage-layers 0,2,1,2", [1, 1, 0, 1, 1]),
        ("stage-layers 1,0,4,0", [0, 2, 2, 2, 2]),
    ] {
        let output = split(&source, words);
        assert_eq!(stages_of_layers(&output), stages, "{words}");
        assert_eq!(holders(&output, "model.embed_tokens.weight"), [0]);
        assert_eq!(
            holders(&output, "lm_head.weight"),
            [tensor_files(&output).len() - 1]
        );
    }
}

#[test]
fn files_of_two_ways_to_deal_the_layers_are_not_taken_for_one_checkpoint() {
    let source = checkpoint_of(glm());
    let [short, long] = ["stage-layers 1,4", "stage-layers 4,1"].map(|words| split(&source, words));
    fs::copy(&tensor_files(&long)[1], &tensor_files(&short)[1]).unwrap();
    refused(
        Checkpoint::open(&short),
        &["\"layers_0\": 1", "\"layers_0\": 4"],
    );
}

#[test]
fn degrees_that_do_not_suit_the_model_are_refused_with_both_figures() {
    let source = checkpoint_of(glm());
    for (words, cause) in [
        (
            "pp 2 stage-layers 2,2",
            "add up to 4, but the model has 5 layers",
        ),
        (
            "pp 2 stage-layers 1,2,2",
            "list 3 chunks, but pp 2 × vpp 1 is 2",
        ),
        (
            "pp 2 vpp 4",
            "pp × vpp is 8, but the layers can be dealt to at most 7",
        ),
        ("vpp 2", "vpp is 2, but there is no pipeline"),
        ("etp 3", "etp 3 cannot evenly split the 8 elements"),
        ("etp 0", "etp 0"),
        ("tp 65536 etp 65537", "limit of 65536 ranks"),
    ] {
        refused(reshard(&source, &degrees(words)), &[cause]);
    }
    let dense = reshard(fixture("hf-tiny-llama"), &degrees("tp 2 etp 1"));
    refused(dense, &["etp is 1, but no tensor belongs to an expert"]);
    let mut both = degrees("tp 2");
    both.sharding = Some(degrees("tp 2").to_sharding().unwrap());
    refused(reshard(&source, &both), &["either degrees or a sharding"]);
}
