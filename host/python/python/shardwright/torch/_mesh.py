"""The `DeviceMesh` of a layout."""

import math
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwright import _native
from shardwright._commands import StrPath
from shardwright._results import Estimate, Groups, Plan

_DEGREES = ("tp", "cp", "dp", "pp", "ep", "etp")


def device_mesh(
    layout: Plan | Estimate | Groups | StrPath,
    device_type: str | None = None,
    *,
    experts: bool = False,
    fsdp: bool = False,
) -> DeviceMesh:
    """The mesh whose dimensions are the groups that `shardwright.groups` lists. All ranks must call it together.

    Its dimensions are `pp`, `dp`, `cp` and `tp`, even where they have one rank.

    Args:
        layout: A plan, which stands for its best layout; one layout of it; groups; or a saved layout.
        device_type: By default the accelerator, if there is one.
        experts: Gives the experts' mesh over the same ranks, with `pp`, `edp`, `ep` and `etp`.
        fsdp: Has `dp-replicate` and `dp-shard` in place of `dp` and `cp`, or `edp-replicate` and `edp-shard` in place
            of `edp`, so that `fully_shard` can take the two.
    """
    if isinstance(layout, Plan):
        layout = layout.best
    if isinstance(layout, Estimate):
        mesh = _native.mesh_axes([layout[name] for name in _DEGREES], layout.shard_group, None, experts, fsdp)
    elif isinstance(layout, Groups):
        shards = len(layout.groups["dp-shard"][0]) if "dp-shard" in layout.groups else None
        mesh = _native.mesh_axes([layout.degrees[name] for name in _DEGREES], shards, layout.axis_order, experts, fsdp)
    else:
        mesh = _native.saved_mesh_axes(os.fspath(layout), experts, fsdp)
    # Each mesh has the other's own axis too, with one rank.
    axes = [axis for axis in mesh if axis[0] != ("cp" if experts else "ep")]
    names, sizes = zip(*axes, strict=True)
    if experts:
        names = tuple(f"e{name}" if name.startswith(("dp", "tp")) else name for name in names)
    if dist.is_initialized() and dist.get_world_size() != math.prod(sizes):
        raise ValueError(f"the layout is for {math.prod(sizes)} ranks, and the job has {dist.get_world_size()}")
    if device_type is None:
        device_type = "cpu"
        if torch.accelerator.is_available() and (accelerator := torch.accelerator.current_accelerator()):
            device_type = accelerator.type
    return init_device_mesh(device_type, sizes, mesh_dim_names=names)
