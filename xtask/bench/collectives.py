"""Our all-reduce beside MPI's and Gloo's on one machine: speed, and how many elements a change of ranks changes."""

import itertools
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import _gloo
import _mpi
import matplotlib.pyplot as plt
import numpy as np
from _timing import SIZES, Race, fastest, our_bench, our_seconds, output, print_table, processor
from safetensors.numpy import load_file, save_file

LEAVES = 24
PLOT = Path("target/bench/collectives.png")
SHARDWRIGHT = os.environ["SHARDWRIGHT"]
OURS = {
    "Ordinary buffers": ["--backend", "shm"],
    "Registered": ["--backend", "shm", "--buffers", "registered"],
    "Threads": ["--backend", "threads"],
}
# The bytes of a call, and of all the buffers that take turns.
CASES = {label: (size, 0) for label, size in SIZES.items()} | {"1 MiB, cold": (1 << 20, 256 << 20)}

# For each number of ranks, a race for each case.
Races = dict[int, dict[str, Race]]


def race(libraries: dict[str, _mpi.Library], ranks: int, size: int, rotate: int) -> Race:
    def time_ours(flags: list[str]) -> float:
        return our_seconds(output(our_bench(size, *flags, "--ranks", str(ranks), "--rotate", str(rotate))))

    def time_mpi(library: _mpi.Library, flags: list[str], place: str) -> float:
        return _mpi.seconds(library.run(ranks, flags, [place, str(rotate), str(size)]))

    peers = {
        name: fastest([partial(time_mpi, library, flags, place) for flags in library.settings for place in _mpi.PLACES])
        for name, library in libraries.items()
    }
    return Race(peers | {name: partial(time_ours, flags) for name, flags in OURS.items()})


def print_speed(races: Races, peers: list[str]) -> None:
    rows = []
    for ranks, label in itertools.product(races, CASES):
        one = races[ranks][label]
        ours = [f"{one.time(name)}, {one.times_as_fast(name, peers):.1f}×" for name in OURS]
        rows.append([str(ranks), label, *map(one.time, peers), *ours])
    print_table(["Ranks", "Size", *peers, *OURS], rows)


def plot(races: Races, peers: list[str]) -> None:
    figure, panels = plt.subplots(1, len(races), figsize=(9, 3.2), sharey=True, layout="constrained")
    places = np.arange(len(CASES))
    for panel, (ranks, by_case) in zip(panels, races.items(), strict=True):
        for shift, name in enumerate(OURS, start=-1):
            ratios = [one.times_as_fast(name, peers) for one in by_case.values()]
            panel.bar_label(panel.bar(places + 0.28 * shift, ratios, 0.26, label=name), fmt="%.1f", fontsize=8)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(places, list(CASES), fontsize=8)
        panel.set_title(f"f32 all-reduce on {ranks} ranks")
    panels[0].set_ylabel("times as fast as the fastest peer")
    panels[0].legend(frameon=False)
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=100)


def print_drift(folder: Path, open_mpi_library: _mpi.Library) -> None:
    leaves = np.random.default_rng(0).standard_normal((LEAVES, 1 << 16), dtype=np.float32)
    leaves.tofile(folder / "leaves")
    files, result = [str(folder / f"{leaf}.safetensors") for leaf in range(LEAVES)], folder / "result"
    for leaf, file in zip(leaves, files, strict=True):
        save_file({"leaf": leaf}, file)

    def ours(ranks: int) -> Any:
        output([SHARDWRIGHT, "sum", *files, "--output", str(result), "--backend", "shm", "--ranks", str(ranks)])
        return load_file(result)["leaf"].copy()

    def open_mpi(ranks: int) -> Any:
        open_mpi_library.run(ranks, [], ["sum", str(folder / "leaves"), str(LEAVES), str(result)])
        return np.fromfile(result, np.float32)

    libraries: dict[str, Callable[[int], Any]] = {
        "Open MPI": open_mpi,
        "Gloo": lambda ranks: _gloo.sum_leaves(ranks, leaves),
        "Shardwright": ours,
    }
    others, rows = [1, 2, 3, 6, 8], []
    for name, total in libraries.items():
        on_four = total(4)
        assert np.allclose(on_four, leaves.sum(axis=0), atol=1e-4), name
        rows.append([name, *(f"{np.mean(total(ranks) != on_four):.0%}" for ranks in others)])
    print_table(["From 4 ranks to", *map(str, others)], rows)


def main() -> None:
    libraries = _mpi.libraries()
    print(processor(), end="\n\n")
    races = {ranks: {label: race(libraries, ranks, *case) for label, case in CASES.items()} for ranks in [2, 4]}
    print_speed(races, list(libraries))
    plot(races, list(libraries))
    with tempfile.TemporaryDirectory() as folder:
        print_drift(Path(folder), libraries["Open MPI"])
    print(f"the plot is {PLOT}")


if __name__ == "__main__":
    main()
