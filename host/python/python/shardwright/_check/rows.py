"""The table of promises."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from shardwright._check import layouts, sums, trainer, training
from shardwright._check.findings import Findings
from shardwright._check.job import Job
from shardwright.torch._parallel.pipeline import works_on_hosts

Obstacle = Callable[[Job], str | None]


class Row(NamedTuple):
    """One promise. Every rank calls `run`, unless an obstacle says why it cannot be tried."""

    name: str
    promise: str
    run: Callable[[Job, Findings], None]
    obstacles: tuple[Obstacle, ...] = ()


def _several_ranks(job: Job) -> str | None:
    return "it needs two ranks or more" if job.ranks < 2 else None


def _two_replicas(job: Job) -> str | None:
    return "it needs an even number of ranks, from four" if job.ranks < 4 or job.ranks % 2 else None


def _fsdp2(job: Job) -> str | None:
    is_early = job.device.type == "cpu" and not hasattr(torch.cpu.Stream, "record_event")
    return "this PyTorch's FSDP2 does not run on a CPU" if is_early else None


def _pipelines(job: Job) -> str | None:
    is_on_hosts = job.device.type == "cpu" or job.backend == "gloo"
    return "this PyTorch's pipelines hang on a CPU's back end" if is_on_hosts and not works_on_hosts() else None


_AXES: dict[str, tuple[Obstacle, ...]] = {"fsdp": (_fsdp2,), "tp": (), "pp": (_pipelines,), "ep": (), "cp": ()}
_LIBRARY = trainer.missing_library
_WRAPPERS: dict[str, tuple[Obstacle, ...]] = {
    "plain": (),
    "ddp": (),
    "fsdp2": (_fsdp2,),
    "hsdp": (_two_replicas, _fsdp2),
}

ROWS = [
    Row("arithmetic", "the device adds and divides as the host does", sums.arithmetic),
    Row("collectives", "each has the bits of the canonical tree", sums.collectives, (_several_ranks,)),
    *(
        Row(
            f"leaves-{how}-{precision}",
            "the loss and the gradients are those of one process",
            partial(training.leaves, how=how, precision=precision),
            obstacles,
        )
        for how, obstacles in _WRAPPERS.items()
        for precision in ("f32", "bf16", "autocast")
    ),
    Row("clipping", "shards are clipped as whole gradients are", training.clipping, (_fsdp2,)),
    Row("optimizers", "a step does not depend on where shards are cut", training.optimizers),
    Row("resume", "a run keeps its bits on other shards", training.resume, (_several_ranks, _fsdp2)),
    Row("tensor-parallel", "any degree has the bits of degree 1", training.tensor_parallel, (_several_ranks,)),
    Row("weight-sync", "the engine gets the trainer's weights", sums.weight_sync, (_several_ranks, _fsdp2)),
    Row("fingerprints", "they follow the bits, and no device or shard", sums.fingerprints, (_fsdp2,)),
    Row("repeatability", "a second run has the same bits", training.repeatability),
    Row("trainer", "Trainer's weights are those of one process", trainer.trainer, (_LIBRARY, trainer.obstacle)),
    Row("cuts", "the gradients are the stock model's, to rounding", layouts.stock, (_LIBRARY,)),
    *(
        Row(
            f"layout-{name}",
            "every loss, norm and weight is that of one process",
            partial(layouts.axis, name=name),
            (_LIBRARY, layouts.obstacle, *obstacles),
        )
        for name, obstacles in _AXES.items()
    ),
    Row("sampler", "its log-probabilities are the trainer's, in any batch", layouts.sampler, (_LIBRARY,)),
]
