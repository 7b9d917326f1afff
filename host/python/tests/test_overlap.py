"""Partial sums travel while later leaves are computed, and that changes no bit."""

import threading

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import shardwright.torch as sw
from harness import GONE, assert_same_bits, interrupt_soon, on_ranks, spread, tree
from layouts import CUTS, everything, train
from models import Network, tokens, wrap
from shardwright.torch import _ddp, _group, _memory, _partials, _sums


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


def totals_of(count, dtype, accumulate):
    """Two buckets, of which the second never gets the leaves 4 to 7."""
    deal = _partials.Deal(count, _group.Group.of(None))
    sums = _sums.Sums(deal, _memory.Pool())
    first, second = (sums.new(1300, dtype, torch.device("cpu"), accumulate) for _ in range(2))
    sums.overlap("sum")
    for leaf in deal.own:
        second.push(None if 4 <= leaf < 8 else spread(leaf, (1300,)).to(dtype))
        first.push(spread(count + leaf, (1300,)).to(dtype))
    totals = sums.totals("sum")
    return totals[first], totals[second]


def test_every_rank_reduces_one_subtree_and_gets_the_bits_of_one_process():
    kinds = [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, torch.float32)]
    cases = [(count, *kind) for count in [*range(3, 24), 45] for kind in kinds]

    def work(_):
        subtrees, run = set(), _sums.run
        _sums.run = lambda *given, **options: subtrees.add(len(given[3])) or run(*given, **options)
        totals = [totals_of(*case) for case in cases]
        assert subtrees == {1}
        return totals

    assert_same_bits(on_ranks(3, work, before=small_buckets), [[totals_of(*case) for case in cases]] * 3)


def test_ranks_may_leave_a_step_at_different_leaves_and_the_next_is_right():
    def step(leaves, model, scale, stop=None):
        for index, leaf in enumerate(leaves):
            if index == stop:
                break
            leaves.backward(scale * model(spread(leaf, (2, 32))).sum())
        return [one.grad for one in model.parameters()]

    def work(rank):
        model = chain()
        found = []
        # The second rank sends leaf 7 after its first pass. Of 24 leaves, it sends 12 to 15 after its fourth.
        for count, stops in [(14, (1, 5)), (24, (9, 2)), (24, (2, 9))]:
            leaves = sw.Leaves(model, count)
            step(leaves, model, 3.0, stops[rank])
            found.append(step(leaves, model, 1.0))
        return found

    model = chain()
    wanted = [step(sw.Leaves(model, count), model, 1.0) for count in (14, 24, 24)]
    assert_same_bits(on_ranks(2, work, before=small_buckets), [wanted] * 2)


def test_a_step_within_another_keeps_its_subtrees_apart():
    def work(_):
        outer, inner = chain(), chain()
        leaves, others = sw.Leaves(outer, 24), sw.Leaves(inner, 24)
        for leaf in leaves:
            leaves.backward(outer(spread(leaf, (2, 32))).sum())
            for other in others if leaf == leaves.order[0] else ():
                others.backward(inner(spread(24 + other, (2, 32))).sum())
        return [one.grad for one in [*outer.parameters(), *inner.parameters()]]

    assert_same_bits(on_ranks(2, work), [work(0)] * 2)


def test_ddps_buckets_are_empty_in_the_loop_and_its_own_reduction_works_before_and_after():
    def stock(model, rank):
        model.zero_grad()
        model(spread(rank, (2, 32))).sum().backward()
        return [one.grad for one in model.parameters()]

    def work(rank):
        model = DistributedDataParallel(chain())
        before = stock(model, rank)
        model(spread(0, (2, 32)))  # This leaves DDP waiting for a backward pass.
        buckets = _ddp._spare_buckets(model, model.reducer)
        assert sum(one.nbytes() for one in buckets) == sum(one.nbytes for one in model.parameters())
        leaves = sw.Leaves(model, 2)
        for leaf in leaves:
            assert not any(one.nbytes() for one in buckets)
            model.require_backward_grad_sync = True
            with pytest.raises(RuntimeError, match="DDP's own reduction was switched on"):
                model(spread(leaf, (2, 32)))
            model.require_backward_grad_sync = False
            leaves.backward(model(spread(leaf, (2, 32))).sum())
        ours = [one.grad for one in model.parameters()]
        assert_same_bits([ours, stock(model, rank), stock(model, rank)], [before] * 3)

    on_ranks(2, work)


def test_bucket_views_that_the_program_holds_keep_their_values():
    def work(rank):
        model = DistributedDataParallel(chain(), gradient_as_bucket_view=True)
        model(spread(rank, (2, 32))).sum().backward()
        views = [one.grad for one in model.parameters()]
        wanted = [one.clone() for one in views]
        run_step(sw.Leaves(model, 4), model.module, lambda _: None)
        assert_same_bits(views, wanted)

    on_ranks(2, work)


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
    sums = _sums.Sums(_partials.Deal(count, _group.Group(None)), _memory.Pool())
    one = sums.new(1300, torch.float32, torch.device("cpu"), None)
    for leaf in leaves:
        one.push(leaf)
    assert_same_bits(sums.totals("sum")[one], tree(leaves))
