"""Runs a script with PyTorch's usual gradient accumulation in the place of `Leaves`, and all else unchanged."""

import runpy
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist

import shardwright.torch as sw


class StockAccumulation:
    """The wrapper takes the mean over the ranks. All make as many passes, and a spare one has no weight."""

    def __init__(self, _: torch.nn.Module, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[int]:
        self.loss = torch.zeros(())
        for first in range(0, self.count, dist.get_world_size()):
            leaf = first + dist.get_rank()
            self.share = (leaf < self.count) / self.count
            yield min(leaf, self.count - 1)
        dist.all_reduce(self.loss)

    def backward(self, loss: torch.Tensor) -> None:
        (loss * self.share * dist.get_world_size()).backward()
        self.loss += loss.detach() * self.share


if __name__ == "__main__":
    sw.Leaves = StockAccumulation
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
