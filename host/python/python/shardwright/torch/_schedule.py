"""Runs a lowered schedule of `det-pipeline` on tensors."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import _native
from shardwright.torch import _kernels
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU, Span, Views

# A long all-reduce is cut into segments, of which several are in flight, so that one travels while another is added.
# No bit depends on the cuts. A CPU is fastest with segments that stay in its cache, an accelerator with few launches.
_IN_FLIGHT = 4
CPU_SEGMENT_BYTES = 4 << 20
_DEVICE_SEGMENT_BYTES = 64 << 20


class Job(NamedTuple):
    """One collective, which every rank describes in the same way."""

    collective: str
    dtype: str
    elements: int
    op: str = "sum"
    wide: bool = False
    """Whether the partial sums of a 16-bit type are f32."""
    in_place: bool = False
    root: int = 0
    counts: tuple[int, ...] | None = None
    """Each rank's elements in a reduce-scatter or an all-gather."""
    leaves: tuple[int, ...] | None = None
    """Each rank's number of leaves, where the inputs are partial sums."""

    def __str__(self) -> str:
        parts = [f"{self.collective} of {self.elements} {self.dtype}"]
        if self.collective == "broadcast":
            parts.append(f"from {self.root}")
        elif self.collective != "all_gather":
            parts.append(f"{self.op} in f32" if self.wide else self.op)
        if self.counts is not None:
            parts.append(f"counts {list(self.counts)}")
        if self.leaves is not None:
            parts.append(f"leaves {list(self.leaves)}")
        return ", ".join(parts)


def run(group: Group, job: Job, output: Tensor, inputs: Sequence[Tensor] = (), *, agreed: bool = False) -> None:
    """Runs `job` on contiguous tensors.

    Gloo ends the process when a message has the wrong size, so on the CPU the ranks first compare their jobs, unless
    they have `agreed` already.
    """
    device = output.device
    if device == CPU and not agreed:
        group.agree(str(job))
    execute(group, job, output, inputs)


def execute(group: Group, job: Job, output: Tensor, inputs: Sequence[Tensor]) -> None:
    """Runs the steps of `job` over the group's sends and receives.

    The segments take turns, a stage at a time. All ranks have as many stages, so all post their messages in one order.
    """
    device = output.device
    servers = group.servers(device) if group.size > 1 else (1,)
    segment_bytes = CPU_SEGMENT_BYTES if output.is_cpu else _DEVICE_SEGMENT_BYTES
    segments = _plan(job, servers, group.rank, segment_bytes)
    remaining = iter(segments)

    def lane(index: int) -> Iterator[None]:
        for start, scratch_bytes, stages in remaining:
            buffers = [Views(output, start), group.scratch(index, scratch_bytes, device)]
            yield from _run_stages(group, job.op, stages, buffers + [Views(tensor, start) for tensor in inputs])

    turns = deque(map(lane, range(min(_IN_FLIGHT, len(segments)))))
    with group.closing_on_interrupt():
        while turns:
            try:
                next(turns[0])
                turns.rotate(-1)
            except StopIteration:
                turns.popleft()


@functools.lru_cache(maxsize=256)
def _plan(job: Job, servers: tuple[int, ...], rank: int, segment_bytes: int) -> list[tuple[int, int, list[list[Any]]]]:
    """Each segment's first element, its bytes of scratch, and its stages."""
    size = job.elements * _kernels.DTYPES[job.dtype].itemsize
    length = job.elements
    if job.collective == "all_reduce" and size > segment_bytes:
        length = -(-job.elements // (64 * -(-size // segment_bytes))) * 64
    is_sum = job.op in ("sum", "mean") and _kernels.DTYPES[job.dtype].is_floating_point

    @functools.cache
    def lowered(elements: int) -> tuple[int, list[list[Any]]]:
        part = job._replace(elements=elements)
        scratch_bytes, stages = _native.lower(part, servers, rank, 2 * segment_bytes)
        return scratch_bytes, [_fused(steps) if is_sum else steps for steps in stages]

    return [(start, *lowered(min(length, job.elements - start))) for start in range(0, job.elements, length or 1)]


def _fused(steps: list[Any]) -> list[Any]:
    """A copy and an addition to that copy become one addition, which saves a pass over the memory."""
    fused: list[Any] = []
    for step in steps:
        if fused and step[0] == "combine" and fused[-1][:2] == ("copy", step[1]) and fused[-1][2][3] == step[1][3]:
            fused[-1] = ("add", step[1], fused[-1][2], step[2])
        else:
            fused.append(step)
    return fused


def _run_stages(group: Group, op: str, stages: list[list[Any]], buffers: list[Views]) -> Iterator[None]:
    """Pauses once in each stage: while its last exchange is under way, if it has one."""

    def view(span: Span) -> Tensor:
        return buffers[span[0]][span]

    for steps in stages:
        exchanges = sum(isinstance(step, list) for step in steps)
        if exchanges == 0:
            yield
        for step in steps:
            if isinstance(step, list):
                works = group.post([(is_send, peer, view(span)) for is_send, peer, span in step])
                exchanges -= 1
                if exchanges == 0:
                    yield
                # On an accelerator it is the stream that waits, and not the host.
                for work in works:
                    work.wait()
                continue
            action, target, source, extra = step
            if action == "copy":
                view(target).copy_(view(source))
            elif action == "add":
                torch.add(view(source), view(extra), out=view(target))
            elif action == "combine":
                _kernels.combine(view(target), view(source), op)
            else:
                _kernels.finish(view(target), view(source), divisor=extra)
