"""Four collectives beside Open MPI's in under five minutes, on one host and over TCP between network namespaces.

It needs root and iproute2. `collectives` and `network` time the all-reduce for longer, and against more settings.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import _mpi
import numpy as np
from _timing import SIZES, duration, output, print_table, processor

sys.path.append(str(Path(__file__).parents[1] / "interop"))
from _hosts import Hosts  # noqa: E402

ROUNDS = 3
SHAPES = {"2 × 2": [2, 2], "8 × 1": [1] * 8}
# A run of 64 MiB on eight hosts takes seconds, so only the all-reduce gets one.
LABELS = {
    "all-reduce": list(SIZES),
    "reduce-scatter": ["4 KiB", "1 MiB"],
    "all-gather": ["4 KiB", "1 MiB"],
    "all-to-all": ["4 KiB", "1 MiB"],
}

Launch = Callable[[Sequence[str]], list[str]]
"""Makes the command line that runs a program, which may follow flags of `mpirun`, on all ranks."""


def sizes_of(collective: str) -> str:
    return ",".join(str(SIZES[label]) for label in LABELS[collective])


def time_ours(launch: Launch, flags: Sequence[str], collective: str) -> list[float]:
    command = [os.environ["SHARDWRIGHT"], "bench", collective, "--json", "--bytes", sizes_of(collective), *flags]
    rows = [json.loads(line) for line in output(launch(command))]
    assert all(row["wrong"] == 0 for row in rows), rows
    return [row["seconds"] for row in rows]


def time_mpi(launch: Launch, setting: Sequence[str], collective: str) -> list[float]:
    command = launch([*setting, "0", sizes_of(collective), collective])
    return [float(line) for line in output(command, **_mpi.KEEP_MEMORY)]


def race(shape: str, ours: Callable[[str], list[float]], launch: Launch, program: str) -> list[list[str]]:
    rows = []
    for collective, labels in LABELS.items():
        settings = [[program, place] for place in _mpi.PLACES]
        if collective == "all-reduce":
            settings[1] = [*_mpi.algorithm(4), program, "in-place"]
        # By round, then contender, then size.
        times = np.array(
            [[ours(collective), *(time_mpi(launch, one, collective) for one in settings)] for _ in range(ROUNDS)]
        )
        medians = np.median(times, axis=0)
        ratios = np.median(times[:, 1:] / times[:, :1], axis=0).min(axis=0)
        for label, own, peer, ratio in zip(labels, medians[0], medians[1:].min(axis=0), ratios, strict=True):
            rows.append([shape, collective, label, duration(peer), duration(own), f"{ratio:.2f}"])
    return rows


def main() -> None:
    print(processor(), end="\n\n")
    library = _mpi.systems_open_mpi()
    header = ["Hosts × ranks", "Collective", "Size", "Open MPI", "Ours", "Times as fast"]
    ours = partial(time_ours, list, ["--backend", "shm", "--ranks", "2"])
    print_table(header, race("1 × 2", ours, lambda command: [*library.launcher(2), *command], library.program))
    with Hosts(max(map(len, SHAPES.values()))) as hosts:
        for name, shape in SHAPES.items():
            launch = partial(hosts.mpirun, shape)
            ours = partial(time_ours, launch, ["--backend", "mpi", "--no-pin"])
            print_table(header, race(name, ours, launch, library.program))


if __name__ == "__main__":
    main()
