"""A trainer's own data loader, cut into steps in the same way on any number of ranks."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler
from transformers.trainer_utils import has_length, seed_worker, set_seed

from shardwright._trainer.alone import alone, from_all_ranks
from shardwright.torch._data import SeededBatches, seed_leaf, unchanged
from shardwright.torch._group import digest
from shardwright.torch._patching import replacing

# These stand for the leaf in the seeds of work that belongs to none.
_SHUFFLING = -1
_READING = -2
_RESTORES: tuple[Callable[[Any], Any], ...] = (torch.set_rng_state, random.setstate, numpy.random.set_state)


class Step(dict[str, Tensor]):
    """One step's micro-batches, by leaf: this rank's, or all of them.

    `Trainer` takes it for a single batch. It counts tokens and operations from the keys, which `count_inputs` fills.
    """

    def __init__(self, count: int, batches: dict[int, Any]) -> None:
        self.count = count
        self.batches = batches

    def count_inputs(self, names: Iterable[str], leaves: Iterable[int]) -> None:
        for name in names:
            if all(isinstance(one, Mapping) and isinstance(one.get(name), Tensor) for one in self.batches.values()):
                self[name] = torch.cat([self.batches[leaf][name].flatten() for leaf in leaves] or [torch.empty(0)])


class Steps:
    """Stands where `Trainer` has its data loader. An epoch's last step may have fewer leaves.

    `Trainer` asks for `gradient_accumulation_steps` batches a step. The first of these is the whole `Step`.

    Args:
        order: The leaves that this rank needs of a step that has so many.
        is_prepared: Whether the trainer gave the loader to accelerate, which seeds a `RandomSampler` by the epoch.
    """

    def __init__(self, trainer: Any, loader: Any, order: Callable[[int], Iterable[int]], is_prepared: bool) -> None:
        self.skipped = 0
        """How many steps of this epoch a resumed run has already made."""
        self.place = (0, 0)
        """The epoch of the last step, and how many it has had."""
        self._loader = loader
        self._order = order
        self._leaves: int = trainer.leaf_count
        self._args = trainer.args
        self._epoch = 0
        self._next_epoch = 0
        self.seed: int = self._args.seed if self._args.data_seed is None else self._args.data_seed
        self._is_plain = type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None
        self._is_indexed = self._is_plain and not isinstance(loader.dataset, IterableDataset)
        batches = getattr(loader, "batch_sampler", None)
        self._sampler = getattr(batches, "sampler", getattr(loader, "sampler", None))
        if isinstance(self._sampler, DistributedSampler):
            # Its ranks together would draw the same samples in the same order.
            self._sampler.num_replicas, self._sampler.rank = 1, 0
            self._sampler.num_samples = self._sampler.total_size = len(self._sampler.dataset)  # type: ignore[arg-type]
        self._is_prepared = is_prepared
        self._generators: tuple[Any, ...] | None = None

    @staticmethod
    def of(trainer: Any, make: Callable[[], Any], order: Callable[[int], Iterable[int]]) -> "Steps":
        """Has the trainer `make` its loader as in a single process, and without accelerate's wrapper."""
        prepared = []

        def prepare(loader: Any, *_: Any, **__: Any) -> Any:
            prepared.append(loader)
            return loader

        with (
            alone(as_first=True),
            trainer._accumulating(),
            replacing(trainer.accelerator, "prepare_data_loader", prepare),
        ):
            loader = make()
        return (_SizedSteps if has_length(loader) else Steps)(trainer, loader, order, bool(prepared))

    def __getattr__(self, name: str) -> Any:
        """Callbacks and `Trainer` look at the loader's data set and its batch size."""
        if name.startswith("_") or name == "batch_sampler":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def set_epoch(self, epoch: int) -> None:
        # A sampler may go on from one epoch to the next with a generator of its own.
        while self._next_epoch < epoch:
            self._begin(self._next_epoch)
            if self._is_indexed:
                self._draw()
        self._begin(epoch)

    def _begin(self, epoch: int) -> None:
        self._epoch, self._next_epoch = epoch, epoch + 1
        parts = [getattr(self._loader, name, None) for name in ("batch_sampler", "dataset")]
        for part in [self._loader, self._sampler, *parts]:
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def locate(self, steps: int) -> tuple[int, int]:
        """The epoch that follows so many steps of a stream, and how many of them it has. It reads the stream."""
        for epoch in itertools.count():
            self.set_epoch(epoch)
            found = sum(1 for _ in itertools.islice(self._read(), steps))
            if found == steps or not found:
                break
            steps -= found
        return epoch, steps

    def __iter__(self) -> Iterator[Step]:
        skipped, self.skipped = self.skipped, 0
        steps = self._by_index(skipped) if self._is_indexed else self._from_stream(skipped)
        for number, step in enumerate(steps, skipped + 1):
            self.place = (self._epoch, number)
            yield step

    def _draw(self) -> list[list[Any]]:
        """The indices of each of the epoch's micro-batches."""
        if self._is_prepared and type(self._sampler) is RandomSampler:
            self._sampler.generator = torch.Generator().manual_seed(self.seed + self._epoch)
        with self._own_generators(), alone(as_first=True):
            batches = iter(self._loader.batch_sampler)
            # A loader draws a seed for its workers at this point.
            torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
            return [list(indices) for indices in batches]

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """The global generators as the stock `Trainer` has them, if nothing but the sampler draws from them."""
        with seed_leaf(self._epoch, _SHUFFLING):
            if self._generators is None:
                set_seed(self._args.seed)
            else:
                for restore, state in zip(_RESTORES, self._generators, strict=True):
                    restore(state)
            yield
            self._generators = (torch.get_rng_state(), random.getstate(), numpy.random.get_state())

    def _by_index(self, skipped: int) -> Iterator[Step]:
        batches = self._draw()
        _require_agreement(batches, "draw other samples")
        steps = list(enumerate(self._cut(iter(batches))))[skipped:]
        keys = ((self._number(at), leaf, step[leaf]) for at, step in steps for leaf in self._order(len(step)))
        reader = SeededBatches(self._loader.dataset, self._loader.collate_fn, self.seed)
        options = {"batch_size": None, "pin_memory": self._loader.pin_memory, "collate_fn": unchanged}
        loaded = iter(self._like_loader(reader, sampler=list(keys), **options))
        for _, step in steps:
            yield Step(len(step), {leaf: next(loaded) for leaf in self._order(len(step))})

    def _read(self) -> Iterator[list[Any]]:
        """Each step's micro-batches. Where the loader allows, they are lists of samples that are not yet collated."""
        loader = self._loader
        if self._is_plain:
            options = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            loader = self._like_loader(loader.dataset, collate_fn=unchanged, **options)
        elif type(self._sampler) is RandomSampler:
            self._sampler.generator = torch.Generator().manual_seed(self.seed + self._epoch)
        with seed_leaf(self._epoch, _SHUFFLING, self.seed), alone(as_first=True):
            steps = self._cut(iter(loader))
        for number in itertools.count():
            with seed_leaf(self._number(number), _READING, self.seed), alone(as_first=True):
                step = next(steps, None)
            if step is None:
                return
            yield step

    def _from_stream(self, skipped: int) -> Iterator[Step]:
        """Every rank reads the whole stream, as under the stock `Trainer`, and collates only its own leaves."""
        for number, step in itertools.islice(enumerate(self._read()), skipped, None):
            if number == skipped:
                _require_agreement(step, "read other samples")
            batches = {leaf: step[leaf] for leaf in self._order(len(step))}
            if self._is_plain:
                for leaf, samples in batches.items():
                    reader = SeededBatches(samples, self._loader.collate_fn, self.seed)
                    batches[leaf] = reader[self._number(number), leaf, range(len(samples))]
            yield Step(len(step), batches)

    def _cut(self, batches: Iterator[Any]) -> Iterator[list[Any]]:
        return iter(lambda: list(itertools.islice(batches, self._leaves)), [])

    def _number(self, step_in_epoch: int) -> int:
        """A number for seeding that no step of another epoch has."""
        return self._epoch << 64 | step_in_epoch

    def _like_loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        for name in ("num_workers", "prefetch_factor", "multiprocessing_context", "timeout"):
            options[name] = getattr(self._loader, name)
        # The stock one seeds a worker by its rank.
        if getattr(self._loader.worker_init_fn, "func", None) is not seed_worker:
            options["worker_init_fn"] = self._loader.worker_init_fn
        return DataLoader(dataset, **options)


class _SizedSteps(Steps):
    def __len__(self) -> int:
        return int(-(-len(self._loader) // self._leaves) * self._args.gradient_accumulation_steps)


def _content(value: Any) -> Any:
    """What is sure to be alike in two processes if their values are."""
    if isinstance(value, Mapping):
        return sorted((str(key), _content(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    if isinstance(value, Tensor) or hasattr(value, "__array__") and hasattr(value, "flatten"):
        return value.flatten()[:1024].tolist()
    return value if isinstance(value, int | float | str) else None


def _require_agreement(batches: Any, fault: str) -> None:
    if len(set(from_all_ranks(digest(str(_content(batches)))))) > 1:
        raise ValueError(
            f"the ranks {fault}, so a step would follow their number. Give every rank the whole data set in one "
            "order; each takes its own leaves from it"
        )
