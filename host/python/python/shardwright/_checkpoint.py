"""An open checkpoint, and the arrays that it gives."""

import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from shardwright import _native
from shardwright._commands import ShardwrightWarning, StrPath, keywords
from shardwright._results import Shown, Table, size

# From the names of safetensors to PyTorch's. NumPy has the same names, for the types that it has.
TORCH_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E8M0": "float8_e8m0fnu"}
TORCH_NAMES |= {"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"}
TORCH_NAMES |= {"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
TORCH_NAMES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
TORCH_NAMES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class TensorInfo(NamedTuple):
    """A whole tensor of a checkpoint."""

    dtype: str
    """As safetensors spells it, such as `"BF16"`."""
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Array:
    """A tensor or a shard that was read. `numpy()` and `torch()` share its memory."""

    dtype: str
    shape: tuple[int, ...]
    data: bytearray = field(repr=False)
    """Row-major and little-endian."""

    def __bytes__(self) -> bytes:
        return bytes(self.data)

    def numpy(self) -> Any:
        """Raises `TypeError` for a type that NumPy lacks, such as BF16."""
        import numpy

        if self.dtype not in TORCH_NAMES or not hasattr(numpy, TORCH_NAMES[self.dtype]):
            raise TypeError(f"NumPy has no type for {self.dtype}; use torch() or data")
        return numpy.frombuffer(self.data, TORCH_NAMES[self.dtype]).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        values = self.numpy()
        return values.astype(dtype or values.dtype, copy=bool(copy))

    def torch(self) -> Any:
        import torch

        if not self.data:
            return torch.empty(self.shape, dtype=torch_dtype(self.dtype))
        return torch.frombuffer(self.data, dtype=torch_dtype(self.dtype)).reshape(self.shape)


def torch_dtype(name: str) -> Any:
    import torch

    if not hasattr(torch, TORCH_NAMES.get(name, "")):
        raise TypeError(f"PyTorch has no type with one {name} in each element")
    return getattr(torch, TORCH_NAMES[name])


class Checkpoint(Shown):
    """Whole tensors, whatever the format and sharding. Threads can share it. `shardwright.open` makes one."""

    def __init__(self, path: StrPath, **flags: Any) -> None:
        self.path = os.fspath(path)
        self._opened: _native.Checkpoint | None = _native.Checkpoint(keywords({"checkpoint": self.path, **flags}))
        self._last_layout: tuple[str, _native.Placements, dict[int, dict[str, tuple[int, ...]]]] | None = None
        self.format: str = self._reader.format()
        self.notes: list[str] = self._reader.notes()
        """What was inferred, and what was passed over."""

    @property
    def _reader(self) -> _native.Checkpoint:
        if self._opened is None:
            raise ValueError(f"{self.path} is closed")
        return self._opened

    @functools.cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Sorted by name."""
        listed = self._reader.tensors()
        return MappingProxyType({name: TensorInfo(kind, tuple(shape), count) for name, kind, shape, count in listed})

    def read(self, name: str, rank: int | None = None, **layout: Any) -> Array:
        """Reads a whole tensor, or the shard that `reshard` would put in one rank's file.

        Args:
            layout: The layout flags of `reshard`, such as `tp=4`, `rules=` or `layout=`.
        """
        info = self.tensors[name]
        if rank is None:
            if layout:
                raise TypeError(f"{', '.join(layout)} needs a rank")
            return Array(info.dtype, info.shape, self._reader.read(name))
        placements, shapes = self._held(rank, layout)
        data = self._reader.read_shard(name, placements, rank)
        return Array(info.dtype, shapes[name], data)

    def shard_shapes(self, rank: int, **layout: Any) -> Mapping[str, tuple[int, ...]]:
        """The tensors that a rank holds under the layout flags of `reshard`, with the shape of each shard."""
        return MappingProxyType(self._held(rank, layout)[1])

    def _held(self, rank: int, layout: dict[str, Any]) -> tuple[_native.Placements, dict[str, tuple[int, ...]]]:
        """Placing looks at every tensor, so the last layout is kept for the next read."""
        if rank < 0:
            raise ValueError(f"there is no rank {rank}")
        last, key = self._last_layout, keywords(layout)
        if last is None or last[0] != key:
            last = self._last_layout = (key, self._reader.place(key), {})
        _, placements, shapes = last
        if rank not in shapes:
            shapes[rank] = {name: tuple(shape) for name, (shape, _) in placements.held_by(rank)}
        return placements, shapes[rank]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def close(self) -> None:
        """Closes its files, which also happens when it is dropped."""
        self._opened = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _table(self) -> Table:
        if self._opened is None:
            return Table(f"{self.path}: closed")
        rows = [(name, info.dtype, list(info.shape), size(info.nbytes)) for name, info in self.tensors.items()]
        total = size(sum(info.nbytes for info in self.tensors.values()))
        title = f"{self.path}: {len(rows)} tensors ({total}), stored as {self.format}"
        return Table(title, ("tensor", "dtype", "shape", "size"), rows)


def open(path: StrPath, **flags: Any) -> Checkpoint:
    """Opens a checkpoint in any format that `shardwright inspect` reads, with its flags. Only headers are read."""
    checkpoint = Checkpoint(path, **flags)
    for note in checkpoint.notes:
        warnings.warn(f"{checkpoint.path}: {note}", ShardwrightWarning, stacklevel=2)
    return checkpoint
