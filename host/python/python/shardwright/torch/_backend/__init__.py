"""The `shardwright` back end of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist

from shardwright.torch._group import BACKEND_NAME


def register() -> None:
    """PyTorch calls this through our entry point. So does `import shardwright.torch`, for a PyTorch that does not."""
    dist.Backend.register_backend(BACKEND_NAME, _create, devices=["cpu"])


def _create(*arguments: Any) -> Any:
    if not hasattr(dist, "BackendBase"):
        raise RuntimeError(
            f"PyTorch {torch.__version__} is too old for the shardwright back end, which needs "
            'torch.distributed.BackendBase, as PyTorch 2.16 has. Upgrade it, or use init_process_group("gloo"): '
            "Leaves and shardwright.torch.all_reduce give the same bits there."
        )
    from shardwright.torch._backend.backend import Backend

    return Backend(*arguments)
