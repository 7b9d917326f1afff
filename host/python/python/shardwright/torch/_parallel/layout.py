"""Who computes which piece: the degrees that a user or a plan gives."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from shardwright import _native
from shardwright._commands import StrPath, estimate
from shardwright._results import Estimate, Plan
from shardwright.torch._parallel.cuts import check_count

Given: TypeAlias = Plan | Estimate | StrPath | Mapping[str, Any] | None
_DEGREES = ("tp", "cp", "pp", "fsdp", "ep", "vpp")
_KEYS = (*_DEGREES, "dp", "stage_layers", "recompute")


@dataclasses.dataclass(frozen=True)
class Layout:
    tp: int
    cp: int
    pp: int
    ep: int
    shards: int
    """The ranks that share one copy of a weight. Context-parallel ranks are among them."""
    stages: tuple[range, ...]
    """The layers of each stage. Rank r of a pipeline runs stages r, r + pp and so on."""
    recompute: bool

    @property
    def lanes(self) -> int:
        """The ranks that exchange gradients in every pass. Each runs its own chunk of its own leaf."""
        return math.lcm(self.cp, self.ep, self.shards)


def read_layout(given: Given, ranks: int, layers: int, recompute: bool) -> Layout:
    """Checks a layout against the job and the model. `recompute` is what the model itself asks for."""
    if isinstance(given, str | os.PathLike):
        given = estimate(layout=given)
    if isinstance(given, Plan | Estimate):
        return _planned(given.best if isinstance(given, Plan) else given, ranks, layers)
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"a layout is a plan, the path of a saved layout or a dict, not {type(given).__name__}")
    keys = dict(given or {})
    if unknown := [key for key in keys if key not in _KEYS]:
        raise ValueError(f"a layout has no {unknown[0]!r}; its keys are {', '.join(_KEYS)}")
    for name in _DEGREES:
        check_count(name, keys.get(name, 1))
    tp, cp, pp, fsdp, ep, vpp = (keys.get(name, 1) for name in _DEGREES)
    if not isinstance(recompute := keys.get("recompute", recompute), bool):
        raise TypeError(f"recompute must be True or False, not {recompute!r}")
    sizes = keys.get("stage_layers")
    if sizes is None:
        if pp * vpp > layers:
            raise ValueError(f"pp={pp} and vpp={vpp} make {pp * vpp} stages, and the model has only {layers} layers")
        sizes = [end - start for start, end in _native.even_runs(layers, pp * vpp)]
    elif "vpp" in keys and len(sizes) != pp * vpp:
        raise ValueError(f"stage_layers lists {len(sizes)} stages, and pp={pp} with vpp={vpp} has {pp * vpp}")
    layout = Layout(tp, cp, pp, ep, fsdp * cp if fsdp > 1 else 1, _stages(sizes, pp, layers), recompute)
    return _fitted(layout, keys.get("dp"), ranks)


def _planned(choices: Estimate, ranks: int, layers: int) -> Layout:
    tp, cp, pp, dp = (choices[name] for name in ("tp", "cp", "pp", "dp"))
    # Tensor-parallel ranks share out whole experts, so they are the first of the ranks that a plan spreads them over.
    spread = choices["ep"] * (choices["etp"] or 1)
    # Sharding the weights too takes less memory than the ZeRO stage that was priced.
    shards = (choices["shard_group"] or dp * cp) if choices["zero"] else 1
    recompute = choices["recompute"] != "none" or bool(choices["recompute_layers"] or choices["recompute_modules"])
    stages = _stages(choices["stage_layers"], pp, layers)
    layout = Layout(tp, cp, pp, spread // math.gcd(spread, tp), shards, stages, recompute)
    return _fitted(layout, dp, ranks)


def _stages(sizes: Sequence[int], pp: int, layers: int) -> tuple[range, ...]:
    for size in sizes:
        check_count("each of stage_layers", size, least=0)
    if sum(sizes) != layers:
        raise ValueError(f"the layout's stages have {sum(sizes)} layers in all, and the model has {layers}")
    if len(sizes) % pp:
        raise ValueError(f"{len(sizes)} stages cannot be dealt evenly to pp={pp} ranks")
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def _fitted(layout: Layout, dp: int | None, ranks: int) -> Layout:
    model_ranks = layout.tp * layout.cp * layout.pp
    if dp is not None:
        check_count("dp", dp)
        if dp * model_ranks != ranks:
            raise ValueError(f"the layout is for {dp * model_ranks} ranks, and the group has {ranks}")
    if ranks % (layout.tp * layout.pp * layout.lanes):
        degrees = f"tp={layout.tp}, cp={layout.cp}, pp={layout.pp}, ep={layout.ep} and {layout.shards} shards"
        needed = layout.tp * layout.pp * layout.lanes
        raise ValueError(f"a layout with {degrees} needs a multiple of {needed} ranks, and the group has {ranks}")
    return layout
