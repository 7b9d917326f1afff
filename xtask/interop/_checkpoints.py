"""What the checks of `reshard` and `inspect` share."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

Tensors = dict[str, torch.Tensor]


def shardwright(*arguments: object) -> Any:
    """Runs a command that must succeed, and returns its JSON."""
    command = [os.environ["SHARDWRIGHT"], *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def require(condition: bool, what: str) -> None:
    if not condition:
        raise SystemExit(f"failed: {what}")


def sha256(tensor: torch.Tensor) -> str:
    row_major = tensor.clone(memory_format=torch.contiguous_format).reshape(-1)
    return hashlib.sha256(row_major.view(torch.uint8).numpy().tobytes()).hexdigest()


def ranks(folder: Path) -> list[Tensors]:
    """Each rank's file, as the safetensors library reads it."""
    return [load_file(path) for path in sorted(folder.glob("*.safetensors"))]


def require_hashes(folder: Path, tensors: Tensors) -> None:
    found = shardwright("inspect", folder, "--sha256")["tensors"]
    require(found.keys() == tensors.keys(), f"the names in {folder.name}")
    for name, tensor in tensors.items():
        require(found[name]["sha256"] == sha256(tensor), f"{name} in {folder.name}")


def refusal(*arguments: object) -> str:
    """Runs a command that must be refused, and returns what it says."""
    done = subprocess.run([os.environ["SHARDWRIGHT"], *map(str, arguments)], capture_output=True, text=True)
    require(done.returncode == 2, f"{arguments} is refused")
    return done.stderr


def require_among(folder: Path, tensors: Tensors, start: str) -> None:
    """The tensors whose names have this start are these, apart from the counts of steps."""
    found = shardwright("inspect", folder, "--sha256")["tensors"]
    hashes = {name: one["sha256"] for name, one in found.items() if name.startswith(start) and name[-5:] != ".step"}
    require(hashes == {name: sha256(tensor) for name, tensor in tensors.items()}, f"{start}* in {folder}")


def keep_sample(checkpoint: Path, name: str, **lists: Tensors) -> None:
    """With `--samples`, adds a checkpoint to the tests' samples unless it is there, with the hashes of `lists`."""
    sample = Path("host/reshard-io/tests/trainers", name)
    if "--samples" not in sys.argv or sample.exists():
        return
    shutil.copytree(checkpoint, sample / "checkpoint", ignore=shutil.ignore_patterns("*.py"))
    for stem, tensors in lists.items():
        lines = [f"{sha256(tensors[key])[:16]} {list(tensors[key].shape)} {key}\n" for key in sorted(tensors)]
        (sample / f"{stem}.txt").write_text("".join(lines))


def check_runs(runs: Mapping[str, Any], check: Callable[[str, Any, Path], None]) -> int:
    """Checks the runs that the command line names, or else all, each in a folder of its own. Returns their number."""
    words = [word for word in sys.argv[1:] if word != "--samples"] or [""]
    chosen = {name: run for name, run in runs.items() if any(word in name for word in words)}
    for name, run in chosen.items():
        with tempfile.TemporaryDirectory() as folder:
            check(name, run, Path(folder))
    return len(chosen)
