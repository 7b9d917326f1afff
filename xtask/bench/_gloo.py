"""PyTorch's Gloo all-reduce on forked processes."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from _ranks import on_ranks

BATCHES = 15
BATCH_SECONDS = 0.01
WARM_UP_SECONDS = 0.15

AllReduce = Callable[[torch.Tensor], object]


def _batch(all_reduce: AllReduce, buffer: torch.Tensor, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        all_reduce(buffer)
    seconds = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
    return float(seconds)


def median_seconds(size: int, all_reduce: AllReduce = dist.all_reduce) -> float:
    buffer, calls, warm = torch.ones(size // 4), 1, 0.0
    while warm < WARM_UP_SECONDS:
        each = _batch(all_reduce, buffer, calls)
        warm += each * calls
        calls = max(1, min(int(BATCH_SECONDS / each), 4 * calls))
    return statistics.median(_batch(all_reduce, buffer, calls) for _ in range(BATCHES))


def sum_leaves(ranks: int, leaves: Any) -> Any:
    """The usual way: each rank adds its own leaves from left to right, and Gloo adds the ranks."""

    def work(rank: int) -> Any:
        total = torch.from_numpy(sum(np.split(leaves, ranks)[rank], np.zeros_like(leaves[0])))
        dist.all_reduce(total)
        return total.numpy()

    return on_ranks(ranks, work)
