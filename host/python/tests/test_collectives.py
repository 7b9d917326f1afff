"""Our collectives over a process group, against a tree written in the test."""

import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist

import shardwright.torch as sw
from harness import BACK_ENDS, GONE, assert_same_bits, interrupt_soon, mean, on_machines, on_ranks, spread, tree
from shardwright.torch import _kernels

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
pytestmark = pytest.mark.parametrize("backend", BACK_ENDS)


@pytest.mark.parametrize("machines", [[1], [2], [3], [1, 1, 1], [2, 1, 2], [3, 3]])
def test_reductions_have_the_canonical_bits(machines, backend):
    ranks = sum(machines)

    def work(rank):
        for dtype, length in [*itertools.product(FLOATS, [37]), (torch.float32, 20011), (torch.bfloat16, 9001)]:
            leaves = [spread(leaf, (length,), dtype) for leaf in range(ranks)]
            wanted = {
                ("sum", None): tree(leaves),
                ("mean", None): mean(leaves),
                ("max", None): tree(leaves, torch.maximum),
                ("mean", torch.float32): mean(
                    [one.to(torch.promote_types(dtype, torch.float32)) for one in leaves], dtype
                ),
            }
            for (op, accumulate), total in wanted.items():
                tensor = leaves[rank].clone()
                sw.all_reduce(tensor, op, accumulate=accumulate)
                assert_same_bits(tensor, total, f"{dtype} {length} {op} {accumulate}")

            part = torch.empty_like(tree(leaves).tensor_split(ranks)[rank])
            sw.reduce_scatter(part, leaves[rank])
            gathered = torch.empty(length, dtype=dtype)
            sw.all_gather(gathered, part)
            assert_same_bits(gathered, tree(leaves))
            tensor = leaves[rank].clone()
            sw.reduce(tensor, ranks - 1, dist.ReduceOp.AVG)
            assert_same_bits(tensor, mean(leaves) if rank == ranks - 1 else leaves[rank])
            sw.broadcast(tensor, ranks - 1)
            assert_same_bits(tensor, mean(leaves))

    on_ranks(ranks, work, backend, before=on_machines(machines))


def test_zeros_and_nans_follow_the_rules(backend):
    def work(rank):
        for dtype, repeats in itertools.product(FLOATS, [1, 41]):
            odd_nan = _kernels.bits(torch.zeros(1, dtype=dtype)).fill_(-1).view(dtype)
            own = torch.cat(
                [torch.tensor([[-0.0, -0.0, torch.inf], [-0.0, 0.0, -torch.inf]][rank], dtype=dtype), odd_nan]
            )
            for op, wanted in {
                "sum": [-0.0, 0.0, torch.nan, torch.nan],
                "mean": [-0.0, 0.0, torch.nan, torch.nan],
                "min": [-0.0, -0.0, -torch.inf, torch.nan],
                "max": [-0.0, 0.0, torch.inf, torch.nan],
            }.items():
                tensor = own.repeat(repeats)
                sw.all_reduce(tensor, op)
                assert_same_bits(tensor, torch.tensor(wanted, dtype=dtype).repeat(repeats), f"{dtype} {op}")

    on_ranks(2, work, backend)


def test_integers_booleans_and_complex_numbers(backend):
    def reduced(values, dtype, op):
        tensor = torch.tensor(values, dtype=dtype)
        sw.all_reduce(tensor, op)
        return tensor.tolist()

    def work(rank):
        for dtype in [torch.uint8, torch.uint16, torch.uint32, torch.int8, torch.int16, torch.int32, torch.int64]:
            most, least = torch.iinfo(dtype).max, torch.iinfo(dtype).min
            own = [[most, 1], [1, 2]][rank]
            assert [reduced(own, dtype, op) for op in ("sum", "min", "max")] == [[least, 3], [1, 1], [most, 2]]
        assert reduced([True, rank == 0, False], torch.bool, "sum") == [True, True, False]
        assert reduced([True, rank == 0, False], torch.bool, "min") == [True, False, False]
        assert reduced([complex(rank, 2)], torch.complex64, "mean") == [0.5 + 2j]

    on_ranks(2, work, backend)


