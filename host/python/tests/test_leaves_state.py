"""What is not an ordinary parameter of the model: buffers, outside and rank-local parameters, and weightless leaves."""

import pytest
import torch
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardwright.torch as sw
from harness import assert_same_bits, on_ranks, spread
from models import IS_EARLY_FSDP, whole, wrap
from test_leaves_loop import one_step

CLUSTERS = [("ddp", 2), ("fsdp", 3), ("hsdp", 4)]


def linear(*sizes):
    torch.manual_seed(0)
    return nn.Linear(*sizes)


def on_every_cluster(train):
    """Returns what one process gives, which all must."""
    alone = train("plain")
    for how, ranks in CLUSTERS:
        assert_same_bits(on_ranks(ranks, lambda _, how=how: train(how)), [alone] * ranks)
    return alone


@pytest.mark.parametrize("tokens", [[2, 0, 3, 0, 1], [0, 0]])
def test_a_leaf_of_no_tokens_adds_nothing(tokens):
    def losses(model, scale, leaf):
        return scale * model(spread(leaf, (3, 4))).square()[:, 0] * (torch.arange(3) < tokens[leaf])

    def train(how):
        model, scale = wrap(linear(4, 1), how), nn.Parameter(torch.tensor(2.0))
        leaves = sw.Leaves(model, len(tokens))
        for leaf in leaves:
            weight = torch.tensor(tokens[leaf]) if leaf == 1 else tokens[leaf]
            leaves.backward(losses(model, scale, leaf).sum() / tokens[leaf], weight)
        return [whole(one.grad) for one in (*model.parameters(), scale)]

    model, scale = linear(4, 1), nn.Parameter(torch.tensor(2.0))
    loss = sum(losses(model, scale, leaf).sum() for leaf in range(len(tokens))) / max(1, sum(tokens))
    torch.testing.assert_close(on_every_cluster(train), list(torch.autograd.grad(loss, [*model.parameters(), scale])))


def test_a_leaf_that_counts_keeps_its_nan():
    model = linear(2, 1)
    leaves = sw.Leaves(model, 2)
    for leaf in leaves:
        leaves.backward(model(torch.ones(2)).sum() * torch.nan, weight=leaf)
    assert model.weight.grad.isnan().all()


def test_parameters_outside_the_model_get_the_bits_that_they_would_inside():
    def train(how, is_inside=False):
        body, head, scales = linear(4, 3), linear(3, 1), nn.ParameterList([torch.ones(()), torch.ones(())])
        body = wrap(body, how)
        everything = nn.ModuleList([body, head, scales])
        leaves, optimizer = sw.Leaves(everything if is_inside else body, 5), torch.optim.Adam(everything.parameters())
        for _ in range(2):
            for leaf in leaves:
                given = spread(leaf, (2, 4)).requires_grad_()
                leaves.backward((head(body(given)) * scales[0] + scales[1]).square().mean())
            optimizer.step()
        return [[whole(one), whole(one.grad)] for one in everything.parameters()]

    assert_same_bits(on_every_cluster(train), train("plain", is_inside=True))


def test_outside_parameters_that_cannot_be_matched_are_refused_on_every_rank():
    def work(rank):
        model = linear(2, 2)
        leaves = sw.Leaves(model, 2)

        def refused(words, use, *extras):
            before = sw.fingerprint(model)
            with pytest.raises((ValueError, RuntimeError), match=words):
                for leaf in leaves:
                    leaves.backward(use(model(torch.ones(2)), leaf).sum())
                torch.optim.SGD([*model.parameters(), *extras], 1.0).step()
            assert sw.fingerprint(model) == before

        one, other, own = (nn.Parameter(torch.tensor(value)) for value in (1.0, 1.0, 1.0 + rank))
        refused("only some leaves use", lambda hidden, leaf: hidden * one if leaf else hidden)
        refused("other values on other ranks", lambda hidden, _: hidden * own)
        refused("ranks disagree", lambda hidden, leaf: hidden * (one if leaf else other), one, other)
        plain = torch.ones((), requires_grad=True)
        refused("make it an nn.Parameter", lambda hidden, _: hidden * plain, plain)
        head = linear(2, 2)
        refused("leaves alone", lambda hidden, _: checkpoint(head, hidden, use_reentrant=True), head.weight)
        sharded = wrap(linear(2, 2), "fsdp")
        refused("leaves alone", lambda hidden, _: sharded(hidden), sharded.weight)

    on_ranks(2, work)


