"""Forked PyTorch ranks on this machine, with one thread each."""

import ctypes
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes


def on_ranks(ranks: int, work: Callable[[int], Any], backend: str = "gloo", hosts: Sequence[str] = ()) -> Any:
    """Returns rank 0's result. `hosts` names a network namespace for each rank."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")

        def play(rank: int) -> None:
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if hosts else "lo"
            if hosts and ctypes.CDLL(None).setns(os.open(f"/run/netns/{hosts[rank]}", os.O_RDONLY), 0) != 0:
                raise OSError(f"cannot enter the network namespace {hosts[rank]}")
            torch.set_num_threads(1)
            dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
            values = work(rank)
            if rank == 0:
                result.write_bytes(pickle.dumps(values))
            dist.barrier()
            dist.destroy_process_group()

        start_processes(play, nprocs=ranks, start_method="fork")
        return pickle.loads(result.read_bytes())
