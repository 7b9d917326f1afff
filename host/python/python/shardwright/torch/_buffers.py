"""Buffers that a forward pass changes, such as the running statistics of batch normalisation.

Left alone, they would depend on which leaves a rank happened to run. So every leaf starts from the step's values.
Afterwards a floating-point buffer moves by the mean of the leaves' changes, and a counter by their sum.

That is wrong for a buffer whose next change builds on the last, such as a queue. A single process lets its leaves
change such a buffer in turn. Several ranks cannot, and refuse it.
"""

from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from shardwright.torch._kernels import NAMES
from shardwright.torch._risks import Hazard, accepted
from shardwright.torch._rounds import Bundle, Rounds, Slot
from shardwright.torch._sums import Sums

# Larger buffers are tables or quantized weights, and too costly to send in every step.
_MOST_ELEMENTS = 1 << 22
# So many different values could seem to have moved by chance, by whether they are floating-point numbers.
_FEWEST_SHIFTED = {True: 2, False: 8}


class _Buffer:
    def __init__(self, name: str, module: nn.Module, key: str, tensor: Tensor) -> None:
        self.name = name
        self.module = module
        self.key = key
        self.tensor = tensor
        self.version = _version(tensor)

    @property
    def current(self) -> Tensor | None:
        return self.module._buffers.get(self.key)

    @property
    def is_cumulative(self) -> bool:
        """Whether it is the plain mean over all batches so far, as with `BatchNorm(momentum=None)`."""
        is_statistic = isinstance(self.module, _BatchNorm) and self.key in ("running_mean", "running_var")
        return is_statistic and self.module.momentum is None and self.module.num_batches_tracked is not None

    @property
    def batches(self) -> Tensor:
        return self.module.get_buffer("num_batches_tracked")


class Buffers:
    """A model's buffers during one step."""

    def __init__(self, model: nn.Module, rounds: Rounds) -> None:
        self._sums = {op: Sums(rounds.deal, rounds.pool) for op in ("mean", "sum")}
        self._rounds = rounds
        self._watched: list[_Buffer] = []
        self._changed: set[nn.Module] = set()
        self._in_turn: set[nn.Module] = set()
        self._hazards: dict[Hazard, None] = {}
        kinds: dict[tuple[torch.dtype, torch.device], list[_Buffer]] = {}
        for name, tensor in model.named_buffers():
            path, _, key = name.rpartition(".")
            buffer = _Buffer(name, model.get_submodule(path), key, tensor)
            is_state = key not in buffer.module._non_persistent_buffers_set and type(tensor) is Tensor
            is_number = tensor.layout == torch.strided and (tensor.dtype in NAMES or tensor.dtype == torch.bool)
            if is_state and is_number and tensor.numel() <= _MOST_ELEMENTS:
                kinds.setdefault((_change_dtype(tensor), tensor.device), []).append(buffer)
            else:
                self._watched.append(buffer)
        self._kinds = []
        for (dtype, device), same in kinds.items():
            slots = [Slot(tuple(one.tensor.shape)) for one in same]
            bundle = Bundle(rounds, slots, dtype, device, sums=self._sums["mean" if dtype.is_floating_point else "sum"])
            self._kinds.append((bundle, [(one, one.tensor.detach().clone()) for one in same]))

    @property
    def bundles(self) -> list[Bundle]:
        return [bundle for bundle, _ in self._kinds]

    def end_leaf(self) -> None:
        states = [[(buffer, start, _now(buffer, start)) for buffer, start in buffers] for _, buffers in self._kinds]
        self._find_sequences([state for same in states for state in same])
        for bundle, same in zip(self.bundles, states, strict=True):
            changes = []
            for buffer, start, now in same:
                change = now.to(bundle.sum.dtype) - _origin(start)
                # Times the count, it is how far the leaf's batches are from the start, and that adds up.
                changes.append(change * buffer.batches if buffer.is_cumulative else change)
            bundle.push(changes)
        self.restore(keep=self._in_turn)

    def _find_sequences(self, states: list[tuple[_Buffer, Tensor, Tensor]]) -> None:
        states = [one for one in states if not isinstance(one[0].module, _NormBase) and one[1].numel()]
        if not states:
            return
        # One transfer tells the host of all.
        flags = [_differs(start, now).any().to(states[0][1].device) for _, start, now in states]
        by_module: dict[nn.Module, list[tuple[_Buffer, Tensor, Tensor]]] = {}
        for state, is_changed in zip(states, torch.stack(flags).tolist(), strict=True):
            if is_changed and state[0].module not in self._in_turn:
                by_module.setdefault(state[0].module, []).append(state)
        is_alone = self._rounds.shards.size == self._rounds.deal.group.size == 1
        for module, changed in by_module.items():
            cause = _why_in_turn(changed)
            if cause and is_alone and module not in self._changed and "buffers" not in accepted:
                self._in_turn.add(module)
            elif cause:
                advice = "update it after the loop over the leaves, from values that all ranks have"
                self._hazards[Hazard("buffers", f"{cause}, so the leaves' changes cannot be averaged; {advice}")] = None
            self._changed.add(module)

    def restore(self, keep: Container[nn.Module] = ()) -> None:
        for _, buffers in self._kinds:
            for buffer, start in buffers:
                if buffer.module not in keep:
                    buffer.module._buffers[buffer.key] = buffer.tensor
                    buffer.tensor.detach().copy_(start)

    def hazards(self) -> list[Hazard]:
        found = list(self._hazards)
        for buffer in self._watched:
            if buffer.version != _version(buffer.tensor) or not _is_same(buffer.current, buffer.tensor):
                message = (
                    f"the buffer {buffer.name} changed during a step, so it may depend on which leaves a rank ran. "
                    f"Leaves keeps the ranks' buffers equal if they are persistent and have at most {_MOST_ELEMENTS} "
                    "elements. Register it so, or fill it before the loop if it is a cache"
                )
                found.append(Hazard("buffers", message))
        return found

    def end_step(self) -> None:
        totals = {one: total for op, sums in self._sums.items() for one, total in sums.totals(op).items()}
        changes = [
            (buffer, start, change)
            for bundle, buffers in self._kinds
            for (buffer, start), change in zip(buffers, bundle.split(totals[bundle.sum]), strict=True)
            if buffer.module not in self._in_turn
        ]
        # A cumulative mean needs its new count.
        for buffer, start, change in sorted(changes, key=lambda one: one[0].is_cumulative):
            if buffer.is_cumulative:
                change = change * self._rounds.deal.count / buffer.batches.clamp(min=1)
            buffer.tensor.copy_(start ^ change.bool() if start.dtype == torch.bool else _origin(start) + change)


