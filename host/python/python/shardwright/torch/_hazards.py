"""The settings of a process that change bits: putting them right, recording them, and comparing the ranks'."""

import functools
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright.torch import _threads
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU
from shardwright.torch._risks import Hazard, accepted, refuse

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_FLASH_ATTENTION = "FLASH_ATTENTION_DETERMINISTIC"
_ADVICE = {
    "threads": "set OMP_NUM_THREADS to one value, on every rank and in every run",
    "processor": "run on one kind of processor",
    "torch": "install the same PyTorch everywhere",
}

devices: set[torch.device] = set()
"""The accelerators that models are on, all of which `seed_leaf` seeds."""


def settle(device: torch.device | str) -> None:
    """Makes this process compute on `device` with bits that do not follow the cluster. It calls no collective.

    `Leaves` and `tensor_parallel` do this. Call it yourself before anything that is computed earlier and that training
    depends on, such as a reference model's outputs.

    A CPU gets one thread, unless `OMP_NUM_THREADS` is set. An accelerator becomes the current one, and gets
    deterministic kernels in PyTorch, cuDNN, cuBLAS and FlashAttention.
    """
    device = torch.device(device)
    if device.type == "cpu":
        if "threads" not in accepted and torch.get_num_threads() > 1 and _threads.is_unchosen():
            torch.set_num_threads(1)
        # Several threads add the gradient of an indexed tensor in no fixed order.
        if "kernels" not in accepted and torch.get_num_threads() > 1:
            _order_kernels(warn_only=True)
        return
    # A back end with a single device has no way to choose one.
    if device.index is not None and hasattr(torch.get_device_module(device), "set_device"):
        devices.add(device)
        # Seeds, and collectives of Python objects, go to the current device.
        torch.get_device_module(device).set_device(device)
    if "kernels" in accepted:
        return
    os.environ[_FLASH_ATTENTION] = "1"
    if device.type == "cuda":
        # PyTorch needs it before 2.10. A later run that is deterministic without it keeps its workspace and its bits.
        if not torch.are_deterministic_algorithms_enabled() or torch.__version__ < "2.10":
            os.environ.setdefault(_WORKSPACE, ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
    # With warnings only, the backward pass of attention would stay unordered.
    _order_kernels(warn_only=False)


def _order_kernels(warn_only: bool) -> None:
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        # Filling every new tensor costs time, and changes no result of a correct program.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    elif not warn_only and torch.is_deterministic_algorithms_warn_only_enabled():
        torch.use_deterministic_algorithms(True)


def settings(device: torch.device) -> dict[str, str]:
    """What the kernels' bits depend on in this process."""
    found: dict[str, object] = {"torch": torch.__version__}
    if device.type == "cpu":
        found["threads"] = torch.get_num_threads()
        found["processor"] = f"{_cpu_vendor()} {torch.backends.cpu.get_cpu_capability()}"
        found["MKL_CBWR"] = os.environ.get("MKL_CBWR", "unset")
        found["matmul_precision"] = _precision(getattr(torch.backends.mkldnn, "matmul", None))
    else:
        name = getattr(getattr(torch, device.type, None), "get_device_name", None)
        found["processor"] = device.type if name is None else name(device)
        is_lax = torch.is_deterministic_algorithms_warn_only_enabled()
        found["deterministic"] = torch.are_deterministic_algorithms_enabled() and ("warn_only" if is_lax else True)
        found[_FLASH_ATTENTION] = os.environ.get(_FLASH_ATTENTION, "unset")
    if device.type == "cuda":
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        found["cuda"] = torch.version.cuda or torch.version.hip
        found["cudnn"] = cudnn.version()
        found["cudnn.benchmark"] = cudnn.benchmark
        found["matmul_precision"] = _precision(cuda.matmul)
        found["convolution_precision"] = _precision(getattr(cudnn, "conv", cudnn))
        for switch in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"):
            found[switch] = getattr(cuda.matmul, f"allow_{switch}", False)
        kernels = ("flash", "mem_efficient", "cudnn", "math")
        found["attention"] = " ".join(kernel for kernel in kernels if getattr(cuda, f"{kernel}_sdp_enabled")())
        for variable in (_WORKSPACE, "NVIDIA_TF32_OVERRIDE"):
            found[variable] = os.environ.get(variable, "unset")
    if device.type == "npu":
        for kind in ("matmul", "conv"):
            found[f"{kind}.allow_hf32"] = getattr(
                getattr(torch.get_device_module(device), kind, None), "allow_hf32", None
            )
    return {name: str(value) for name, value in found.items()}


def _precision(backend: Any) -> str:
    """The type in which f32 products are computed. PyTorch has had two kinds of switch for it."""
    precision = getattr(backend, "fp32_precision", None) or (
        "tf32" if getattr(backend, "allow_tf32", False) else "none"
    )
    return "ieee" if precision == "none" else precision


@functools.cache
def _cpu_vendor() -> str:
    """Matrix libraries choose their kernels by the maker as well as by the instruction set."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split()[-1] for line in lines if line.startswith("vendor_id")), platform.machine())


def of_process(device: torch.device) -> list[Hazard]:
    """What `settle` has not put right."""
    if device.type != "cpu":
        is_ordered = torch.are_deterministic_algorithms_enabled()
        if is_ordered and not torch.is_deterministic_algorithms_warn_only_enabled():
            return []
        return [Hazard("kernels", f"some {device.type} kernels add in no fixed order; leave deterministic ones on")]
    found = _threads.hazards()
    if torch.get_num_threads() > 1 and _threads.is_unchosen():
        message = f"{torch.get_num_threads()} threads, which no OMP_NUM_THREADS chose, change the bits of products"
        found.append(Hazard("threads", f"{message}; {_ADVICE['threads']}"))
    # Switching it off here would not reach the threads that have inherited it.
    if torch.tensor(2.0**-126, dtype=torch.float32, device=CPU) / 2 == 0:
        message = "subnormal numbers are flushed to zero, which changes sums; do not call torch.set_flush_denormal"
        found.append(Hazard("subnormals", message))
    return found


def of_model(model: nn.Module) -> list[Hazard]:
    if not any(isinstance(module, nn.SyncBatchNorm) and module.training for module in model.modules()):
        return []
    message = "SyncBatchNorm mixes the leaves that happen to run at the same time; use BatchNorm or GroupNorm"
    return [Hazard("sync_batch_norm", message)]


def gather(groups: Sequence[Group], value: Any) -> list[tuple[int, Any]]:
    """The rank and the value of every process in the grid that `groups` span."""
    found = [(dist.get_rank() if dist.is_initialized() else 0, value)]
    for ranks in groups:
        if ranks.size > 1:
            lists: list[Any] = [None] * ranks.size
            dist.all_gather_object(lists, found, group=ranks.process_group)
            found = [entry for entries in lists for entry in entries]
    return found


def refuse_together(groups: Sequence[Group], hazards: Iterable[Hazard]) -> None:
    """Refuses on every rank what any of them has found."""
    for hazard in dict.fromkeys(hazard for _, found in gather(groups, list(hazards)) for hazard in found):
        refuse(*hazard)


def settle_model(model: nn.Module, device: torch.device) -> None:
    """`device` comes last, and so stays the current one."""
    for other in {one.device for one in model.parameters() if one.device.type == device.type} - {device}:
        settle(other)
    settle(device)


def meet(groups: Sequence[Group], model: nn.Module, device: torch.device) -> None:
    """Compares settled ranks, and raises on all of them if any has a hazard."""
    met = gather(groups, (sorted(accepted), device.type == "cpu" and _threads.is_unchosen()))
    if len(choices := sorted({tuple(risks) for _, (risks, _) in met})) > 1:
        raise ValueError(f"some ranks accept the risks {list(choices[0])}, and others {list(choices[1])}")
    if "threads" not in accepted and any(is_unchosen for _, (_, is_unchosen) in met):
        torch.set_num_threads(1)
    by_rank = gather(groups, settings(device))
    first_rank, first = by_rank[0]
    for name, value in first.items():
        for rank, other in by_rank:
            if other.get(name) != value:
                refuse(
                    "threads" if name == "threads" else "hardware",
                    f"the ranks differ in their {name}: rank {first_rank} has {value}, and rank {rank} has "
                    f"{other.get(name)}. A leaf's bits then depend on which rank runs it; "
                    + _ADVICE.get(name, f"make {name} the same everywhere"),
                )
                break
    refuse_together(groups, of_process(device) + of_model(model))
