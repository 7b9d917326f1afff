"""Packages that are unpacked rather than installed, as their requirements assume a GPU or a cluster."""

import subprocess
import sys
import types
from pathlib import Path


def unpack(requirement: str, *bare: str) -> None:
    """Makes a package importable. The `bare` packages within it run no `__init__.py`, which would import the rest."""
    folder = Path("target", requirement.replace("==", "-")).resolve()
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", str(folder)]
        subprocess.run([*install, requirement], check=True)
    sys.path.insert(0, str(folder))
    for name in bare:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
