"""The devices and process groups on which the rows run."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from shardwright._check.model import Model


@dataclass
class Job:
    """All ranks run the same rows, so they make a group at the same point: when a row first needs it."""

    device: torch.device
    backend: str
    rank: int
    ranks: int
    store: dist.Store
    """A connection of its own, which a rank that is stuck in the process group does not hold up."""

    @property
    def leaves(self) -> int:
        """More than the ranks, and no multiple of several."""
        return 7 if self.ranks < 7 else self.ranks + 3

    @cached_property
    def alone(self) -> Any:
        """The group of this rank only."""
        return self.split([[rank] for rank in range(self.ranks)])

    def split(self, parts: list[list[int]]) -> Any:
        """The group of the part that has this rank."""
        return dist.new_subgroups_by_enumeration(parts)[0]

    def mesh(self, group: Any = None) -> DeviceMesh:
        group = group or dist.distributed_c10d._get_default_group()
        # Given only a shape, PyTorch would put NCCL in the place of Gloo.
        return DeviceMesh.from_group(group, self.device.type)

    @cached_property
    def two_replicas(self) -> DeviceMesh:
        grid = torch.arange(self.ranks).view(2, -1)
        groups = [self.split(grid.t().tolist()), self.split(grid.tolist())]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard"))

    def wrap(self, model: Model, how: str, group: Any = None) -> nn.Module:
        """`how` is plain, ddp, fsdp2 or hsdp."""
        if how == "ddp":
            return DistributedDataParallel(model, process_group=group)
        if how != "plain":
            mesh = self.two_replicas if how == "hsdp" else self.mesh(group)
            for module in [*model.layers, model]:
                fully_shard(module, mesh=mesh)
        return model

    def select_device(self) -> None:
        """Each thread has a current device of its own."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device.type).set_device(self.device)


def start(device_name: str | None, backend: str | None, patience: timedelta) -> Job:
    """Joins the job that the launcher's variables describe, or makes one of this process alone."""
    device, is_shared = _device(device_name)
    if backend is None:
        own = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        # NCCL and HCCL refuse two ranks on one device.
        backend = "gloo" if is_shared or own == "gloo" else f"cpu:gloo,{device.type}:{own}"
    job = Job(device, backend, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), dist.HashStore())
    job.select_device()
    if job.ranks == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=patience)
    else:
        dist.init_process_group(backend, timeout=patience)
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=patience)
        job.store = dist.PrefixStore(f"shardwright check {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return job


def _device(name: str | None) -> tuple[torch.device, bool]:
    """This rank's device, and whether ranks of this machine share devices."""
    if name is None:
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        name = "cpu" if accelerator is None else accelerator.type
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu"), True
    module = getattr(torch, device.type, None)
    count = module.device_count() if module is not None and hasattr(module, "device_count") else 0
    if count <= (device.index or 0):
        raise ValueError(f"there is no device {name}: PyTorch sees {count} of that type")
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.index is not None:
        return device, neighbours > 1
    return torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) % count), neighbours > count
