"""Memory that is kept from one step to the next, and the views of it that a schedule names."""

import sys
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.torch._kernels import DTYPES, as_bytes

CPU = torch.device("cpu")
_SMALLEST_BYTES = 1 << 16
_MOST_VIEWS = 1024
# ACL's numbers for NCHW, NHWC, ND and NCDHW, in which memory is as the strides say.
_BASE_FORMATS = (0, 1, 2, 30)
# A reduction that runs beside the backward pass takes its memory from the same pool.
_TAKING = threading.Lock()

SCRATCH = 1
"""The scratch's number among a schedule's buffers, which are `[output, scratch, *inputs]`."""


class Span(NamedTuple):
    """Some bytes of a buffer, and the name of their type."""

    buffer: int
    start: int
    size: int
    dtype: str


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its elements as they are, in order."""
    if tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    # An NPU's tensor in a private format is tiled, and still calls itself contiguous.
    if tensor.is_cpu or tensor.device.type != "npu":
        return True
    return int(sys.modules["torch_npu"].get_npu_format(tensor)) in _BASE_FORMATS


def memory_of(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A contiguous CPU tensor, as the native module takes it."""
    return tensor, tensor.data_ptr(), tensor.nbytes


def view(tensor: Tensor, span: Span) -> Tensor:
    """A part of a contiguous tensor."""
    _, start, size, name = span
    dtype = DTYPES[name]
    if tensor.dtype == dtype:
        return tensor.as_strided((size // dtype.itemsize,), (1,), tensor.storage_offset() + start // dtype.itemsize)
    return as_bytes(tensor).narrow(0, start, size).view(dtype)


class Scratch(dict[Span, Tensor]):
    """Working memory, which keeps its views, as making one takes microseconds."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._bytes = torch.empty(size, dtype=torch.int8, device=device)

    def __missing__(self, span: Span) -> Tensor:
        if len(self) == _MOST_VIEWS:
            self.clear()
        return self.setdefault(span, view(self._bytes, span))


class Pool:
    """Reuses CPU memory that no tensor refers to any more.

    Accelerators have such a cache already. On a CPU, fresh memory takes a page fault for every 4 KiB, which costs
    several times as much as adding a gradient to it.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, list[torch.UntypedStorage]] = {}
        self._used: set[int] = set()

    def empty(self, elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = elements * dtype.itemsize
        if device != CPU or size < _SMALLEST_BYTES:
            return torch.empty(elements, dtype=dtype, device=device)
        # Sizes within an eighth of each other share their blocks.
        step = 1 << (size.bit_length() - 4)
        size = -(-size // step) * step
        with _TAKING:
            blocks = self._blocks.setdefault(size, [])
            block = next((block for block in blocks if torch._C._storage_Use_Count(block._cdata) == 1), None)
            if block is None:
                block = torch.UntypedStorage(size, device=CPU)
                blocks.append(block)
            self._used.add(id(block))
            return torch.empty(0, dtype=dtype, device=CPU).set_(block, 0, (elements,), (1,))

    def trim(self) -> None:
        """Lets go of the blocks that were not needed since the last call."""
        for blocks in self._blocks.values():
            blocks[:] = [block for block in blocks if id(block) in self._used]
        self._used.clear()