def test_a_generator_and_a_critic_train_in_turn():
    def train(how):
        generator, critic = wrap(linear(2, 2), how), linear(2, 1)
        loops = [(sw.Leaves(one, 3), torch.optim.SGD(one.parameters(), 0.1)) for one in (generator, critic)]
        for leaves, optimizer in loops * 2:
            for leaf in leaves:
                with torch.set_grad_enabled(leaves is loops[0][0]):
                    made = generator(spread(leaf, (2,)))
                leaves.backward(critic(made).tanh().sum())
            optimizer.step()
        return [whole(one) for one in (*generator.parameters(), *critic.parameters())]

    assert not torch.equal(on_every_cluster(train)[-1], linear(2, 1).bias)


class WithExpert(nn.Linear):
    def __init__(self, value):
        super().__init__(2, 2)
        self.expert = nn.Parameter(torch.tensor([value]))

    def forward(self, hidden):
        return super().forward(hidden).sum() + self.expert * hidden[0]


needs_ignoring = pytest.mark.skipif(IS_EARLY_FSDP, reason="this FSDP2 ignores no parameters")


def ignoring_the_expert(model, how):
    if how == "ddp":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["expert", ".expert"])
        return wrap(model, how)
    return wrap(model, how, ignored_params={model.expert})


@pytest.mark.parametrize(
    ("how", "values"),
    [("ddp", [1.0, 2.0]), ("ddp", [1.0, 1.0]), pytest.param("fsdp", [1.0, 2.0], marks=needs_ignoring)],
)
def test_a_ranks_own_expert_is_refused_or_left_its_own(how, values):
    def work(rank):
        model = WithExpert(values[rank])
        wrapped = ignoring_the_expert(model, how)
        with pytest.raises(ValueError, match="expert is each rank's own"):
            sw.Leaves(wrapped, 2)
        with sw.accept_risk("rank_local_parameters"), pytest.warns(sw.ReproducibilityWarning):
            one_step(wrapped, sw.Leaves(wrapped, 2))
        return model.expert.item(), model.expert.grad.item()

    assert on_ranks(2, work) == [(values[0], 0.5), (values[1], 1.0)]


@needs_ignoring
def test_experts_that_start_equal_are_known_by_the_all_to_all_that_feeds_them():
    def work(_):
        model = WithExpert(1.0)
        leaves = sw.Leaves(ignoring_the_expert(model, "fsdp"), 2)
        with pytest.raises(ValueError, match="an all-to-all in the forward pass"):
            for _ in leaves:
                leaves.backward(model(all_to_all_single(torch.empty(2), torch.ones(2, requires_grad=True))))
        assert model.expert.grad is None

    on_ranks(2, work)


def test_what_fsdp_passes_over_is_a_replica_if_it_is_equal_or_an_adapter():
    peft = pytest.importorskip("peft")

    def work(rank):
        model = WithExpert(1.0)
        one_step(ignoring_the_expert(model, "fsdp"), sw.Leaves(model, 2))
        adapted = wrap(nn.Sequential(linear(2, 2)), "fsdp")
        torch.manual_seed(rank)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), adapted)
        sw.Leaves(adapted, 2)
        return model.expert.grad.item(), adapted[0].lora_A["default"].weight.tolist()

    first, second = on_ranks(2, work)
    assert first == second and first[0] == 1.5


