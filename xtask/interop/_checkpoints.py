"""What the checks of `reshard` and `inspect` share."""

import hashlib
import json
import os
import subprocess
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
