"""`python -m shardwright.check` passes where the promises hold, and catches planted faults."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch._dynamo  # Each forked rank would import it.

import models  # noqa: F401  It makes an early PyTorch's FSDP2 run on a CPU.
import shardwright.torch as sw
from harness import needs_pipelines, on_ranks
from shardwright import check
from shardwright._check import report, runner
from shardwright._check.rows import ROWS
from shardwright.torch import _fingerprint, _kernels, _norm, _partials, _split, _weight_sync
from shardwright.torch._parallel import stage, step


def checked(ranks, *arguments, plant=lambda rank: None):
    """Every rank's exit status, and the report."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def work(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ |= {name: str(value) for name, value in place.items()}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        plant(rank)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = check._main(["--json", "--device", "cpu", *arguments])
        return status, printed.getvalue()

    statuses, (first, *others) = zip(*on_ranks(ranks, work, backend=None), strict=True)
    assert not any(others)
    return list(statuses), first and json.loads(first)


def rows_that(status, found):
    return {row["name"]: row["detail"] for row in found["rows"] if row["status"] == status}


def test_each_promise_passes_on_four_ranks():
    # Each forked rank would import it.
    pytest.importorskip("shardwright.transformers")
    each_wrapper = ("leaves-plain-f32", "leaves-ddp-bf16", "leaves-fsdp2-autocast", "leaves-hsdp-f32")
    # The rows of the other layouts run the same code, and other tests have those layouts.
    some = (*each_wrapper, "layout-ep")
    names = [row.name for row in ROWS if row.name in some or not row.name.startswith(("leaves", "layout"))]
    statuses, found = checked(4, "--only", *names)
    assert rows_that("failed", found) == {}
    assert list(rows_that("passed", found)) == names
    assert statuses == [0] * 4 and found["passed"]
    assert found["ranks_by_machine"] == [4] and found["processes"][0]["ranks"] == [0, 1, 2, 3]


def test_alone_and_without_transformers_it_says_what_it_skipped(tmp_path):
    script = (
        "import runpy, sys; sys.modules['transformers'] = None; runpy.run_module('shardwright.check', {}, '__main__')"
    )
    arguments = ["--output", "report.json", "--only", "arithmetic", "collectives", "trainer"]
    ended = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "1 passed, 0 failed, 2 skipped" in ended.stdout
    text = (tmp_path / "report.json").read_text()
    skipped = {"collectives": "it needs two ranks or more", "trainer": "transformers is not installed"}
    assert rows_that("skipped", json.loads(text)) == skipped
    assert json.loads(text)["processes"][0]["versions"]["torch"] == torch.__version__
    assert "/" not in text and socket.gethostname() not in text


def one_bit_off(tensor):
    if tensor.numel() > 0:
        _kernels.bits(tensor.detach())[(-1,) * tensor.dim()] ^= 1
    return tensor


def after(owner, name, damage):
    stock = getattr(owner, name)
    setattr(owner, name, lambda *given, **options: damage(stock(*given, **options), *given))


def a_device_that_flushes_subnormals(_):
    def flush(_, target, *__):
        target.masked_fill_((target != 0) & (target.abs() < torch.finfo(target.dtype).smallest_normal), 0)

    after(_kernels, "finish", flush)


def the_back_ends_own_sum(_):
    ours = sw.all_reduce
    sw.all_reduce = lambda tensor, op="sum", **options: (
        torch.distributed.all_reduce(tensor) if op == "sum" else ours(tensor, op, **options)
    )


def leaves_added_from_left_to_right(_):
    merges = _partials._merges
    _partials._merges = lambda start, end, count: (
        [0] + [1] * (count - 1) if end - start == count else merges(start, end, count)
    )


def a_rank_with_other_kernels(rank):
    if rank == 1:
        silu = torch.nn.functional.silu
        torch.nn.functional.silu = lambda values: silu(values) * (1 + 2.0**-22)


def a_norm_that_follows_the_shards(_):
    after(_norm, "_norm", lambda norm, gradients, _: one_bit_off(norm) if gradients[0].pieces[0].groups else norm)


def an_optimizer_that_rounds_a_shards_tail_otherwise(_):
    after(torch.optim.SGD, "step", lambda _, sgd: [one_bit_off(one) for one in sgd.param_groups[0]["params"]])


def a_checkpoint_that_loses_a_moment(_):
    after(
        torch, "load", lambda state, _: state | {"exp_avg": {name: 0 * one for name, one in state["exp_avg"].items()}}
    )


def a_block_that_follows_its_degree(_):
    after(_split, "tree_sum", lambda total, deal, *_: one_bit_off(total) if deal.group.size > 1 else total)


