"""Buckets are reduced while the last backward pass runs, and that changes no bit."""

import threading

import pytest
import torch

import shardwright.torch as sw
from harness import GONE, assert_same_bits, interrupt_soon, on_ranks, spread, tree
from layouts import CUTS, everything, train
from models import Network, tokens, wrap
from shardwright.torch import _group, _memory, _sums


def small_buckets(_):
    _sums._BUCKET_BYTES = 1 << 11


def gradients(how, count, weighted):
    model = wrap(Network(), how)
    leaves = sw.Leaves(model, count)
    for step in range(2):
        for leaf in leaves:
            sw.seed_leaf(step, leaf)
            leaves.backward(model(tokens(step, leaf)), leaf + 1 if weighted else None)
    return leaves.loss, sw.full_tensors(model, gradients=True)


def test_any_number_of_ranks_has_the_bits_of_one_process():
    cases = [("ddp", 7, False), ("plain", 2, True), ("hsdp", 11, True)]
    wanted = [gradients("plain", count, weighted) for _, count, weighted in cases]
    for found in on_ranks(4, lambda _: [gradients(*case) for case in cases], before=small_buckets):
        assert_same_bits(found, wanted)


def test_parallelize_keeps_its_bits():
    wanted = train(sw.parallelize(everything(), CUTS), [0])
    found = on_ranks(2, lambda _: train(sw.parallelize(everything(), CUTS), [0]), before=small_buckets)
    assert_same_bits(found, [wanted] * 2)


def chain():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))


def run_step(leaves, model, hook):
    """`hook` runs in the last backward pass, before the first layer's."""
    for leaf in leaves:
        hidden = model[0](spread(leaf, (2, 32)))
        if leaf == leaves.order[-1]:
            hidden.register_hook(hook)
        leaves.backward(model[1:](hidden).sum())


def test_a_later_layers_total_arrives_before_the_pass_ends_and_the_group_stays_usable():
    def work(rank):
        arrived, run = threading.Event(), _sums.run
        _sums.run = lambda *given, **options: run(*given, **options) or arrived.set()

        def hook(_):
            sw.all_reduce(own := torch.full((3000,), 1.0 + rank))
            assert (own == 3).all() and arrived.wait(60)

        model = chain()
        run_step(sw.Leaves(model, 5), model, hook)
        return threading.active_count()

    assert on_ranks(2, work, before=small_buckets) == [1, 1]


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_a_rank_that_stops_in_mid_reduction_holds_no_other(fault):
    def work(rank):
        model = chain()
        leaves = sw.Leaves(model, 4)
        stopped = threading.Event()

        def hook(_):
            if rank == 0 and fault is KeyboardInterrupt:
                interrupt_soon()
                stopped.wait(60)
            elif rank == 0:
                raise fault

        with pytest.raises(fault if rank == 0 else RuntimeError, match=None if rank == 0 else GONE):
            run_step(leaves, model, hook)

    on_ranks(2, work, before=small_buckets)


@pytest.mark.parametrize("count", [2, 7, 16, 24])
def test_merging_levels_in_one_pass_follows_the_tree(count):
    leaves = [None if leaf == 4 else spread(leaf, (1300,)) for leaf in range(count)]
    for leaf in filter(torch.is_tensor, leaves):
        leaf[0] = -0.0
    sums = _sums.Sums(_sums.Deal(count, _group.Group(None)), _memory.Pool())
    one = sums.new(1300, torch.float32, torch.device("cpu"), None)
    for leaf in leaves:
        one.push(leaf)
    assert_same_bits(sums.totals("sum")[one], tree(leaves))
