"""Buffers that a forward pass changes, such as the running statistics of batch normalisation.

Left alone, they would depend on which leaves a rank happened to run. So every leaf starts from the step's values.
Afterwards a floating-point buffer moves by the mean of the leaves' changes, and a counter by their sum.
"""

import torch
from torch import Tensor, nn

from shardwright.torch._hazards import warn
from shardwright.torch._kernels import NAMES
from shardwright.torch._rounds import Bundle, Rounds, Slot
from shardwright.torch._sums import Sums

# Larger buffers are tables or quantized weights, and too costly to send in every step.
_MOST_ELEMENTS = 1 << 22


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


class Buffers:
    """A model's buffers during one step."""

    def __init__(self, model: nn.Module, rounds: Rounds) -> None:
        self._sums = {op: Sums(rounds.deal, rounds.pool) for op in ("mean", "sum")}
        self._watched: list[_Buffer] = []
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
        for bundle, buffers in self._kinds:
            changes = []
            for buffer, start in buffers:
                now = buffer.current
                if now is None or now.shape != start.shape:
                    raise RuntimeError(
                        f"the buffer {buffer.name} changed its shape within a step; "
                        "if it is a cache, register it with persistent=False"
                    )
                changes.append(now.to(bundle.sum.dtype) - _origin(start))
            bundle.push(changes)
        self.restore()

    def restore(self) -> None:
        for _, buffers in self._kinds:
            for buffer, start in buffers:
                buffer.module._buffers[buffer.key] = buffer.tensor
                buffer.tensor.detach().copy_(start)

    def end_step(self) -> None:
        totals = {one: total for op, sums in self._sums.items() for one, total in sums.totals(op).items()}
        for bundle, buffers in self._kinds:
            for (buffer, start), change in zip(buffers, bundle.split(totals[bundle.sum]), strict=True):
                buffer.tensor.copy_(start ^ change.bool() if start.dtype == torch.bool else _origin(start) + change)
        for buffer in self._watched:
            if buffer.current is not buffer.tensor or buffer.version != _version(buffer.tensor):
                warn(
                    f"the buffer {buffer.name} changed during a step, so it may depend on which leaves a rank ran. "
                    f"Leaves keeps the ranks' buffers equal if they are persistent and have at most {_MOST_ELEMENTS} "
                    "elements. Register it so, or fill it before the loop if it is a cache."
                )


def _change_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else torch.int64


def _origin(start: Tensor) -> Tensor:
    """What changes are measured from. An observer's minimum starts at infinity, from which nothing can be."""
    origin = start.to(_change_dtype(start))
    return origin.nan_to_num(0.0, 0.0, 0.0) if origin.is_floating_point() else origin


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
