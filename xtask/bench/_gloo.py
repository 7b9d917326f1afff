"""PyTorch's Gloo all-reduce on forked processes."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

BATCHES = 15
BATCH_SECONDS = 0.01
WARM_UP_SECONDS = 0.15


def _on_ranks(ranks: int, work: Callable[[int], Any]) -> Any:
    """Returns rank 0's array."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.npy")

        def play(rank: int) -> None:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.set_num_threads(1)
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
            values = work(rank)
            if rank == 0:
                np.save(result, values)
            dist.barrier()
            dist.destroy_process_group()

        start_processes(play, nprocs=ranks, start_method="fork")
        return np.load(result)


def _batch(buffer: torch.Tensor, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(buffer)
    seconds = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
    return float(seconds)


def _median_seconds(size: int) -> float:
    buffer, calls, warm = torch.ones(size // 4), 1, 0.0
    while warm < WARM_UP_SECONDS:
        each = _batch(buffer, calls)
        warm += each * calls
        calls = max(1, min(int(BATCH_SECONDS / each), 4 * calls))
    return statistics.median(_batch(buffer, calls) for _ in range(BATCHES))


def seconds(ranks: int, sizes: list[int]) -> list[float]:
    """Timed as `shardwright bench` times ours."""
    return list(_on_ranks(ranks, lambda _: [_median_seconds(size) for size in sizes]))


def sum_leaves(ranks: int, leaves: Any) -> Any:
    """The usual way: each rank adds its own leaves from left to right, and Gloo adds the ranks."""

    def work(rank: int) -> Any:
        total = torch.from_numpy(sum(np.split(leaves, ranks)[rank], np.zeros_like(leaves[0])))
        dist.all_reduce(total)
        return total.numpy()

    return _on_ranks(ranks, work)
