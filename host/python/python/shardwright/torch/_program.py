"""A collective, and the program that `det-pipeline` makes of it for one rank."""

import functools
from typing import Any, NamedTuple

from shardwright import _native
from shardwright.torch._memory import Span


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

    They are `("post", number, batches)`, where a batch lists `(is_send, peer, memory)`; `("wait", number)`;
    `("add", target, left, right)`; and `(action, target, source, divisor)` for a copy, a combine or a finish.
    """

    scratch_bytes: int
    spans: list[Span]
    instructions: list[tuple[Any, ...]]


@functools.lru_cache(maxsize=256)
def program(job: Request, servers: tuple[int, ...], rank: int, segment_bytes: int) -> Program:
    scratch_bytes, spans, instructions = _native.program(job, servers, rank, segment_bytes)
    return Program(scratch_bytes, [Span(*span) for span in spans], instructions)
