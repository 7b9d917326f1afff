"""The loop over a step's micro-batches."""

import copy
import itertools
import operator
from collections.abc import Iterator
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.torch import _accelerate, _hazards, _updates
from shardwright.torch._collectives import broadcast, partial_dtype
from shardwright.torch._memory import Pool
from shardwright.torch._partials import Deal
from shardwright.torch._rank_local import rank_local
from shardwright.torch._risks import refuse
from shardwright.torch._rounds import Rounds
from shardwright.torch._step import Step
from shardwright.torch._wrappers import Wrappers

_MOST_LEAVES = 1 << 24


class Leaves:
    """Gradient accumulation whose bits do not depend on the number of ranks, or on how the model is sharded.

    A step has `count` micro-batches, its leaves. Iterating yields the numbers of this rank's leaves, and each needs one
    call of `backward`. After the last, every `.grad` and `loss` is the canonical mean over all ranks' leaves.

        leaves = Leaves(model, 24)
        for leaf in leaves:
            leaves.backward(model(**batch(step, leaf)).loss)

    A parameter that a leaf did not use counts as −0 there, and one that no leaf used keeps `None`. Gradients from
    before the loop are replaced. Outside the loop, the model behaves as before. All ranks must construct it together.

    It calls `settle`. What would still make the bits follow the cluster raises `ValueError`; see `accept_risk`.

    Args:
        model: A plain module, or one under DDP, FSDP2 or HSDP. As in DDP, what is not sharded takes the first
            rank's values.
        count: The number of leaves in a step, over all ranks.
        group: The data-parallel ranks of a plain module; all by default. A wrapped model brings its own.
        op: `"sum"` leaves out the division, for losses that are already scaled.
        accumulate: `torch.float32` keeps the partial sums of 16-bit parameters in f32, and rounds once.
    """

    def __init__(
        self,
        model: nn.Module,
        count: int,
        group: dist.ProcessGroup | None = None,
        *,
        op: Literal["mean", "sum"] = "mean",
        accumulate: torch.dtype | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        count = operator.index(count)
        if not 1 <= count <= _MOST_LEAVES:
            raise ValueError(f"a step has from 1 to {_MOST_LEAVES} leaves, not {count}")
        if op not in ("mean", "sum"):
            raise ValueError(f"op must be 'mean' or 'sum', not {op!r}")
        partial_dtype(torch.float32, accumulate)
        self._op: str = op
        self._accumulate = accumulate
        self._wrappers = Wrappers(model, group)
        self._deal = Deal(count, self._wrappers.replicas)
        self._is_even = False
        self._pool = Pool()
        self._step: Step | None = None
        self._loss: Tensor | None = None
        self._meet()

    def _meet(self) -> None:
        """Compares the ranks once, and gives them the same weights where no wrapper has."""
        wrappers = self._wrappers
        described = f"Leaves(count={self.count}, op={self._op!r}, accumulate={self._accumulate})"
        grid = (wrappers.shards, wrappers.replicas)
        _hazards.settle_model(wrappers.model, wrappers.device)
        for ranks in grid:
            ranks.agree(described)
        # This also covers groups that `agree` cannot check.
        if len(calls := sorted({call for _, call in _hazards.gather(grid, described)})) > 1:
            raise RuntimeError(f"ranks disagree: some called {calls[0]}, and others {calls[1]}")
        _hazards.meet(grid, wrappers.model, wrappers.device)
        self._rank_local = rank_local(wrappers)
        _updates.watch(wrappers.model)
        if not wrappers.ddp:
            local = set(map(id, self._rank_local))
            tensors: list[Tensor] = [one for _, one in wrappers.whole_parameters() if id(one) not in local]
            # Buffers may belong with a rank's own parameters.
            tensors += [] if local else wrappers.model.buffers()
            for ranks, tensor in itertools.product(grid, tensors):
                if ranks.size > 1 and not isinstance(tensor, DTensor):
                    broadcast(tensor, ranks.global_rank(0), ranks.process_group)

    @property
    def count(self) -> int:
        """The number of leaves in a step, over all ranks."""
        return self._deal.count

    @property
    def order(self) -> list[int]:
        """What the loop yields on this rank. Reading it starts no step."""
        own = self._kept
        return [*own, *[self.count - 1] * (len(self) - len(own))]

    @property
    def _kept(self) -> range:
        shards = self._wrappers.shards
        return self._deal.own[shards.rank :: shards.size]

    def __len__(self) -> int:
        """The number of passes that this rank makes in a step, which is at least one."""
        leaves = max(self._deal.counts) if self._is_even else len(self._deal.own)
        return max(1, -(-leaves // self._wrappers.shards.size))

    @property
    def is_dropped(self) -> bool:
        """Whether the present pass only keeps the ranks in step. Leave such a pass out of your own metrics."""
        return self._step is not None and not self._step.rounds.has_leaf

    @property
    def loss(self) -> Tensor:
        """The canonical mean of the last step's losses, as a 0-d tensor."""
        if self._loss is None:
            raise RuntimeError("there is no loss until the loop over the leaves has ended")
        return self._loss

    def __iter__(self) -> Iterator[int]:
        if self._step is not None:
            self._step.close()
        self._loss = None
        _updates.end_failed_step()
        # The program may have changed a setting since the last step.
        _hazards.settle(self._wrappers.device)
        for hazard in _hazards.of_model(self._wrappers.model):
            refuse(*hazard)
        rounds = Rounds(self._deal, self._wrappers.shards, self._pool)
        step = self._step = Step(self._wrappers, rounds, self._op, self._accumulate, self._rank_local)
        try:
            for leaf in self.order:
                step.begin_pass()
                yield leaf
                if step.awaits_backward:
                    raise RuntimeError(f"leaf {leaf} ended without a call of leaves.backward(loss)")
        finally:
            step.close()
            if self._step is step:
                self._step = None

    def backward(self, loss: Tensor, weight: float | Tensor | None = None) -> None:
        """Runs the backward pass of the present leaf. Do not divide the loss by the number of leaves.

        Args:
            loss: A tensor of one element.
            weight: How much this leaf counts, such as its number of tokens. The results are then weighted means: each
                loss is multiplied by its weight, and the sums are divided by the sum of the weights. Give it for every
                leaf or for none. A leaf of weight zero adds nothing, even if its loss is NaN.
        """
        step = self._step
        if step is None or not step.awaits_backward:
            raise RuntimeError("call leaves.backward once for each leaf, inside `for leaf in leaves`")
        step.backward(loss, weight)
        # Ending here, and not when the iterator is asked again, also serves `zip(batches, leaves)`.
        if step.passes == len(self):
            # A trainer deals out its own batches.
            hazards = _hazards.of_process(self._wrappers.device) + (
                [] if self._is_even else _accelerate.loader_hazards()
            )
            try:
                self._loss = step.finish(hazards)
            finally:
                step.close()

    def _with(self, count: int, op: str) -> "Leaves":
        """The same model and ranks for a step of another size, without meeting again.

        All ranks then make as many passes, since a trainer's loss may call collectives.
        """
        other = copy.copy(self)
        other._deal = Deal(count, self._wrappers.replicas)
        other._op = op
        other._is_even = True
        return other
