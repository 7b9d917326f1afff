"""Rounding, and that nothing in the data path needs a value on the host."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright.torch as sw
from harness import assert_same_bits, on_ranks, rounded
from shardwright.torch import _group, _hazards, _kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("divisor", [2, 3, 7, 24, 4095, 4096, 4097, 1_000_003, (1 << 24) - 1])
def test_a_mean_is_rounded_once(dtype, divisor):
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(narrow)
    every = every[every.isfinite()]
    ties = (every.double() + torch.nextafter(every, torch.zeros_like(every)).double()) / 2
    near = (ties * divisor).float()
    sums = torch.cat([near, near.nextafter(near * 2), near.nextafter(near / 2), every.float()])
    found = torch.empty_like(sums, dtype=dtype)
    _kernels.finish(found, sums, divisor)
    assert_same_bits(found, rounded(sums.double() / divisor, dtype))


def test_the_data_path_never_reads_a_device():
    """A meta tensor has no values, so any copy to the host or branch on one raises."""

    def work(_):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        class DeviceOnly(dist.ProcessGroup):
            """It carries no CPU tensors, as NCCL and HCCL do not."""

            moved = 0

            def send(self, tensors, *_):
                assert tensors[0].is_meta and tensors[0].dtype == torch.int8
                DeviceOnly.moved += tensors[0].numel()
                return torch._C._distributed_c10d._create_work_from_future(done)

            recv = send

            def _get_backend(self, _):
                return None

        done = torch.futures.Future()
        done.set_result(None)
        dist.Backend.register_backend("device-only", lambda _, rank, size, __: DeviceOnly(rank, size), devices=["cuda"])
        dist.init_process_group("device-only", store=FakeStore(), rank=1, world_size=6)
        # These are what a group does once, at its start.
        _group.Group.servers = lambda *_: (3, 3)
        _hazards.gather = lambda _, value: [(0, value)]
        torch.use_deterministic_algorithms(True)

        for dtype in [torch.float32, torch.bfloat16]:
            tensor = torch.empty(600, 1000, dtype=dtype, device="meta")
            for op in ["sum", "mean", "min"]:
                sw.all_reduce(tensor.t(), op, accumulate=torch.float32)
            sw.reduce_scatter(torch.empty_like(tensor[:100]), tensor)
            sw.all_gather(tensor, torch.empty_like(tensor[:100]))
            sw.broadcast(tensor)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to("meta")
        leaves = sw.Leaves(model, 20)
        for _ in leaves:
            leaves.backward(model(torch.empty(2, 4, device="meta")).sum(), weight=torch.empty((), device="meta"))
        assert sw.clip_grad_norm_(model, 1.0).is_meta and leaves.loss.is_meta and model[0].weight.grad.is_meta
        return DeviceOnly.moved

    assert on_ranks(1, work, backend=None)[0] > 0