def boxes_that_change_places(rank):
    if rank == 0:
        after(_weight_sync, "_messages", lambda messages, _: [moves[::-1] for moves in messages])


def fingerprints_that_forget_the_offset(_):
    factors = _fingerprint._factors
    _fingerprint._factors = lambda dim, _, size, device: factors(dim, 0, size, device)


def a_kernel_that_adds_in_no_fixed_order(_):
    silu = torch.nn.functional.silu
    calls = iter(range(1 << 20))
    torch.nn.functional.silu = lambda values: silu(values) * (1 + next(calls) % 11 * 2.0**-22)


def too_much_of_the_auxiliary_loss(_):
    # The miniature that parallelize tries first has three experts, and would show it.
    after(step.Balancing, "loss", lambda loss, balancing, _: loss * (1 + 9 * (balancing.experts > 3)))


def one_seed_for_all_layers_of_a_stage(_):
    stage.Visit._seed = lambda visit, name, chunk: name == "embedding" and sw.seed_leaf(0, chunk.number)


def a_trainer_with_the_stock_kernels(_):
    stock = sw.Cuts
    sw.Cuts = lambda **counts: stock(**counts | {"match_sampler": False})


@pytest.mark.parametrize(
    ("row", "plant"),
    [
        ("arithmetic", a_device_that_flushes_subnormals),
        ("collectives", the_back_ends_own_sum),
        ("leaves-fsdp2-f32", leaves_added_from_left_to_right),
        ("leaves-ddp-f32", a_rank_with_other_kernels),
        ("clipping", a_norm_that_follows_the_shards),
        ("optimizers", an_optimizer_that_rounds_a_shards_tail_otherwise),
        ("resume", a_checkpoint_that_loses_a_moment),
        ("tensor-parallel", a_block_that_follows_its_degree),
        ("weight-sync", boxes_that_change_places),
        ("fingerprints", fingerprints_that_forget_the_offset),
        ("repeatability", a_kernel_that_adds_in_no_fixed_order),
        ("cuts", too_much_of_the_auxiliary_loss),
        pytest.param("layout-pp", one_seed_for_all_layers_of_a_stage, marks=needs_pipelines),
        ("sampler", a_trainer_with_the_stock_kernels),
    ],
)
def test_a_planted_fault_fails_its_row(row, plant):
    # Two ranks have only one order of adding.
    ranks = 3 if row == "collectives" else 2
    statuses, found = checked(ranks, "--only", row, plant=plant)
    assert statuses == [1] * ranks and not found["passed"]
    assert "comparisons fail" in rows_that("failed", found)[row]


def test_an_error_on_all_ranks_fails_one_row_and_the_others_go_on():
    def refuse(*_):
        raise RuntimeError("refused")

    _, found = checked(2, "--only", "leaves-ddp-f32", "tensor", plant=lambda _: setattr(sw, "Leaves", refuse))
    assert rows_that("failed", found) == {"leaves-ddp-f32": "rank 0 and 1 more: RuntimeError: refused"}
    assert list(rows_that("passed", found)) == ["tensor-parallel"]


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_rank_that_raises_or_hangs_holds_no_other_for_ever(culprit, hangs):
    def fail(*_, **__):
        time.sleep(1000 * hangs)
        raise MemoryError("out of memory")

    def plant(rank):
        runner.GRACE_SECONDS = 0.5
        if rank == culprit:
            sw.all_reduce = fail

    statuses, found = checked(
        2, "--only", "collectives", "optimizers", "--timeout", "2" if hangs else "200", plant=plant
    )
    assert statuses == [1, 1]
    detail = rows_that("failed", found)["collectives"]
    assert "did not end in time" in detail and (hangs or f"rank {culprit}: MemoryError" in detail)
    assert rows_that("skipped", found) == {"optimizers": "the ranks are out of step since collectives"}


def test_bad_input_gives_status_2_and_loses_nothing(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    for arguments in [
        ["--only", "nothing"],
        ["--only", "collectives"],
        ["--device", "cuda:99"],
        ["--backend", "unknown"],
        ["--output", str(notes)],
        ["--output", str(tmp_path / "missing/report.json")],
    ]:
        assert checked(1, *arguments)[0] == [2], arguments
    assert notes.read_text() == "mine"


def test_an_error_is_reported_without_addresses_or_paths():
    said = "[/opt/src/pair.cc:534] closed by [10.1.2.3]:4242, [fe80::1:2]:99, node7.example:29500 on "
    assert report.scrubbed(said + socket.gethostname()) == "[…:534] closed by […]:4242, […]:99, …:29500 on …"
    assert report.scrubbed("c10::Error: 3 of 40 and/or 1.5e-03") == "c10::Error: 3 of 40 and/or 1.5e-03"
