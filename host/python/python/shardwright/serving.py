"""What it costs to serve a model: `shardwright serving` as functions.

Keyword arguments are the commands' flags, with `_` for `-`, and `module_tp` is a dict.
"""

from typing import Any

from shardwright._commands import Model, StrPath, _run
from shardwright._results import Result, Savable, Table

__all__ = ["Deployment", "ServingPlan", "calibrate", "estimate", "plan"]

_CHOICES = ("engine", "workers", "tp", "dp", "pp", "ep", "prefill_workers", "prefill_tp", "prefill_dp", "prefill_ep")
_FIGURES = ("concurrency", "tpot_ms", "ttft_ms", "tokens_per_s_per_device")


class Deployment(Savable):
    """One deployment with its estimate. Without a workload, its times are `None`."""

    engine: str
    workers: int
    tp: int
    dp: int
    pp: int
    ep: int
    prefill_workers: int | None
    concurrency: int | None
    tpot_ms: float | None
    ttft_ms: float | None
    steady_ttft_ms: float | None
    tokens_per_s_per_device: float | None
    bound: str | None
    kv_tokens: int
    fits: bool
    rejected: str | None
    """Why the engine would not start it."""

    def _table(self) -> Table:
        if "kv_tokens" not in self:
            return super()._table()
        choices = ", ".join(f"{key} {self[key]}" for key in _CHOICES if self[key] is not None)
        verdict = f"would not start: {self.rejected}" if self.rejected else "fits"
        verdict += " (its memory is within the estimate's error of the limit)" * self.within_error
        keys = (*_FIGURES, "bound", "weights_gib", "kv_gib", "kv_tokens")
        return Table(f"{choices}: it {verdict}", ("key", "value"), [(key, self[key]) for key in keys])


class ServingPlan(Savable):
    """The deployments that serve the most. As a layout, it stands for the first."""

    _nested = {"deployments": Deployment, "nearest": Deployment}

    searched: int
    deployments: list[Deployment]
    """Best first. If it is empty, `nearest` breaks the limits by least, or `rejected` says what does not fit."""
    bound: str | None
    launch: dict[str, Any] | None
    """The `arguments` and `environment` of one worker of the first, or of a `prefill` and a `decode` worker."""

    @property
    def best(self) -> Deployment:
        """The first deployment. Raises `ValueError` if there is none."""
        if not self._values["deployments"]:
            raise ValueError(self._table().title)
        best = Deployment(self._values["deployments"][0])
        best._saved, best._inputs = self._saved, self._inputs
        return best

    def _table(self) -> Table:
        if self._values["rejected"]:
            return Table(f"Nothing fits: {self.rejected}")
        if not self._values["deployments"]:
            return Table(f"None of {self.searched} deployments keeps the limits; the nearest breaks {self.bound}")
        keys = (*_CHOICES, *_FIGURES, "bound")
        rows = [[deployment[key] for key in keys] for deployment in self.deployments]
        return Table(f"Those that serve the most, of {self.searched} deployments searched", keys, rows)


def estimate(
    model: Model | None = None, cluster: StrPath | None = None, devices: int | None = None, **flags: Any
) -> Deployment:
    """Predicts one deployment's memory, latency and throughput, as `shardwright serving estimate` does.

    Give its degrees and workload, such as `tp=2, input_len=1000, output_len=200, concurrency=32`, or `layout=` with a
    plan or a saved deployment. With `runs=`, the result has only `runs`, a list of the command's lines.
    """
    return _run(Deployment, "serving estimate", {"model": model, "cluster": cluster, "devices": devices, **flags})


def plan(model: Model, cluster: StrPath | None = None, devices: int | None = None, **flags: Any) -> ServingPlan:
    """Finds the deployments that serve the most, as `shardwright serving plan` does.

    Args:
        flags: `input_len` and `output_len`, and any other flag, such as `max_tpot_ms=30`, or `tp=4` to pin a choice.
    """
    return _run(ServingPlan, "serving plan", {"model": model, "cluster": cluster, "devices": devices, **flags})


def calibrate(runs: StrPath, output: StrPath | None = None, **flags: Any) -> Result:
    """Fits a profile to measured runs, as `shardwright serving calibrate` does. Pass its `output` as `profile=`."""
    return _run(Result, "serving calibrate", {"runs": runs, "output": output, **flags})
