//! Megatron's prediction layers, both ways.

use super::*;

const SAMPLE: &str = "megatron-prediction";

fn without_copies(checkpoint: &Checkpoint) -> String {
    let is_copy =
        |line: &&str| line.contains("layers.2.embed_tokens") || line.contains("shared_head.head");
    String::from_iter(
        listing(checkpoint)
            .split_inclusive('\n')
            .filter(|line| !is_copy(line)),
    )
}

#[test]
fn a_prediction_layer_follows_the_decoders_last_under_deepseeks_names() {
    for source in [
        open(SAMPLE),
        Checkpoint::open(sample(SAMPLE).join("checkpoint")).unwrap(),
    ] {
        let model = source.as_hf().unwrap();
        assert_eq!(
            without_copies(&model),
            expected(SAMPLE, "hf-without-copies.txt")
        );
        assert!(
            model
                .tensor("model.layers.2.shared_head.head.weight")
                .is_some()
        );
    }
    let without = open(SAMPLE).as_hf_with(&skipping(&["mtp.*"])).unwrap();
    assert_eq!(without.tensors().len(), 41);
}

#[test]
fn it_goes_back_to_each_form() {
    let model = open(SAMPLE).as_hf().unwrap();
    let mut options = ExportOptions::new(Trainer::Megatron);
    options.transformer_engine = Some(false);
    options.vocab_multiple = Some(8);
    let (written, _folder) = export_with(&model, &options, "ep 2").unwrap();
    assert_eq!(listing(&written), listing(&open(SAMPLE)));
    for (trainer, keys) in [
        (
            Trainer::MegatronLegacy,
            [
                "mtp.layers.0.mtp_model_layer.mlp.router",
                "mtp.layers.0.final_layernorm",
            ],
        ),
        (
            Trainer::MindSpeed,
            [
                "mtp.layers.0.transformer_layer.mlp.router",
                "mtp.final_layernorms.0",
            ],
        ),
    ] {
        let (written, folder) = export(&model, trainer, "tp 2 pp 2 ep 2").unwrap();
        assert_eq!(listing(&written.as_hf().unwrap()), listing(&model));
        let last = rank_file(folder.path(), "mp_rank_01_001_001");
        for key in keys.into_iter().chain(["embedding.word_embeddings"]) {
            assert!(
                last.tensor(&format!("model.{key}.weight")).is_some(),
                "{key}"
            );
        }
        assert_eq!(
            last.tensor("model.mtp.layers.0.eh_proj.weight")
                .unwrap()
                .shape(),
            [8, 32]
        );
    }
}

#[test]
fn one_that_lacks_a_tensor_is_refused() {
    for name in [
        "model.layers.2.hnorm.weight",
        "model.layers.2.mlp.gate.weight",
    ] {
        let model = open(SAMPLE).as_hf_with(&skipping(&[name])).unwrap();
        refused(
            export(&model, Trainer::Megatron, ""),
            &["prediction layer", "is missing"],
        );
    }
}
