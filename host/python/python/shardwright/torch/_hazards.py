"""Warnings about what is known to make bits depend on the cluster."""

import os
import platform
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.torch._group import Group
from shardwright.torch._memory import CPU


class ReproducibilityWarning(UserWarning):
    """Something in this run makes its bits depend on the cluster. The message says what to change."""


def warn(message: str) -> None:
    warnings.warn(message, ReproducibilityWarning, stacklevel=3)


_ADVICE = {
    "threads": "set OMP_NUM_THREADS to one value, on every rank and in every run",
    "processor": "run on one kind of processor",
    "torch": "install the same PyTorch everywhere",
    "MKL_CBWR": "set MKL_CBWR to one value everywhere",
}


def settings(device: torch.device) -> dict[str, str]:
    """What the kernels' bits depend on in this process."""
    found = {"torch": str(torch.__version__)}
    if device == CPU:
        found["threads"] = str(torch.get_num_threads())
        found["processor"] = f"{_cpu_vendor()} {torch.backends.cpu.get_cpu_capability()}"
        found["MKL_CBWR"] = os.environ.get("MKL_CBWR", "unset")
    else:
        name = getattr(getattr(torch, device.type, None), "get_device_name", None)
        found["processor"] = device.type if name is None else name(device)
    return found


def _cpu_vendor() -> str:
    """Matrix libraries choose their kernels by the maker as well as by the instruction set."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split()[-1] for line in lines if line.startswith("vendor_id")), platform.machine())


def gather(groups: Sequence[Group], value: Any) -> list[tuple[int, Any]]:
    """The rank and the value of every process in the grid that `groups` span."""
    found = [(dist.get_rank() if dist.is_initialized() else 0, value)]
    for ranks in groups:
        if ranks.size > 1:
            lists: list[Any] = [None] * ranks.size
            dist.all_gather_object(lists, found, group=ranks.process_group)
            found = [entry for entries in lists for entry in entries]
    return found


def check_ranks(by_rank: Sequence[tuple[int, dict[str, str]]]) -> None:
    first_rank, first = by_rank[0]
    for name, value in first.items():
        for rank, other in by_rank:
            if other.get(name) != value:
                warn(
                    f"the ranks differ in their {name}: rank {first_rank} has {value}, and rank {rank} has "
                    f"{other.get(name)}. A leaf's bits then depend on which rank runs it; {_ADVICE[name]}."
                )
                break


def check_process(model: nn.Module, device: torch.device) -> None:
    if device == CPU:
        if torch.get_num_threads() > 1 and "OMP_NUM_THREADS" not in os.environ:
            warn(
                f"this process has {torch.get_num_threads()} threads and no OMP_NUM_THREADS. Launchers then choose "
                f"the thread count by the number of ranks, and it changes the bits of products; {_ADVICE['threads']}."
            )
        if torch.tensor(2.0**-126, dtype=torch.float32, device=CPU) / 2 == 0:
            warn("subnormal numbers are flushed to zero, which changes sums; call torch.set_flush_denormal(False).")
    elif not torch.are_deterministic_algorithms_enabled():
        warn(f"some {device.type} kernels add in no fixed order; call torch.use_deterministic_algorithms(True).")
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        warn("SyncBatchNorm mixes the leaves that happen to run at the same time; use BatchNorm or GroupNorm.")


_sharded_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_checked_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()
_hook: Any = None


def watch_optimizers(model: nn.Module) -> None:
    """`Leaves` is never handed the optimizer, so this looks at each one when it first steps."""
    global _hook
    _sharded_models.add(model)
    if _hook is None:
        _hook = register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if optimizer in _checked_optimizers:
        return
    _checked_optimizers.add(optimizer)
    shards = {id(one) for model in _sharded_models for one in model.parameters() if isinstance(one, DTensor)}
    groups = [group for group in optimizer.param_groups if any(id(one) in shards for one in group["params"])]
    name = type(optimizer).__name__
    if any(group.get("fused") for group in groups):
        warn(f"fused {name} rounds by an element's place in its shard, so its bits follow the ranks; pass fused=False.")
    if groups and name in ("Adafactor", "LBFGS", "Muon"):
        warn(f"{name} adds across the shards of a parameter in no fixed order; use DDP, or AdamW or SGD.")
