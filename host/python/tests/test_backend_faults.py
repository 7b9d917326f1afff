"""The back end when something goes wrong: every fault is an exception, and soon."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import GONE, HAS_BACK_END, interrupt_soon, needs_back_end, on_machines, on_ranks
from models import wrap

on_one_and_two_machines = pytest.mark.parametrize("machines", [[3], [2, 1]], ids=["one machine", "two machines"])
WAITS = {
    "all_reduce": lambda _: dist.all_reduce(torch.ones(1 << 16)),
    "async": lambda _: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "recv": lambda _: dist.recv(torch.ones(4), 1),
    "ddp": lambda model: model(torch.ones(2)).sum().backward(),
}


def run(work, machines, **options):
    return on_ranks(sum(machines), work, "shardwright", before=on_machines(machines), **options)


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


@needs_back_end
@on_one_and_two_machines
@pytest.mark.parametrize("wait", WAITS)
def test_a_killed_rank_raises_on_the_others(wait, machines):
    def work(rank):
        model = wrap(nn.Linear(2, 2), "ddp")
        dist.barrier()
        if rank == 1:
            time.sleep(0.3)
            os.kill(os.getpid(), 9)
        with pytest.raises(RuntimeError, match=GONE):
            WAITS[wait](model)

    run(work, machines, may_die=[1])


@needs_back_end
@on_one_and_two_machines
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_any_wait(wait, machines, tmp_path):
    def work(rank):
        model = wrap(nn.Linear(2, 2), "ddp")
        dist.barrier()
        if rank == 0:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                WAITS[wait](model)
            dist.destroy_process_group()
            (tmp_path / "left").touch()
        else:
            wait_for(tmp_path / "left")
            with pytest.raises(RuntimeError, match=GONE):
                WAITS["all_reduce"](model)

    run(work, machines)


@needs_back_end
@on_one_and_two_machines
def test_mismatched_calls_raise_on_every_rank(machines):
    def work(rank):
        odd, tensor = rank == 2, torch.ones(6)
        for call in [
            lambda: dist.all_reduce(tensor[: 3 + odd]),
            lambda: dist.all_reduce(tensor.double() if odd else tensor, async_op=True).wait(),
            lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
            lambda: dist.barrier() if odd else dist.broadcast(tensor, 0),
            lambda: dist.all_to_all_single(torch.empty(6), tensor, [2, 2, 2], [1, 2, 3] if odd else [2, 2, 2]),
        ]:
            with pytest.raises(RuntimeError, match="ranks disagree"):
                call()
        dist.all_reduce(tensor)
        assert (tensor == 3).all()
        if rank == 0:
            with pytest.raises(RuntimeError, match="ranks disagree"):
                dist.recv(tensor[:2], 2)
        elif odd:
            dist.isend(tensor, 0)
        dist.barrier()

    run(work, machines)


@needs_back_end
@on_one_and_two_machines
def test_bad_arguments_are_refused_on_every_rank(machines):
    def work(rank):
        for call, said in [
            (lambda: dist.all_reduce(torch.ones(2).to(torch.float8_e4m3fn)), "float8_e4m3fn cannot be reduced"),
            (lambda: dist.all_reduce(torch.tensor([1]), dist.ReduceOp.AVG), "int64 has no mean"),
            (lambda: dist.all_reduce(torch.ones(2), dist.ReduceOp.BOR), "float32 has no bitwise or"),
            (lambda: dist.all_gather_single(torch.ones(5), torch.ones(2)), "5 elements are not 3 times 2"),
        ]:
            with pytest.raises((TypeError, ValueError), match=said):
                call()
            with pytest.raises((TypeError, ValueError) if rank == 1 else RuntimeError, match=f"{said}|rank 1 refused"):
                call() if rank == 1 else dist.all_reduce(torch.ones(2))
        dist.barrier()

    run(work, machines)


@needs_back_end
@on_one_and_two_machines
def test_a_late_rank_times_out(machines):
    def work(rank):
        if rank != 2:
            with pytest.raises(RuntimeError, match=f"{GONE}|timed out"):
                dist.barrier(timeout=timedelta(seconds=0.5))

    run(work, machines)


@needs_back_end
@on_one_and_two_machines
def test_a_forked_child_cannot_use_or_harm_the_group(machines):
    def work(_):
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        if (child := os.fork()) == 0:
            try:
                for call in [WAITS["all_reduce"], WAITS["async"], WAITS["recv"]]:
                    with pytest.raises(RuntimeError, match="forked child"):
                        call(None)
                dist.group.WORLD._get_backend(torch.device("cpu")).shutdown()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor == 3

    run(work, machines)


@needs_back_end
def test_a_group_can_be_made_again_on_the_same_store(tmp_path):
    def work(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        for _ in range(2):
            dist.init_process_group("shardwright", store=store, rank=rank, world_size=2)
            dist.all_reduce(tensor := torch.ones(1))
            assert tensor == 2
            dist.destroy_process_group()

    on_ranks(2, work, backend=None)


PROGRAM = """
import sys, time, torch, torch.distributed as dist
rank = int(sys.argv[2])
dist.init_process_group("shardwright", init_method=f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
dist.barrier()
if rank == 0:
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.irecv(torch.ones(1), 1).get_future()
else:
    sys.stdin.read()
"""


@needs_back_end
def test_the_entry_point_finds_it_and_a_process_may_exit_with_work_pending(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path)]
    with subprocess.Popen([*command, "1"], stdin=subprocess.PIPE) as idle:
        assert subprocess.run([*command, "0"], timeout=120).returncode == 0
    assert idle.returncode == 0


@pytest.mark.skipif(HAS_BACK_END, reason="this PyTorch is new enough")
def test_an_old_pytorch_is_told_so(tmp_path):
    def work(_):
        with pytest.raises(RuntimeError, match="too old for the shardwright back end"):
            dist.init_process_group("shardwright", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)

    on_ranks(1, work, backend=None)
