//! Tied embeddings, towers and prediction layers on the stages of a pipeline.

use serde_json::{Value, json};
use shardwright_reshard_io::Checkpoint;
use tempfile::TempDir;

use crate::support::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const LAYER: &str = "model.layers.1.mlp.up_proj.weight";

fn two_layers(family: &str, mut keys: Value, names: &[&str]) -> TempDir {
    keys["num_hidden_layers"] = 2.into();
    let tensors = Vec::from_iter(names.iter().map(|&name| (name, &[4, 4][..])));
    model(config(family, keys), &tensors)
}

#[test]
fn a_tied_matrix_is_on_both_ends_under_either_name() {
    let tied = || json!({"tie_word_embeddings": true});
    for (family, keys) in [
        ("llama", tied()),
        ("cohere2", json!({})),
        ("a_new_family", json!({})),
    ] {
        for name in [EMBEDDING, HEAD] {
            let stages = split(two_layers(family, keys.clone(), &[name, LAYER]), "pp 2");
            assert_eq!(holders(&stages, name), [0, 1], "{family} {name}");
        }
    }
    let untied = split(
        two_layers("a_new_family", json!({}), &[EMBEDDING, HEAD]),
        "pp 2",
    );
    assert_eq!(
        [holders(&untied, EMBEDDING), holders(&untied, HEAD)],
        [[0], [1]]
    );
}

#[test]
fn towers_are_whole_on_the_first_stage_and_prediction_layers_on_the_last() {
    let tower = "vision_tower.encoder.layers.1.self_attn.q_proj.weight";
    let (predictor, fusion) = ("mtp.layers.0.mlp.up_proj.weight", "mtp.fc.weight");
    let source = two_layers(
        "qwen3",
        json!({}),
        &[EMBEDDING, LAYER, tower, predictor, fusion],
    );
    let output = split(&source, "tp 2 pp 2");
    for (name, ranks, rows) in [
        (tower, [0, 1], 4),
        (predictor, [2, 3], 2),
        (fusion, [2, 3], 4),
    ] {
        assert_eq!(holders(&output, name), ranks);
        assert_eq!(
            stored(&tensor_files(&output)[ranks[1]], name).unwrap().0,
            [rows, 4]
        );
    }

    let mut options = degrees("tp 2 pp 2");
    options
        .rules
        .add_toml(
            "[[rule]]\nmatch = 'encoder.layers.*.self_attn.q_proj'\nsplit = 'column'",
            "mine",
        )
        .unwrap();
    let output = reshard(&source, &options).unwrap();
    assert_eq!(holders(&output, tower), [0, 1]);
    assert_eq!(stored(&tensor_files(&output)[0], tower).unwrap().0, [2, 4]);
}

#[test]
fn the_layers_of_an_unknown_stack_are_not_taken_for_the_decoder() {
    let other = "eyes.encoder.layers.1.mlp.up_proj.weight";
    let source = two_layers("llama", json!({}), &[EMBEDDING, LAYER, other]);
    let mut options = degrees("pp 2");
    refused(
        reshard(&source, &options),
        &["eyes.encoder.layers.*.mlp.up_proj", "stage"],
    );
    options
        .rules
        .add_toml("[[rule]]\nmatch = 'eyes.**'\nstage = 'first'", "mine")
        .unwrap();
    assert_eq!(holders(&reshard(&source, &options).unwrap(), other), [0]);
}

#[test]
fn inferred_shapes_are_checked_against_the_language_model_alone() {
    let open = |name: &str| {
        let folder = TempDir::new().unwrap();
        let whole = [(EMBEDDING, [0, 0], [5, 4]), (LAYER, [0, 0], [4, 4])];
        torch_shard(
            folder.path(),
            1,
            &[whole[0], whole[1], (name, [0, 0], [2, 2])],
        );
        let text = json!({"model_type": "gemma3", "text_config": config("gemma3_text", json!({}))});
        std::fs::write(folder.path().join("config.json"), text.to_string()).unwrap();
        Checkpoint::open(&folder)
    };
    open("vision_tower.encoder.layers.0.self_attn.q_proj.weight").unwrap();
    open("eyes.encoder.layers.0.self_attn.q_proj.weight").unwrap();
    refused(
        open("model.layers.0.self_attn.q_proj.weight"),
        &["incomplete", "[4, 4]"],
    );
}

#[test]
fn a_folded_pipeline_ends_on_its_first_stage() {
    let layers = [0, 1, 2, 3].map(|layer| format!("model.layers.{layer}.mlp.up_proj.weight"));
    let names = [EMBEDDING, "model.norm.weight"]
        .into_iter()
        .chain(layers.iter().map(String::as_str));
    let tensors = Vec::from_iter(names.map(|name| (name, &[4, 4][..])));
    let keys = json!({"num_hidden_layers": 4, "tie_word_embeddings": true});
    let mut sharding = degrees("pp 2 vpp 2").to_sharding().unwrap();
    sharding.folded = true;
    let mut options = degrees("");
    options.sharding = Some(sharding);
    let output = reshard(model(config("llama", keys), &tensors), &options).unwrap();
    let stages = Vec::from_iter(tensors.iter().map(|(name, _)| holders(&output, name)));
    assert_eq!(stages, [[0], [0], [0], [1], [1], [0]]);
}
