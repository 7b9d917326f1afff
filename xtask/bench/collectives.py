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
from _timing import SIZES, best_of, duration, in_turn, our_bench, our_seconds, output, print_table, processor
from safetensors.numpy import load_file, save_file

LEAVES = 24
PLOT = Path("target/bench/collectives.png")
SHARDWRIGHT = os.environ["SHARDWRIGHT"]
OURS = {
    "Ordinary buffers": ["--backend", "shm"],
    "Registered": ["--backend", "shm", "--buffers", "registered"],
    "Threads": ["--backend", "threads"],
}
# Each run of a contender times these sizes on one buffer, and then one size on many buffers in turn.
RUNS = [(0, list(SIZES.values())), (256 << 20, [1 << 20])]
LABELS = [*SIZES, "1 MiB, cold"]

# Seconds for each label, by contender.
Times = dict[str, list[float]]


def time_ours(flags: list[str]) -> list[float]:
    runs = [output(our_bench(sizes, *flags, "--rotate", str(rotate))) for rotate, sizes in RUNS]
    return our_seconds(sum(runs, []))


def time_mpi(library: _mpi.Library, ranks: int, flags: list[str], place: str) -> list[float]:
    runs = [library.run(ranks, flags, [place, *map(str, [rotate, *sizes])]) for rotate, sizes in RUNS]
    return _mpi.seconds(sum(runs, []))


def measure(ranks: int, libraries: dict[str, _mpi.Library]) -> Times:
    contenders: dict[str, list[Callable[[], list[float]]]] = {
        name: [partial(time_ours, [*flags, "--ranks", str(ranks)])] for name, flags in OURS.items()
    }
    for name, library in libraries.items():
        settings = itertools.product(library.settings, _mpi.PLACES)
        contenders[name] = best_of([partial(time_mpi, library, ranks, flags, place) for flags, place in settings])
    times = in_turn(contenders)
    return times | {"peer": list(np.min([times[name] for name in libraries], axis=0))}


def print_speed(by_ranks: dict[int, Times], peers: list[str]) -> None:
    rows = []
    for (ranks, times), (index, label) in itertools.product(by_ranks.items(), enumerate(LABELS)):
        at = {name: seconds[index] for name, seconds in times.items()}
        ours = [f"{duration(at[name])}, {at['peer'] / at[name]:.1f}×" for name in OURS]
        rows.append([str(ranks), label, *(duration(at[name]) for name in peers), *ours])
    print_table(["Ranks", "Size", *peers, *OURS], rows)


def plot(by_ranks: dict[int, Times]) -> None:
    figure, panels = plt.subplots(1, len(by_ranks), figsize=(9, 3.2), sharey=True, layout="constrained")
    places = np.arange(len(LABELS))
    for panel, (ranks, times) in zip(panels, by_ranks.items(), strict=True):
        for shift, name in enumerate(OURS, start=-1):
            ratios = np.divide(times["peer"], times[name])
            panel.bar_label(panel.bar(places + 0.28 * shift, ratios, 0.26, label=name), fmt="%.1f", fontsize=8)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(places, LABELS, fontsize=8)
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
    by_ranks = {ranks: measure(ranks, libraries) for ranks in [2, 4]}
    print_speed(by_ranks, list(libraries))
    plot(by_ranks)
    with tempfile.TemporaryDirectory() as folder:
        print_drift(Path(folder), libraries["Open MPI"])
    print(f"the plot is {PLOT}")


if __name__ == "__main__":
    main()
