"""Optimizers and PyTorch's own clipping give shards the bits that stock PyTorch gives whole parameters."""

import copy
from functools import partial

import pytest
import torch
import transformers
from torch import nn, optim
from torch.distributed.tensor import Shard
from torch.nn.utils import clip_grad_norm_

import shardwright.torch as sw
from harness import assert_same_bits, mean, on_ranks
from models import causal_lm, whole, wrap
from shardwright.torch._shards import adds_by_place
from test_leaves_loop import one_step


class Lamb(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            one.sub_(one.grad * (0.01 * one.norm() / one.grad.norm()))


class Centred(optim.SGD):
    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            one.grad.addmm_(one.grad, one.t() @ one, alpha=0.1).sub_(one.grad.mean(0))
        super().step()


OPTIMIZERS = {
    "fused AdamW": partial(optim.AdamW, lr=0.1, fused=True),
    "fused Adam": partial(optim.Adam, lr=0.1, amsgrad=True, weight_decay=0.1, fused=True),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, fused=True),
    "fused Adagrad": partial(optim.Adagrad, lr=0.1, fused=True),
    "AdamW": partial(optim.AdamW, lr=0.1),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "Adafactor": optim.Adafactor,
    "transformers' Adafactor": transformers.Adafactor,
    "LAMB": Lamb,
    "a subclass of SGD": partial(Centred, lr=0.1),
}
if hasattr(optim, "Muon"):
    OPTIMIZERS["a subclass of Muon"] = type("Mine", (optim.Muon,), {})


def network(dtype):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in [(22, 37), (37, 2), (2, 96), (96, 6)])).to(dtype)


def train(model, make, uses_leaves):
    optimizer, norms = make(model.parameters()), []
    leaves = sw.Leaves(model, 3) if uses_leaves else None

    def loss(step, leaf):
        sw.seed_leaf(step, leaf)
        return model(torch.randn(4, 22).to(model[0].weight.dtype)).square().sum()

    for step in range(3):
        if uses_leaves:
            for leaf in leaves:
                leaves.backward(loss(step, leaf))
        else:
            by_leaf = [torch.autograd.grad(loss(step, leaf), model.parameters()) for leaf in range(3)]
            for one, *gradients in zip(model.parameters(), *by_leaf, strict=True):
                one.grad = mean(gradients)
        norms.append(whole(clip_grad_norm_(model.parameters(), 0.1, [2, 1, 3][step])))
        optimizer.step()
    return norms, [whole(one) for one in model.parameters()]


def by_columns(parameter):
    return Shard(1) if parameter.shape[1] % 2 == 0 else None


@pytest.mark.parametrize(
    ("how", "ranks", "options", "dtype"),
    [
        ("fsdp", 3, {}, torch.float32),
        ("fsdp", 2, {"shard_placement_fn": by_columns}, torch.float32),
        ("fsdp", 2, {}, torch.bfloat16),
    ],
)
def test_shards_get_the_bits_of_whole_parameters(how, ranks, options, dtype):
    is_limited = adds_by_place("cpu", dtype)
    kept = {name: make for name, make in OPTIMIZERS.items() if not is_limited or "fused" in name or name == "AdamW"}

    def work(_):
        for name in sorted(OPTIMIZERS.keys() - kept.keys()):
            with pytest.raises(ValueError, match="place in its shard"):
                train(wrap(network(dtype), how, **options), OPTIMIZERS[name], True)
        return {name: train(wrap(network(dtype), how, **options), make, True) for name, make in kept.items()}

    wanted = {name: train(network(dtype), make, False) for name, make in kept.items()}
    for found in on_ranks(ranks, work):
        assert_same_bits(found, wanted)


def own_part(tensor):
    return tensor.to_local()


class OnLocalShards(Lamb):
    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            own_part(one).div_(own_part(one.grad).norm())


@pytest.mark.parametrize("make", [OnLocalShards, optim.LBFGS])
def test_an_optimizer_that_sees_only_its_own_shard_is_refused_before_it_updates(make):
    def work(_):
        model = wrap(nn.Linear(2, 2), "fsdp")
        before = sw.fingerprint(model)
        one_step(model, sw.Leaves(model, 2))
        optimizer = make(model.parameters())
        for _ in range(2):
            with pytest.raises(ValueError, match=f'{make.__name__} works on each rank.*"optimizer"'):
                optimizer.step()
        assert sw.fingerprint(model) == before
        with sw.accept_risk("optimizer"), pytest.warns(sw.ReproducibilityWarning):
            OnLocalShards(model.parameters()).step()
        assert sw.fingerprint(model) != before

    on_ranks(2, work)


def test_a_compiled_step_runs_unless_it_would_have_to_gather():
    def work(_):
        model = wrap(nn.Linear(2, 2), "fsdp")
        one_step(model, sw.Leaves(model, 2))
        before = sw.fingerprint(model)
        with pytest.raises(ValueError, match="do not compile its step"):
            torch.compile(Lamb(model.parameters()).step, backend="eager")()
        assert sw.fingerprint(model) == before
        torch.compile(optim.SGD(model.parameters()).step, backend="eager")()
        assert sw.fingerprint(model) != before

    on_ranks(1, work)


def test_a_step_that_raised_leaves_nothing_behind_for_the_next_loop():
    def work(_):
        model = wrap(nn.Linear(2, 2), "fsdp")
        leaves = sw.Leaves(model, 2)
        with pytest.raises(AttributeError):
            Lamb(model.parameters()).step()
        one_step(model, leaves)
        assert model.weight.grad.sum().placements[0].is_partial()

    on_ranks(2, work)


def test_other_models_are_left_to_pytorch():
    def work(rank):
        stock = wrap(network(torch.float32), "fsdp")

        def run(model):
            model(torch.ones(22)).sum().backward()
            norm = clip_grad_norm_(model.parameters(), 0.1)
            return str(norm.placements), whole(norm)

        before = run(stock)
        stock.zero_grad()
        ours = wrap(nn.Linear(2, 2), "fsdp")
        one_step(ours, sw.Leaves(ours, 2))
        assert_same_bits(run(stock), before)

    on_ranks(2, work)


def test_pytorchs_clipping_of_a_tensor_parallel_model_is_refused():
    model = causal_lm()

    def work(_):
        split = sw.tensor_parallel(copy.deepcopy(model))
        split(torch.tensor([[1, 2]])).logits.sum().backward()
        with pytest.raises(ValueError, match=r"call sw.clip_grad_norm_\(model"):
            clip_grad_norm_(split.parameters(), 1.0)

    on_ranks(2, work)
