import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shardwright.torch as sw
from harness import BACK_ENDS, assert_same_bits, on_ranks
from models import wrap


def draws():
    return [torch.rand(()).item(), random.random(), np.random.random()]


def test_seeds_follow_step_leaf_and_seed_alone():
    def seeded(*key):
        sw.seed_leaf(*key)
        return draws()

    assert seeded(1, 2) == seeded(1, 2)
    keys = [(1, 2), (2, 1), (1, 3), (0, 12), (1, 2, 1)]
    assert len({value for key in keys for value in seeded(*key)}) == 3 * len(keys)


def test_a_with_statement_puts_the_generators_back():
    sw.seed_leaf(0, 0)
    wanted = draws()
    sw.seed_leaf(0, 0)
    with sw.seed_leaf(5, 5):
        assert draws() != wanted
    assert draws() == wanted


def test_an_epoch_uses_each_sample_at_most_once_and_the_next_is_shuffled_anew():
    sampler = sw.LeafSampler(sw.Leaves(nn.Linear(1, 1), 3), 20, 2, stop=6)
    batches = list(sampler)
    first, second = sum(batches[:9], []), sum(batches[9:], [])
    assert (sampler.steps_per_epoch, len(sampler), len(batches)) == (3, 18, 18)
    assert len(set(first)) == len(set(second)) == 18 and first != second
    assert list(sw.LeafSampler(sw.Leaves(nn.Linear(1, 1), 3), 20, 2, start=4)) == batches[12:]


def test_it_serves_as_a_batch_sampler():
    sampler = sw.LeafSampler(sw.Leaves(nn.Linear(1, 1), 2), range(9), 2, shuffle=False)
    assert [batch.tolist() for batch in DataLoader(range(9), batch_sampler=sampler)] == [[0, 1], [2, 3], [4, 5], [6, 7]]


class Augmented:
    def __len__(self):
        return 31

    def __getitem__(self, index):
        return torch.tensor([index, sum(draws())])


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize(("how", "ranks", "workers"), [("ddp", 2, 2), ("fsdp", 3, 1)])
def test_forked_workers_give_each_leaf_the_same_batch_on_any_ranks(how, ranks, workers, backend):
    def train(how, workers):
        torch.manual_seed(0)
        model = wrap(nn.Linear(2, 1), how)
        leaves, losses = sw.Leaves(model, 5), []
        for epoch in range(2):
            batches = iter(sw.LeafSampler(leaves, Augmented(), 3, start=2 * epoch).loader(num_workers=workers))
            for _ in range(2):
                for _ in leaves:
                    leaves.backward(model(next(batches)).square().sum())
                losses.append(leaves.loss)
            assert next(batches, None) is None
        return losses

    assert_same_bits(on_ranks(ranks, lambda _: train(how, workers), backend), [train("plain", 0)] * ranks)


def test_bad_arguments_are_named():
    leaves = sw.Leaves(nn.Linear(1, 1), 3)
    with pytest.raises(ValueError, match="5 samples do not fill one step of 3 leaves of 2"):
        sw.LeafSampler(leaves, 5, 2)
    with pytest.raises(IndexError, match="no leaf 3"):
        sw.LeafSampler(leaves, 9).indices(0, 3)
    with pytest.raises(TypeError, match="only its length"):
        sw.LeafSampler(leaves, 9).loader()
