from collections.abc import Sequence
from typing import Any, TypeAlias

__version__: str

_Span: TypeAlias = tuple[int, int, int, str]
_Step: TypeAlias = list[tuple[bool, int, _Span]] | tuple[str, _Span, _Span, int | None]

def even_runs(total: int, parts: int) -> list[tuple[int, int]]: ...
def merges(start: int, end: int, total: int) -> list[int]: ...
def lower(job: Any, servers: Sequence[int], rank: int, scratch_cap: int) -> tuple[int, list[list[_Step]]]: ...
