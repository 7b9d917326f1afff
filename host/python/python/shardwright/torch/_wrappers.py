"""How a model is spread over ranks: plain, DDP, FSDP2 or HSDP."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shardwright.torch._group import Group
from shardwright.torch._memory import CPU
from shardwright.torch._pieces import SplitBlock


class Wrappers:
    """The ranks form a grid. `shards` share one copy of the model, and `replicas` hold the same part of it."""

    def __init__(self, model: nn.Module, group: dist.ProcessGroup | None) -> None:
        modules = list(model.modules())
        if any(isinstance(module, FullyShardedDataParallel) for module in modules):
            raise TypeError("the first FSDP is not supported; shard the model with torch.distributed.fsdp.fully_shard")
        self.model = model
        self.ddp = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self.units = fsdp_units(modules)
        if any(ddp.static_graph for ddp in self.ddp):
            raise ValueError("DDP's static_graph needs DDP's own all-reduce; build it with static_graph=False")

        grids: list[tuple[Any, Any]] = [(None, ddp.process_group) for ddp in self.ddp]
        for unit in self.units:
            mesh = unit.mesh_info
            grids.append((getattr(mesh, "shard_process_group", None), getattr(mesh, "replicate_process_group", None)))
        if len({tuple(map(_members, grid)) for grid in grids}) > 1:
            raise ValueError(
                "parts of the model are wrapped over different ranks; give them all the same mesh or group"
            )
        if grids:
            self.shards, self.replicas = map(Group, grids[0])
            if group is not None and _members(group) not in [_members(own) for own in grids[0] if own is not None]:
                raise ValueError("a DDP or FSDP2 model brings its own ranks; leave out the group")
        else:
            self.shards, self.replicas = Group(None), _plain_replicas(modules, group)

        for name, parameter in self.whole_parameters():
            if isinstance(parameter, DTensor):
                raise TypeError(f"{name} is a DTensor that FSDP2 does not manage; pass the model's root module")

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.units[0].device if self.units else next((one.device for one in self.model.parameters()), CPU)

    def whole_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """Those that FSDP2 does not shard."""
        managed = [pair for unit in self.units for pair in sharded_parameters(unit)]
        known = {id(form) for sharded, one in managed for form in (sharded, _on_module(one))}
        return [(name, one) for name, one in self.model.named_parameters() if id(one) not in known]

    def tied_units(self) -> list[list[Any]]:
        """The units, with those that share a parameter together. A leaf's gradient is the sum of all its uses."""
        sets: list[tuple[list[Any], set[int]]] = []
        for unit in self.units:
            units, parameters = [unit], {id(sharded) for sharded, _ in sharded_parameters(unit)}
            for index in reversed(range(len(sets))):
                others, theirs = sets[index]
                if not theirs.isdisjoint(parameters):
                    del sets[index]
                    units, parameters = others + units, parameters | theirs
            sets.append((units, parameters))
        return [units for units, _ in sets]


def sharded_parameters(unit: Any) -> list[tuple[Tensor, Any]]:
    """Each parameter as the optimizer has it, with FSDP2's record of it.

    Until the first forward pass, that record misses a parameter that was tied or loaded after sharding.
    """
    return [(_on_module(one) if unit.is_sharded else one.sharded_param, one) for one in unit.fsdp_params]


def _on_module(record: Any) -> Tensor:
    parameter: Tensor = getattr(record._module_info.module, record._module_info.param_name)
    return parameter


def fsdp_units(modules: list[nn.Module]) -> list[Any]:
    """FSDP2's groups of parameters. Several modules may share one."""
    units = {}
    for module in modules:
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            found = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            units.update({id(unit): unit for unit in found if unit is not None})
    return list(units.values())


def _members(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    return (dist.get_rank(),) if group is None else tuple(dist.get_process_group_ranks(group))


def _plain_replicas(modules: list[nn.Module], group: dist.ProcessGroup | None) -> Group:
    replicas = Group.of(group)
    split = next((module.ranks for module in modules if isinstance(module, SplitBlock)), None)
    if split is None or split.size == 1:
        return replicas
    if group is None and split.size == replicas.size:
        return Group(None)
    if len(set(_members(replicas.process_group)) & set(_members(split.process_group))) > 1:
        raise ValueError("the model is tensor parallel, so pass the data-parallel ranks as the group")
    return replicas
