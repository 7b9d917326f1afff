# mypy: allow-untyped-calls
"""The record of each family's tensors, against what transformers builds and saves.

The tests of `model_tensors` compare with that record. `--write` makes it afresh.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from _checkpoints import ranks, require
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

RECORD = Path("host/reshard-io/tests/checkpoints/tensors-by-family.jsonl")

# No two sizes are equal, so that a shape built from the wrong one shows.
SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 37, "pad_token_id": 0}
GQA = {"num_key_value_heads": 2, "head_dim": 10, "intermediate_size": 28}
BIASED = GQA | {"attention_bias": True}
ROUTED = {"num_hidden_layers": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 14}
DEEPSEEK = ROUTED | {"intermediate_size": 28, "n_routed_experts": 2, "n_shared_experts": 3, "first_k_dense_replace": 1}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 9, "qk_rope_head_dim": 4, "qk_nope_head_dim": 7, "v_head_dim": 5}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("llama", GQA),
    ("llama", BIASED | {"mlp_bias": True, "tie_word_embeddings": True}),
    *((family, GQA) for family in ("mistral", "ministral", "granite", "smollm3", "qwen2", "phi3", "olmo", "olmo2")),
    *((family, BIASED) for family in ("qwen3", "gemma", "gemma2", "gemma3_text")),
    ("mixtral", GQA | {"num_local_experts": 3}),
    ("olmoe", GQA | {"head_dim": 6, "num_experts": 3, "num_experts_per_tok": 1}),
    ("qwen2_moe", GQA | ROUTED | {"num_experts": 2, "shared_expert_intermediate_size": 18, "mlp_only_layers": [1]}),
    ("qwen3_moe", GQA | ROUTED | {"num_experts": 2, "decoder_sparse_step": 2}),
    ("deepseek_v2", DEEPSEEK | LATENT | {"q_lora_rank": None}),
    ("deepseek_v3", DEEPSEEK | LATENT | ONE_GROUP | {"q_lora_rank": 11, "attention_bias": True}),
    ("glm4_moe", DEEPSEEK | BIASED | ONE_GROUP | {"use_qk_norm": True}),
    ("gpt2", {"n_inner": 28, "n_positions": 13}),
]


def describe(family: str, sizes: dict[str, Any]) -> dict[str, Any]:
    config = AutoConfig.for_model(family, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        (saved,) = ranks(Path(folder))
    live = model.state_dict()
    if config.tie_word_embeddings:
        del live["lm_head.weight"]
    entry = {"config": {"model_type": family} | sizes, "saved": {name: list(saved[name].shape) for name in saved}}
    if live.keys() != saved.keys():
        entry["live"] = {name: list(live[name].shape) for name in live}
    return entry


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    entries = [describe(family, SIZES | sizes) for family, sizes in CASES]
    if "--write" in sys.argv:
        RECORD.write_text("".join(json.dumps(entry, sort_keys=True) + "\n" for entry in entries))
    for entry, line in zip(entries, RECORD.read_text().splitlines(), strict=True):
        require(entry == json.loads(line), f"the tensors of {entry['config']}")
    print(f"the recorded tensors of {len(entries)} configs are those of transformers")


if __name__ == "__main__":
    main()
