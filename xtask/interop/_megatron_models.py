"""Tiny models, each as a config and as the flags that say the same to Megatron, and converting them for a job."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from _checkpoints import shardwright
from safetensors.torch import load_file, save_file

# A rank holds several groups of heads, the heads are not as wide as the model, and flat buffers need padding.
SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 50}
SIZE_FLAGS = """--hidden-size 24 --ffn-hidden-size 20 --num-layers 4 --num-attention-heads 8 --vocab-size 50
    --norm-epsilon 1e-5 --make-vocab-size-divisible-by 8 --normalization RMSNorm --swiglu --disable-bias-linear
    --position-embedding-type rope --max-position-embeddings 64 --attention-dropout 0 --hidden-dropout 0"""
GROUPED = {"num_key_value_heads": 4, "head_dim": 4}
GROUPED_FLAGS = "--group-query-attention --num-query-groups 4 --kv-channels 4"
UNTIED = "--untie-embeddings-and-output-weights"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
EXPERT_FLAGS = f"{UNTIED} --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 10"
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 4}

# Each family's config, and the flags that say the same to Megatron.
FAMILIES: dict[str, tuple[dict[str, Any], str]] = {
    "llama": (GROUPED | {"tie_word_embeddings": True}, GROUPED_FLAGS),
    "mistral": (GROUPED, f"{GROUPED_FLAGS} {UNTIED}"),
    # Megatron can save flat buffers with a tied embedding only at a multiple of 64.
    "qwen2": (
        GROUPED | {"tie_word_embeddings": True, "hidden_size": 64},
        f"{GROUPED_FLAGS} --add-qkv-bias --hidden-size 64",
    ),
    "qwen3": (GROUPED, f"{GROUPED_FLAGS} {UNTIED} --qk-layernorm"),
    "mixtral": (
        GROUPED | {"num_local_experts": 4, "intermediate_size": 10},
        f"{GROUPED_FLAGS} {EXPERT_FLAGS} --rotary-base 1000000",
    ),
    "qwen2_moe": (
        GROUPED | EXPERTS | {"shared_expert_intermediate_size": 6},
        f"""{GROUPED_FLAGS} {EXPERT_FLAGS} --add-qkv-bias --moe-router-pre-softmax
            --moe-shared-expert-intermediate-size 6 --moe-shared-expert-gate""",
    ),
    "qwen3_moe": (
        GROUPED | EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0, 1]},
        f"{GROUPED_FLAGS} {EXPERT_FLAGS} --qk-layernorm --moe-layer-freq [0,0,1,1]",
    ),
    "deepseek_v3": (
        LATENT
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10, "num_key_value_heads": 8}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-6},
        f"""{EXPERT_FLAGS} --multi-latent-attention --q-lora-rank 8 --kv-lora-rank 6 --qk-head-dim 4 --kv-channels 4
            --qk-pos-emb-head-dim 2 --v-head-dim 4 --qk-layernorm --rope-type rope --moe-layer-freq [0,1,1,1]
            --moe-shared-expert-intermediate-size 10 --moe-router-score-function sigmoid --norm-epsilon 1e-6
            --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5""",
    ),
}


def vary(name: str, family: str, keys: dict[str, Any], flags: str) -> None:
    FAMILIES[name] = (FAMILIES[family][0] | {"model_type": family} | keys, f"{FAMILIES[family][1]} {flags}")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
GROUPS = "--moe-router-num-groups 2 --moe-router-group-topk 1"
vary(
    "linear",
    "llama",
    {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "--rotary-seq-len-interpolation-factor 4",
)
vary(
    "llama3",
    "llama",
    {"rope_scaling": {"rope_type": "llama3"} | LLAMA3, "rope_theta": 5e5},
    "--use-rope-scaling --rope-scaling-factor 32 --rotary-base 500000",
)
vary(
    "yarn",
    "qwen3",
    {"rope_scaling": YARN | {"attention_factor": 1.5, "beta_fast": 2.0, "truncate": False}},
    """--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 16 --mscale 2
        --yarn-beta-fast 2 --no-yarn-correction-range-round-to-int""",
)
vary("window", "mistral", {"sliding_window": 3}, "--window-size 2,0")
vary(
    "some windows",
    "qwen3",
    {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "--window-size 2,0 --window-attn-skip-freq 2",
)
vary(
    "latent yarn in groups",
    "deepseek_v3",
    {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "n_group": 2},
    f"--rope-type yarn --rotary-scaling-factor 4 --original-max-position-embeddings 16 --mscale-all-dim 0.7 {GROUPS}",
)
vary("prediction", "deepseek_v3", {"num_nextn_predict_layers": 1}, "--mtp-num-layers 1")
FAMILIES["deepseek_v2"] = (
    FAMILIES["deepseek_v3"][0] | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"},
    FAMILIES["deepseek_v3"][1].replace("--moe-router-enable-expert-bias", "")
    + " --moe-router-score-function softmax --moe-router-pre-softmax"
    + " --moe-router-num-groups 4 --moe-router-group-topk 2",
)


def save_model(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    settings = {"rms_norm_eps": 1e-5, "initializer_range": 0.2, "tie_word_embeddings": False}
    keys = SIZES | {"model_type": family, "max_position_embeddings": 64} | settings | FAMILIES[family][0]
    config = transformers.AutoConfig.for_model(**keys)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Norms start as ones and biases as zeros, which would hide a mix-up.
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn(tensor.shape)
    model.save_pretrained(folder)
    if "num_nextn_predict_layers" in keys:
        add_prediction_layer(folder / "model.safetensors", config.num_hidden_layers, config.hidden_size)


def add_prediction_layer(file: Path, layers: int, hidden: int) -> None:
    """transformers builds none. This one has the tensors of DeepSeek V3's."""
    tensors = load_file(file)
    last = f"model.layers.{layers - 1}."
    shapes = {name.removeprefix(last): tuple(one.shape) for name, one in tensors.items() if name.startswith(last)}
    shapes |= {f"{norm}.weight": (hidden,) for norm in ["enorm", "hnorm", "shared_head.norm"]}
    added = {
        name: 0.2 * torch.randn(shape) for name, shape in (shapes | {"eh_proj.weight": (hidden, 2 * hidden)}).items()
    }
    added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    added["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors | {f"model.layers.{layers}.{name}": one for name, one in added.items()}, file, {"format": "pt"})


def degrees_of(words: str) -> dict[str, int]:
    return dict(zip(words.split()[::2], map(int, words.split()[1::2]), strict=True))


def ranks_for(words: str) -> int:
    degrees = {"tp": 1, "pp": 1, "ep": 1, "dp": 1} | degrees_of(words)
    return degrees["pp"] * math.lcm(degrees["tp"] * degrees["dp"], degrees.get("etp", degrees["tp"]) * degrees["ep"])


def convert(source: Path, target: Path, form: str, words: str, *more: object) -> str:
    """Returns the flags that `reshard` asks of the job, and the one that names the checkpoint."""
    degrees = [f"--{name}={degree}" for name, degree in degrees_of(words).items() if name != "dp"]
    report = shardwright("reshard", source, target, "--to", form, *degrees, *more)
    return " ".join([*report["job_flags"], f"--load {target}"])
