"""What the comparisons of collectives share: running contenders in turn, and printing their times."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
ROUNDS = 5

Contender = Callable[[], list[float]]
"""One run, which gives the seconds for each size."""


def output(command: Sequence[str], **variables: str) -> list[str]:
    done = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()


def our_bench(sizes: Sequence[int], *flags: str) -> list[str]:
    return [os.environ["SHARDWRIGHT"], "bench", "all-reduce", "--json", "--bytes", ",".join(map(str, sizes)), *flags]


def our_seconds(lines: Sequence[str]) -> list[float]:
    rows = [json.loads(line) for line in lines]
    assert all(row["wrong"] == 0 for row in rows), rows
    return [row["seconds"] for row in rows]


def best_of(settings: Sequence[Contender]) -> list[Contender]:
    """Tries all settings of a peer once, and keeps those that are the fastest for some size."""
    times = np.array([run() for run in settings])
    return [settings[index] for index in sorted(set(times.argmin(axis=0)))]


def in_turn(contenders: dict[str, list[Contender]], rounds: int = ROUNDS) -> dict[str, list[float]]:
    """Runs all in turn, several times over. Each name gets, for each size, the median of its best setting."""
    runs = [{name: [run() for run in settings] for name, settings in contenders.items()} for _ in range(rounds)]
    return {name: list(np.median([one[name] for one in runs], axis=0).min(axis=0)) for name in contenders}


def processor() -> str:
    fields = dict(line.partition(":")[::2] for line in output(["lscpu"], LC_ALL="C"))
    model = ", ".join(fields.get(key, "unknown").strip() for key in ["Model name", "CPU family", "Model"])
    return f"{model} (name, family, model); {os.cpu_count()} cores; load {os.getloadavg()[0]:.1f}"


def workspace(name: str) -> Path:
    """A folder that keeps a peer's build between runs."""
    folder = Path("target/bench", name).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"
