# mypy: allow-untyped-calls
"""A tiny model of every family that `plan` knows, with each kind of layer that the family can have."""

import copy
from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

Config = dict[str, Any]

# Few sizes are equal, so that a shape built from the wrong one shows.
SIZES: Config = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 37}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDE: Config = {"intermediate_size": 28}
NARROW_HEADS = WIDE | {"num_key_value_heads": 2}
GQA = NARROW_HEADS | {"head_dim": 10}
BIASED = GQA | {"attention_bias": True}
ROUTED: Config = {"num_experts_per_tok": 2, "moe_intermediate_size": 14}
LOCAL: Config = {"num_experts_per_tok": 2, "num_local_experts": 3}
SHARED = ROUTED | {"num_experts": 3, "shared_expert_intermediate_size": 18}
DEEPSEEK = WIDE | ROUTED | {"n_routed_experts": 2, "n_shared_experts": 3, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_group": 1, "topk_group": 1}
LATENT = DEEPSEEK | {"num_key_value_heads": 4, "kv_lora_rank": 18, "q_lora_rank": 11}
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 5}
INDEXED = LATENT | {"index_n_heads": 3, "index_head_dim": 8, "index_topk": 16}
DELTA = NARROW_HEADS | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 7}
MAMBA = GQA | ROUTED | {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5}
MAMBA |= {"n_routed_experts": 3, "moe_shared_expert_intermediate_size": 18, "num_hidden_layers": 4, "chunk_size": 4}
GEMMA4 = GQA | {"global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER: Config = {"vocab_size_per_layer_input": 37, "hidden_size_per_layer_input": 6}
GEMMA4_EXPERTS: Config = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 14}
GEMMA3N = GQA | PER_LAYER | {"laurel_rank": 5, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA3N |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "intermediate_size": [28, 28, 32, 20]}
DEEPSEEK_V4 = ROUTED | {"n_routed_experts": 3, "head_dim": 16, "q_lora_rank": 11, "o_groups": 2, "o_lora_rank": 7}
DEEPSEEK_V4 |= {"index_n_heads": 3, "index_head_dim": 8, "index_topk": 4, "hc_mult": 2, "num_hash_layers": 1}
DEEPSEEK_V4 |= {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 6}
LONGCAT: Config = {"num_hidden_layers": 4, "num_layers": 2, "ffn_hidden_size": 28, "expert_ffn_hidden_size": 14}
LONGCAT |= {"n_routed_experts": 3, "zero_expert_num": 2, "moe_topk": 3, "kv_lora_rank": 18, "q_lora_rank": 11}
LONGCAT |= {"qk_rope_head_dim": 4, "head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 5}
MINIMAX_M3 = GQA | LOCAL | {"dense_intermediate_size": 18, "shared_intermediate_size": 14, "rotary_dim": 4}
MINIMAX_M3 |= {"index_n_heads": 2, "index_head_dim": 12, "index_block_size": 4, "index_topk_blocks": 2}
MINIMAX_M3 |= {"layer_types": ["full_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]}

LANGUAGE_MODELS: list[tuple[str, Config]] = [
    ("llama", GQA),
    ("llama", BIASED | {"mlp_bias": True, "tie_word_embeddings": True}),
    *((family, GQA) for family in ("mistral", "ministral", "ministral3", "granite", "smollm3", "qwen2", "phi3")),
    *((family, GQA) for family in ("olmo", "olmo2", "olmo3", "exaone4", "seed_oss")),
    *((family, BIASED) for family in ("qwen3", "gemma", "gemma2", "gemma3_text", "hunyuan_v1_dense")),
    *((family, NARROW_HEADS | {"head_dim": 12}) for family in ("glm", "glm4")),
    ("ernie4_5", GQA | {"use_bias": True}),
    ("cohere", NARROW_HEADS | {"use_qk_norm": True}),
    ("cohere2", NARROW_HEADS),
    ("gemma4_text", GEMMA4 | PER_LAYER | GEMMA4_EXPERTS),
    ("gemma4_unified_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    *((family, GQA | LOCAL) for family in ("mixtral", "gpt_oss", "minimax_m2")),
    ("minimax", GQA | LOCAL | {"block_size": 4}),
    ("minimax_m3_vl_text", MINIMAX_M3),
    ("gemma3n_text", GEMMA3N),
    ("deepseek_v4", DEEPSEEK_V4),
    ("longcat_flash", LONGCAT),
    ("qwen3_5_text", DELTA),
    ("qwen3_5_moe_text", DELTA | SHARED),
    ("granitemoe", NARROW_HEADS | LOCAL),
    ("phimoe", GQA | LOCAL | {"attention_bias": True, "lm_head_bias": True}),
    ("llama4_text", GQA | LOCAL | {"intermediate_size_mlp": 18, "interleave_moe_layer_step": 2}),
    ("olmoe", NARROW_HEADS | {"num_experts": 3, "num_experts_per_tok": 1}),
    ("qwen2_moe", GQA | SHARED | {"mlp_only_layers": [1]}),
    ("qwen3_moe", GQA | ROUTED | {"num_experts": 2, "decoder_sparse_step": 2}),
    ("ernie4_5_moe", GQA | {"moe_num_experts": 3, "moe_k": 2, "moe_intermediate_size": 14}),
    ("hunyuan_v1_moe", GQA | {"num_experts": 3, "moe_topk": 2}),
    ("glm4_moe", BIASED | DEEPSEEK | {"head_dim": 12, "use_qk_norm": True}),
    ("deepseek_v2", LATENT | {"q_lora_rank": None}),
    ("deepseek_v3", LATENT | {"attention_bias": True}),
    ("glm4_moe_lite", LATENT),
    *((family, INDEXED) for family in ("deepseek_v32", "glm_moe_dsa")),
    ("qwen3_next", DELTA | SHARED),
    ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M*-E", "moe_latent_size": 20}),
    ("gpt2", {"n_inner": 28, "n_positions": 13}),
    *(("gpt_bigcode", {"n_inner": 28, "n_positions": 13, "multi_query": shares}) for shares in (True, False)),
    ("gpt_neox", WIDE | {"rotary_pct": 1.0}),
    ("gptj", {"n_inner": 28, "rotary_dim": 4}),
    ("opt", {"ffn_dim": 28, "max_position_embeddings": 13, "word_embed_proj_dim": 24}),
    ("opt", {"ffn_dim": 28, "max_position_embeddings": 13, "word_embed_proj_dim": 10, "do_layer_norm_before": False}),
    ("bloom", {}),
    ("falcon", {}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("mpt", {}),
    ("phi", NARROW_HEADS | {"qk_layernorm": True, "partial_rotary_factor": 1.0}),
    ("starcoder2", GQA),
]


def sections(*widths: int) -> Config:
    """How a head's rotary width is dealt out to time, height and width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(widths)}}


TOWER: Config = {"hidden_size": 16, "intermediate_size": 20, "patch_size": 2, "image_size": 8}
LAYERED = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
DEEP = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 24}
DEEP_STACK = DEEP | {"deepstack_visual_indexes": [1], "num_position_embeddings": 16}
ROTATED = NARROW_HEADS | sections(1, 1, 1)
GLM5 = INDEXED | {"qk_rope_head_dim": 0, "layer_types": ["linear_attention", "full_attention"], "hc_mult": 2}
GLM5 |= {"linear_num_heads": 6, "linear_head_dim": 5, "mlp_layer_types": ["dense", "sparse"]}

# Each has its language model and its vision tower.
MULTIMODAL_MODELS: list[tuple[str, Config, Config]] = [
    *((name, GQA, LAYERED) for name in ("llava", "llava_next", "llava_next_video", "llava_onevision", "gemma3")),
    *((name, GQA, LAYERED) for name in ("mistral3", "vipllava", "paligemma")),
    ("aya_vision", NARROW_HEADS, LAYERED),
    ("minimax_m3_vl", MINIMAX_M3, LAYERED),
    ("gemma3n", GEMMA3N, {"architecture": "test_resnet", "hidden_size": 16}),
    (
        "llama4",
        GQA | LOCAL | {"intermediate_size_mlp": 18},
        LAYERED | {"projector_input_dim": 6, "projector_output_dim": 6},
    ),
    ("qwen2_vl", ROTATED, DEEP | {"embed_dim": 16}),
    ("qwen2_5_vl", ROTATED, DEEP),
    ("qwen3_vl", ROTATED | {"head_dim": 6}, DEEP_STACK),
    ("qwen3_vl_moe", ROTATED | ROUTED | {"head_dim": 6, "num_experts": 3}, DEEP_STACK),
    ("qwen3_5", DELTA, DEEP_STACK),
    ("qwen3_5_moe", DELTA | SHARED, DEEP_STACK),
    *((name, ROTATED, DEEP) for name in ("glm4v", "glm46v")),
    ("glm4v_moe", ROTATED | DEEPSEEK | {"head_dim": 12}, DEEP),
    ("glm5_next", GLM5, DEEP | {"projection_intermediate_size": 10}),
    ("gemma4", GEMMA4 | PER_LAYER, LAYERED | {"position_embedding_size": 8}),
    ("gemma4_unified", GEMMA4, {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}),
]

AUDIO: Config = {"hidden_size": 16, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2}
# What some of them state beside those two.
OUTER: dict[str, Config] = {
    "mistral3": {"tie_word_embeddings": False},
    "paligemma": {"projection_dim": 24},
    "aya_vision": {"alignment_intermediate_size": 8},
    "minimax_m3_vl": {"projector_hidden_size": 8},
    "gemma3n": {"audio_config": AUDIO | {"sscp_conv_channel_size": [4, 2]}},
}


def configs() -> Iterator[Config]:
    """As `config.json` would state them."""
    for family, sizes in LANGUAGE_MODELS:
        yield {"model_type": family} | SIZES | sizes
    for name, text, vision in MULTIMODAL_MODELS:
        usual = AutoConfig.for_model(name)
        text = {"model_type": usual.text_config.model_type} | SIZES | text
        tower = {"model_type": usual.vision_config.model_type} if usual.vision_config else {}
        yield {"model_type": name, "text_config": text, "vision_config": tower | vision} | OUTER.get(name, {})


def auto_class(config: Config) -> Any:
    return AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM


def build(config: Config) -> Any:
    return auto_class(config).from_config(AutoConfig.for_model(**copy.deepcopy(config))).eval()
