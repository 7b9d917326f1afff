"""The loop itself: misuse, and what it leaves behind."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright.torch as sw
from harness import BACK_ENDS, GONE, assert_same_bits, on_ranks
from models import IS_EARLY_FSDP, Network, tokens, whole, wrap


def one_step(model, leaves):
    for leaf in leaves:
        leaves.backward(model(torch.full((2,), leaf + 1.0)).sum())


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_every_leaf_is_kept_by_one_rank(how):
    def work(_):
        model = wrap(nn.Linear(2, 2), how)
        leaves, kept, yielded = sw.Leaves(model, 7 if how == "fsdp" else 2), [], []
        for leaf in leaves:
            yielded.append(leaf)
            kept += [] if leaves.is_dropped else [leaf]
            leaves.backward(model(torch.ones(2)).sum())
        assert yielded == leaves.order and len(yielded) == len(leaves)
        return kept

    assert on_ranks(3, work) == ([[0, 3, 6], [1, 4], [2, 5]] if how == "fsdp" else [[0], [1], []])


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_stock_training_works_before_and_after_the_loop(how):
    if how == "fsdp" and IS_EARLY_FSDP:
        pytest.skip("this Gloo adds where FSDP2 asks it for a mean")

    def work(rank):
        model, found = wrap(nn.Linear(2, 1, bias=False), how), []
        leaves = sw.Leaves(model, 3)
        for _ in range(2):
            model.zero_grad()
            model(torch.full((2,), 10.0 * rank)).sum().backward()
            found.append(whole(next(model.parameters()).grad).tolist())
            one_step(model, leaves)
            found.append(whole(next(model.parameters()).grad).tolist())
        return found

    assert on_ranks(2, work) == [[[[5.0, 5.0]], [[2.0, 2.0]]] * 2] * 2


def test_a_plain_module_takes_the_first_ranks_weights():
    def work(rank):
        torch.manual_seed(rank)
        model = nn.Linear(2, 2)
        before = model.weight.detach().clone()
        sw.Leaves(model, 2)
        return before, model.weight.detach()

    (first, _), (_, second) = on_ranks(2, work)
    assert_same_bits(second, first)


def test_the_step_ends_even_if_the_batches_run_out_first():
    model = nn.Linear(2, 1)
    leaves = sw.Leaves(model, 3)
    for batch, _ in zip(torch.ones(3, 2), leaves):  # noqa: B905
        leaves.backward(model(batch).sum())
    assert model.weight.grad.tolist() == [[1.0, 1.0]]


def test_a_step_that_was_left_does_not_reach_the_next():
    model = nn.Linear(2, 1)
    leaves = sw.Leaves(model, 3)
    for _ in leaves:
        leaves.backward(model(torch.full((2,), 100.0)).sum())
        break
    with pytest.raises(RuntimeError, match="no loss until"):
        _ = leaves.loss
    one_step(model, leaves)
    assert model.weight.grad.tolist() == [[2.0, 2.0]]


def test_freezing_between_steps_is_followed():
    model = nn.Linear(2, 1)
    leaves = sw.Leaves(model, 2)
    one_step(model, leaves)
    model.zero_grad()
    model.bias.requires_grad_(False)
    one_step(model, leaves)
    assert model.bias.grad is None and model.weight.grad is not None


def test_gradients_that_share_memory_are_not_added_twice():
    model = nn.ParameterList([torch.zeros(4), torch.zeros(4)])
    leaves = sw.Leaves(model, 4)
    for leaf in leaves:
        leaves.backward(((model[0].view(2, 2) + model[1].view(2, 2)) * torch.full((2, 2), leaf + 1.0)).sum())
    assert [one.grad.tolist() for one in model] == [[2.5] * 4] * 2


def test_misuse_is_named():
    model = nn.Linear(2, 2)
    leaves = sw.Leaves(model, 2)
    with pytest.raises(RuntimeError, match="once for each leaf"):
        leaves.backward(model(torch.ones(2)).sum())
    with pytest.raises(RuntimeError, match="leaf 0 ended without"):
        list(leaves)
    with pytest.raises(RuntimeError, match="once for each leaf"):
        for _ in leaves:
            for _ in range(2):
                leaves.backward(model(torch.ones(2)).sum())
    with pytest.raises(TypeError, match=r"shape \[2\]"):
        for _ in leaves:
            leaves.backward(model(torch.ones(2)))
    with pytest.raises(ValueError, match="every leaf of a step, or for none"):
        for leaf in leaves:
            leaves.backward(model(torch.ones(2)).sum(), weight=leaf or None)
    with pytest.raises(RuntimeError, match="switched off"), torch.no_grad():
        one_step(model, leaves)
    with pytest.raises(RuntimeError, match="does not depend on any trainable parameter"):
        for _ in leaves:
            leaves.backward(model(torch.ones(2)).sum().detach())
    with pytest.raises(ValueError, match="from 1 to"):
        sw.Leaves(model, 0)
    with pytest.raises(ValueError, match="'mean' or 'sum'"):
        sw.Leaves(model, 1, op="max")


def test_sparse_gradients_are_refused():
    model = nn.Embedding(3, 2, sparse=True)
    leaves = sw.Leaves(model, 1)
    with pytest.raises(TypeError, match="weight has a sparse gradient"):
        for _ in leaves:
            leaves.backward(model(torch.tensor([1])).sum())


def test_a_parameter_on_both_sides_of_a_reentrant_checkpoint_is_refused():
    model = nn.Linear(2, 2)
    leaves = sw.Leaves(model, 1)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        for _ in leaves:
            hidden = checkpoint(model, torch.ones(2, requires_grad=True), use_reentrant=True)
            leaves.backward(model(hidden).sum())


@pytest.mark.parametrize("backend", BACK_ENDS)
def test_ranks_with_different_steps_all_raise(backend):
    def work(rank):
        model = nn.Linear(2, 2)
        with pytest.raises(RuntimeError, match=r"rank 0 called Leaves\(count=4.* rank 1 called Leaves\(count=5"):
            sw.Leaves(model, 4 + rank)
        leaves = sw.Leaves(model, 4)
        model.bias.requires_grad_(rank == 0)
        with pytest.raises(RuntimeError, match="with 2 trainable parameters.* with 1 trainable"):
            one_step(model, leaves)

    on_ranks(2, work, backend)


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_rank_killed_in_a_step_raises_on_the_others(how, backend):
    def work(rank):
        model = wrap(Network(), how)
        leaves = sw.Leaves(model, 6)
        with pytest.raises(RuntimeError, match=GONE):
            for passes, leaf in enumerate(leaves):
                if rank == 1 and passes == 1:
                    os._exit(9)
                leaves.backward(model(tokens(0, leaf)))

    on_ranks(2, work, backend, may_die=[1])


def test_wrappers_that_cannot_work_are_refused():
    def work(rank):
        with pytest.raises(ValueError, match="static_graph=False"):
            sw.Leaves(wrap(nn.Linear(2, 2), "ddp", static_graph=True), 2)
        alone = [dist.new_group([0]), dist.new_group([1])][rank]
        with pytest.raises(ValueError, match="brings its own ranks"):
            sw.Leaves(wrap(nn.Linear(2, 2), "ddp"), 2, alone)
        with pytest.raises(TypeError, match="pass the model's root module"):
            sw.Leaves(wrap(Network(), "fsdp").head, 2)

    on_ranks(2, work)
