"""Where a parallelized model's first weights come from: a stock model, a checkpoint, or a seed."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwright._checkpoint import Checkpoint
from shardwright._commands import StrPath
from shardwright.torch._boxes import Held, held
from shardwright.torch._data import seed_leaf
from shardwright.torch._group import digest
from shardwright.torch._loading import load_checkpoint, load_held
from shardwright.torch._parallel import saving
from shardwright.torch._parallel.cuts import Cuts
from shardwright.torch._pieces import CutModel, box_of
from shardwright.torch._split import shallow_copy


@torch.no_grad()
def _fill(own: Held, whole: Tensor) -> None:
    for (start, size), values in own.parts:
        values.copy_(box_of(whole, start, size))


def copy_from(stock: nn.Module, model: CutModel) -> None:
    for own in held(model):
        _fill(own, stock.get_parameter(own.names[0]))


def read(path: StrPath, model: CutModel, cuts: Cuts) -> None:
    """Reads only this rank's pieces."""
    with Checkpoint(path) as checkpoint:
        if saving.read_record(checkpoint, cuts) is not None:
            saving.load(model, cuts, path, None)
            return
        # Old checkpoints hold the rotary frequencies, which transformers too computes anew.
        unread = [name for name in load_checkpoint(model, path).unexpected_keys if not name.endswith(".inv_freq")]
        if unread:
            raise ValueError(
                f"{checkpoint.path} has {unread[0]}, for which a {model.kind} has no place; to leave it out, build the "
                "model on the meta device and call sw.load_checkpoint on the result"
            )
        for own in held(model):
            if len(own.names) > 1 and all(name in checkpoint for name in own.names):
                second = Held(own.names[1:], own.shape, [one._replace(values=one.values.clone()) for one in own.parts])
                load_held([second], checkpoint)
                if not all(
                    torch.equal(one.values, other.values) for one, other in zip(own.parts, second.parts, strict=True)
                ):
                    raise ValueError(f"the config ties {' and '.join(own.names)}, and in {checkpoint.path} they differ")


def initialize(stock: Any, model: CutModel, seed: int) -> None:
    """Runs the model's own initialisation on one whole module at a time, under a seed that follows its name."""
    by_module: dict[str, list[Held]] = {}
    for own in held(model):
        if own.parts:
            by_module.setdefault(own.names[0].rpartition(".")[0], []).append(own)
    for name, tensors in by_module.items():
        module = shallow_copy(stock.get_submodule(name))
        for key, blank in module.named_parameters(recurse=False):
            module._parameters[key] = nn.Parameter(torch.full(blank.shape, torch.nan, device="cpu"))
        with seed_leaf(0, 0, digest(f"{seed} {name}")), torch.no_grad():
            stock._init_weights(module)
        for own in tensors:
            whole = module.get_parameter(own.names[0].rpartition(".")[2])
            if whole.isnan().any():
                raise TypeError(f"{type(stock).__name__} does not say how {own.names[0]} is initialised")
            _fill(own, whole)
