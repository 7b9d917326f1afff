"""What accelerate's `prepare` does to loaders and schedulers, both of which it fits to the number of ranks."""

import functools
import gc
import sys
from typing import Any

from torch.optim import Optimizer

from shardwright.torch._risks import Hazard, refuse


class Dealt:
    """Marks a sampler whose batches are this rank's already."""


def keep_dealt_loaders() -> None:
    """Makes `prepare` only move such a sampler's batches to the device, and not deal them out a second time."""
    if "accelerate" in sys.modules:
        _patch_prepare()


@functools.cache
def _patch_prepare() -> None:
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderShard

    stock = Accelerator.prepare_data_loader

    @functools.wraps(stock)
    def prepare(self: Any, data_loader: Any, device_placement: bool | None = None, *others: Any, **named: Any) -> Any:
        is_dealt = any(isinstance(getattr(data_loader, name, None), Dealt) for name in ("sampler", "batch_sampler"))
        if not is_dealt or getattr(data_loader, "_is_accelerate_prepared", False):
            return stock(self, data_loader, device_placement, *others, **named)
        is_placed = self.device_placement if device_placement is None else device_placement
        device = self.device if is_placed else None
        prepared = DataLoaderShard(data_loader.dataset, device, _non_blocking=self.non_blocking)
        prepared.base_dataloader = data_loader
        prepared._is_accelerate_prepared = True
        return prepared

    Accelerator.prepare_data_loader = prepare


def _ranks() -> int:
    state = sys.modules.get("accelerate.state")
    return 1 if state is None else int(state.PartialState._shared_state.get("num_processes", 1))


def loader_hazards() -> list[Hazard]:
    """Whether the loader that is being read is one that `prepare` has dealt out by rank."""
    if _ranks() == 1:
        return []
    loader = sys.modules["accelerate.state"].GradientState().active_dataloader
    parts = [getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
    is_split = any(getattr(part, "num_processes", 1) > 1 for part in parts)
    if not is_split and type(loader).__name__ != "DataLoaderDispatcher":
        return []
    message = (
        "accelerate deals this loader's batches by rank, so a leaf's samples follow the number of ranks; "
        "take them from an sw.LeafSampler that is made after accelerate is imported"
    )
    return [Hazard("loader", message)]


def check_schedulers(optimizer: Optimizer) -> None:
    """Stepping it once for the user would stretch a schedule that was multiplied by the ranks to make up for this."""
    if _ranks() == 1:
        return
    kind = sys.modules["accelerate.scheduler"].AcceleratedScheduler
    # An optimizer has no reference to its schedulers.
    for scheduler in (one for one in gc.get_objects() if type(one) is kind):
        inner = getattr(scheduler.scheduler, "optimizer", None)
        is_repeated = scheduler.step_with_optimizer and not scheduler.split_batches
        if is_repeated and optimizer in (inner, getattr(inner, "optimizer", None)):
            refuse(
                "scheduler",
                "accelerate steps a prepared scheduler once for each rank; count the schedule in optimizer steps, and "
                "build Accelerator(step_scheduler_with_optimizer=False) or leave the scheduler out of prepare",
            )
