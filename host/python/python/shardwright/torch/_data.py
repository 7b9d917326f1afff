"""Randomness and data that follow the step and the leaf, and never the rank."""

import functools
import operator
import random
import sys
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler, default_collate

from shardwright.torch import _accelerate, _hazards
from shardwright.torch._group import digest
from shardwright.torch._leaves import Leaves


class seed_leaf:
    """Seeds PyTorch on the CPU and the model's accelerators, Python and NumPy from `step`, `leaf` and `seed` alone.

    Call it at the top of the loop over leaves, so that dropout does not depend on the rank. Used in a `with` statement,
    it also puts the generators back afterwards, so that what runs between steps does not depend on it either.
    """

    def __init__(self, step: int, leaf: int, seed: int = 0) -> None:
        value = digest(f"leaf {operator.index(seed)} {operator.index(step)} {operator.index(leaf)}")
        self._restores: list[tuple[Callable[[Any], Any], Any]] = [
            (torch.set_rng_state, torch.get_rng_state()),
            (random.setstate, random.getstate()),
        ]
        torch.default_generator.manual_seed(value)
        random.seed(value)
        if (numpy := sys.modules.get("numpy")) is not None:
            self._restores.append((numpy.random.set_state, numpy.random.get_state()))
            numpy.random.seed(divmod(value, 1 << 32))
        if (accelerator := _accelerator()) is not None:
            self._restores.append((accelerator.set_rng_state, accelerator.get_rng_state()))
            accelerator.manual_seed(value)
            for device in _hazards.devices:
                if device.index != accelerator.current_device():
                    restore = functools.partial(accelerator.set_rng_state, device=device)
                    self._restores.append((restore, accelerator.get_rng_state(device)))
                    with accelerator.device(device):
                        accelerator.manual_seed(value)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for restore, state in self._restores:
            restore(state)


def _accelerator() -> Any:
    """The module of the accelerator, if this process has started it. A forked data-loader worker must not."""
    module = torch.get_device_module(torch._C._get_accelerator())
    is_started = getattr(module, "is_initialized", lambda: True)
    return module if module is not torch.cpu and module.is_available() and is_started() else None


Key = tuple[int, int, Sequence[int]]
"""A step, a leaf, and the indices of its samples."""


class LeafSampler(Sampler[list[int]], _accelerate.Dealt):
    """Deals a data set to steps and leaves, in the same way on any number of ranks.

    It is a batch sampler, with one batch for each pass of the loop over `leaves`, step after step:

        batches = iter(LeafSampler(leaves, dataset, 8, start=first_step, stop=steps).loader(num_workers=2))
        for step in range(first_step, steps):
            for leaf in leaves:
                leaves.backward(model(**next(batches)).loss)

    Each epoch has its own shuffle, and leaves out the samples that do not fill a step. There is no state to save.

    Args:
        dataset: A data set with a length, or only that length.
        batch_size: The number of samples in one leaf.
        start: The first step, counted from the start of training and across epochs.
        stop: The step before which it ends; by default the end of the epoch that `start` is in.
    """

    def __init__(
        self,
        leaves: Leaves,
        dataset: Sized | int,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self._samples = len(dataset) if isinstance(dataset, Sized) else operator.index(dataset)
        if operator.index(batch_size) < 1 or operator.index(start) < 0:
            raise ValueError(f"batch_size must be at least 1 and start at least 0, not {batch_size} and {start}")
        if self._samples < leaves.count * batch_size:
            raise ValueError(f"{self._samples} samples do not fill one step of {leaves.count} leaves of {batch_size}")
        self.steps_per_epoch = self._samples // (leaves.count * batch_size)
        self._leaves = leaves
        self._dataset = dataset
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._seed = seed
        self._steps = range(start, (start // self.steps_per_epoch + 1) * self.steps_per_epoch if stop is None else stop)
        self._order_by_epoch: dict[int, torch.Tensor] = {}
        _accelerate.keep_dealt_loaders()

    def indices(self, step: int, leaf: int) -> list[int]:
        """The samples of any leaf of any step."""
        if step < 0 or not 0 <= leaf < self._leaves.count:
            raise IndexError(f"there is no leaf {leaf} of step {step}; a step has {self._leaves.count} leaves")
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = (step_in_epoch * self._leaves.count + leaf) * self._batch_size
        if not self._shuffle:
            return list(range(first, first + self._batch_size))
        if epoch not in self._order_by_epoch:
            generator = torch.Generator().manual_seed(digest(f"epoch {self._seed} {epoch}"))
            self._order_by_epoch = {epoch: torch.randperm(self._samples, generator=generator, device="cpu")}
        return self._order_by_epoch[epoch][first : first + self._batch_size].tolist()

    def _keys(self) -> Iterator[Key]:
        return ((step, leaf, self.indices(step, leaf)) for step in self._steps for leaf in self._leaves.order)

    def __iter__(self) -> Iterator[list[int]]:
        return (list(indices) for _, _, indices in self._keys())

    def __len__(self) -> int:
        return len(self._steps) * len(self._leaves)

    def loader(self, collate_fn: Callable[[list[Any]], Any] = default_collate, **options: Any) -> DataLoader[Any]:
        """A `DataLoader` of these batches, in which random augmentation also follows the step and the leaf.

        Args:
            options: Passed on to `DataLoader`, such as `num_workers` and `pin_memory`.
        """
        if not isinstance(self._dataset, Sized):
            raise TypeError("a loader needs the data set itself, and the sampler was given only its length")
        batches = SeededBatches(self._dataset, collate_fn, self._seed)
        return DataLoader(batches, batch_size=None, sampler=_Keys(self), collate_fn=unchanged, **options)


class _Keys(_accelerate.Dealt):
    def __init__(self, sampler: LeafSampler) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Key]:
        return self._sampler._keys()

    def __len__(self) -> int:
        return len(self._sampler)


class SeededBatches(Dataset[Any]):
    """Reads and collates a leaf's samples under that leaf's seed, in whichever worker gets it."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self._dataset = dataset
        self._collate = collate
        # Another seed than the model's, or augmentation and dropout would draw the same numbers.
        self._seed = digest(f"data {seed}")

    def __getitem__(self, key: Key) -> Any:
        step, leaf, indices = key
        with seed_leaf(step, leaf, self._seed):
            read_many = getattr(self._dataset, "__getitems__", None)
            return self._collate(read_many(indices) if read_many else [self._dataset[index] for index in indices])


def unchanged(batch: Any) -> Any:
    return batch
