"""One loop over the leaves: their backward passes, and the reduction after the last."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardwright.torch import _ddp, _hazards
from shardwright.torch._buffers import Buffers
from shardwright.torch._collectives import reduce_in_place
from shardwright.torch._gradients import BackwardPass, LocalGradient, ShardedGradients, WholeGradient
from shardwright.torch._group import digest
from shardwright.torch._memory import CPU
from shardwright.torch._outside import OutsideGradients
from shardwright.torch._rank_local import dispatch_hazards
from shardwright.torch._risks import Hazard
from shardwright.torch._rounds import Bundle, Rounds, Slot
from shardwright.torch._wrappers import Wrappers


class Step:
    """The state of one loop over the leaves."""

    def __init__(
        self,
        wrappers: Wrappers,
        rounds: Rounds,
        op: str,
        accumulate: torch.dtype | None,
        rank_local: Sequence[nn.Parameter],
    ) -> None:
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
            _ddp.prepare(ddp)
        self._buffers = Buffers(wrappers.model, self.rounds)
        self._outside = OutsideGradients(wrappers, rounds, accumulate)
        self._local = [LocalGradient(one) for one in rank_local]
        local = set(map(id, rank_local))
        self._is_open = True
        self._sources: list[ShardedGradients | WholeGradient] = [
            *(ShardedGradients(units, self.rounds, accumulate) for units in wrappers.tied_units()),
            *(
                WholeGradient(name, parameter, self.rounds, accumulate)
                for name, parameter in wrappers.whole_parameters()
                if parameter.requires_grad and id(parameter) not in local
            ),
        ]
        self._cleanup = contextlib.ExitStack()
        for ddp in wrappers.ddp:
            self._cleanup.enter_context(_ddp.idle(ddp))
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
        is_void: bool | Tensor = False
        if weight is not None:
            is_on_device = isinstance(weight, Tensor) and not weight.is_cpu
            is_void = torch.as_tensor(weight).reshape(()) == 0 if is_on_device else bool(weight == 0)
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
            self._agree(loss.dtype)
            self.rounds.sums.overlap(self._reduction)
            self._scalars = Bundle(self.rounds, [Slot(())] * len(scalars), loss.dtype, self._device, self._accumulate)
        elif self._is_weighted != (weight is not None):
            raise ValueError("give a weight for every leaf of a step, or for none")

        with self._outside.taken_from(loss, self._backward):
            self._backward.run(loss, is_void)
        with torch.no_grad():
            for source in self._sources:
                source.end_leaf()
            for local in self._local:
                local.end_leaf(self.rounds.has_leaf, self._backward)
            self._buffers.end_leaf()
            self._scalars.push([one.to(self._device, self._scalars.sum.dtype) for one in scalars])
            self.rounds.drain()
        self.awaits_backward = False

    @property
    def _reduction(self) -> str:
        return "sum" if self._is_weighted else self._op

    def _agree(self, dtype: torch.dtype) -> None:
        bundles = [bundle for source in self._sources for bundle in source.bundles] + self._buffers.bundles
        layout = digest(str([(bundle.sum.elements, bundle.sum.dtype) for bundle in bundles]))
        call = (
            f"backward of a {'weighted ' if self._is_weighted else ''}{dtype} loss with "
            f"{sum(len(source.used) for source in self._sources)} trainable parameters (layout {layout:x}) "
            f"in a step of {self.rounds.deal.count} leaves"
        )
        self.rounds.shards.agree(call)
        self.rounds.deal.group.agree(call)

    @torch.no_grad()
    def finish(self, hazards: list[Hazard]) -> Tensor:
        """Gives the gradients and returns the loss, unless any rank has found a hazard."""
        assert self._scalars is not None
        self._cleanup.close()
        self.rounds.sums.end_overlap()
        ranks = self.rounds.shards.size * self.rounds.deal.group.size
        hazards = hazards + self._buffers.hazards() + dispatch_hazards(self._outside.operations, ranks)
        here = [is_used for source in self._sources for is_used in source.used]
        has_hazards, has_outside, *anywhere = self._on_any_rank([bool(hazards), self._outside.exist, *here])
        if has_hazards:
            _hazards.refuse_together((self.rounds.shards, self.rounds.deal.group), hazards)
        totals = self._outside.totals(self._reduction) if has_outside else {}
        totals |= self.rounds.sums.totals(self._reduction)
        scalars = totals.pop(self._scalars.sum).clone()
        loss = scalars[0]
        divisor: Tensor | int = self.rounds.deal.count if self._op == "mean" else 1
        if self._is_weighted and self._op == "mean":
            loss.div_(scalars[1])
            # A step of no tokens has a loss of NaN and gradients of zero, as PyTorch's cross entropy has.
            divisor = torch.where(scalars[1] == 0, 1.0, scalars[1])
            for total in totals.values():
                wide = total.to(torch.promote_types(total.dtype, scalars.dtype))
                total.copy_(wide.div_(divisor.to(total.device)))
        self._outside.give(totals)
        for local in self._local:
            local.give(divisor)
        used = iter(anywhere)
        for source in self._sources:
            source.give([totals[bundle.sum] for bundle in source.bundles], [next(used) for _ in source.used])
        self._buffers.end_step()
        self._is_open = False
        self._sources = []
        self.rounds.pool.trim()
        return loss.clone()

    def _on_any_rank(self, here: list[bool]) -> list[bool]:
        """Hosts exchange these among themselves where they can. Otherwise each waits here for its device."""
        grid = [ranks for ranks in (self.rounds.shards, self.rounds.deal.group) if ranks.size > 1]
        device = CPU if all(ranks.reaches_hosts for ranks in grid) else self._device
        flags = torch.tensor(here, dtype=torch.int8, device=device)
        for ranks in grid:
            reduce_in_place(ranks, flags, "max")
        # A dry run on the meta device has no values to read.
        return here if flags.is_meta else [bool(flag) for flag in flags.tolist()]

    def close(self) -> None:
        """Puts the model back as it was, if the step did not finish."""
        self._cleanup.close()
        if self._is_open:
            self._is_open = False
            self._outside.discard()
            self._buffers.restore()
            self.rounds.sums.discard()
        for source in self._sources:
            source.discard()
        self._sources = []
        self.awaits_backward = False
