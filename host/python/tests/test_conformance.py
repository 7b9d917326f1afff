"""The executor of programs on tensors, through the conformance kit of `det-pipeline`."""

import pytest
import torch

from harness import on_machines, on_ranks
from shardwright import _native
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU
from shardwright.torch._program import Request
from shardwright.torch._schedule import execute


def run(job, inputs, output):
    def tensor(data):
        return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)

    result = tensor(output)
    request = Request(**{key: tuple(value) if isinstance(value, list) else value for key, value in job.items()})
    execute(Group.of(None), request, result, [tensor(one) for one in inputs])
    return bytes(result.tolist())


@pytest.mark.parametrize("machines", [[3], [2, 1, 2]])
def test_the_executor_passes(machines):
    def work(rank):
        assert _native.conformance(Group.of(None).servers(CPU), rank, run) > 100

    on_ranks(sum(machines), work, "gloo", before=on_machines(machines))


def test_an_executor_that_does_nothing_fails():
    with pytest.raises(ValueError, match="has the bits"):
        _native.conformance([2], 0, lambda job, inputs, output: output)
