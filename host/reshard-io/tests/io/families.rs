//! The built-in rules, family by family, and the dealing of layers and experts.

use serde_json::{Value, json};

use crate::support::*;

fn moe(model_type: &str, experts: u32) -> Value {
    let keys = json!({
        "num_experts": experts, "num_local_experts": experts, "n_routed_experts": experts, "num_experts_per_tok": 1,
        "moe_intermediate_size": 4, "first_k_dense_replace": 0,
    });
    config(model_type, keys)
}

#[rustfmt::skip]
#[test]
fn llama_mistral_and_qwen() {
    for family in ["llama", "mistral", "qwen2", "qwen3", "a_new_family"] {
        check_at_tp_2(config(family, json!({"head_dim": 3})), &[
            ("model.layers.0.self_attn.q_proj.weight", &[12, 4], Halves(0)),
            ("model.layers.0.self_attn.q_proj.bias", &[12], Halves(0)),
            ("model.layers.0.self_attn.v_proj.weight", &[6, 4], Halves(0)),
            ("model.layers.0.self_attn.o_proj.weight", &[4, 12], Halves(1)),
            ("model.layers.0.self_attn.o_proj.bias", &[4], Copies),
            ("model.layers.0.self_attn.q_norm.weight", &[3], Copies),
            ("model.layers.0.self_attn.k_norm.weight", &[6], Halves(0)),
            ("model.layers.0.mlp._checkpoint_wrapped_module.gate_proj.weight", &[4, 4], Halves(0)),
            ("optimizer.state.exp_avg.model.layers.0.mlp.up_proj.weight", &[4, 4], Halves(0)),
            ("model.layers.0.post_attention_layernorm.weight", &[4], Copies),
            ("model.embed_tokens.weight", &[64, 4], Halves(0)),
            ("norm.weight", &[4], Copies),
        ]);
    }
}

#[rustfmt::skip]
#[test]
fn mixtures_of_experts() {
    check_at_tp_2(moe("qwen2_moe", 2), &[
        ("model.layers.0.mlp.gate.weight", &[2, 4], Copies),
        ("model.layers.0.mlp.experts.1.gate_proj.weight", &[4, 4], Halves(0)),
        ("model.layers.0.mlp.experts.1.down_proj.weight", &[4, 4], Halves(1)),
        ("model.layers.0.mlp.shared_expert.up_proj.weight", &[4, 4], Halves(0)),
        ("model.layers.0.mlp.shared_expert_gate.weight", &[1, 4], Copies),
        ("model.layers.0.mlp.experts.down_proj", &[2, 4, 4], Halves(2)),
    ]);
    check_at_tp_2(moe("mixtral", 2), &[
        ("model.layers.0.block_sparse_moe.gate.weight", &[2, 4], Copies),
        ("model.layers.0.block_sparse_moe.experts.0.w1.weight", &[4, 4], Halves(0)),
        ("model.layers.0.block_sparse_moe.experts.0.w2.weight", &[4, 4], Halves(1)),
        ("model.layers.0.block_sparse_moe.experts.0.w3.weight", &[4, 4], Halves(0)),
    ]);
    check_at_tp_2(moe("deepseek_v3", 2), &[
        ("model.layers.0.self_attn.q_a_proj.weight", &[6, 4], Copies),
        ("model.layers.0.self_attn.q_b_proj.weight", &[12, 6], Halves(0)),
        ("model.layers.0.self_attn.kv_a_proj_with_mqa.weight", &[6, 4], Copies),
        ("model.layers.0.self_attn.kv_b_proj.weight", &[20, 4], Halves(0)),
        ("model.layers.0.self_attn.o_proj.weight", &[4, 8], Halves(1)),
        ("model.layers.0.mlp.gate.e_score_correction_bias", &[2], Copies),
        ("model.layers.0.mlp.shared_experts.down_proj.weight", &[4, 4], Halves(1)),
        ("model.layers.1.shared_head.head.weight", &[64, 4], Halves(0)),
    ]);
}

