"""Fingerprints of tensors that no sharding changes.

An element's bits are multiplied by an odd pseudo-random number for each of its coordinates, and the products are added
modulo 2⁶⁴. That sum has no order, so each rank takes its own pieces where they lie, and only the sums travel.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright._drift import FORMAT
from shardwright.torch._collectives import readable
from shardwright.torch._hazards import settings
from shardwright.torch._kernels import SIGNED, as_bytes
from shardwright.torch._memory import CPU
from shardwright.torch._pieces import CutModel, Piece, Whole, device_of, reduce_pieces, wholes
from shardwright.torch._wrappers import fsdp_units

_CPU_CHUNK = 1 << 16
_DEVICE_CHUNK = 1 << 24

_autocasts: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


def fingerprint(source: nn.Module | Mapping[str, Tensor], *, gradients: bool = False) -> dict[str, str]:
    """Sixteen hexadecimal digits for each parameter, which depend on its type, shape and bits alone.

    The names are those of the unwrapped model. All ranks that share the model must call it together.

    Args:
        source: A model, plain, wrapped or parallelized; or named tensors, such as a state dict.
        gradients: Takes each `.grad` in its place, and leaves out parameters that have none.
    """
    return _fingerprints(wholes(source, "gradient" if gradients else "weight"))


class FingerprintLog:
    """Appends the fingerprints of each step to a file, for `shardwright.find_drift` to compare with another run's.

    All ranks record together, and one writes. A restarted run goes on in the same file.

    Args:
        path: A file of one JSON object a line.
        writer: The rank that writes.
    """

    def __init__(self, path: str | os.PathLike[str], model: nn.Module, *, writer: int = 0) -> None:
        self._model = model
        # Autocast has ended by the time of a record, and may begin inside the model's own forward.
        layers = [] if isinstance(model, CutModel) else [module for module in model.modules() if module._parameters]
        self._probes = layers[:1] + layers[-1:]
        for module in self._probes:
            if _note_autocast not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_note_autocast)
        self._path = Path(path) if not dist.is_initialized() or dist.get_rank() == writer else None
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            _end_last_line(self._path)

    def record(self, step: int, loss: Tensor | float | None = None, *, weights: bool = True) -> None:
        """Logs the weights, buffers, gradients and `loss`. Call it after the loop over leaves and before the optimizer.

        Args:
            weights: `False` halves the cost. A difference in the weights then shows in the next loss or gradient.
        """
        record: dict[str, Any] = {"format": FORMAT, "step": int(step)}
        gradients = wholes(self._model, "gradient")
        record["settings"] = settings(device_of(gradients) if gradients else CPU) | self._precision()
        if weights:
            record["weight"] = fingerprint(self._model)
        if loss is not None:
            record["loss"] = {"loss": repr(loss.item() if isinstance(loss, Tensor) else float(loss))}
        record["buffer"] = _fingerprints(wholes(self._model, "buffer"))
        record["gradient"] = _fingerprints(gradients)
        if self._path is not None:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")

    def _precision(self) -> dict[str, str]:
        """Autocast is left out where it was not seen, as in a model that is compiled whole."""
        if isinstance(self._model, CutModel):
            return self._model.settings
        policies = [one.mp_policy for unit in fsdp_units(list(self._model.modules())) for one in unit.fsdp_params]
        found = {
            name: {str(getattr(policy, name) or "off") for policy in policies} or {"off"}
            for name in ("param_dtype", "reduce_dtype")
        }
        found["autocast"] = {_autocasts[module] for module in self._probes if module in _autocasts}
        return {name: " and ".join(sorted(types)).replace("torch.", "") for name, types in found.items() if types}


def _note_autocast(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling() and (module.training or torch.is_grad_enabled()):
        kind = next((one.device.type for one in module.parameters()), "cpu")
        _autocasts[module] = str(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else "off"


def _end_last_line(path: Path) -> None:
    """Removes the record that a killed run was writing, and refuses a file that is not a log."""
    start = b'{"format":'
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            if line.strip() and not start.startswith(line.removeprefix(b"\xef\xbb\xbf")[: len(start)]):
                raise ValueError(f"{path} exists and is not a fingerprint log")
            if not line.endswith(b"\n"):
                try:
                    json.loads(line)
                    file.write(b"\n")
                except ValueError:
                    file.truncate(file.tell() - len(line))
                break


@torch.no_grad()
def _fingerprints(tensors: list[Whole]) -> dict[str, str]:
    if not tensors:
        return {}
    nothing = torch.zeros(2, dtype=torch.int64, device=device_of(tensors))
    rows = reduce_pieces(tensors, _sum_and_presence, nothing, "sum").tolist()
    return {
        whole.name: hashlib.sha256(f"{whole.dtype} {list(whole.shape)} {total}".encode()).hexdigest()[:16]
        for whole, (total, pieces) in zip(tensors, rows, strict=True)
        if pieces > 0
    }


def _sum_and_presence(_: int, piece: Piece) -> Tensor:
    values = torch.atleast_1d(piece.values)
    offsets = list(piece.offsets or (0,))
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    if values.numel() > 0:
        # Words have at most 32 bits, so that a changed sign bit still reaches half of the sum's bits.
        word_bytes = min(4, values.element_size())
        words_each = values.element_size() // word_bytes
        offsets[-1] *= words_each
        words = as_bytes(readable(values)).view(SIGNED[word_bytes])
        shape = [*values.shape[:-1], values.shape[-1] * words_each]
        factors = [_factors(dim, offsets[dim], size, values.device) for dim, size in enumerate(shape)]
        sums = _row_sums(words.view(-1, shape[-1]), factors.pop())
        for factor in reversed(factors):
            sums = _row_sums(sums.view(-1, len(factor)), factor)
        total = sums[0]
    return torch.stack([total, torch.ones_like(total)])


def _row_sums(rows: Tensor, factors: Tensor) -> Tensor:
    chunk = _CPU_CHUNK if rows.device == CPU else _DEVICE_CHUNK
    return torch.cat([(some.long() * factors).sum(1) for some in rows.split(max(1, chunk // len(factors)))])


def _factors(dim: int, start: int, size: int, device: torch.device) -> Tensor:
    """SplitMix64 of the coordinate, made odd. Stored logs depend on these numbers, so they never change."""
    state = (torch.arange(start + 1, start + size + 1, device=device) + (dim << 48)) * _signed(0x9E3779B97F4A7C15)
    state = _fold(state, 30) * _signed(0xBF58476D1CE4E5B9)
    state = _fold(state, 27) * _signed(0x94D049BB133111EB)
    return _fold(state, 31) | 1


def _fold(state: Tensor, shift: int) -> Tensor:
    return state ^ ((state >> shift) & ((1 << (64 - shift)) - 1))


def _signed(value: int) -> int:
    return value - (1 << 64)
