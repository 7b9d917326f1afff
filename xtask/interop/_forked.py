"""Gloo ranks that are forked after the slow imports."""

import datetime
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)


def on_ranks(count: int, work: Callable[..., Any], *arguments: Any) -> Any:
    """Runs `work` on every rank, and returns what the last one does."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result"

        def rank_main(rank: int) -> None:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_SIZE=str(count))
            # This makes the thread pool anew, which several of autograd's threads would otherwise race to do.
            torch.set_num_threads(1)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            patience = datetime.timedelta(minutes=5)
            dist.init_process_group("gloo", f"file://{folder}/store", patience, count, rank)
            value = work(*arguments)
            if rank == count - 1:
                torch.save(value, result)
            dist.barrier()

        torch.multiprocessing.start_processes(rank_main, nprocs=count, start_method="fork")
        return torch.load(result, weights_only=False)
