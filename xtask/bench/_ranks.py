"""Forked PyTorch ranks on this machine, with one thread each."""

import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes


def on_ranks(ranks: int, work: Callable[[int], Any], backend: str = "gloo") -> Any:
    """Returns rank 0's result."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")

        def play(rank: int) -> None:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.set_num_threads(1)
            dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
            values = work(rank)
            if rank == 0:
                result.write_bytes(pickle.dumps(values))
            dist.barrier()
            dist.destroy_process_group()

        start_processes(play, nprocs=ranks, start_method="fork")
        return pickle.loads(result.read_bytes())