#[rustfmt::skip]
#[test]
fn gpt2_is_stored_transposed() {
    let gpt2 = json!({"model_type": "gpt2", "n_embd": 4, "n_layer": 1, "n_head": 2, "vocab_size": 64});
    check_at_tp_2(gpt2.clone(), &[
        ("h.0.attn.bias", &[1, 1, 4, 4], Copies),
        ("h.0.attn.c_proj.weight", &[4, 4], Halves(0)),
        ("h.0.attn.c_proj.bias", &[4], Copies),
        ("transformer.h.0.mlp.c_fc.weight", &[4, 16], Halves(1)),
        ("transformer.h.0.mlp.c_fc.bias", &[16], Halves(0)),
        ("h.0.mlp.c_proj.weight", &[16, 4], Halves(0)),
        ("wpe.weight", &[8, 4], Copies),
        ("wte.weight", &[64, 4], Halves(0)),
    ]);
    let fused: [(&str, &[u64]); 2] = [("h.0.attn.c_attn.weight", &[4, 12]), ("h.0.attn.c_attn.bias", &[12])];
    let two = split(model(gpt2, &fused), "tp 2");
    assert_shards(&two, fused[0].0, 1, &[[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]);
    assert_shards(&two, fused[1].0, 0, &[[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]);
    // The same names are stored the other way round in this family.
    let shared_kv = model(config("gpt_bigcode", json!({})), &[(fused[0].0, &[6, 4])]);
    assert_shards(&split(shared_kv, "tp 2"), fused[0].0, 0, &[[0, 1, 4, 5], [2, 3, 4, 5]]);
    refused(reshard(model(config("a_new_family", json!({})), &fused), &degrees("tp 2")), &["no split rule"]);
}

#[rustfmt::skip]
#[test]
fn scales_by_block_channel_and_tensor() {
    check_at_tp_2(config("llama", json!({"quantization_config": {"weight_block_size": [3, 2]}})), &[
        ("a.mlp.down_proj.weight", &[4, 8], Halves(1)),
        ("a.mlp.down_proj.weight_scale_inv", &[2, 4], Halves(1)),
        ("b.mlp.down_proj.weight", &[4, 8], Halves(1)),
        ("b.mlp.down_proj.weight_scale", &[4, 1], Copies),
        ("b.mlp.up_proj.weight", &[8, 4], Halves(0)),
        ("b.mlp.up_proj.weight_scale", &[8, 1], Halves(0)),
        ("c.mlp.up_proj.weight", &[8, 4], Halves(0)),
        ("c.mlp.up_proj.weight_scale", &[1], Copies),
        ("c.mlp.up_proj.input_scale", &[1], Copies),
    ]);
    let (weight, scales) = ("self_attn.qkv_proj.weight", "self_attn.qkv_proj.weight_scale_inv");
    let fp8 = json!({"head_dim": 2, "quantization_config": {"weight_block_size": [2, 2]}});
    let four = split(model(config("phi3", fp8), &[(weight, &[16, 4]), (scales, &[8, 2])]), "tp 4");
    assert_shards(&four, scales, 0, &[[0, 4, 6], [1, 4, 6], [2, 5, 7], [3, 5, 7]]);
}

#[test]
fn nothing_is_split_by_guess() {
    let at_tp_2 = |name, shape| {
        reshard(
            model(config("llama", json!({})), &[(name, shape)]),
            &degrees("tp 2"),
        )
    };
    refused(
        at_tp_2("model.layers.0.mixer.weight", &[4, 4]),
        &["mixer.weight", "no split rule", "\"*.mixer\""],
    );
    refused(
        at_tp_2("mlp.gate_projection.weight", &[4, 4]),
        &["no split rule"],
    );
    refused(at_tp_2("mlp.up_proj.qweight", &[4, 4]), &["packed"]);
    refused(at_tp_2("mlp.up_proj.weight.exp_avg", &[16]), &["flat"]);
    refused(
        at_tp_2("mlp.up_proj.weight", &[5, 4]),
        &["tp 2", "5 elements"],
    );
    refused(
        at_tp_2("self_attn.k_proj.weight", &[4, 4]),
        &["not 2 heads of 1"],
    );
    refused(
        reshard(
            model(Value::Null, &[("self_attn.q_proj.bias", &[4])]),
            &degrees("tp 2"),
        ),
        &["config.json"],
    );
    let dense = model(
        config("llama", json!({"num_hidden_layers": 2})),
        &[("mystery.weight", &[4])],
    );
    refused(
        reshard(&dense, &degrees("pp 2")),
        &["mystery.weight", "stage"],
    );
    refused(reshard(&dense, &degrees("pp 3")), &["2 layers"]);
    refused(
        reshard(&dense, &degrees("ep 2")),
        &["no tensor belongs to an expert"],
    );
    refused(reshard(&dense, &degrees("fsdp 0")), &["at least 1"]);
    refused(
        reshard(&dense, &degrees("fsdp 4000000000 tp 4000000000")),
        &["limit"],
    );
}

#[test]
fn layers_go_to_stages_as_in_vllm() {
    let layers: Vec<_> = (0..11)
        .map(|layer| format!("model.layers.{layer}.input_layernorm.weight"))
        .collect();
    let mut tensors: Vec<(&str, &[u64])> = vec![
        ("model.embed_tokens.weight", &[5, 4]),
        ("model.norm.weight", &[4]),
    ];
    tensors.extend(layers.iter().map(|name| (name.as_str(), &[4][..])));
    let source = |tied: bool| {
        model(
            config(
                "llama",
                json!({"num_hidden_layers": 10, "tie_word_embeddings": tied}),
            ),
            &tensors,
        )
    };
    let stages = split(source(true), "pp 4");
    assert!(
        layers
            .iter()
            .flat_map(|name| holders(&stages, name))
            .eq([0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3])
    );
    assert_eq!(holders(&stages, "model.embed_tokens.weight"), [0, 3]);
    let with_tp = split(source(false), "pp 4 tp 2");
    assert_eq!(holders(&with_tp, "model.embed_tokens.weight"), [0, 1]);
    assert_eq!(holders(&with_tp, "model.norm.weight"), [6, 7]);
}

#[test]
fn experts_are_dealt_in_runs_over_the_data_parallel_ranks() {
    let experts: Vec<_> = (0..5)
        .map(|expert| format!("layers.0.mlp.experts.{expert}.up_proj.weight"))
        .collect();
    let (stacked, router) = (
        "layers.0.mlp.experts.gate_up_proj",
        "layers.0.mlp.gate.weight",
    );
    let mut tensors: Vec<(&str, &[u64])> = vec![(stacked, &[5, 4, 2]), (router, &[5, 4])];
    tensors.extend(experts.iter().map(|name| (name.as_str(), &[4, 4][..])));
    let source = model(moe("qwen3_moe", 5), &tensors);

    let four = split(&source, "ep 4");
    assert!(
        experts
            .iter()
            .flat_map(|name| holders(&four, name))
            .eq([0, 0, 1, 2, 3])
    );
    assert_shards(&four, stacked, 0, &[&[0, 1][..], &[2], &[3], &[4]]);
    assert_shards(&four, router, 0, &[[0, 1, 2, 3, 4]; 4]);
    assert_shards(&split(&four, "tp 2"), stacked, 1, &[[0, 2], [1, 3]]);
    assert_eq!(holders(&split(&four, "tp 2 ep 2"), &experts[3]), [2, 3]);

    let with_fsdp = split(&four, "ep 2 fsdp 4");
    assert_eq!(holders(&with_fsdp, &experts[3]), [1, 3]);
    assert_shards(&with_fsdp, stacked, 0, &[&[0, 1][..], &[3], &[2], &[4]]);
    assert_shards(&with_fsdp, router, 0, &[&[0, 1][..], &[2, 3], &[4], &[]]);
    refused(reshard(&source, &degrees("ep 6")), &["5 experts"]);
}

#[rustfmt::skip]
#[test]
fn stacked_experts_are_cut_whichever_way_round_they_are_stored() {
    check_at_tp_2(moe("gpt_oss", 2), &[
        ("mlp.experts.gate_up_proj", &[2, 4, 8], Halves(2)),
        ("mlp.experts.gate_up_proj_blocks", &[2, 8, 2, 16], Halves(1)),
        ("mlp.experts.down_proj", &[2, 4, 4], Halves(1)),
        ("mlp.experts.down_proj_scales", &[2, 4, 2], Halves(2)),
        ("mlp.experts.down_proj_bias", &[2, 4], Copies),
    ]);
    let name = "mlp.experts.gate_up_proj";
    for (family, shape, dim) in [("llama4_text", [2, 4, 8], 2), ("qwen3_vl_moe_text", [2, 4, 8], 2),
        ("qwen3_vl_moe_text", [2, 8, 4], 1)] {
        let two = split(model(moe(family, 2), &[(name, &shape)]), "tp 2");
        assert_shards(&two, name, dim, &[[0, 1, 4, 5], [2, 3, 6, 7]]);
    }
}

#[rustfmt::skip]
#[test]
fn layers_with_heads_of_their_own() {
    let falcon = config("falcon", json!({"new_decoder_architecture": true, "num_kv_heads": 2}));
    let grouped = model(falcon, &[("self_attention.query_key_value.weight", &[8, 4])]);
    refused(reshard(grouped, &degrees("tp 4")), &["2 groups", "tp 4"]);

    // Both kinds of layer have 4 rows of keys: two heads of 2, or one of 4.
    let gemma = json!({"num_hidden_layers": 2, "head_dim": 2, "global_head_dim": 4, "attention_k_eq_v": true,
        "num_global_key_value_heads": 1});
    check_at_tp_2(config("gemma4_text", gemma), &[
        ("layers.0.self_attn.q_norm.weight", &[2], Copies),
        ("layers.0.self_attn.k_proj.weight", &[4, 4], Halves(0)),
        ("layers.1.self_attn.q_norm.weight", &[4], Copies),
        ("layers.1.self_attn.k_proj.weight", &[4, 4], Copies),
    ]);

    let mamba = json!({"hybrid_override_pattern": "M", "mamba_num_heads": 4, "mamba_head_dim": 1, "n_groups": 2,
        "ssm_state_size": 1});
    let source = model(config("nemotron_h", mamba), &[("mixer.in_proj.weight", &[16, 4])]);
    assert_shards(&split(&source, "tp \
        2"), "mixer.in_proj.weight", 0, &[[0, 1, 4, 5, 8, 10, 12, 13], [2, 3, 6, 7, 9, 11, 14, 15]]);
    refused(reshard(source, &degrees("tp 4")), &["2 heads of linear attention"]);
}

#[test]
fn one_message_names_all_that_lacks_a_rule() {
    let names = [
        "model.layers.0.mixer.a.weight",
        "model.layers.1.mixer.a.weight",
        "model.layers.1.mixer.b.weight",
        "pooler.weight",
    ];
    let source = model(
        config("llama", json!({"num_hidden_layers": 2})),
        &names.map(|name| (name, &[4, 4][..])),
    );
    refused(
        reshard(source, &degrees("tp 2 pp 2")),
        &[
            "each of \"mixer.a\", \"mixer.b\", \"pooler\"",
            "Tensor \"pooler.weight\"",
            "stage",
        ],
    );
}
