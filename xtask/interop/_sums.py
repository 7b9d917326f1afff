# mypy: allow-untyped-calls
"""For every family, the outputs that transformers computes from each rank's shards add up to the whole model's.

A rank's model is the whole architecture, with zeros wherever the rank holds nothing. A head or an expert then adds
to a block's output only on a rank that holds all its parts, so any cut along a wrong boundary shows in the sum.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from _checkpoints import Tensors, ranks, require, shardwright
from _tiny import Config, auto_class, build
from safetensors.torch import save_file

BLOCKS = {"self_attn", "attn", "attention", "self_attention", "linear_attn", "mixer"}
BLOCKS |= {"mlp", "ffn", "feed_forward", "block_sparse_moe"}
# These normalise over all heads at once, for which ranks exchange a sum. The others' norms stay within a head.
NORM_ACROSS_HEADS = {"olmo2", "olmo3", "olmoe", "minimax", "minimax_m2"}

Calls = dict[str, tuple[Any, Any]]


def load(config: Config, source: Path, tensors: Tensors) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source / "config.json", folder)
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        model = auto_class(config).from_pretrained(folder, experts_implementation="eager").eval()
    if config["model_type"] in NORM_ACROSS_HEADS:
        for name, module in model.named_modules():
            if name.endswith((".q_norm", ".k_norm", "self_attn.norm")):
                module.forward = lambda values, module=module: values * module.weight
    return model


def record_calls(model: Any) -> Calls:
    """The arguments of each attention block and MLP in one forward pass."""
    seen: Calls = {}
    hooks = []
    for name, module in model.named_modules():
        last = name.rpartition(".")[2]
        # LongCat has two blocks of each kind, and Gemma 4's experts stand beside its MLP.
        is_one_of_two = name.split(".")[-2:-1] in (["self_attn"], ["mlps"]) and last.isdigit()
        if last in BLOCKS or is_one_of_two or (last == "experts" and name.split(".")[-2].isdigit()):

            def record(_: Any, args: Any, kwargs: Any, name: str = name) -> None:
                seen[name] = (args, kwargs)

            hooks.append(module.register_forward_pre_hook(record, with_kwargs=True))
    model(input_ids=torch.arange(3, 12)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


def outputs(model: Any, calls: Calls) -> Tensors:
    results = {name: model.get_submodule(name)(*args, **kwargs) for name, (args, kwargs) in calls.items()}
    return {name: result[0] if isinstance(result, tuple) else result for name, result in results.items()}


def check_sums(config: Config, scratch: Path, as_live: bool) -> int:
    """Returns the number of blocks compared."""
    source, numbered = scratch / "source", scratch / "numbered"
    model = build(config)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 5)
    model.save_pretrained(source, save_original_format=not as_live)
    (weights,) = ranks(source)
    has_experts = any(".experts." in name or "input_linear" in name for name in weights)
    if as_live and not has_experts:
        return 0

    # Elements that are their own numbers show where a shard came from.
    numbers = {name: torch.arange(1, tensor.numel() + 1).view(tensor.shape) for name, tensor in weights.items()}
    shutil.copytree(source, numbered)
    save_file(numbers, numbered / "model.safetensors")
    whole = load(config, source, weights)
    calls = record_calls(whole)
    expected = outputs(whole, calls)

    def computed(held: Tensors) -> Tensors:
        return outputs(load(config, source, {name: weights[name] * held[name] for name in weights}), calls)

    for degree in ("tp", "ep") if has_experts else ("tp",):
        shardwright("reshard", numbered, scratch / degree, f"--{degree}", 2)
        first, second = (
            {name: torch.isin(numbers[name], shard.get(name, torch.tensor([]))) for name in numbers}
            for shard in ranks(scratch / degree)
        )
        # What both ranks hold, such as a row-parallel bias or a shared expert, counts once.
        parts = [computed(held) for held in (first, second, {name: first[name] & second[name] for name in first})]
        are_cut = []
        for name, result in expected.items():
            total = parts[0][name] + parts[1][name] - parts[2][name]
            require(float((total - result).norm() / result.norm()) < 1e-4, f"{config['model_type']} {degree}: {name}")
            are_cut.append(not torch.allclose(parts[2][name], result))
        require((all if degree == "tp" else any)(are_cut), f"{degree} cuts the blocks of {config['model_type']}")
    return len(expected)
