"""Parameters that each rank has for itself, as the experts of hand-made expert parallelism are."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardwright.torch import _hazards
from shardwright.torch._fingerprint import fingerprint
from shardwright.torch._risks import Hazard, refuse
from shardwright.torch._wrappers import Wrappers


def rank_local(wrappers: Wrappers) -> list[nn.Parameter]:
    """Refuses them on every rank, or returns them if the risk is accepted."""
    ignored = {
        id(one)
        for ddp in wrappers.ddp
        for name, one in ddp.module.named_parameters()
        if name in ddp.parameters_to_ignore or f".{name}" in ddp.parameters_to_ignore
    }
    # DDP also lists the parameters that it only reduces later.
    ignored -= {id(one) for ddp in wrappers.ddp for one in ddp._delay_all_reduce_params}
    # FSDP2 keeps no list of what it was told to ignore. Such a parameter is a replica if all ranks' values are equal.
    modules = list(wrappers.model.modules())
    passed_over = {id(one) for module in modules if isinstance(module, FSDPModule) for one in module.parameters()}
    # PEFT adds its adapters after sharding, with random values on each rank, and means them as replicas.
    adapters = [module for module in modules if hasattr(module, "adapter_layer_names")]
    passed_over -= {id(one) for module in adapters for one in module.parameters()}
    suspects = ignored | passed_over
    whole = dict(wrappers.whole_parameters())
    values = fingerprint({name: one for name, one in whole.items() if id(one) in suspects})
    trained = [name for name, one in whole.items() if id(one) in ignored and one.requires_grad]
    met = [found for _, found in _hazards.gather((wrappers.shards, wrappers.replicas), (values, trained))]
    names = {name for theirs, _ in met for name in theirs if any(one.get(name) != theirs[name] for one, _ in met)}
    if len(met) > 1:
        names.update(name for _, theirs in met for name in theirs)
    if names:
        refuse(
            "rank_local_parameters",
            f"{min(names)} is each rank's own, as DDP or FSDP2 was told to leave it alone, so a leaf's result depends "
            "on its rank; give every rank the same parameters, and let the wrapper manage them",
        )
    return [one for name, one in whole.items() if name in names]


def dispatch_hazards(operations: Iterable[type], ranks: int) -> list[Hazard]:
    """Experts that start equal look like replicas, but the all-to-all that brings them their tokens shows in the graph.

    Args:
        ranks: How many share the leaves. If the job has more, the exchange may be among ranks that run the same leaf.
    """
    names = (kind.__name__.lower().replace("_", "") for kind in operations)
    if ranks == 1 or ranks != dist.get_world_size() or not any("alltoall" in name for name in names):
        return []
    message = "an all-to-all in the forward pass mixes the leaves that run at the same time; give each rank all experts"
    return [Hazard("rank_local_parameters", message)]
