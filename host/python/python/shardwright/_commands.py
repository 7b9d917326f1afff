"""The commands as functions.

Keyword arguments are the command's flags, with `_` for `-`: `--stage-layers 3,4` is `stage_layers=[3, 4]`, `--force` is
`force=True`, `--no-sequence-parallel` is `sequence_parallel=False`, and `--as hf` is `as_="hf"`. `None` leaves one out.
"""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

from shardwright import _native
from shardwright._results import Diff, Estimate, Groups, Plan, Resharded, Result, Savable

StrPath: TypeAlias = str | os.PathLike[str]
_Result = TypeVar("_Result", bound=Result)


class _HasJson(Protocol):
    def to_json_string(self) -> str: ...


Model: TypeAlias = StrPath | Mapping[str, Any] | _HasJson
"""A `config.json` or its folder, its contents, or a config object of transformers."""


class ShardwrightWarning(UserWarning):
    """What a command prints as a note or a warning."""


# The keys of the requests, where a keyword is spelt otherwise.
_KEYS = {"overlap": "comm_overlap"}
# One text is a list with commas or spaces between its items, except for these keys, whose items may hold those.
_UNSPLIT = {"only", "skip", "rules"}


def _config_text(model: Mapping[str, Any] | _HasJson) -> str:
    if not isinstance(model, Mapping) and not hasattr(model, "to_json_string"):
        raise TypeError(f"a model is a path, a dict or a config of transformers, not {type(model).__name__}")
    return json.dumps(dict(model)) if isinstance(model, Mapping) else model.to_json_string()


def _json_value(value: Any) -> Any:
    """Numbers go as text, which the requests read too, so that those of NumPy and PyTorch need no case here."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Savable):
        return {"text": value._layout_file()}
    if isinstance(value, Mapping):
        return {str(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_json_value(item) for item in value] or None
    text = os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else str(value)
    is_unicode = not any("\ud800" <= letter <= "\udfff" for letter in text)
    return text if is_unicode else {"Unix": list(os.fsencode(text))}


def keywords(flags: Mapping[str, Any]) -> str:
    """The JSON of a request. `no_x=True` is `x=False`."""
    keys = {}
    for name, value in flags.items():
        key = name.rstrip("_").replace("-", "_")
        if key.startswith("no_") and isinstance(value, bool | None):
            key, value = key.removeprefix("no_"), False if value else None
        if value is None:
            continue
        if key in ("model", "config") and not isinstance(value, str | os.PathLike):
            value = {"text": _config_text(value)}
        elif key in _UNSPLIT and isinstance(value, str | os.PathLike):
            value = [value]
        keys[_KEYS.get(key, key)] = _json_value(value)
        if key == "only" and not keys[key]:
            raise ValueError("only is empty, which leaves no tensor; pass None to take all")
    return json.dumps(keys)


def _run(kind: type[_Result], command: str, flags: Mapping[str, Any]) -> _Result:
    (report, saved), remarks = _native.run_request(command, keywords(flags))
    for remark in remarks:
        warnings.warn(remark, ShardwrightWarning, stacklevel=3)
    values = json.loads(report)
    result = kind({"runs": values} if isinstance(values, list) else values)
    if isinstance(result, Savable) and saved:
        result._saved, result._inputs = saved
    return result


def plan(model: Model, cluster: StrPath | None = None, devices: int | None = None, **flags: Any) -> Plan:
    """Finds the fastest layouts that fit a model on a cluster, as `shardwright plan` does.

    Args:
        cluster: A preset such as `"h100-sxm"`, or a cluster file.
        flags: Any other flag, such as `seq_len=8192`, `top=3`, or `tp=4` to pin a choice.
    """
    return _run(Plan, "plan", {"model": model, "cluster": cluster, "devices": devices, **flags})


def estimate(
    model: Model | None = None, cluster: StrPath | None = None, devices: int | None = None, **flags: Any
) -> Estimate:
    """Predicts the step time and memory of one layout, as `shardwright estimate` does.

    Give its degrees, such as `tp=2`, or `layout=` with a plan or a saved layout. With `runs=`, the result has only
    `runs`, a list of the command's lines.
    """
    return _run(Estimate, "estimate", {"model": model, "cluster": cluster, "devices": devices, **flags})


def groups(devices: int | None = None, **flags: Any) -> Groups:
    """Lists the process groups of some degrees or of a `layout=`, as `shardwright groups` does."""
    return _run(Groups, "groups", {"devices": devices, **flags})


def reshard(src: StrPath, dst: StrPath, **flags: Any) -> Resharded:
    """Writes a checkpoint again in another layout or format, as `shardwright reshard` does.

    After an error or Ctrl-C, `dst` is as it was. Ranks of a job that all call this share the work; where only one
    does, it should pass `alone=True`.

    Raises:
        FileExistsError: `dst` is taken, and `force` was not given.
    """
    return _run(Resharded, "reshard", {"src": os.fspath(src), "dst": os.fspath(dst), **flags})


def diff(a: StrPath, b: StrPath, **flags: Any) -> Diff:
    """Compares two checkpoints bit for bit, or within `atol` and `rtol`, as `shardwright diff` does."""
    return _run(Diff, "diff", {"first": os.fspath(a), "second": os.fspath(b), **flags})
