"""Under the real torchrun and Open MPI, three processes write the bytes that one does, and report once.

Needs Open MPI.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from _checkpoints import require, shardwright
from launchers import OPEN_MPI, SETTINGS, TORCHRUN

DEGREES = ["--tp", "4", "--pp", "2"]
LAUNCHERS = {"torchrun": [*TORCHRUN, "--nproc-per-node=3"], "mpirun": [*OPEN_MPI, "-n", "3"]}


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report = shardwright("reshard", "examples/tiny-llama", folder / "alone", *DEGREES)
        for launcher, words in LAUNCHERS.items():
            command = [os.environ["SHARDWRIGHT"], "reshard", "examples/tiny-llama", str(folder / launcher), *DEGREES]
            printed = subprocess.check_output([*words, *command, "--json"], env=os.environ | SETTINGS, timeout=120)
            require(json.loads(printed) == report, f"one report under {launcher}")
            require(contents(folder / launcher) == contents(folder / "alone"), f"the bytes under {launcher}")
        require({path.name for path in folder.iterdir()} == {"alone", *LAUNCHERS}, "nothing else is left")
    print(f"{' and '.join(LAUNCHERS)} share a reshard, with the same bytes")


if __name__ == "__main__":
    main()
