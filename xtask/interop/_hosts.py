"""Several hosts on one machine: network namespaces on a private bridge, with no link to the outside.

It needs root and iproute2. Run as a program, this file stands in for `ssh` when Open MPI starts its daemons.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SUBNET = "10.213.0"
HOSTS_FILE = "SHARDWRIGHT_HOSTS_FILE"
NETWORKS = itertools.count()


def ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def on_host(name: str, hosts_file: str, command: Sequence[str]) -> list[str]:
    # Each host needs its own name, or Open MPI takes them all for one. The mount is private to the command.
    script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
    return ["ip", "netns", "exec", name, "unshare", "--uts", "sh", "-c", script, name, hosts_file, *command]


class Hosts:
    """Hosts 0 to `count` - 1, each with an interface `eth0`. They and their processes end with the `with` block."""

    def __init__(self, count: int) -> None:
        if os.geteuid() != 0 or not shutil.which("ip"):
            sys.exit("needs root and iproute2, to make network namespaces")
        prefix = f"sw{os.getpid()}n{next(NETWORKS)}"
        self.hub = f"{prefix}hub"
        self.names = [f"{prefix}h{index}" for index in range(count)]

    def __enter__(self) -> "Hosts":
        with contextlib.ExitStack() as cleanup:
            self.hosts_file = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "hosts"
            entries = [f"{self.address(index)} {name}\n" for index, name in enumerate(self.names)]
            self.hosts_file.write_text("".join(["127.0.0.1 localhost\n", *entries]))
            for name in [self.hub, *self.names]:
                ip("netns", "add", name)
                cleanup.callback(self._remove, name)
            ip("-n", self.hub, "link", "add", "br0", "up", "type", "bridge")
            for index, name in enumerate(self.names):
                ip("-n", self.hub, "link", "add", f"p{index}", "type", "veth", "peer", "name", "eth0", "netns", name)
                ip("-n", self.hub, "link", "set", f"p{index}", "master", "br0", "up")
                ip("-n", name, "address", "add", f"{self.address(index)}/24", "dev", "eth0")
                ip("-n", name, "link", "set", "eth0", "up")
                ip("-n", name, "link", "set", "lo", "up")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @staticmethod
    def _remove(name: str) -> None:
        # After a partition, a launcher cannot end its own processes.
        for process in ip("netns", "pids", name).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(process), signal.SIGKILL)
        ip("netns", "delete", name)

    def address(self, index: int) -> str:
        return f"{SUBNET}.{index + 1}"

    def command(self, index: int, command: Sequence[str]) -> list[str]:
        """The command line that runs `command` on a host."""
        return on_host(self.names[index], str(self.hosts_file), command)

    def mpirun(self, ranks_per_host: Sequence[int], command: Sequence[str]) -> list[str]:
        """The command line that runs `command`, which may start with more flags, under Open MPI over TCP."""
        settings = {
            "plm_rsh_agent": f"{sys.executable} {Path(__file__).resolve()}",
            "plm_rsh_no_tree_spawn": "1",
            "pml": "ob1",
            "btl": "self,vader,tcp",
            "btl_tcp_if_include": f"{SUBNET}.0/24",
            "oob_tcp_if_include": f"{SUBNET}.0/24",
            "mpi_yield_when_idle": "1",
        }
        flags = [word for setting in settings.items() for word in ("--mca", *setting)]
        slots = ",".join(f"{name}:{ranks}" for name, ranks in zip(self.names, ranks_per_host, strict=False))
        flags += ["--allow-run-as-root", "--bind-to", "none", "-H", slots, "-n", str(sum(ranks_per_host))]
        return self.command(0, ["env", f"{HOSTS_FILE}={self.hosts_file}", "mpirun", *flags, *command])

    def limit(self, index: int, rate: str) -> None:
        """Limits what a host sends, to a `rate` such as `1gbit`."""
        bucket = ["tbf", "rate", rate, "burst", "1mb", "latency", "50ms"]
        subprocess.run(["tc", "-n", self.names[index], "qdisc", "replace", "dev", "eth0", "root", *bucket], check=True)

    def cut(self, index: int) -> None:
        """Cuts a host off from all others."""
        ip("-n", self.hub, "link", "set", f"p{index}", "down")


if __name__ == "__main__":
    os.execvp("ip", on_host(sys.argv[1], os.environ[HOSTS_FILE], ["sh", "-c", " ".join(sys.argv[2:])]))