def _now(buffer: _Buffer, start: Tensor) -> Tensor:
    now = buffer.current
    if now is None or now.shape != start.shape:
        raise RuntimeError(
            f"the buffer {buffer.name} changed its shape within a step; "
            "if it is a cache, fill it before the loop and register it with persistent=False"
        )
    return now


def _differs(start: Tensor, now: Tensor) -> Tensor:
    return (now != start) & ~(now.isnan() & start.isnan())


def _is_same(now: Tensor | None, start: Tensor) -> bool:
    """Some rotary embeddings register the same table again in each forward pass."""
    return now is start or (now is not None and now.device == start.device and torch.equal(now, start))


def _why_in_turn(changed: list[tuple[_Buffer, Tensor, Tensor]]) -> str | None:
    """What shows, in the buffers of one module that a leaf changed, that the next leaf would build on them."""
    numbers = [state for state in changed if state[1].dtype != torch.bool]
    counters = [state for state in numbers if state[1].numel() == 1 and not state[1].is_floating_point()]
    for buffer, start, now in numbers:
        # A moving average has a momentum, and does not go by its count. Integers may be counts too, which add up.
        may_be_mean = start.is_floating_point() and getattr(buffer.module, "momentum", None) is None
        for counter, before, after in counters:
            if may_be_mean or _is_written_between(_differs(start, now), int(before), int(after)):
                return f"the buffer {buffer.name} changes with the counter {counter.name}, as a queue or a mean does"
        if _is_shifted(start, now):
            return f"the buffer {buffer.name} moves its elements along, as a queue does"
        # A moving average that has settled also changes in few places, but only by a little.
        if start.is_floating_point() and 2 * _differs(start, now).sum() <= start.numel():
            if ((now - start).abs() > start.abs() / 16).any():
                return f"a leaf writes only a part of the buffer {buffer.name}, as of a queue or a memory bank"
    return None


def _is_written_between(is_changed: Tensor, before: int, after: int) -> bool:
    """Whether all changes lie in the part of some dimension that a pointer has passed over."""
    for dim, size in enumerate(is_changed.shape):
        places = is_changed.movedim(dim, 0).reshape(size, -1).any(1).nonzero()
        if ((places - before) % size < (after - before) % size).all():
            return True
    return False


def _is_shifted(start: Tensor, now: Tensor) -> bool:
    """Whether at least half of the values, which are not all alike, have moved along one dimension."""
    for dim in range(start.dim()):
        for old, new in ((start, now), (now, start)):
            old, new = (one.movedim(dim, 0).reshape(start.size(dim), -1) for one in (old, new))
            shifts = (old[1 : len(old) // 2 + 1] == new[0]).all(1).nonzero()[:1] + 1
            for shift in shifts.flatten().tolist():
                kept = old[shift:]
                if torch.equal(kept, new[:-shift]) and len(kept.unique()) > _FEWEST_SHIFTED[start.is_floating_point()]:
                    return True
    return False


def _change_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else torch.int64


def _origin(start: Tensor) -> Tensor:
    """What changes are measured from. An observer's minimum starts at infinity, from which nothing can be."""
    origin = start.to(_change_dtype(start))
    return origin.nan_to_num(0.0, 0.0, 0.0) if origin.is_floating_point() else origin


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