def test_an_uneven_parameter_tied_across_units_is_refused():
    def work(_):
        model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2), nn.Linear(2, 3))
        wrap(model, "fsdp", blocks=model)
        model[2].weight = model[0].weight
        with pytest.raises(ValueError, match="one fully_shard call"):
            one_step(model, sw.Leaves(model, 2))

    on_ranks(2, work)


def test_batch_norm_without_momentum_keeps_the_mean_over_all_batches():
    class Normalised(nn.BatchNorm1d):
        def forward(self, step, leaf):
            batches = [spread(9 * step + leaf + again, (6, 3)) + 5 for again in range(1 + leaf % 2)]
            return sum(nn.BatchNorm1d.forward(self, batch).sum() for batch in batches)

    def train(how):
        norm = Normalised(3, momentum=None)
        model = wrap(norm, how)
        leaves = sw.Leaves(model, 5)
        for step in range(3):
            for leaf in leaves:
                leaves.backward(model(step, leaf))
        return dict(norm.named_buffers())

    stock = Normalised(3, momentum=None)
    for step in range(3):
        for leaf in range(5):
            stock(step, leaf)
    torch.testing.assert_close(on_every_cluster(train), dict(stock.named_buffers()))


class Remembering(nn.Linear):
    def __init__(self, update, dtype=torch.float32, persistent=True):
        super().__init__(2, 1)
        self.update = update
        self.register_buffer("memory", torch.arange(10, 18).to(dtype), persistent)
        self.register_buffer("at", torch.tensor(0))

    def forward(self, hidden):
        self.update(self, hidden[0])
        return super().forward(hidden)


def ring(module, value):
    module.memory[module.at] = value
    module.at.add_(1).remainder_(8)


def shift(module, value):
    module.memory = torch.cat([module.memory[1:], value[None]])


def bank(module, value):
    module.memory.data[int(value)] = value


def running_mean(module, value):
    module.at += 1
    module.memory += (value - module.memory) / module.at


@pytest.mark.parametrize("case", [(ring,), (ring, torch.int64), (shift,), (bank,), (running_mean,)])
def test_a_buffer_that_builds_on_itself_is_right_in_one_process_and_refused_in_several(case):
    model, stock = Remembering(*case), Remembering(*case)
    leaves = sw.Leaves(model, 5)
    for _ in range(2):
        one_step(model, leaves)
        for leaf in range(5):
            stock(torch.full((2,), leaf + 1.0))
    assert_same_bits(dict(model.named_buffers()), dict(stock.named_buffers()))

    def work(_):
        model = Remembering(*case)
        with pytest.raises(ValueError, match='the buffer memory.*cannot be averaged.*"buffers"'):
            one_step(model, sw.Leaves(model, 5))
        assert model.weight.grad is None
        assert_same_bits(dict(model.named_buffers()), dict(Remembering(*case).named_buffers()))

    on_ranks(2, work)


def test_moving_averages_and_counts_are_still_reduced():
    def count(module, value):
        module.at += 1
        module.memory[int(value)] += 1

    def train(how):
        model = nn.ModuleList([Remembering(lambda module, value: module.memory.lerp_(value, 0.5))])
        model.append(Remembering(count, torch.int64))
        leaves = sw.Leaves(model, 3)
        for leaf in leaves:
            leaves.backward(sum(one(torch.full((2,), leaf + 1.0)) for one in model))
        return [one.memory[:3].tolist() for one in model]

    assert on_ranks(2, train) == [train(0)] * 2 == [[[6.0, 6.5, 7.0], [10, 12, 13]]] * 2


def test_a_cache_that_changes_on_one_rank_is_refused_on_all():
    def renew(module, value):
        module.memory = module.memory + (value == 4)

    def work(_):
        model = Remembering(renew, persistent=False)
        one_step(model, sw.Leaves(model, 3))
        with pytest.raises(ValueError, match="the buffer memory changed during a step"):
            one_step(model, sw.Leaves(model, 4))

    on_ranks(2, work)
