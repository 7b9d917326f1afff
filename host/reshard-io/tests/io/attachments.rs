//! What adapters and quantisers attach to a layer.

use serde_json::json;

use crate::support::*;

#[rustfmt::skip]
#[test]
fn group_scales_are_cut_with_their_weight_and_never_inside_a_group() {
    check_at_tp_2(config("llama", json!({})), &[
        ("a.mlp.down_proj.weight", &[4, 48], Halves(1)),
        ("a.mlp.down_proj.weight_scale", &[4, 6], Halves(1)),
        ("a.mlp.down_proj.weight_scale_2", &[1], Copies),
        ("a.mlp.up_proj.weight", &[8, 16], Halves(0)),
        ("a.mlp.up_proj.weight_scale", &[8, 2], Halves(0)),
        ("b.mlp.down_proj.weight_packed", &[4, 8], Halves(1)),
        ("b.mlp.down_proj.weight_scale", &[4, 2], Halves(1)),
        ("b.mlp.down_proj.weight_zero_point", &[4, 2], Halves(1)),
        ("b.mlp.down_proj.weight_global_scale", &[1], Copies),
        ("b.mlp.down_proj.weight_shape", &[2], Copies),
    ]);
    let with_scales = |scales| model(config("llama", json!({})),
        &[("mlp.down_proj.weight", &[4, 48]), ("mlp.down_proj.weight_scale", scales)]);
    refused(reshard(with_scales(&[4, 6]), &degrees("tp 4")), &["12 of 48", "groups of 8"]);
    refused(reshard(with_scales(&[2, 2]), &degrees("tp 2")), &["neither"]);

    let blocks = json!({"config_groups": {"group_0": {"weights": {"block_structure": [2, 24]}}}});
    check_at_tp_2(config("llama", json!({"quantization_config": blocks})), &[
        ("mlp.down_proj.weight", &[4, 48], Halves(1)),
        ("mlp.down_proj.weight_scale", &[2, 2], Halves(1)),
    ]);
}

#[rustfmt::skip]
#[test]
fn the_vectors_of_w8a8_follow_the_outputs() {
    check_at_tp_2(config("qwen2", json!({})), &[
        ("self_attn.k_proj.weight", &[2, 4], Halves(0)),
        ("self_attn.k_proj.weight_offset", &[2, 1], Halves(0)),
        ("self_attn.k_proj.deq_scale", &[2], Halves(0)),
        ("self_attn.k_proj.quant_bias", &[2], Halves(0)),
        ("self_attn.k_proj.input_offset", &[1], Copies),
        ("self_attn.o_proj.weight", &[4, 4], Halves(1)),
        ("self_attn.o_proj.weight_offset", &[4, 1], Copies),
        ("self_attn.o_proj.deq_scale", &[4], Copies),
        ("self_attn.o_proj.quant_bias", &[4], Copies),
    ]);
}

#[rustfmt::skip]
#[test]
fn an_adapter_is_cut_on_the_side_that_its_layer_is() {
    check_at_tp_2(config("llama", json!({})), &[
        ("base_model.model.self_attn.q_proj.lora_A.weight", &[2, 4], Copies),
        ("base_model.model.self_attn.q_proj.lora_B.weight", &[4, 2], Halves(0)),
        ("base_model.model.self_attn.q_proj.lora_B.default.weight.exp_avg", &[4, 2], Halves(0)),
        ("base_model.model.self_attn.q_proj.lora_magnitude_vector", &[4], Halves(0)),
        ("base_model.model.self_attn.q_proj.base_layer.weight", &[4, 4], Halves(0)),
        ("base_model.model.self_attn.o_proj.lora_A.weight", &[2, 4], Halves(1)),
        ("base_model.model.self_attn.o_proj.lora_B.weight", &[4, 2], Copies),
        ("base_model.model.embed_tokens.lora_embedding_A", &[2, 64], Halves(1)),
        ("base_model.model.embed_tokens.lora_embedding_B", &[4, 2], Copies),
        ("base_model.model.lm_head.modules_to_save.default.weight", &[64, 4], Halves(0)),
        ("base_model.model.score.weight", &[2, 4], Copies),
    ]);
    // GPT-2's own matrices are transposed, and its adapters are not.
    let fused = "h.0.attn.c_attn.lora_B.weight";
    let two = split(model(config("gpt2", json!({})), &[(fused, &[12, 2])]), "tp 2");
    assert_shards(&two, fused, 0, &[[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]);
}

#[test]
fn a_rule_that_names_an_attachment_outright_is_followed() {
    let name = "self_attn.q_proj.lora_A.weight";
    let mut options = degrees("tp 2");
    options
        .rules
        .add_toml(
            "[[rule]]\nmatch = 'q_proj.lora_A'\nsplit = 'column'",
            "mine",
        )
        .unwrap();
    let two = reshard(
        model(config("llama", json!({})), &[(name, &[2, 4])]),
        &options,
    )
    .unwrap();
    assert_shards(&two, name, 0, &[[0], [1]]);
}

#[test]
fn a_whole_adapter_is_in_the_file_that_peft_loads() {
    let name = "base_model.model.self_attn.q_proj.lora_B.weight";
    let source = model(config("llama", json!({})), &[(name, &[4, 2])]);
    std::fs::write(source.path().join("adapter_config.json"), "{}").unwrap();
    let whole = split(split(source, "tp 2"), "");
    assert_eq!(
        names(whole.path()),
        [
            "adapter_config.json",
            "adapter_model.safetensors",
            "config.json"
        ]
    );
}
