# mypy: allow-untyped-calls
"""The split rules against transformers' own modules, for a tiny random model of each family.

Each rank's shards are loaded into the same architecture with its widths divided by TP. If the cuts
are right, the ranks' attention and MLP outputs add up to those of the whole model.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from _checkpoints import ranks, require, shardwright
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "intermediate_size": 48,
    "vocab_size": 101,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 12,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 24},
    "qwen3_moe": EXPERTS,
    "deepseek_v3": LATENT,
}
DIVIDED = (
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
TP = 4


def calls(model: Any) -> dict[str, tuple[Any, Any, torch.Tensor]]:
    """The arguments and output of each attention and MLP module in one forward pass."""
    seen = {}
    for name, module in model.named_modules():
        if name.endswith((".self_attn", ".mlp")):

            def record(_: Any, args: Any, kwargs: Any, output: Any, name: str = name) -> None:
                seen[name] = (args, kwargs, first(output))

            module.register_forward_hook(record, with_kwargs=True)
    model(torch.arange(9)[None], use_cache=False)
    return seen


def first(output: Any) -> torch.Tensor:
    result: torch.Tensor = output[0] if isinstance(output, tuple) else output
    return result


def rank_models(family: str, sizes: dict[str, Any], folder: Path) -> list[Any]:
    narrow = {key: max(1, size // TP) if key in DIVIDED else size for key, size in sizes.items()}
    models = []
    for rank, shard in enumerate(ranks(folder)):
        own = folder / str(rank)
        narrow["vocab_size"] = len(shard["lm_head.weight"])
        AutoConfig.for_model(family, **narrow).save_pretrained(own)
        save_file(shard, own / "model.safetensors", {"format": "pt"})
        loaded: Any = AutoModelForCausalLM.from_pretrained(own, output_loading_info=True)
        model, loading = loaded
        require(not any(loading.values()), f"{family} rank {rank} loads cleanly: {loading}")
        models.append(model)
    return models


def check(family: str, scratch: Path, stacked: bool) -> int:
    sizes = COMMON | FAMILIES[family]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).eval()
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 10)
    model.save_pretrained(scratch / "source", save_original_format=not stacked)
    experts = ["--ep", 3] if FAMILIES[family] else []
    shardwright(
        "reshard",
        scratch / "source",
        scratch / "mixed",
        "--tp",
        2,
        "--pp",
        2,
        "--fsdp",
        2,
        *experts,
    )
    shardwright("reshard", scratch / "mixed", scratch / "tp", "--tp", TP)

    parts, whole = rank_models(family, sizes, scratch / "tp"), calls(model)
    require(len(whole) == 4, f"{family} has two layers")
    for name, (args, kwargs, expected) in whole.items():
        total = torch.stack([first(part.get_submodule(name)(*args, **kwargs)) for part in parts]).sum(0)
        require(
            float((total - expected).norm() / expected.norm()) < 1e-5,
            f"{family} {name}",
        )
    return len(whole)


def main() -> None:
    logging.disable_progress_bar()
    torch.manual_seed(0)
    modules = 0
    for family, extra in FAMILIES.items():
        for stacked in (False, True) if extra else (False,):
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                modules += check(family, Path(folder), stacked)
    print(f"{modules} modules of {len(FAMILIES)} families computed from TP {TP} shards match the whole")


if __name__ == "__main__":
    main()
