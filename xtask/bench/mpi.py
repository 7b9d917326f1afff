"""Four collectives beside Open MPI's in under five minutes, on one host and over TCP between network namespaces.

It needs root and iproute2. `collectives` and `network` time the all-reduce for longer, and against more settings.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import _mpi
import numpy as np
from _timing import SIZES, duration, output, print_table, processor

sys.path.append(str(Path(__file__).parents[1] / "interop"))
from _hosts import Hosts  # noqa: E402

# Rounds repeat while there is time for another.
SECONDS = 280
SHAPES = {"2 × 2": [2, 2], "8 × 1": [1] * 8}
# A run of 64 MiB on eight hosts takes seconds, so only the all-reduce gets one.
LABELS = {
    "all-reduce": list(SIZES),
    "reduce-scatter": ["4 KiB", "1 MiB"],
    "all-gather": ["4 KiB", "1 MiB"],
    "all-to-all": ["4 KiB", "1 MiB"],
}

Run = Callable[[], list[float]]
"""Times one contender on each size of a collective, in seconds."""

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


def contenders(launch: Launch, ours: Callable[[str], list[float]], program: str, collective: str) -> list[Run]:
    """Ours, and then Open MPI with the settings that may be its best."""
    settings = [[program, place] for place in _mpi.PLACES]
    if collective == "all-reduce":
        settings[1] = [*_mpi.algorithm(4), program, "in-place"]
    return [partial(ours, collective), *(partial(time_mpi, launch, setting, collective) for setting in settings)]


def print_results(times: dict[tuple[str, str], list[list[list[float]]]]) -> None:
    """The times of a shape and a collective are by round, then contender, then size."""
    rows = []
    for (shape, collective), rounds in times.items():
        seconds = np.array(rounds)
        medians = np.median(seconds, axis=0)
        ratios = np.median(seconds[:, 1:] / seconds[:, :1], axis=0).min(axis=0)
        by_size = zip(LABELS[collective], medians[1:].min(axis=0), medians[0], ratios, strict=True)
        rows += [[shape, collective, label, duration(a), duration(b), f"{ratio:.2f}"] for label, a, b, ratio in by_size]
    print_table(["Hosts × ranks", "Collective", "Size", "Open MPI", "Ours", "Times as fast"], rows)


def main() -> None:
    start = time.monotonic()
    print(processor(), end="\n\n")
    library = _mpi.systems_open_mpi()
    with Hosts(max(map(len, SHAPES.values()))) as hosts:
        on_one_host = partial(time_ours, list, ["--backend", "shm", "--ranks", "2"])
        shapes = {"1 × 2": (lambda command: [*library.launcher(2), *command], on_one_host)}
        for name, shape in SHAPES.items():
            launch = partial(hosts.mpirun, shape)
            shapes[name] = (launch, partial(time_ours, launch, ["--backend", "mpi", "--no-pin"]))
        races = {(name, one): contenders(*shapes[name], library.program, one) for name in shapes for one in LABELS}
        times: dict[tuple[str, str], list[list[list[float]]]] = {key: [] for key in races}
        rounds = 0
        while (time.monotonic() - start) * (rounds + 1) < SECONDS * rounds or rounds == 0:
            for key, runs in races.items():
                times[key].append([run() for run in runs])
            rounds += 1
    print_results(times)
    print(f"{rounds} rounds in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