def test_tensors_of_any_layout(backend):
    def work(rank):
        base = torch.arange(24.0).view(4, 6) * (rank + 1)
        before = base.clone()
        sw.all_reduce(base.t()[::2])
        assert_same_bits(base[:, ::2], torch.arange(24.0).view(4, 6)[:, ::2] * 6)
        assert_same_bits(base[:, 1::2], before[:, 1::2])

        for tensor in [torch.empty(0), torch.empty(3, 0), torch.tensor(2.0), torch.nn.Parameter(torch.full((1,), 2.0))]:
            sw.all_reduce(tensor)
            assert (tensor == 6).all()
        with torch.inference_mode():
            sw.all_reduce(torch.ones(50000))
        sw.all_reduce(torch.ones(50000))
        conjugate = torch.tensor([1 + 1j]).conj() if rank == 0 else torch.tensor([1 + 1j])
        sw.all_reduce(conjugate)
        assert conjugate.tolist() == [3 + 1j]
        negated = torch.tensor([2j]).conj().imag if rank == 0 else torch.tensor([5.0])
        sw.all_reduce(negated)
        assert negated.tolist() == [8.0]
        row = torch.ones(6)
        sw.all_reduce(row[2:4])
        assert row.tolist() == [1, 1, 3, 3, 1, 1]

        counts, whole = [2, 0, 3], torch.arange(5.0) + rank
        own = whole[:2] if rank == 0 else whole[2 : 2 + counts[rank]]
        sw.reduce_scatter(own, whole, counts=counts)
        sw.all_gather(whole, own, counts=counts)
        assert whole.tolist() == [3, 6, 9, 12, 15]
        narrow = torch.full((3,), rank + 1.0).to(torch.float8_e4m3fn)
        sw.broadcast(narrow, 1)
        assert narrow.float().tolist() == [2.0] * 3

    on_ranks(3, work, backend)


def test_a_subgroup_names_its_root_by_the_global_rank(backend):
    def work(rank):
        group, tensor = dist.new_group([1, 2]), torch.tensor([rank])
        if rank == 0:
            with pytest.raises(ValueError, match="not a member"):
                sw.broadcast(tensor, 2, group)
        else:
            sw.broadcast(tensor, 2, group)
            sw.all_reduce(tensor, group=group)
        sw.barrier()
        return tensor.item()

    assert on_ranks(3, work, backend) == [0, 4, 4]


@pytest.mark.parametrize("is_first_call", [True, False])
def test_mismatched_calls_raise_on_every_rank_and_change_nothing(is_first_call, backend):
    def work(rank):
        if not is_first_call:
            sw.all_reduce(torch.ones(1))
        odd = rank == 2
        for call, said in [
            (lambda x: sw.all_reduce(x[: 3 + odd]), "all_reduce of 3 f32.* rank 2 called all_reduce of 4 f32"),
            (lambda x: sw.all_reduce(x.view(torch.int32) if odd else x), "f32.* rank 2 .*i32"),
            (lambda x: sw.all_reduce(x, "max" if odd else "sum"), "sum.* rank 2 .*max"),
            (lambda x: sw.broadcast(x, int(odd)), "root 0.* rank 2 .*root 1"),
            (lambda x: sw.barrier() if odd else sw.all_reduce(x), "rank 2 called barrier"),
        ]:
            tensor = torch.full((5,), rank + 1.0)
            with pytest.raises(RuntimeError, match=f"ranks disagree: rank 0 called .*{said}"):
                call(tensor)
            assert (tensor == rank + 1).all()
        sw.all_reduce(tensor)
        assert (tensor == 6).all()

    on_ranks(3, work, backend)


def test_an_unsupported_type_is_refused_on_every_rank(backend):
    def work(rank):
        narrow = torch.ones(2).to(torch.float8_e5m2)
        with pytest.raises(TypeError, match="float8_e5m2 cannot be reduced"):
            sw.all_reduce(narrow)
        with pytest.raises(TypeError if rank else RuntimeError, match="float8_e5m2 cannot be reduced"):
            sw.all_reduce(narrow if rank else torch.ones(2))
        with pytest.raises(TypeError, match="int64 has no mean"):
            sw.all_reduce(torch.tensor([1]), "mean")
        with pytest.raises(TypeError, match="only dense"):
            sw.all_reduce(torch.ones(2).to_sparse())
        with pytest.raises(ValueError, match="op must be"):
            sw.all_reduce(torch.ones(2), dist.ReduceOp.PRODUCT)
        with pytest.raises(ValueError, match=r"counts \[1, 2\] do not split 4"):
            sw.all_gather(torch.ones(4), torch.ones(2), counts=[1, 2])

    on_ranks(2, work, backend)


def test_a_killed_rank_raises_on_the_others(backend):
    def work(rank):
        sw.all_reduce(torch.ones(4))
        if rank == 1:
            time.sleep(0.3)
            os.kill(os.getpid(), 9)
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=GONE):
            sw.all_reduce(torch.ones(1 << 18))
        assert time.monotonic() - start < 30

    on_ranks(3, work, backend, may_die=[1])


@pytest.mark.parametrize("machines", [[2], [1, 1]])
def test_ctrl_c_ends_a_wait_and_releases_the_other_rank(machines, backend, tmp_path):
    def work(rank):
        sw.all_reduce(torch.ones(1))
        if rank == 0:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                sw.all_reduce(torch.ones(4))
            (tmp_path / "interrupted").touch()
        else:
            while not (tmp_path / "interrupted").exists():
                time.sleep(0.05)
            with pytest.raises(RuntimeError, match=GONE):
                for _ in range(2):
                    sw.all_reduce(torch.ones(4))

    on_ranks(2, work, backend, before=on_machines(machines))
