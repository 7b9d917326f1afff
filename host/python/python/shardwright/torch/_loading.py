"""Loading a rank's own shards from a checkpoint."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import _native
from shardwright._checkpoint import Checkpoint, TensorInfo, torch_dtype
from shardwright._commands import ShardwrightWarning, StrPath
from shardwright.torch._boxes import Box, Held, Part, RankShards, Weights, held, placed
from shardwright.torch._memory import memory_of

# A tensor on a device, or of another type, passes through this much host memory at a time.
_STAGING_BYTES = 16 << 20
_SHOWN_NAMES = 10
_WRAPPERS = ("model", "language_model", "vision_model", "backbone")
# The matrices of one expert that transformers stacks into each tensor, under the names that files have for them.
_STACKED: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
    "up_proj": [("up_proj",)],
}


class Loaded(NamedTuple):
    """The names that did not meet, as `load_state_dict` gives them."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    """Those of the checkpoint that this rank has no tensor for, such as other stages' layers."""


class _Read(NamedTuple):
    name: str
    part: Part


def load_checkpoint(weights: Weights, checkpoint: StrPath | Checkpoint, *, strict: bool = True, **flags: Any) -> Loaded:
    """Fills this rank's tensors from a checkpoint of any format and sharding. It reads only their own boxes.

    Ranks do not talk to each other. A tensor of another floating-point type gets the values rounded.

    Args:
        weights: A module or a state dict, which may be nested, of plain tensors or DTensors; or `RankShards`.
        checkpoint: A path, or what `shardwright.open` returned. If a path lacks some of the model's names, it is
            also tried as with `as_="hf"` and `as_="live"`.
        strict: Refuses a checkpoint that lacks one of the tensors, before any is changed.
        flags: Those of `shardwright.open`.
    """
    tensors = held(weights)
    if isinstance(checkpoint, Checkpoint):
        if flags:
            raise TypeError(f"the checkpoint is open already, so give {', '.join(flags)} to shardwright.open")
        return _load(weights, tensors, checkpoint, strict)
    with _open_for(tensors, checkpoint, flags) as opened:
        for note in opened.notes:
            warnings.warn(f"{opened.path}: {note}", ShardwrightWarning, stacklevel=2)
        return _load(weights, tensors, opened, strict)


def load_held(tensors: list[Held], checkpoint: Checkpoint) -> None:
    """Fills boxes whose place in the whole tensors is known already."""
    _load({}, tensors, checkpoint, strict=True)


class _Names:
    """Finds the stored name of a live tensor, where no family's record gives it, by leaving out the wrappers."""

    def __init__(self, checkpoint: Checkpoint, tensors: list[Held]) -> None:
        self._stored = checkpoint.tensors
        taken = {name for tensor in tensors for name in tensor.names}
        self._by_core: dict[str, str | None] = {}
        for name in self._stored.keys() - taken:
            # Two stored names that differ only in their wrappers are both passed over.
            self._by_core[_core(name)] = None if _core(name) in self._by_core else name

    def find(self, *names: str) -> str | None:
        exact = (name for name in names if name in self._stored)
        return next(exact, None) or next(filter(None, (self._by_core.get(_core(name)) for name in names)), None)


def _core(name: str) -> str:
    parts = name.replace(".block_sparse_moe.", ".mlp.").split(".")
    return ".".join(part for part in parts if part not in _WRAPPERS)


def _open_for(tensors: list[Held], path: StrPath, flags: dict[str, Any]) -> Checkpoint:
    """As it is stored, or under transformers' saved or live names if more of the tensors are found that way."""

    def found(checkpoint: Checkpoint) -> int:
        names = _Names(checkpoint, tensors)
        return sum(names.find(*tensor.names) is not None for tensor in tensors)

    best = Checkpoint(path, **flags)
    for seen_as in () if "as_" in flags else ("hf", "live"):
        if (count := found(best)) == len(tensors):
            break
        try:
            converted = Checkpoint(path, as_=seen_as, **flags)
        except ValueError as error:
            if count > 0:
                break
            example = f"it has {next(iter(best), None)!r} where the model has {tensors[0].names[0]!r}"
            raise ValueError(f"{best.path} has none of the model's names ({example}), and {error}") from None
        if found(converted) > count:
            best = converted
    return best


