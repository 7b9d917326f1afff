"""What one process computes with PyTorch alone. It shares no arithmetic with the code that it checks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from shardwright._check.model import tokens
from shardwright.torch import seed_leaf

Named = dict[str, Tensor]


def tree(leaves: Sequence[Tensor], add: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
    """The canonical tree, whose left side has the largest power of two of leaves that leaves some for the right."""
    if len(leaves) == 1:
        return leaves[0]
    middle = 1 << (len(leaves) - 1).bit_length() - 1
    return add(tree(leaves[:middle], add), tree(leaves[middle:], add))


def mean(leaves: Sequence[Tensor]) -> Tensor:
    total = tree(leaves)
    return (total.double() / len(leaves)).to(total.dtype)


def spread(seed: int, length: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Numbers of many magnitudes, whose sum depends on its order."""
    generator = torch.Generator().manual_seed(seed)
    scale = 2.0 ** torch.randint(-8, 4, (length,), generator=generator)
    return (torch.randn(length, generator=generator) * scale).to(dtype)


def leaf_loss(model: nn.Module, device: torch.device, step: int, leaf: int, autocast: bool = False) -> Tensor:
    seed_leaf(step, leaf)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss: Tensor = model(tokens(step, leaf).to(device))
    return loss


def gradients(model: nn.Module) -> Named:
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def canonical_step(model: nn.Module, device: torch.device, count: int, autocast: bool = False) -> Named:
    """The first step's loss and gradients: each leaf's from the device, and their mean from the host."""
    leaves = []
    for leaf in range(count):
        loss = leaf_loss(model, device, 0, leaf, autocast)
        loss.backward()
        leaves.append({name: one.detach().cpu() for name, one in ({"loss": loss} | gradients(model)).items()})
        model.zero_grad()
    return {name: mean([leaf[name] for leaf in leaves]) for name in leaves[0]}


def stock_step(model: nn.Module, device: torch.device, count: int, autocast: bool = False) -> Named:
    """The same by ordinary gradient accumulation."""
    total = torch.zeros((), device=device)
    for leaf in range(count):
        loss = leaf_loss(model, device, 0, leaf, autocast) / count
        loss.backward()
        total += loss.detach()
    return {"loss": total} | gradients(model)
