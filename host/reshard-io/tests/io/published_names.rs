//! Files that transformers loads, though `save_pretrained` would write them otherwise.

use serde_json::json;
use shardwright_reshard_io::{Checkpoint, Dtype, Error, Export, ExportOptions, Trainer};
use tempfile::TempDir;

use crate::recorded::*;
use crate::support::{degrees, refused};

fn tiny(model_type: &str) -> Recorded {
    tiny_models()
        .find(|entry| entry.config["model_type"] == model_type)
        .unwrap()
}

fn renamed(tensors: &Numbered, changes: &[(&str, &str)]) -> Numbered {
    let rename = |name: &String| {
        changes
            .iter()
            .fold(name.clone(), |name, (from, to)| name.replacen(from, to, 1))
    };
    tensors
        .iter()
        .map(|(name, tensor)| (rename(name), tensor.clone()))
        .collect()
}

/// What `--to dcp` makes of a folder with these tensors.
fn as_live(entry: &Recorded, tensors: &Numbered) -> Result<Checkpoint, Error> {
    let (folder, output) = (entry.folder(tensors, Dtype::U32), TempDir::new().unwrap());
    let plan = Export::new(
        &Checkpoint::open(&folder)?,
        &output,
        &ExportOptions::new(Trainer::Dcp),
        &degrees(""),
    )?;
    Ok(plan.checkpoint().clone())
}

#[test]
fn published_files_get_the_names_of_a_live_model() {
    let deepseek = [
        ("model.", ""),
        ("embed_tokens", "embed"),
        ("hc_head.hc_", "hc_head_"),
        ("attn.norm", "attn.kv_norm"),
    ];
    for (family, changes) in [
        ("gpt2", &[("transformer.", "")][..]),
        ("bloom", &[("transformer.", "")]),
        ("opt", &[("model.", "")]),
        ("deepseek_v4", &deepseek),
        ("gemma3", &[("vision_tower.", "vision_tower.vision_model.")]),
        ("qwen3_5_moe_text", &[("model.", "model.language_model.")]),
    ] {
        let entry = tiny(family);
        let live = as_live(&entry, &renamed(&entry.saved, changes)).unwrap();
        assert_holds(&live, &entry.numbered_live(), &entry.config);
    }
}

#[test]
fn a_class_without_a_vocabulary_head_gets_none() {
    let mut entry = tiny("gemma2");
    let body = renamed(&entry.saved, &[("model.", "")]);
    entry.config["architectures"] = json!(["Gemma2Model"]);
    assert_holds(&as_live(&entry, &body).unwrap(), &body, &entry.config);

    let mut scored = entry.saved.clone();
    scored.insert("score.weight".into(), (vec![1, 24], 0));
    entry.config["architectures"] = json!(["Gemma2ForSequenceClassification"]);
    assert_holds(&as_live(&entry, &scored).unwrap(), &scored, &entry.config);
}

#[test]
fn experts_that_were_published_the_other_way_round_are_transposed() {
    let (entry, name) = (
        tiny("qwen3_vl_moe"),
        "model.language_model.layers.0.mlp.experts.down_proj",
    );
    let mut published = entry.saved.clone();
    published.insert(name.into(), (vec![3, 14, 24], 0));
    let mut bytes = vec![0; 4 * 3 * 14 * 24];
    as_live(&entry, &published)
        .unwrap()
        .load(name, Dtype::U32, &mut bytes)
        .unwrap();
    let of_expert = |expert: u32| {
        (0..24).flat_map(move |row| (0..14).map(move |column| (expert * 14 + column) * 24 + row))
    };
    assert_eq!(
        bytes,
        Vec::from_iter((0..3).flat_map(of_expert).flat_map(u32::to_le_bytes))
    );
}

#[test]
fn block_scales_are_stacked_with_their_experts_and_other_attachments_are_refused() {
    let mut entry = tiny("mixtral");
    entry.config["quantization_config"] = json!({"quant_method": "fp8"});
    let with = |ending: &str| {
        let weights = entry.saved.keys().filter(|name| name.contains(".experts."));
        let attached = weights
            .zip(0..)
            .map(|(name, number)| (format!("{name}{ending}"), (vec![1, 1], number)));
        Numbered::from_iter(entry.saved.clone().into_iter().chain(attached))
    };
    let live = as_live(&entry, &with("_scale_inv")).unwrap();
    let mut bytes = [0; 24];
    live.load(
        "model.layers.0.mlp.experts.gate_up_proj_scale_inv",
        Dtype::U32,
        &mut bytes,
    )
    .unwrap();
    // Each expert's w1 and w3, which sort around its w2.
    assert_eq!(
        bytes,
        *[0u32, 2, 3, 5, 6, 8].map(u32::to_le_bytes).as_flattened()
    );
    let (folder, output) = (
        entry.folder(&with("_scale_inv"), Dtype::U32),
        TempDir::new().unwrap(),
    );
    let options = ExportOptions::new(Trainer::Dcp);
    let plan = Export::new(
        &Checkpoint::open(&folder).unwrap(),
        &output,
        &options,
        &degrees(""),
    )
    .unwrap();
    assert_holds(
        &plan.checkpoint().as_hf().unwrap(),
        &with("_scale_inv"),
        &entry.config,
    );

    refused(
        as_live(&entry, &with("_zero_point")),
        &["w1.weight_zero_point", "can be joined"],
    );
    let mut stacked = entry.numbered_live();
    stacked.insert(
        "model.layers.0.mlp.experts.down_proj_scale".into(),
        (vec![3], 0),
    );
    let folder = entry.folder(&stacked, Dtype::U32);
    refused(
        Checkpoint::open(&folder).unwrap().as_hf(),
        &["down_proj_scale", "cannot be parted"],
    );
}

#[test]
fn the_live_names_of_an_unknown_family_are_not_guessed() {
    for (family, doubt) in [
        ("mixtral", "stacks its experts"),
        ("llava", "its parts"),
        ("gemma2", "ties"),
    ] {
        let mut entry = tiny(family);
        entry.config["model_type"] = "novel".into();
        refused(
            as_live(&entry, &entry.saved),
            &["\"novel\" is not known", doubt],
        );
    }
    let mut dense = tiny("llama");
    dense.config["model_type"] = "novel".into();
    let live = as_live(&dense, &dense.saved).unwrap();
    assert_holds(&live, &dense.saved, &dense.config);
    assert!(live.notes()[0].contains("neither renamed nor checked"));
}
