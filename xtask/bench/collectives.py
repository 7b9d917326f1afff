"""Our all-reduce beside Open MPI's and Gloo's: speed, and how many elements a change of ranks changes."""

import itertools
import json
import os
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import _gloo
import matplotlib.pyplot as plt
import numpy as np
from safetensors.numpy import load_file, save_file

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
ROUNDS = 5
LEAVES = 24
PLOT = Path("target/bench/collectives.png")
SHARDWRIGHT = os.environ["SHARDWRIGHT"]
OURS = {
    "ordinary": ["--backend", "shm"],
    "registered": ["--backend", "shm", "--buffers", "registered"],
    "threads": ["--backend", "threads"],
}
BOUND = ["--bind-to", "hwthread:overload-allowed"]
SEGMENTED_RING = ["--mca", "coll_tuned_use_dynamic_rules", "1", "--mca", "coll_tuned_allreduce_algorithm", "5"]

# Seconds for each size, by contender.
Times = dict[str, list[float]]


def output(command: list[str], **variables: str) -> list[str]:
    done = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()


def mpirun(ranks: int, arguments: list[str]) -> list[str]:
    local = "--oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo".split()
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    # Without both settings, Open MPI may map and fault in a new temporary buffer on every large call.
    keep_memory = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
    return output(["mpirun", *local, *as_root, "-n", str(ranks), *arguments], **keep_memory)


def time_ours(run: Callable[[list[str]], list[str]], flags: list[str]) -> list[float]:
    sizes = ",".join(map(str, SIZES.values()))
    rows = [json.loads(line) for line in run([SHARDWRIGHT, "bench", "all-reduce", "--json", "--bytes", sizes, *flags])]
    assert all(row["wrong"] == 0 for row in rows), rows
    return [row["seconds"] for row in rows]


def time_open_mpi(ranks: int, arguments: list[str]) -> list[float]:
    return [float(line.split()[1]) for line in mpirun(ranks, [*arguments, *map(str, SIZES.values())])]


def time_memcpy() -> list[float]:
    def one(size: int) -> float:
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        return statistics.median(timeit.repeat(lambda: np.copyto(target, source), number=4, repeat=9)) / 4

    return [one(size) for size in SIZES.values()]


def measure(ranks: int, program: str) -> Times:
    """Runs all contenders in turn, several times over, and takes medians."""
    shape = ["--ranks", str(ranks)]
    contenders: dict[str, Callable[[], list[float]]] = {
        name: partial(time_ours, output, flags + shape) for name, flags in OURS.items()
    }
    contenders["bf16"] = partial(time_ours, output, [*OURS["ordinary"], *shape, "--dtype", "bf16"])
    contenders["bf16 registered"] = partial(time_ours, output, [*OURS["registered"], *shape, "--dtype", "bf16"])
    no_sharing = ["--backend", "mpi", "--servers", str(ranks), "--per-server", "1"]
    contenders["over MPI"] = partial(time_ours, partial(mpirun, ranks), no_sharing)
    settings = itertools.product([BOUND, ["--bind-to", "none"]], [[], SEGMENTED_RING], ["in-place", "out-of-place"])
    for index, (binding, algorithm, place) in enumerate(settings):
        contenders[f"Open MPI {index}"] = partial(time_open_mpi, ranks, [*binding, *algorithm, program, place])
    contenders["Gloo"] = partial(_gloo.seconds, ranks, list(SIZES.values()))
    contenders["memcpy"] = time_memcpy

    rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    times: Times = {name: list(np.median([one[name] for one in rounds], axis=0)) for name in contenders}
    times["Open MPI"] = list(np.min([times[name] for name in contenders if name.startswith("Open MPI")], axis=0))
    times["peer"] = list(np.minimum(times["Open MPI"], times["Gloo"]))
    return times


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def print_speed(by_ranks: dict[int, Times]) -> None:
    speed, more = [], []
    for (ranks, times), (index, (label, size)) in itertools.product(by_ranks.items(), enumerate(SIZES.items())):
        at = {name: seconds[index] for name, seconds in times.items()}
        ours = [f"{duration(at[name])}, {at['peer'] / at[name]:.1f}×" for name in OURS]
        speed.append([str(ranks), label, duration(at["Open MPI"]), duration(at["Gloo"]), *ours])
        if size >= 1 << 20:
            memcpy = " / ".join(f"{at['memcpy'] / at[name]:.0%}" for name in ["ordinary", "registered"])
            bf16 = f"{at['ordinary'] / at['bf16']:.0%} / {at['registered'] / at['bf16 registered']:.0%}"
            more.append([str(ranks), label, memcpy, bf16, f"{at['over MPI'] / at['Open MPI']:.2f}"])
    print_table(["Ranks", "Size", "Open MPI", "Gloo", "Ordinary buffers", "Registered", "Threads"], speed)
    print_table(["Ranks", "Size", "Share of `memcpy`", "bf16 against f32", "MPI back end's time"], more)


def plot(by_ranks: dict[int, Times]) -> None:
    figure, panels = plt.subplots(1, len(by_ranks), figsize=(9, 3.2), sharey=True, layout="constrained")
    places = np.arange(len(SIZES))
    for panel, (ranks, times) in zip(panels, by_ranks.items(), strict=True):
        for shift, name in enumerate(OURS, start=-1):
            ratios = np.divide(times["peer"], times[name])
            panel.bar_label(panel.bar(places + 0.28 * shift, ratios, 0.26, label=name), fmt="%.1f", fontsize=8)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(places, list(SIZES))
        panel.set_title(f"f32 all-reduce on {ranks} ranks")
    panels[0].set_ylabel("times as fast as the faster peer")
    panels[0].legend(frameon=False)
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=100)


def print_drift(folder: Path, program: str) -> None:
    leaves = np.random.default_rng(0).standard_normal((LEAVES, 1 << 16), dtype=np.float32)
    leaves.tofile(folder / "leaves")
    files, result = [str(folder / f"{leaf}.safetensors") for leaf in range(LEAVES)], folder / "result"
    for leaf, file in zip(leaves, files, strict=True):
        save_file({"leaf": leaf}, file)

    def ours(ranks: int) -> Any:
        output([SHARDWRIGHT, "sum", *files, "--output", str(result), "--backend", "shm", "--ranks", str(ranks)])
        return load_file(result)["leaf"].copy()

    def open_mpi(ranks: int) -> Any:
        mpirun(ranks, [program, "sum", str(folder / "leaves"), str(LEAVES), str(result)])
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
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/allreduce"
        output(["mpicc", "-O2", str(Path(__file__).with_name("_mpi_allreduce.c")), "-o", program])
        by_ranks = {ranks: measure(ranks, program) for ranks in [2, 4]}
        print_speed(by_ranks)
        plot(by_ranks)
        print_drift(Path(folder), program)
    print(f"the plot is {PLOT}")


if __name__ == "__main__":
    main()
