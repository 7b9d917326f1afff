"""Training with `Leaves` against one process that adds the tree itself."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard

import shardwright.torch as sw
from harness import BACK_ENDS, assert_same_bits, mean, on_ranks, tree
from models import IS_EARLY_FSDP, Network, tokens, whole, wrap

STEPS = 2
CLUSTERS = [("plain", 1), ("plain", 2), ("ddp", 3), ("fsdp", 1), ("fsdp", 3), ("hsdp", 4)]


def reference(model, count, loss_of=lambda model, step, leaf: model(tokens(step, leaf)), total=mean):
    def gradients(step):
        losses, by_leaf = [], []
        for leaf in range(count):
            sw.seed_leaf(step, leaf)
            model.zero_grad()
            losses.append(loss_of(model, step, leaf))
            losses[-1].backward()
            by_leaf.append([one.grad for one in model.parameters()])
        for one, leaves in zip(model.parameters(), zip(*by_leaf, strict=True), strict=True):
            one.grad = total(leaves)
        return total([loss.detach() for loss in losses])

    return history(model, gradients)


def with_leaves(model, count, loss_of=lambda model, step, leaf: model(tokens(step, leaf)), **options):
    leaves = sw.Leaves(model, count, **options)

    def gradients(step):
        for leaf in leaves:
            sw.seed_leaf(step, leaf)
            leaves.backward(loss_of(model, step, leaf))
        return leaves.loss

    return history(model, gradients)


def history(model, make_gradients):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    steps = []
    for step in range(STEPS):
        loss = make_gradients(step)
        gradients = [whole(one.grad) for one in model.parameters()]
        norm = sw.clip_grad_norm_(model, 0.1)
        optimizer.step()
        optimizer.zero_grad()
        weights = [whole(one) for one in model.parameters()]
        steps.append({"loss": loss, "gradients": gradients, "norm": norm, "weights": weights})
    return steps


@functools.cache
def plain_reference(count):
    return reference(Network(), count)


def assert_all_equal(results, wanted):
    for rank, found in enumerate(results):
        assert_same_bits(found, wanted, f"rank {rank}")


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize(("how", "ranks"), [*CLUSTERS, ("ddp", 5), ("fsdp", 5), ("hsdp", 2), ("hsdp", 6)])
def test_gradients_and_weights_equal_one_process(how, ranks, backend):
    results = on_ranks(ranks, lambda _: with_leaves(wrap(Network(), how), 11), backend)
    assert_all_equal(results, plain_reference(11))


def test_the_reference_has_unused_parameters_and_depends_on_the_order():
    gradients = dict(zip(dict(Network().named_parameters()), plain_reference(11)[0]["gradients"], strict=True))
    assert gradients["unused.weight"] is None and gradients["blocks.0.norm.bias"] is None
    in_order = reference(
        Network(), 11, total=lambda leaves: mean([functools.reduce(lambda a, b: tree([a, b]), leaves)] + [None] * 10)
    )
    assert not torch.equal(in_order[0]["gradients"][0], gradients["embedding.weight"])


@pytest.mark.parametrize(("how", "count"), [("ddp", 2), ("fsdp", 2), ("hsdp", 1), ("hsdp", 3)])
def test_more_ranks_than_leaves(how, count):
    assert_all_equal(on_ranks(4, lambda _: with_leaves(wrap(Network(), how), count)), plain_reference(count))


def test_no_process_group_is_needed():
    assert_same_bits(with_leaves(Network(), 11), plain_reference(11))


@pytest.mark.parametrize("options", [{"find_unused_parameters": True}, {"gradient_as_bucket_view": True}])
def test_options_of_ddp_change_nothing(options):
    assert_all_equal(on_ranks(2, lambda _: with_leaves(wrap(Network(), "ddp", **options), 11)), plain_reference(11))


def columns_where_even(parameter):
    return Shard(1) if parameter.dim() == 2 and parameter.shape[1] % 2 == 0 else None


@pytest.mark.parametrize("options", [{"reshard_after_forward": False}, {"shard_placement_fn": columns_where_even}])
def test_options_of_fsdp_change_nothing(options):
    assert_all_equal(on_ranks(2, lambda _: with_leaves(wrap(Network(), "fsdp", **options), 11)), plain_reference(11))


def test_parameters_may_stay_gathered_for_a_whole_step():
    def work(_):
        model = wrap(Network(), "fsdp", reshard_after_forward=False)
        model.set_reshard_after_backward(False)
        model.set_requires_gradient_sync(False)
        return with_leaves(model, 11)

    assert_all_equal(on_ranks(2, work), plain_reference(11))


def test_parameters_outside_fsdp_are_reduced_too():
    def work(_):
        model = Network()
        wrap(model.blocks[1], "fsdp")
        return with_leaves(model, 11)

    assert_all_equal(on_ranks(3, work), plain_reference(11))


def test_a_subgroup_trains_by_itself():
    def work(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1])]
        return with_leaves(Network(), [11, 3][rank % 2], group=groups[rank % 2])

    assert_same_bits(on_ranks(3, work), [plain_reference(11), plain_reference(3), plain_reference(11)])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("how", "ranks"), [("ddp", 2), ("fsdp", 3)])
def test_activation_checkpointing(how, ranks, reentrant):
    if how == "fsdp" and reentrant and IS_EARLY_FSDP:
        pytest.skip("this FSDP2 calls CUDA after a reentrant checkpoint")
    results = on_ranks(ranks, lambda _: with_leaves(wrap(Network(reentrant), how), 5))
    assert_all_equal(results, reference(Network(reentrant), 5))


@pytest.mark.parametrize(("how", "ranks"), [("ddp", 3), ("fsdp", 2)])
def test_autocast(how, ranks):
    def loss_of(model, step, leaf):
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens(step, leaf))

    results = on_ranks(ranks, lambda _: with_leaves(wrap(Network(repeats=False), how), 5, loss_of))
    assert_all_equal(results, reference(Network(repeats=False), 5, loss_of))


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
@pytest.mark.parametrize(("how", "ranks"), [("fsdp", 1), ("fsdp", 3), ("hsdp", 4)])
def test_mixed_precision_adds_bf16_leaves_in_f32(how, ranks, reduce_dtype):
    def loss_of(model, step, leaf):
        narrow = {name: one.bfloat16() for name, one in model.named_parameters()}
        return torch.func.functional_call(model, narrow, tokens(step, leaf))

    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    results = on_ranks(ranks, lambda _: with_leaves(wrap(Network(repeats=False), how, mp_policy=policy), 7))
    assert_all_equal(results, reference(Network(repeats=False), 7, loss_of))


@pytest.mark.parametrize("accumulate", [None, torch.float32])
@pytest.mark.parametrize(("how", "ranks"), [("ddp", 2), ("fsdp", 3), ("hsdp", 4)])
def test_bf16_parameters(how, ranks, accumulate):
    def total(leaves):
        dtype = next((leaf.dtype for leaf in leaves if leaf is not None), None)
        return mean([None if leaf is None else leaf.to(accumulate or dtype) for leaf in leaves], dtype)

    results = on_ranks(ranks, lambda _: with_leaves(wrap(Network().bfloat16(), how), 7, accumulate=accumulate))
    assert_all_equal(results, reference(Network().bfloat16(), 7, total=total))


def test_a_sum_is_not_divided():
    results = on_ranks(2, lambda _: with_leaves(Network(), 5, op="sum"))
    assert_all_equal(results, reference(Network(), 5, total=tree))


def test_token_weights_give_the_mean_over_all_tokens():
    def train(how):
        model = wrap(Network().eval(), how)
        leaves = sw.Leaves(model, 5)
        for leaf in leaves:
            batch = tokens(0, leaf)
            # The last leaf has no token that counts, and the NaN loss that PyTorch gives for that.
            if leaf == 4:
                leaves.backward(model(batch) + torch.nan, weight=torch.tensor(0))
            else:
                leaves.backward(model(batch), weight=len(batch) - 1)
        return [leaves.loss, *(whole(one.grad) for one in model.parameters())]

    alone = train("plain")
    for how, ranks in [("ddp", 2), ("fsdp", 3), ("hsdp", 4)]:
        assert_all_equal(on_ranks(ranks, lambda _, how=how: train(how)), alone)
    model = Network().eval()
    batches = [tokens(0, leaf) for leaf in range(4)]
    loss = sum(model(batch) * (len(batch) - 1) for batch in batches) / sum(len(batch) - 1 for batch in batches)
    loss.backward()
    torch.testing.assert_close(alone[:2], [loss.detach(), model.embedding.weight.grad])


class Layer(nn.Linear):
    def forward(self, hidden):
        return nn.functional.dropout(nn.functional.gelu(super().forward(hidden)), 0.1)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.blocks = nn.ModuleList(Layer(6, 6) for _ in range(2))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden.square().mean()


def random_loss(model, step, leaf):
    return model(torch.randn(4, 6))


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_compiled_blocks(how, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")

    def compiled():
        model = Stack()
        for block in model.blocks:
            block.compile(dynamic=False)
        return model

    [wanted] = on_ranks(1, lambda _: reference(compiled(), 5, random_loss))
    assert_all_equal(on_ranks(2, lambda _: with_leaves(wrap(compiled(), how), 5, random_loss)), wanted)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_a_compiled_wrapper(how):
    def work(_):
        return with_leaves(torch.compile(wrap(Stack(), how), backend="aot_eager"), 5, random_loss)

    assert_all_equal(on_ranks(2, work), reference(Stack(), 5, random_loss))


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(4)
        self.convolution = nn.Conv2d(3, 5, 2)
        self.norm = nn.BatchNorm2d(5)
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        self.register_buffer("lowest", torch.tensor(torch.inf))
        self.register_buffer("has_run", torch.tensor(False))

    def forward(self, images):
        hidden = self.norm(self.convolution(images))
        self.lowest = torch.minimum(self.lowest, hidden.detach().min())
        self.has_run.fill_(True)
        return (hidden * hidden.sin()).mean() + self.norm.running_mean.sum().item()


def test_buffers_move_by_the_mean_of_the_leaves():
    def train(how):
        model = Normalised()
        steps = with_leaves(wrap(model, how), 5, lambda model, *_: model(torch.randn(2, 3, 4, 4)))
        return steps, dict(model.named_buffers())

    alone = train("plain")
    for how, ranks in [("ddp", 2), ("fsdp", 3), ("hsdp", 4), ("ddp", 6)]:
        assert_all_equal(on_ranks(ranks, lambda _, how=how: train(how)), alone)
    buffers = alone[1]
    assert buffers["norm.num_batches_tracked"] == 5 * STEPS and buffers["has_run"] and buffers["lowest"].isfinite()
    assert_same_bits(buffers["mask"], Normalised().mask)

    batches, model = torch.randn(3, 2, 3, 4, 4), Normalised()
    leaves = sw.Leaves(model, 3)
    for leaf in leaves:
        leaves.backward(model(batches[leaf]))
    at_once = Normalised()
    at_once(batches.flatten(0, 1))
    torch.testing.assert_close(model.norm.running_mean, at_once.norm.running_mean)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(5)
        self.transposed = nn.Parameter(torch.randn(6, 4).t())
        self.complex = nn.Parameter(torch.randn(6, dtype=torch.complex64))
        self.scalar = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
        self.empty = nn.Parameter(torch.empty(0, 3))

    def forward(self, hidden):
        return ((hidden * self.transposed * self.complex).abs().mean() * self.scalar).float() + self.empty.sum()


def test_parameters_of_odd_layouts_and_types():
    def work(_):
        model = Odd()
        steps = with_leaves(model, 5, random_loss, op="sum")
        leaves = sw.Leaves(model, 2)
        for _ in leaves:
            leaves.backward(model(torch.ones(4, 6)))
        assert model.transposed.grad.stride() == model.transposed.stride()
        return steps

    assert_all_equal(on_ranks(3, work), reference(Odd(), 5, random_loss, total=tree))


@pytest.mark.parametrize(("how", "ranks"), [("ddp", 2), ("fsdp", 2)])
def test_an_unused_leaf_counts_as_negative_zero(how, ranks):
    class Sometimes(nn.Linear):
        def forward(self, leaf):
            return self.bias.sum() + ((self.weight * -0.0).sum() if leaf == 1 else 0)

    def work(_):
        model = wrap(Sometimes(2, 2), how)
        leaves = sw.Leaves(model, 4)
        for leaf in leaves:
            leaves.backward(model(leaf))
        return whole(next(model.parameters()).grad)

    assert_all_equal(on_ranks(ranks, work), torch.full((2, 2), -0.0))
