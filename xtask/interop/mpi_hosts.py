"""The MPI back end over TCP between network namespaces: the one-host bits, and errors in a partition.

Needs root, iproute2 and Open MPI. The runtime's test program plays the ranks. Its suite compares
every result with an oracle, and fixed reductions with the hashes that were stored from one host.
"""

import re
import subprocess
import tempfile
import time
from pathlib import Path

from _cargo import executable
from _hosts import Hosts

SHAPES = [[2, 2], [1, 3], [2, 1, 3]]


def role(name: str, program: str) -> list[str]:
    return ["-x", f"SHARDWRIGHT_TEST_ROLE=mpi {name}", program]


def run_suite(hosts: Hosts, shape: list[int], program: str) -> None:
    command = hosts.mpirun(shape, role(f"hosts {len(shape)}", program))
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0 and done.stdout.split() == ["done"] * sum(shape), done


def run_into_partition(hosts: Hosts, program: str) -> None:
    """The ranks check every sum that is reported as a success, and stop at their first error."""
    # A slow link makes it all but certain that a large message is under way at the cut.
    for host in (0, 1):
        hosts.limit(host, "100mbit")
    with tempfile.TemporaryDirectory() as folder:
        command = hosts.mpirun([2, 2], role(f"until-cut {folder}", program))
        job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert job.stdout and [job.stdout.readline() for _ in range(4)] == ["running\n"] * 4
        time.sleep(0.5)
        hosts.cut(1)
        reports = [Path(folder, str(rank)) for rank in range(4)]
        deadline = time.monotonic() + 60
        while not all(report.exists() and report.read_text() for report in reports):
            assert time.monotonic() < deadline and job.poll() is None, "a rank got no error"
            time.sleep(0.1)
        for rank, report in enumerate(reports):
            named = re.fullmatch(r"rank (\d) did not arrive within 4s", report.read_text())
            assert named and int(named[1]) // 2 != rank // 2, f"rank {rank}: {report.read_text()}"


def main() -> None:
    program = executable(["--test", "runtime"])
    with Hosts(max(map(len, SHAPES))) as hosts:
        for shape in SHAPES:
            run_suite(hosts, shape, program)
        run_into_partition(hosts, program)
    print(f"the suite and its hashes hold on the hosts {SHAPES}; in a partition all 4 ranks name the other side")


if __name__ == "__main__":
    main()
