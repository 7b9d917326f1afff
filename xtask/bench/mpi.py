"""Four collectives beside MPI's, on one host and over TCP between network namespaces.

It needs root and iproute2, and takes about two minutes a round.
"""

import argparse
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

SHAPES = {"2 × 2": [2, 2], "8 × 1": [1] * 8}
OTHER_SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
COLLECTIVES = {"all-reduce": SIZES} | dict.fromkeys(["reduce-scatter", "all-gather", "all-to-all"], OTHER_SIZES)

Run = Callable[[], list[float]]
"""Times one contender on each size of a collective, in seconds."""

Launch = Callable[[Sequence[str]], list[str]]
"""Makes the command line that runs a program, which may follow flags of `mpirun`, on all ranks."""


def listed(sizes: dict[str, int]) -> str:
    return ",".join(map(str, sizes.values()))


def time_ours(launch: Launch, flags: Sequence[str], collective: str) -> list[float]:
    command = [os.environ["SHARDWRIGHT"], "bench", collective, "--json", "--bytes", listed(COLLECTIVES[collective])]
    rows = [json.loads(line) for line in output(launch([*command, *flags]))]
    assert all(row["wrong"] == 0 for row in rows), rows
    return [row["seconds"] for row in rows]


def time_mpi(launch: Launch, setting: Sequence[str], collective: str) -> list[float]:
    command = launch([*setting, "0", listed(COLLECTIVES.get(collective, SIZES)), collective])
    return [float(line) for line in output(command, **_mpi.KEEP_MEMORY)]


class Race:
    """Contenders for one collective on one shape, which run in turn with the peer's settings."""

    def __init__(self, collective: str, contenders: dict[str, Run], peers: Sequence[Run]) -> None:
        self._sizes = COLLECTIVES[collective]
        self._names = list(contenders)
        self._runs = [*contenders.values(), *peers]
        self._rounds: list[list[list[float]]] = []

    def run_round(self) -> None:
        self._rounds.append([run() for run in self._runs])

    def rows(self) -> list[list[str]]:
        """Each size is compared with the setting that is fastest for it."""
        own, peers = np.split(np.array(self._rounds), [len(self._names)], axis=1)
        best = np.median(peers, axis=0).min(axis=0)
        rows = []
        for name, seconds in zip(self._names, own.swapaxes(0, 1), strict=True):
            ratios = np.median(peers / seconds[:, None], axis=0).min(axis=0)
            by_size = zip(self._sizes, best, np.median(seconds, axis=0), ratios, strict=True)
            for size, peer, time, ratio in by_size:
                rows.append([name, size, duration(peer), duration(time), f"{ratio:.2f}"])
        return rows


def on_one_host(libraries: Sequence[_mpi.Library], collective: str) -> Race:
    settings = [[*one.launcher(2), one.program, place] for one in libraries for place in _mpi.PLACES]
    flags = ["--backend", "shm", "--ranks", "2", "--buffers"]
    ours: dict[str, Run] = {
        collective: partial(time_ours, list, [*flags, "private"], collective),
        f"{collective}, registered": partial(time_ours, list, [*flags, "registered"], collective),
    }
    return Race(collective, ours, [partial(time_mpi, list, setting, collective) for setting in settings])


def between_hosts(hosts: Hosts, shape: list[int], program: str, collective: str) -> Race:
    launch = partial(hosts.mpirun, shape)
    contenders: dict[str, Run] = {collective: partial(time_ours, launch, ["--backend", "mpi", "--no-pin"], collective)}
    settings = [[program, place] for place in _mpi.PLACES]
    if collective == "all-reduce":
        settings[1:] = [[*_mpi.algorithm(number), program, "in-place"] for number in (4, 6)]
    if collective == "all-reduce" and max(shape) == 1:
        for limit in ("bare", "staged"):
            contenders[f"{limit} loop in C"] = partial(time_mpi, launch, [program, "out-of-place"], limit)
    return Race(collective, contenders, [partial(time_mpi, launch, setting, collective) for setting in settings])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    libraries = _mpi.libraries()
    print(processor(), end="\n\n")
    with Hosts(max(map(len, SHAPES.values()))) as hosts:
        # `collectives` times the all-reduce on one host.
        races = [("1 × 2", on_one_host(list(libraries.values()), one)) for one in COLLECTIVES if one != "all-reduce"]
        for name, shape in SHAPES.items():
            races += [(name, between_hosts(hosts, shape, libraries["Open MPI"].program, one)) for one in COLLECTIVES]
        for _, race in races * rounds:
            race.run_round()
    rows = [[shape, *row] for shape, race in races for row in race.rows()]
    print_table(["Hosts × ranks", "Contender", "Size", "The fastest MPI", "Its time", "Times as fast"], rows)


if __name__ == "__main__":
    main()
