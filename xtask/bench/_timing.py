"""What the comparisons of collectives share: running contenders in turn, and printing their times."""

import json
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

SIZES = {"8 B": 8, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
ROUNDS = 9

Run = Callable[[], float]
"""Times one contender on one size, in seconds."""


def output(command: Sequence[str], **variables: str) -> list[str]:
    done = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()


def our_bench(size: int, *flags: str) -> list[str]:
    return [os.environ["SHARDWRIGHT"], "bench", "all-reduce", "--json", "--bytes", str(size), *flags]


def our_seconds(lines: Sequence[str]) -> float:
    [row] = map(json.loads, lines)
    assert row["wrong"] == 0, row
    return float(row["seconds"])


def fastest(settings: Sequence[Run]) -> Run:
    """Tries each setting of a peer twice, so that a slow spell of the machine does not hide the best."""
    tries = [[run() for run in settings] for _ in range(2)]
    return settings[int(np.min(tries, axis=0).argmin())]


class Race:
    """Contenders that have run in turn, several times over."""

    def __init__(self, contenders: dict[str, Run]) -> None:
        rounds = np.array([[run() for run in contenders.values()] for _ in range(ROUNDS)])
        self._seconds = dict(zip(contenders, rounds.T, strict=True))

    def time(self, name: str) -> str:
        return duration(float(np.median(self._seconds[name])))

    def times_as_fast(self, name: str, peers: Iterable[str]) -> float:
        """Against the fastest peer. Times are divided within a round, because a shared machine's speed drifts."""
        return min(float(np.median(self._seconds[peer] / self._seconds[name])) for peer in peers)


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
