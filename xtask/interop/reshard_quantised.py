"""Layers that AutoAWQ and AutoRound's GPTQ code pack compute, from each rank's shards, what the whole ones do."""

import importlib
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from _checkpoints import Tensors, keep_sample, ranks, refusal, require, require_hashes, shardwright
from _unpacked import unpack
from safetensors.torch import save_file

warnings.simplefilter("ignore")
unpack("autoawq==0.2.9", "awq", "awq.modules", "awq.modules.linear")
unpack("auto-round==0.16.1", "auto_round", "auto_round.utils")
vars(sys.modules["auto_round.utils"])["get_packing_device"] = torch.device
awq = importlib.import_module("awq.modules.linear.gemm")
gptq = importlib.import_module("auto_round_extension.torch.qlinear_torch_zp")

SIZES = {"model_type": "llama", "vocab_size": 8, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# Each layer's inputs and outputs. The first two have their inputs cut.
LAYERS = {
    "self_attn.o_proj": (128, 64),
    "mlp.down_proj": (128, 64),
    "self_attn.q_proj": (64, 128),
    "self_attn.k_proj": (64, 64),
    "mlp.up_proj": (64, 128),
}
SCHEMES: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False},
    "gptq-2-bits": {"quant_method": "gptq", "bits": 2, "group_size": 16, "desc_act": False},
    "gptq-3-bits": {"quant_method": "gptq", "bits": 3, "group_size": 32, "desc_act": False},
    "gptq-one-group": {"quant_method": "gptq", "bits": 8, "group_size": -1, "desc_act": False},
    "gptq-reordered": {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True},
}


def packed(scheme: dict[str, Any], inputs: int, outputs: int) -> Tensors:
    bits = scheme["bits"]
    group = inputs if scheme["group_size"] == -1 else scheme["group_size"]
    groups = torch.arange(inputs, dtype=torch.int32) // group
    scales = 2.0 ** torch.randint(-3, 1, (inputs // group, outputs))
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = ((torch.randint(2**bits, (inputs, outputs)) - zeros[groups]) * scales[groups]).t()
    if scheme["quant_method"] == "awq":
        return dict(awq.WQLinear_GEMM.from_linear(linear, bits, group, scales=scales, zeros=zeros).state_dict())
    layer = gptq.QuantLinear(bits, group, inputs, outputs, bias=False)
    layer.pack(linear, scales.t(), zeros.t(), device="cpu")
    return dict(layer.state_dict()) | {"g_idx": groups[torch.randperm(inputs)] if scheme["desc_act"] else groups}


def matrix(scheme: dict[str, Any], tensors: Tensors) -> Any:
    """The `[inputs, outputs]` that the quantiser's own code unpacks."""
    bits, (groups, outputs) = scheme["bits"], tensors["scales"].shape
    if scheme["quant_method"] == "awq":
        return awq.dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"], bits, scheme["group_size"])
    inputs = len(tensors["g_idx"])
    if scheme["desc_act"] and outputs > inputs:
        # With a g_idx, its code takes the outputs to be no more than the inputs.
        halves = [{name: one.chunk(2, 1)[half] for name, one in tensors.items() if one.ndim == 2} for half in (0, 1)]
        return torch.cat([matrix(scheme, tensors | half) for half in halves], 1)
    layer = gptq.QuantLinear(bits, inputs // groups, inputs, outputs, bias=False, g_idx=scheme["desc_act"])
    # As in vLLM, g_idx is only used if the inputs are reordered.
    layer.load_state_dict({name: tensor for name, tensor in tensors.items() if name != "g_idx" or scheme["desc_act"]})
    return layer(torch.eye(inputs, dtype=torch.float16))


def check(name: str, scheme: dict[str, Any], root: Path) -> None:
    layers = {f"model.layers.0.{layer}": packed(scheme, *sizes) for layer, sizes in LAYERS.items()}
    tensors = {f"{layer}.{part}": one.contiguous() for layer, parts in layers.items() for part, one in parts.items()}
    (root / "whole").mkdir()
    save_file(tensors, root / "whole/model.safetensors")
    (root / "whole/config.json").write_text(json.dumps(SIZES | HEADS | {"quantization_config": scheme}))
    for tp in [2, 4]:
        shardwright("reshard", root / "whole", root / f"tp-{tp}", f"--tp={tp}")
        require_hashes(root / f"tp-{tp}", tensors)
        for rank, held in enumerate(ranks(root / f"tp-{tp}")):
            for number, (layer, parts) in enumerate(layers.items()):
                pieces = 2 if "k_proj" in layer else tp
                wanted = matrix(scheme, parts).chunk(pieces, int(number >= 2))[rank * pieces // tp]
                found = matrix(scheme, {part: held[f"{layer}.{part}"] for part in parts})
                require(torch.equal(found, wanted), f"{layer} of {name} on rank {rank} of {tp}")
    if name in ("awq", "gptq-reordered"):
        keep_sample(root / "whole", name, last_of_4=ranks(root / "tp-4")[3])
    if name == "awq":
        mlp = ["--only=*.mlp.*", "--tp=8"]
        require("groups of 32" in refusal("reshard", root / "whole", root / "inside", *mlp), "a group is not cut")


def main() -> None:
    torch.manual_seed(0)
    for name, scheme in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            check(name, scheme, Path(folder))
    print(f"AWQ and GPTQ: every rank's layers are identical in {len(SCHEMES)} schemes")


if __name__ == "__main__":
    main()
