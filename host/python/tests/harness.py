"""Forked ranks, and a canonical tree written without the package."""

import io
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwright.torch as sw
from shardwright.torch import _group, _schedule
from shardwright.torch._parallel.pipeline import works_on_hosts

DEADLINE_SECONDS = 240
GONE = "(?i)connection|gone|broken pipe|pair closure"
HAS_BACK_END = hasattr(dist, "BackendBase")
needs_back_end = pytest.mark.skipif(not HAS_BACK_END, reason="this PyTorch has no back ends in Python")
needs_pipelines = pytest.mark.skipif(not works_on_hosts(), reason="this PyTorch's pipelines hang over Gloo")
BACK_ENDS = ["gloo", pytest.param("shardwright", marks=needs_back_end)]


def on_ranks(count, work, backend="gloo", *, may_die=(), before=None, timeout=DEADLINE_SECONDS):
    """Runs `work(rank)` on forked ranks, and returns their results. A rank in `may_die` gives `None` if it does."""

    def play(rank, folder, pipe):
        try:
            torch.set_num_threads(1)
            warnings.simplefilter("error", sw.ReproducibilityWarning)
            if before is not None:
                before(rank)
            if backend is not None:
                options = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=timeout)}
                dist.init_process_group(backend, init_method=f"file://{folder}/store", **options)
            outcome = (True, work(rank))
        except BaseException:
            outcome = (False, f"rank {rank}: {traceback.format_exc()}")
        saved = io.BytesIO()
        torch.save(outcome, saved)
        pipe.send_bytes(saved.getvalue())
        # A rank that left early would break the connections of one that is still receiving.
        time.sleep(DEADLINE_SECONDS)

    context = multiprocessing.get_context("fork")
    processes, pipes, results = [], {}, [None] * count
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                processes.append(context.Process(target=play, args=(rank, folder, theirs)))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            while pipes:
                ready = multiprocessing.connection.wait(list(pipes), DEADLINE_SECONDS)
                assert ready, f"ranks {list(pipes.values())} hang"
                for pipe in ready:
                    rank = pipes.pop(pipe)
                    try:
                        passed, results[rank] = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
                    except EOFError:
                        assert rank in may_die, f"rank {rank} crashed"
                        continue
                    if not passed:
                        pytest.fail(results[rank], pytrace=False)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def on_machines(sizes):
    """Puts the ranks on machines of these sizes, with segments so small that a tensor needs several."""

    def before(rank):
        machine = [index for index, size in enumerate(sizes) for _ in range(size)][rank]
        _group.machine = lambda: f"machine {machine}"
        _schedule.CPU_SEGMENT_BYTES = 1 << 13

    return before


def interrupt_soon():
    """Sends this process a Ctrl-C in half a second."""
    pid = os.getpid()
    if os.fork() == 0:
        time.sleep(0.5)
        os.kill(pid, signal.SIGINT)
        os._exit(0)


def tree(leaves, add=torch.add):
    """`None` is a leaf that changes nothing."""
    if len(leaves) == 1:
        return leaves[0]
    middle = 1 << (len(leaves) - 1).bit_length() - 1
    left, right = tree(leaves[:middle], add), tree(leaves[middle:], add)
    return right if left is None else left if right is None else add(left, right)


def rounded(exact, dtype):
    """An f64 tensor rounded once. PyTorch rounds twice on the way to 16 bits, so this picks the nearest neighbour."""
    near = exact.to(dtype)
    if dtype.itemsize > 2:
        return near
    best = near
    for direction in (-torch.inf, torch.inf):
        other = torch.nextafter(near, torch.full_like(near, direction))
        best = torch.where(
            ((other.double() - exact).abs() < (best.double() - exact).abs()) & near.isfinite(), other, best
        )
    return best


def mean(leaves, dtype=None):
    total = tree(leaves)
    return None if total is None else rounded(total.double() / len(leaves), dtype or total.dtype)


def spread(seed, shape, dtype=torch.float32):
    """Numbers of many magnitudes, whose sum depends on its order."""
    generator = torch.Generator().manual_seed(seed)
    scale = 2.0 ** torch.randint(-8, 8, shape, generator=generator)
    return (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)


def assert_same_bits(found, wanted, where=""):
    if isinstance(wanted, dict):
        assert list(found) == list(wanted), where
        for key in wanted:
            assert_same_bits(found[key], wanted[key], f"{where}/{key}")
    elif isinstance(wanted, list | tuple):
        assert len(found) == len(wanted), where
        for index, (one, other) in enumerate(zip(found, wanted, strict=True)):
            assert_same_bits(one, other, f"{where}/{index}")
    elif isinstance(wanted, torch.Tensor):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), where
        ours, theirs = (torch.empty(one.numel(), dtype=one.dtype).copy_(one.flatten()) for one in (found, wanted))
        differing = (ours.view(torch.uint8) != theirs.view(torch.uint8)).sum().item() if wanted.numel() else 0
        assert differing == 0, f"{where}: {differing} bytes differ\n{found}\n{wanted}"
    else:
        assert found == wanted, where
