"""The training data of `shardwright.transformers.Trainer`, cut into steps in the same way on any number of ranks."""

import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from shardwright.torch._data import Key, SeededBatches, seed_leaf, unchanged

# These stand for the leaf in the seeds of work that belongs to none.
_SHUFFLING = -1
_READING = -2


class StepBatches(dict[str, Tensor]):
    """This rank's micro-batches of one step.

    `Trainer` takes it for a single batch. It counts tokens and operations from the keys, which hold the inputs of the
    leaves that are not dropped.
    """

    def __init__(self, count: int, batches: list[Any], kept: int, names: list[str]) -> None:
        self.count = count
        self.batches = batches
        self.kept = kept
        for name in names:
            if all(isinstance(batch, Mapping) and isinstance(batch.get(name), Tensor) for batch in batches):
                self[name] = torch.cat([batch[name].flatten() for batch in batches[:kept]] or [torch.empty(0)])


class Steps:
    """Stands where `Trainer` has its data loader, and yields one item a step. An epoch's last step may be smaller."""

    def __init__(self, trainer: Any) -> None:
        self.skipped = 0
        """How many steps of this epoch a resumed run has already made."""
        self._trainer = trainer
        self._epoch = 0
        self._seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
        self.dataset = trainer.train_dataset
        self._collate = trainer.data_collator
        if hasattr(self.dataset, "column_names") and isinstance(self.dataset, Sized):
            self.dataset = trainer._remove_unused_columns(self.dataset, description="Training")
        else:
            self._collate = trainer._get_collator_with_removed_columns(self._collate, description="Training")
        self.batch_size: int = trainer._train_batch_size

    @staticmethod
    def of(trainer: Any) -> "Steps":
        if trainer.train_dataset is None:
            raise ValueError("training needs a train_dataset")
        return _SizedSteps(trainer) if isinstance(trainer.train_dataset, Sized) else Steps(trainer)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[StepBatches]:
        return self._from_stream() if isinstance(self.dataset, IterableDataset) else self._by_index()

    def _by_index(self) -> Iterator[StepBatches]:
        sampler = self._trainer._get_train_sampler(self.dataset)
        if isinstance(sampler, RandomSampler):
            # This is the order that the stock Trainer has.
            sampler.generator = torch.Generator().manual_seed(self._seed + self._epoch)
        with seed_leaf(self._epoch, _SHUFFLING, self._seed):
            steps = list(self._cut(iter(sampler)))
        keys = [self._keys(number, step) for number, step in enumerate(steps)][self.skipped :]
        batches = SeededBatches(self.dataset, self._collate, self._seed)
        options = {"batch_size": None, "pin_memory": self._trainer.args.dataloader_pin_memory}
        loaded = iter(self._loader(batches, sampler=[key for step in keys for key in step], **options))
        for step, own in zip(steps[self.skipped :], keys, strict=True):
            yield self._step(len(step), [next(loaded) for _ in own])

    def _from_stream(self) -> Iterator[StepBatches]:
        """Every rank reads the whole stream, as under the stock Trainer, and collates only its own leaves."""
        with seed_leaf(self._epoch, _SHUFFLING, self._seed):
            steps = self._cut(iter(self._loader(self.dataset, batch_size=None)))
        for number in itertools.count():
            with seed_leaf(self._number(number), _READING, self._seed):
                step = next(steps, None)
            if step is None:
                return
            if number >= self.skipped:
                own = [
                    SeededBatches(samples, self._collate, self._seed)[key_step, leaf, range(len(samples))]
                    for key_step, leaf, samples in self._keys(number, step)
                ]
                yield self._step(len(step), own)

    def _cut(self, samples: Iterator[Any]) -> Iterator[list[list[Any]]]:
        """Each step's leaves, and each leaf's samples."""
        leaves: Iterator[list[Any]] = iter(lambda: list(itertools.islice(samples, self.batch_size)), [])
        if self._trainer.args.dataloader_drop_last:
            leaves = (leaf for leaf in leaves if len(leaf) == self.batch_size)
        return iter(lambda: list(itertools.islice(leaves, self._trainer.leaf_count)), [])

    def _number(self, step_in_epoch: int) -> int:
        """A number for seeding that no step of another epoch has."""
        return self._epoch << 64 | step_in_epoch

    def _keys(self, number: int, step: list[list[Any]]) -> list[Key]:
        return [(self._number(number), leaf, step[leaf]) for leaf in self._trainer._leaves_of(len(step)).order]

    def _step(self, count: int, batches: list[Any]) -> StepBatches:
        names = [getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask"]
        return StepBatches(count, batches, len(self._trainer._leaves_of(count)._kept), names)

    def _loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        args = self._trainer.args
        return DataLoader(
            dataset,
            collate_fn=unchanged,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            **options,
        )


class _SizedSteps(Steps):
    def __len__(self) -> int:
        full, rest = divmod(len(self.dataset), self.batch_size)
        leaves = full + (rest > 0 and not self._trainer.args.dataloader_drop_last)
        return int(-(-leaves // self._trainer.leaf_count))