def _load(weights: Weights, tensors: list[Held], checkpoint: Checkpoint, strict: bool) -> Loaded:
    stored, names = checkpoint.tensors, _Names(checkpoint, tensors)
    blocks = None
    if isinstance(weights, RankShards):
        blocks = weights._blocks({name: info.shape for name, info in stored.items()}, checkpoint._reader)
    reads: list[_Read] = []
    padded, missing, used = [], [], set()
    for tensor in tensors:
        if (name := names.find(*tensor.names)) is not None:
            shape = stored[name].shape
            used |= {names.find(alias) for alias in tensor.names}
            if blocks is not None:
                tensor = placed(tensor, name, shape, blocks)
            if tensor.shape != shape:
                raise ValueError(f"{name} is {list(shape)} in {checkpoint.path}, and {list(tensor.shape)} here")
            reads += [_Read(name, part) for part in tensor.parts]
            padded += [] if tensor.padded is None else [tensor.padded]
        elif blocks is None and (experts := _experts_of(tensor, names, stored)):
            used |= {name for name, _ in experts}
            reads += _unstacked(tensor, experts)
        else:
            missing.append(tensor.names[0])
    if strict and missing:
        listed = ", ".join(missing[:_SHOWN_NAMES]) + ", ..." * (len(missing) > _SHOWN_NAMES)
        raise ValueError(f"{checkpoint.path} lacks {len(missing)} of the tensors: {listed}")
    for name, (_, values) in reads:
        dtype = torch_dtype(stored[name].dtype)
        # Integers and 8-bit floats are quantised weights, which mean nothing without their scales.
        if dtype != values.dtype and not all(
            one.is_floating_point and one.itemsize > 1 for one in (dtype, values.dtype)
        ):
            raise TypeError(f"{name} is {dtype} in {checkpoint.path}, and {values.dtype} here")

    with torch.inference_mode():
        for values in padded:
            values.zero_()
        for name, part in reads:
            _read(checkpoint._reader, name, torch_dtype(stored[name].dtype), part)
    return Loaded(missing, [name for name in stored if name not in used])


def _experts_of(tensor: Held, names: _Names, stored: Mapping[str, TensorInfo]) -> list[tuple[str, Box]]:
    """The stored matrices that make up a tensor of stacked experts, each with its box; none if any is lacking."""
    match = re.fullmatch(r"(.*\.experts)\.(\w+)", tensor.names[0])
    if match is None or len(tensor.shape) != 3:
        return []
    experts, rows, columns = tensor.shape
    for matrices in _STACKED.get(match[2], []):
        height = rows // len(matrices)
        boxes = {
            f"{match[1]}.{expert}.{matrix}.weight": ((expert, index * height, 0), (1, height, columns))
            for expert in range(experts)
            for index, matrix in enumerate(matrices)
        }
        found: list[tuple[str, Box]] = [
            (name, box) for live, box in boxes.items() if (name := names.find(live)) is not None
        ]
        if len(found) == len(boxes) and all(stored[name].shape == (height, columns) for name, _ in found):
            return found
    return []


def _unstacked(tensor: Held, experts: list[tuple[str, Box]]) -> Iterator[_Read]:
    for name, box in experts:
        for part in tensor.parts:
            if (shared := _native.intersect(box, part.box)) is not None:
                (_, row, column), size = shared
                yield _Read(name, Part(((row - box[0][1], column), size[1:]), part.view(shared)[0]))


def _read(reader: _native.Checkpoint, name: str, dtype: torch.dtype, part: Part) -> None:
    """Reads a few rows at a time, which bounds the staging memory and lets Ctrl-C in."""
    (start, size), values = part
    if values.numel() == 0:
        return
    slabs: list[tuple[Box, Tensor]] = [(part.box, values)]
    if values.dim() > 0:
        step = max(1, _STAGING_BYTES // (values[0].numel() * dtype.itemsize))
        rows = zip(range(start[0], start[0] + size[0], step), values.split(step), strict=True)
        slabs = [(((row, *start[1:]), slab.shape), slab) for row, slab in rows]
    for box, slab in slabs:
        is_direct = slab.is_cpu and slab.dtype == dtype and slab.is_contiguous()
        buffer = slab if is_direct else torch.empty(slab.shape, dtype=dtype, device="cpu")
        reader.read_box(name, box, memory_of(buffer))
        if not is_direct:
            slab.copy_(buffer)
