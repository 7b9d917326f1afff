"""A collective as one rank's flat list of instructions, made once from `det-pipeline`'s lowered schedules.

A long all-reduce is cut into segments, each with a schedule of its own. Several are in flight, so that one travels
while another is added. No bit depends on the cuts.
"""

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwright import _native
from shardwright.torch._kernels import DTYPES
from shardwright.torch._memory import SCRATCH, Span

_IN_FLIGHT = 4
_ALIGNMENT = 64


class Request(NamedTuple):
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
    """Each rank's elements in a reduce-scatter or an all-gather, or what goes to each in an all-to-all."""
    received_counts: tuple[int, ...] | None = None
    leaves: tuple[int, ...] | None = None
    """Each rank's number of leaves, where the inputs are partial sums."""

    def __str__(self) -> str:
        parts = [f"{self.collective} of {self.elements} {self.dtype}"]
        if "reduce" in self.collective:
            parts.append(f"{self.op} in f32" if self.wide else self.op)
        if self.collective in ("broadcast", "gather", "reduce", "scatter"):
            parts.append(f"root {self.root}")
        if self.counts is not None:
            parts.append(f"counts {list(self.counts)}")
        if self.leaves is not None:
            parts.append(f"leaves {list(self.leaves)}")
        return ", ".join(parts)


class Program(NamedTuple):
    """The instructions name memory by its place in `spans`.

    They are `("post", batch, [(is_send, peer, memory), ...])`, `("wait", batch)`, `("add", target, left, right)`,
    and `(action, target, source, divisor)` for a copy, a combine or a finish.
    """

    scratch_bytes: int
    spans: list[Span]
    instructions: list[tuple[Any, ...]]


@functools.lru_cache(maxsize=256)
def program(job: Request, servers: tuple[int, ...], rank: int, segment_bytes: int) -> Program:
    """The lanes take turns, a stage at a time. All ranks have as many stages, so all post in one order."""
    size = job.elements * DTYPES[job.dtype].itemsize
    length = job.elements or 1
    if job.collective == "all_reduce" and size > segment_bytes:
        length = _ceil(job.elements, _ALIGNMENT * _ceil(size, segment_bytes)) * _ALIGNMENT
    segments = {start: min(length, job.elements - start) for start in range(0, job.elements, length)}
    lowered = {
        elements: _native.lower(job._replace(elements=elements), servers, rank, 2 * segment_bytes)
        for elements in set(segments.values())
    }
    lane_bytes = _ceil(max((scratch for scratch, _ in lowered.values()), default=0), _ALIGNMENT) * _ALIGNMENT
    is_sum = job.op in ("sum", "mean") and DTYPES[job.dtype].is_floating_point
    places: dict[Span, int] = {}
    instructions: list[tuple[Any, ...]] = []
    last_waits: list[tuple[Any, ...]] = []
    remaining = iter(segments.items())

    def place(span: Span, lane: int, first_element: int) -> int:
        offset = lane * lane_bytes if span.buffer == SCRATCH else first_element * DTYPES[span.dtype].itemsize
        return places.setdefault(span._replace(start=span.start + offset), len(places))

    def run_lane(lane: int) -> Iterator[bool]:
        """Pauses once in each stage: while its last exchange is under way, if it has one."""
        for first, elements in remaining:
            _, listed = lowered[elements]
            stages = [[_with_spans(step) for step in steps] for steps in listed]
            for steps in stages:
                exchanges = [step for step in steps if isinstance(step, list)]
                if not exchanges:
                    yield True
                for step in _fused(steps) if is_sum else steps:
                    if not isinstance(step, list):
                        instructions.append(tuple(place(x, lane, first) if isinstance(x, Span) else x for x in step))
                        continue
                    batch = len(instructions)
                    instructions.append(("post", batch, [(*ends, place(span, lane, first)) for *ends, span in step]))
                    if step is exchanges[-1]:
                        yield True
                    # The lane's next segment needs only the scratch, so it can start while the results are gathered.
                    is_last = steps is stages[-1] and step is steps[-1]
                    can_wait = is_last and all(span.buffer != SCRATCH for *_, span in step)
                    (last_waits if can_wait else instructions).append(("wait", batch))

    lanes = min(_IN_FLIGHT, len(segments))
    turns = deque(map(run_lane, range(lanes)))
    while turns:
        if next(turns[0], False):
            turns.rotate(-1)
        else:
            turns.popleft()
    return Program(lanes * lane_bytes, list(places), instructions + last_waits)


def _with_spans(step: Any) -> Any:
    if isinstance(step, list):
        return [(is_send, peer, Span(*span)) for is_send, peer, span in step]
    action, target, source, divisor = step
    return action, Span(*target), Span(*source), divisor


def _fused(steps: list[Any]) -> list[Any]:
    """The same additions in fewer passes over memory: one needs no copy before it, and the last writes the result."""
    fused: list[Any] = []
    for step in steps:
        match fused[-1:], step:
            case [("copy", copy, left, _)], ("combine", target, right, _) if (
                copy == target and left.dtype == copy.dtype
            ):
                fused[-1] = ("add", target, left, right)
            case _, ("combine", target, right, _):
                fused.append(("add", target, target, right))
            case [("add", total, *terms)], ("finish", target, source, divisor) if (
                total == source and total.dtype == target.dtype
            ):
                fused[-1:] = [("add", target, *terms), ("finish", target, target, divisor)]
            case _:
                fused.append(step)
    return fused


def _ceil(total: int, part: int) -> int:
    return -(-total // part)
