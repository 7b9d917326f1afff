"""Our all-reduce on slow links between network namespaces, and a model of large clusters.

It needs root and iproute2.
"""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from _timing import SIZES, duration, our_bench, our_seconds, output, print_table, processor

sys.path.append(str(Path(__file__).parents[1] / "interop"))
from _hosts import Hosts  # noqa: E402

SHAPES = {"2 × 2": [2, 2], "8 × 1": [1] * 8}
LINK_BYTES_PER_SECOND = 1e9 / 8
# A full frame has 1,514 bytes, of which 1,448 are the message's.
PAYLOAD_SHARE = 1448 / 1514


def time_ours(hosts: Hosts, shape: list[int], size: int) -> float:
    return our_seconds(output(hosts.mpirun(shape, our_bench(size, "--backend", "mpi", "--no-pin"))))


def print_slow_links(hosts: Hosts) -> None:
    size, rows = SIZES["64 MiB"], []
    for host in range(8):
        hosts.limit(host, "1gbit")
    for name, shape in SHAPES.items():
        seconds = time_ours(hosts, shape, size)
        least = 2 * (1 - 1 / len(shape)) * size / (LINK_BYTES_PER_SECOND * PAYLOAD_SHARE)
        rows.append([name, f"{seconds:.3f} s", f"{least:.3f} s", f"{least / seconds:.0%}"])
    print_table(["64 MiB at 1 Gbit/s", "Ours", "The least that the link allows", "Share"], rows)


def schedule(servers: int, devices: int, size: int, *flags: str) -> Any:
    command = [os.environ["SHARDWRIGHT"], "schedule", "all-reduce", "--json", "--rank", "0", "--cluster", "ascend-a2"]
    command += ["--servers", str(servers), "--per-server", str(devices), "--elements", str(size // 4)]
    return json.loads("".join(output([*command, *flags])))


def model_row(servers: int, label: str, size: int) -> list[str]:
    listing = schedule(servers, 8, size)
    # The timeline holds all ranks at once, so it is drawn for one rail: a device of each server, with its share.
    with tempfile.NamedTemporaryFile() as trace:
        schedule(servers, 1, max(8, size // 8), "--trace", trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    steps = itertools.chain.from_iterable(listing["ranks"][0]["stages"])
    transfers = itertools.chain.from_iterable(step["action"].get("exchange", []) for step in steps)
    sent = [4 * one["region"]["len"] for one in transfers if one["direction"] == "send" and one["peer"] >= 8]
    microseconds = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    return [f"{servers:,} × 8", label, str(len(sent)), f"{min(sent):,} B", duration(microseconds / 1e6)]


def print_model() -> None:
    cases = itertools.product({"8 B": 8, "256 MiB": 256 << 20}.items(), [32, 256, 2048])
    rows = [model_row(servers, label, size) for (label, size), servers in cases]
    print_table(
        ["Servers × devices", "Size", "Rounds between servers", "Smallest message", "Modelled time between servers"],
        rows,
    )


def main() -> None:
    print(processor(), end="\n\n")
    with Hosts(8) as hosts:
        print_slow_links(hosts)
    print_model()


if __name__ == "__main__":
    main()
