"""Checks the parameter count of every model family against building that model with transformers."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

Config = dict[str, Any]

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


def theirs(config: transformers.PretrainedConfig) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return sum(parameter.numel() for parameter in model.parameters())


def ours(text: str) -> int | str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        job = ["--cluster", "h200", "--devices", "1", "--json"]
        done = subprocess.run([os.environ["SHARDWRIGHT"], "estimate", folder, *job], capture_output=True, text=True)
    return int(json.loads(done.stdout)["parameters"]) if done.returncode == 0 else done.stderr


def main() -> None:
    compared, wrong = 0, 0
    for family, variants in FAMILIES.items():
        usual = transformers.AutoConfig.for_model(family)
        bare = {"hidden_size": usual.hidden_size, "num_hidden_layers": 5}
        # These have no usable default for a key that their released configs state.
        bare |= {
            "ministral": {"head_dim": 128},
            "glm4_moe": {"head_dim": 128},
            "deepseek_v2": {"num_experts_per_tok": 6},
        }.get(family, {})
        flipped = {"tie_word_embeddings": not usual.tie_word_embeddings}
        for stated in [bare, *(SIZES | variant for variant in variants), SIZES | variants[0] | flipped]:
            config = transformers.AutoConfig.for_model(family, **stated)
            expected = theirs(config)
            for text in [json.dumps({"model_type": family} | stated), config.to_json_string()]:
                compared += 1
                if (count := ours(text)) != expected:
                    wrong += 1
                    print(f"{family} {stated}: {count}, but transformers builds {expected}")
    print(f"{compared - wrong} of {compared} configs of {len(FAMILIES)} families match transformers")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
