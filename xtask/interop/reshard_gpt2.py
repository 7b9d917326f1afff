"""GPT-2 goes to TP 4, to TP 3 and back, and transformers judges the result and the shards."""

import tempfile
from pathlib import Path

import torch
from _checkpoints import Tensors, ranks, require, shardwright
from huggingface_hub import snapshot_download
from torch.nn import functional
from transformers import AutoTokenizer, GPT2LMHeadModel

HEAD_SIZE = 64


def norm(x: torch.Tensor, shard: Tensors, name: str) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], shard[f"{name}.weight"], shard[f"{name}.bias"])


def attention(x: torch.Tensor, shard: Tensors, layer: str) -> torch.Tensor:
    """One rank's partial sum."""
    fused = norm(x, shard, f"{layer}.ln_1") @ shard[f"{layer}.attn.c_attn.weight"]
    parts = (fused + shard[f"{layer}.attn.c_attn.bias"]).chunk(3, dim=-1)
    q, k, v = (part.reshape(len(x), -1, HEAD_SIZE).transpose(0, 1) for part in parts)
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return heads.transpose(0, 1).flatten(1) @ shard[f"{layer}.attn.c_proj.weight"]


def mlp(x: torch.Tensor, shard: Tensors, layer: str) -> torch.Tensor:
    """One rank's partial sum."""
    wide = norm(x, shard, f"{layer}.ln_2") @ shard[f"{layer}.mlp.c_fc.weight"]
    wide = functional.gelu(wide + shard[f"{layer}.mlp.c_fc.bias"], approximate="tanh")
    return wide @ shard[f"{layer}.mlp.c_proj.weight"]


def layer_from_shards(x: torch.Tensor, shards: list[Tensors], layer: str) -> torch.Tensor:
    for part, name in ((attention, "attn"), (mlp, "mlp")):
        total = torch.stack([part(x, shard, layer) for shard in shards]).sum(0)
        x = x + total + shards[-1][f"{layer}.{name}.c_proj.bias"]
    return x


def main(scratch: Path) -> None:
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    source = snapshot_download("openai-community/gpt2", allow_patterns=wanted, ignore_patterns=["onnx/*"])
    shardwright("reshard", source, scratch / "tp4", "--tp", 4)
    shardwright("reshard", scratch / "tp4", scratch / "tp3", "--tp", 3)
    shardwright("reshard", scratch / "tp3", scratch / "whole")

    tokenizer = AutoTokenizer.from_pretrained(scratch / "whole")
    tokens = tokenizer("Change the cluster, keep the bits.", return_tensors="pt").input_ids
    before = GPT2LMHeadModel.from_pretrained(source)(tokens, output_hidden_states=True)
    after = GPT2LMHeadModel.from_pretrained(scratch / "whole")(tokens)
    require(torch.equal(before.logits, after.logits), "identical logits")

    states, worst, layers = before.hidden_states, 0.0, 0
    for name in ("tp4", "tp3"):
        shards = ranks(scratch / name)
        # The last state has the final norm applied, so the last layer has nothing to match.
        for layer in range(len(states) - 2):
            found, expected = (
                layer_from_shards(states[layer][0], shards, f"h.{layer}"),
                states[layer + 1][0],
            )
            worst = max(worst, float((found - expected).norm() / expected.norm()))
            layers += 1
    require(worst < 1e-5, f"layers from shards, off by {worst:.1e}")
    print(f"{before.logits.numel()} logits identical; {layers} layers from TP shards within {worst:.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        main(Path(folder))
