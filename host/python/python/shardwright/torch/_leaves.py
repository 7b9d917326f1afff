"""The loop over a step's micro-batches."""

import contextlib
import copy
import itertools
import operator
from collections.abc import Iterator
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.torch import _hazards
from shardwright.torch._buffers import Buffers
from shardwright.torch._collectives import broadcast, partial_dtype, reduce_in_place
from shardwright.torch._gradients import BackwardPass, ShardedGradients, WholeGradient
from shardwright.torch._group import digest
from shardwright.torch._memory import Pool
from shardwright.torch._rounds import Bundle, Rounds, Slot
from shardwright.torch._sums import Deal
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
        self._step: _Step | None = None
        self._loss: Tensor | None = None
        self._meet()

    def _meet(self) -> None:
        """Compares the ranks once, and gives them the same weights where no wrapper has."""
        wrappers = self._wrappers
        described = f"Leaves(count={self.count}, op={self._op!r}, accumulate={self._accumulate})"
        grid = (wrappers.shards, wrappers.replicas)
        for ranks in grid:
            ranks.agree(described)
        # This also covers groups that `agree` cannot check.
        met = _hazards.gather(grid, (described, _hazards.settings(wrappers.device)))
        if len(calls := sorted({call for _, (call, _) in met})) > 1:
            raise RuntimeError(f"ranks disagree: some called {calls[0]}, and others {calls[1]}")
        _hazards.check_ranks([(rank, settings) for rank, (_, settings) in met])
        _hazards.check_process(wrappers.model, wrappers.device)
        if wrappers.units:
            _hazards.watch_optimizers(wrappers.model)
        if not wrappers.ddp:
            tensors = [one for _, one in wrappers.whole_parameters()] + list(wrappers.model.buffers())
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
        rounds = Rounds(self._deal, self._wrappers.shards, self._pool)
        step = self._step = _Step(self._wrappers, rounds, self._op, self._accumulate)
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
                leaf or for none.
        """
        step = self._step
        if step is None or not step.awaits_backward:
            raise RuntimeError("call leaves.backward once for each leaf, inside `for leaf in leaves`")
        step.backward(loss, weight)
        # Ending here, and not when the iterator is asked again, also serves `zip(batches, leaves)`.
        if step.passes == len(self):
            self._loss = step.finish()

    def _with(self, count: int, op: str) -> "Leaves":
        """The same model and ranks for a step of another size, without meeting again.

        All ranks then make as many passes, since a trainer's loss may call collectives.
        """
        other = copy.copy(self)
        other._deal = Deal(count, self._wrappers.replicas)
        other._op = op
        other._is_even = True
        return other


class _Step:
    """The state of one loop over the leaves."""

    def __init__(self, wrappers: Wrappers, rounds: Rounds, op: str, accumulate: torch.dtype | None) -> None:
        self.rounds = rounds
        self.passes = 0
        self.awaits_backward = False
        self._op = op
        self._accumulate = accumulate
        self._device = wrappers.device
        self._backward = BackwardPass()
        self._scalars: Bundle | None = None
        self._is_weighted = False
        for ddp in wrappers.ddp:
            # DDP would broadcast its buffers in the first forward pass, after we have noted their values.
            if ddp.will_sync_module_buffers():
                ddp._sync_buffers()
            ddp.require_forward_param_sync = False
        self._buffers = Buffers(wrappers.model, self.rounds)
        self._sources: list[ShardedGradients | WholeGradient] = [
            *(ShardedGradients(units, self.rounds, accumulate) for units in wrappers.tied_units()),
            *(
                WholeGradient(name, parameter, self.rounds, accumulate)
                for name, parameter in wrappers.whole_parameters()
                if parameter.requires_grad
            ),
        ]
        self._cleanup = contextlib.ExitStack()
        for ddp in wrappers.ddp:
            self._cleanup.enter_context(ddp.no_sync())
        for source in self._sources:
            source.attach(self._cleanup, self._backward)

    def begin_pass(self) -> None:
        shards = self.rounds.shards.size
        self.rounds.senders = max(0, min(shards, len(self.rounds.deal.own) - self.passes * shards))
        self.passes += 1
        self.awaits_backward = True

    def backward(self, loss: Tensor, weight: float | Tensor | None) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"the loss must be a floating-point tensor of one element, not {found}")
        if not torch.is_grad_enabled():
            raise RuntimeError("gradients are switched off, so this leaf has none")
        if not loss.requires_grad:
            raise RuntimeError("the loss does not depend on any trainable parameter")
        loss = loss.reshape(())
        scalars = [loss]
        if weight is not None:
            # A 16-bit type cannot count tokens.
            dtype = torch.promote_types(loss.dtype, torch.float32)
            weight = (
                weight.detach().to(loss.device, dtype)
                if isinstance(weight, Tensor)
                else loss.new_full((), weight, dtype=dtype)
            )
            loss = loss.to(dtype) * weight.reshape(())
            # The mean over no tokens is NaN.
            scalars = [torch.where(weight.reshape(()) == 0, 0.0, loss), weight.reshape(())]
        if self._scalars is None:
            self._is_weighted = weight is not None
            self._scalars = Bundle(self.rounds, [Slot(())] * len(scalars), loss.dtype, self._device, self._accumulate)
            self._agree(self._scalars)
        elif self._is_weighted != (weight is not None):
            raise ValueError("give a weight for every leaf of a step, or for none")

        self._backward.run(loss)
        with torch.no_grad():
            for source in self._sources:
                source.end_leaf()
            self._buffers.end_leaf()
            self._scalars.push([one.to(self._device, self._scalars.sum.dtype) for one in scalars])
            self.rounds.drain()
        self.awaits_backward = False

    def _agree(self, scalars: Bundle) -> None:
        bundles = [bundle for source in self._sources for bundle in source.bundles] + self._buffers.bundles
        layout = digest(str([(bundle.sum.elements, bundle.sum.dtype) for bundle in bundles]))
        call = (
            f"backward of a {'weighted ' if self._is_weighted else ''}{scalars.sum.dtype} loss with "
            f"{sum(len(source.used) for source in self._sources)} trainable parameters (layout {layout:x})"
        )
        self.rounds.shards.agree(call)
        self.rounds.deal.group.agree(call)

    @torch.no_grad()
    def finish(self) -> Tensor:
        assert self._scalars is not None
        self._cleanup.close()
        totals = self.rounds.sums.totals("sum" if self._is_weighted else self._op)
        scalars = totals.pop(self._scalars.sum).clone()
        loss = scalars[0]
        if self._is_weighted and self._op == "mean":
            total_weight = scalars[1]
            for total in (loss, *totals.values()):
                wide = total.to(torch.promote_types(total.dtype, scalars.dtype))
                total.copy_(wide.div_(total_weight.to(total.device)))
        used = iter(self._used_anywhere())
        for source in self._sources:
            source.give([totals[bundle.sum] for bundle in source.bundles], [next(used) for _ in source.used])
        self._buffers.end_step()
        self._sources = []
        self.rounds.pool.trim()
        return loss.clone()

    def _used_anywhere(self) -> list[bool]:
        """Only a rank that left a parameter unused has to wait for its device to learn the answer."""
        here = [is_used for source in self._sources for is_used in source.used]
        if all(here):
            flags = torch.ones(len(here), dtype=torch.int8, device=self._device)
        else:
            flags = torch.tensor(here, dtype=torch.int8, device=self._device)
        reduce_in_place(self.rounds.shards, flags, "max")
        reduce_in_place(self.rounds.deal.group, flags, "max")
        return here if all(here) else [bool(flag) for flag in flags.tolist()]

    def close(self) -> None:
        """Puts the model back as it was, if the step did not finish."""
        self._cleanup.close()
        if self._sources:
            self._buffers.restore()
            self.rounds.sums.discard()
        for source in self._sources:
            source.discard()
        self._sources = []
        self.awaits_backward = False
