"""SmolLM2 has the same logits and gradients at tensor-parallel degrees 1 to 4, in f32 and bf16."""

import hashlib
import json
import sys

import torch
import torch.distributed as dist
from _torchrun import MODEL, output, torchrun

import shardwright.torch as sw

TEXT = "Change the cluster, keep the bits: a sum has one order, on any number of ranks."


def sha256(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy()).hexdigest()


def rank() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    dist.init_process_group("gloo")
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    hashes: dict[str, str] = {}
    for dtype in [torch.float32, torch.bfloat16]:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        stock = model(tokens).logits.detach() if dtype == torch.float32 else None
        result = sw.tensor_parallel(model)(tokens, labels=tokens)
        if stock is not None:
            torch.testing.assert_close(result.logits, stock, rtol=0, atol=1e-3)
        result.loss.backward()
        found = {"logits": result.logits} | sw.full_tensors(model, gradients=True)
        hashes |= {f"{dtype} {name}": sha256(tensor) for name, tensor in found.items()}
    if dist.get_rank() == dist.get_world_size() - 1:
        print(json.dumps(hashes))
    dist.destroy_process_group()


def main() -> None:
    first, *others = (json.loads(output(torchrun(degree, [__file__, "rank"]))[-1]) for degree in [1, 2, 3, 4])
    for degree, hashes in enumerate(others, start=2):
        assert hashes == first, (degree, [name for name in first if hashes.get(name) != first[name]])
    print(f"the logits and {len(first) // 2 - 1} gradients of SmolLM2 are identical at degrees 1 to 4, in f32 and bf16")


if __name__ == "__main__":
    rank() if sys.argv[1:] == ["rank"] else main()
