"""The MPI back end over TCP between network namespaces: the one-host bits, and errors when ranks or hosts are lost.

Needs root, iproute2 and Open MPI. The runtime's test program plays the ranks. Its suite compares
every result with an oracle, and fixed reductions with the hashes that were stored from one host.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from _cargo import executable
from _hosts import Hosts, ip

SHAPES = [[2, 2], [1, 3], [2, 1, 3]]


def role(name: str, program: str) -> list[str]:
    return ["-x", f"SHARDWRIGHT_TEST_ROLE=mpi {name}", program]


def run_suite(hosts: Hosts, shape: list[int], program: str) -> None:
    command = hosts.mpirun(shape, role(f"hosts {len(shape)}", program))
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0 and done.stdout.split() == ["done"] * sum(shape), done


def errors_after(
    hosts: Hosts, shape: list[int], program: str, sums: str, survivors: int, fault: Callable[[], None]
) -> tuple[list[str], float]:
    """What the first `survivors` ranks say after a `fault`, and the seconds from its end until all have.

    `sums` gives the timeout in seconds and the kind of buffer.
    The ranks check every sum that is reported as a success, and stop at their first error.
    """
    with tempfile.TemporaryDirectory() as folder:
        command = hosts.mpirun(shape, ["--enable-recovery", *role(f"until-cut {sums} {folder}", program)])
        job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert job.stdout and [job.stdout.readline() for _ in range(sum(shape))] == ["running\n"] * sum(shape)
        time.sleep(0.5)
        fault()
        start = time.monotonic()
        reports = [Path(folder, str(rank)) for rank in range(survivors)]
        while not all(report.exists() and report.read_text() for report in reports):
            assert time.monotonic() < start + 60 and job.poll() is None, "a rank got no error"
            time.sleep(0.1)
        return [report.read_text() for report in reports], time.monotonic() - start


def run_into_partition(program: str) -> None:
    with Hosts(2) as hosts:
        # A slow link makes it all but certain that a large message is under way at the cut.
        for host in (0, 1):
            hosts.limit(host, "100mbit")
        errors, _ = errors_after(hosts, [2, 2], program, "4 private", 4, lambda: hosts.cut(1))
    for rank, error in enumerate(errors):
        named = re.fullmatch(r"rank (\d) did not arrive within 4s", error)
        assert named and int(named[1]) // 2 != rank // 2, f"rank {rank}: {error}"


def signal_ranks(hosts: Hosts, index: int, program: str, number: int) -> None:
    for process in ip("netns", "pids", hosts.names[index]).split():
        if Path("/proc", process, "exe").resolve() == Path(program).resolve():
            os.kill(int(process), number)


def run_into_faults(program: str) -> None:
    """Rank 2 is alone on its host, so no neighbour can report it."""

    def kill(hosts: Hosts) -> None:
        # The others must be waiting by then, since Open MPI may end the job if it writes to a dead rank.
        signal_ranks(hosts, 1, program, signal.SIGSTOP)
        time.sleep(1)
        signal_ranks(hosts, 1, program, signal.SIGKILL)

    faults: dict[str, tuple[Callable[[Hosts], None], int, str]] = {
        "a killed rank": (kill, 600, "rank 2 is gone"),
        "a lost host": (lambda hosts: hosts.cut(1), 600, "rank 2 is gone"),
        "a stopped rank": (lambda hosts: signal_ranks(hosts, 1, program, signal.SIGSTOP), 18, "rank 2 did not arrive"),
    }

    def run(hosts: Hosts, name: str) -> None:
        fault, timeout, expected = faults[name]
        errors, seconds = errors_after(hosts, [2, 1], program, f"{timeout} small", 2, lambda: fault(hosts))
        assert all(error.startswith(expected) for error in errors), (name, errors)
        print(f"{name}: `{errors[0]}` after {seconds:.1f} s")

    # They mostly wait, so they run side by side.
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        list(pool.map(run, [stack.enter_context(Hosts(2)) for _ in faults], faults))


def main() -> None:
    program = executable(["--test", "runtime"])
    with Hosts(max(map(len, SHAPES))) as hosts:
        for shape in SHAPES:
            run_suite(hosts, shape, program)
    run_into_partition(program)
    run_into_faults(program)
    print(f"the suite and its hashes hold on the hosts {SHAPES}; in a partition all 4 ranks name the other side")


if __name__ == "__main__":
    main()
