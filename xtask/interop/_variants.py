"""Larger configs of every family, with the options that change its tensors. They are built without their data."""

from collections.abc import Iterator

import transformers
from _tiny import Config

SIZES = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 12, "vocab_size": 1000, "pad_token_id": 0}
WIDE = {"intermediate_size": 400}
GQA = WIDE | {"num_key_value_heads": 4}
BIASED = GQA | {"attention_bias": True, "head_dim": 24}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
DEEPSEEK: Config = (
    WIDE | ROUTED | {"num_key_value_heads": 12, "n_routed_experts": 8, "n_shared_experts": 2, "kv_lora_rank": 48}
)
DEEPSEEK_VARIANTS: list[Config] = [
    DEEPSEEK | {"q_lora_rank": None, "first_k_dense_replace": 1},
    DEEPSEEK | {"q_lora_rank": 56, "attention_bias": True, "qk_nope_head_dim": 32, "v_head_dim": 20},
]

DELTA: Config = GQA | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 24}
DELTA |= {"linear_value_head_dim": 20, "linear_conv_kernel_dim": 3, "head_dim": 32}
SHARED = {"num_experts": 6, "shared_expert_intermediate_size": 70}
INDEXED: Config = DEEPSEEK | {"q_lora_rank": 56, "index_n_heads": 3, "index_head_dim": 80, "first_k_dense_replace": 2}
GEMMA4: Config = GQA | {"head_dim": 24, "global_head_dim": 40, "num_hidden_layers": 14}
GEMMA4_VARIANTS: list[Config] = [
    GEMMA4 | {"num_kv_shared_layers": 5, "use_double_wide_mlp": True, "attention_bias": True},
    GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_kv_shared_layers": 3},
]
MAMBA: Config = GQA | {"mamba_num_heads": 8, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 16}
SLIDING = ["sliding_attention", "full_attention"]

# Beside these variants, each family is built at its default sizes, from a config that states almost nothing.
FAMILIES: dict[str, list[Config]] = {
    "llama": [GQA, BIASED | {"mlp_bias": True}],
    "mistral": [GQA | {"head_dim": 24}],
    "ministral": [GQA | {"head_dim": 24}],
    "granite": [BIASED | {"mlp_bias": True}],
    "smollm3": [GQA],
    "phi3": [GQA],
    "qwen2": [GQA],
    "qwen3": [GQA, BIASED],
    "gemma": [BIASED],
    "gemma2": [BIASED],
    "gemma3_text": [BIASED],
    "glm": [GQA],
    "glm4": [GQA],
    "olmo": [GQA],
    "olmo2": [GQA],
    "cohere": [GQA, GQA | {"use_qk_norm": True}],
    "mixtral": [GQA | {"num_local_experts": 5}],
    "granitemoe": [GQA | {"num_local_experts": 5}],
    "olmoe": [GQA | {"num_experts": 9}],
    "qwen2_moe": [GQA | ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 70, "mlp_only_layers": [2]}],
    "qwen3_moe": [BIASED | ROUTED | {"num_experts": 6, "decoder_sparse_step": 2}],
    "deepseek_v2": DEEPSEEK_VARIANTS,
    "deepseek_v3": DEEPSEEK_VARIANTS,
    "glm4_moe": [BIASED | ROUTED | {"n_routed_experts": 8, "use_qk_norm": True, "first_k_dense_replace": 2}],
    "gpt_oss": [GQA | {"num_local_experts": 5}],
    "llama4_text": [GQA | {"num_local_experts": 5, "intermediate_size_mlp": 90, "interleave_moe_layer_step": 2}],
    "ministral3": [GQA],
    "qwen2_vl_text": [GQA],
    "qwen2_5_vl_text": [GQA],
    "qwen3_vl_text": [BIASED],
    "qwen3_vl_moe_text": [BIASED | ROUTED | {"num_experts": 6, "mlp_only_layers": [1]}],
    "glm4v_text": [GQA],
    "glm4v_moe_text": [GQA | ROUTED | {"n_routed_experts": 8, "head_dim": 24, "first_k_dense_replace": 2}],
    "olmo3": [BIASED],
    "cohere2": [GQA | {"attention_bias": True}],
    "exaone4": [GQA],
    "seed_oss": [GQA, GQA | {"attention_bias": False, "attention_out_bias": True, "mlp_bias": True}],
    "ernie4_5": [GQA, GQA | {"use_bias": True}],
    "ernie4_5_moe": [
        GQA | {"moe_num_experts": 8, "moe_k": 2, "moe_layer_end_index": 4, "moe_intermediate_size": 40},
        GQA | {"use_bias": True, "moe_num_shared_experts": 0},
    ],
    "hunyuan_v1_dense": [BIASED],
    "hunyuan_v1_moe": [BIASED | {"num_experts": 5, "moe_topk": [2] * 6}],
    "phimoe": [GQA | {"num_local_experts": 5, "attention_bias": True, "lm_head_bias": True}],
    "minimax": [GQA | {"num_local_experts": 5}, GQA | {"layer_types": ["linear_attention"] * 5 + ["full_attention"]}],
    "minimax_m2": [GQA | {"num_local_experts": 9}],
    "deepseek_v32": [INDEXED],
    "glm4_moe_lite": [DEEPSEEK, DEEPSEEK | {"mlp_layer_types": ["dense", "sparse"] * 3}],
    "glm_moe_dsa": [INDEXED, INDEXED | {"index_topk_pattern": "FSSFSF"}, INDEXED | {"index_topk_freq": 3}],
    "glm5_next_text": [
        DEEPSEEK | {"hc_mult": 3, "linear_attn_config": {"num_heads": 6, "head_dim": 20}},
        DEEPSEEK | {"num_hidden_layers": 12, "index_topk_pattern": "FFFFFFFSFFFF"},
    ],
    "qwen3_next": [DELTA | ROUTED | SHARED | {"full_attention_interval": 3, "attention_bias": True}],
    "qwen3_5_text": [DELTA],
    "qwen3_5_moe_text": [DELTA | ROUTED | SHARED],
    "gemma4_text": [
        *GEMMA4_VARIANTS,
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "moe_intermediate_size": 40}
        | {"num_experts": 6, "top_k_experts": 2},
    ],
    "gemma4_unified_text": GEMMA4_VARIANTS,
    "nemotron_h": [
        MAMBA | {"hybrid_override_pattern": "M-M*-M"},
        MAMBA | ROUTED | {"hybrid_override_pattern": "MEM*E-", "moe_latent_size": 48, "use_conv_bias": False},
    ],
    "gemma3n_text": [
        BIASED | {"num_kv_shared_layers": 1, "laurel_rank": 7, "altup_num_inputs": 3, "layer_types": SLIDING * 3},
    ],
    "deepseek_v4": [
        ROUTED | {"n_routed_experts": 8, "head_dim": 32, "o_groups": 3, "mlp_bias": True, "hc_mult": 3},
        ROUTED | {"compress_ratios": [0, 0, 4, 128, 4, 128, 0], "num_hash_layers": 2, "compress_rate_csa": 2},
    ],
    "longcat_flash": [{"ffn_hidden_size": 400, "n_routed_experts": 16, "attention_bias": True, "router_bias": True}],
    "minimax_m3_vl_text": [
        GQA
        | {"num_local_experts": 5, "moe_layer_freq": [0, 0, 1, 1, 1, 1]}
        | {"sparse_attention_config": {"sparse_attention_freq": [0, 1] * 3, "sparse_num_index_heads": 3}},
    ],
    "gpt2": [{"n_inner": 300, "n_positions": 77}],
    "gpt_bigcode": [{}, {"multi_query": False}],
    "gpt_neox": [WIDE | {"attention_bias": False}],
    "gptj": [{"rotary_dim": 8}],
    "opt": [{"ffn_dim": 300, "word_embed_proj_dim": 96, "do_layer_norm_before": False}, {"enable_bias": False}],
    "bloom": [{}],
    "falcon": [
        {"new_decoder_architecture": True, "num_kv_heads": 4},
        {"new_decoder_architecture": True, "num_kv_heads": 4, "num_ln_in_parallel_attn": 1},
        {"multi_query": False, "parallel_attn": False, "bias": True},
    ],
    "mpt": [{}],
    "phi": [GQA | {"qk_layernorm": True}],
    "starcoder2": [GQA, GQA | {"use_bias": False}],
}


# Multimodal models, and the language model that each has by default.
WRAPPERS = {"llava": "llama", "llava_next": "llama", "llava_next_video": "llama", "llava_onevision": "qwen2"}
WRAPPERS |= {"glm46v": "glm4v_text"}
WRAPPERS |= {
    family.removesuffix("_text"): family
    for family in FAMILIES
    if family.endswith("_text") and family not in ("gemma3_text", "llama4_text", "gemma3n_text")
}
# These have no usable default for a key that their released configs state.
NEEDED: dict[str, Config] = {
    "ministral": {"head_dim": 128},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "nemotron_h": {"hybrid_override_pattern": "ME*-M"},
}


def cases() -> Iterator[tuple[str, Config]]:
    for family, variants in FAMILIES.items():
        if family in WRAPPERS.values() and family.endswith("_text"):
            continue
        usual = transformers.AutoConfig.for_model(family)
        yield family, {"hidden_size": usual.hidden_size, "num_hidden_layers": 5} | NEEDED.get(family, {})
        yield from ((family, SIZES | variant) for variant in variants)
        yield family, SIZES | variants[0] | {"tie_word_embeddings": not usual.tie_word_embeddings}
    for wrapper, family in WRAPPERS.items():
        yield wrapper, {"text_config": {"model_type": family} | NEEDED.get(family, {})}
        for variant in FAMILIES[family]:
            yield wrapper, {"text_config": SIZES | variant, "tie_word_embeddings": False}
        yield wrapper, {"text_config": SIZES | FAMILIES[family][0], "tie_word_embeddings": True}


def variants() -> Iterator[Config]:
    yield from ({"model_type": family} | stated for family, stated in cases())
    # A nested config may leave out even the depth and the width.
    for family in sorted(FAMILIES.keys() - WRAPPERS.values() - NEEDED.keys()):
        yield {"text_config": {"model_type": family}}
