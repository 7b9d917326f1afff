"""The MPI libraries that we compare with on one machine, and the settings that may be their best."""

import itertools
import os
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from _timing import output, workspace

SOURCE = str(Path(__file__).with_name("_mpi_collectives.c"))
INTEL_VERSION = "2021.19.0"
# Without both settings, a library may map and fault in a new temporary buffer on every large call.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 << 30)}
PLACES = ["in-place", "out-of-place"]


def algorithm(number: int) -> list[str]:
    """Makes Open MPI use one all-reduce: 4 is its ring, 5 its segmented ring and 6 Rabenseifner's."""
    return ["--mca", "coll_tuned_use_dynamic_rules", "1", "--mca", "coll_tuned_allreduce_algorithm", str(number)]


def seconds(lines: Sequence[str]) -> float:
    [line] = lines
    return float(line)


@dataclass
class Library:
    program: str
    launcher: Callable[[int], list[str]]
    settings: list[list[str]]
    """Further flags for the launcher."""

    def run(self, ranks: int, flags: Sequence[str], arguments: Sequence[str]) -> list[str]:
        return output([*self.launcher(ranks), *flags, self.program, *arguments], **KEEP_MEMORY)


def open_mpi(folder: Path, prefix: str, local: str) -> Library:
    output([f"{prefix}mpicc", "-O3", SOURCE, "-o", f"{folder}/allreduce"], OMPI_CC="gcc")
    flags = ["--oversubscribe", "--mca", "pml", "ob1", *local.split()]
    flags += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    bindings = [["--bind-to", "hwthread:overload-allowed"], ["--bind-to", "none"]]
    settings = [[*binding, *chosen] for binding, chosen in itertools.product(bindings, [[], algorithm(5)])]
    return Library(f"{folder}/allreduce", lambda ranks: [f"{prefix}mpirun", *flags, "-n", str(ranks)], settings)


def systems_open_mpi() -> Library:
    return open_mpi(workspace("open-mpi"), "", "--mca btl self,vader --mca oob_tcp_if_include lo")


def open_mpi_5() -> Library:
    folder = workspace("open-mpi-5")
    if not (folder / "env").exists():
        output(["micromamba", "create", "-q", "-y", "-p", f"{folder}/env", "-c", "conda-forge", "openmpi=5"])
    return open_mpi(folder, f"{folder}/env/bin/", "--mca btl self,sm")


def intel_mpi() -> Library:
    folder = workspace("intel-mpi")
    if not (folder / "include").exists():
        packages = [f"{name}=={INTEL_VERSION}" for name in ["impi_rt", "impi-devel"]]
        output([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--prefix", str(folder), *packages])
    linking = [f"-L{folder}/lib", "-lmpi", f"-Wl,-rpath,{folder}/lib"]
    output(["gcc", "-O3", f"-I{folder}/include", SOURCE, *linking, "-o", f"{folder}/allreduce"])
    variables = [f"I_MPI_ROOT={folder}", f"PATH={folder}/bin:{os.environ['PATH']}", "I_MPI_FABRICS=shm"]
    launcher = ["env", *variables, "mpiexec", *"-bootstrap fork -hosts 127.0.0.1 -localhost 127.0.0.1".split()]
    settings = [[], ["-genv", "I_MPI_PIN", "0"], ["-genv", "I_MPI_ADJUST_ALLREDUCE", "8"]]
    return Library(f"{folder}/allreduce", lambda ranks: [*launcher, "-n", str(ranks)], settings)


def libraries() -> dict[str, Library]:
    """Those that can be installed here."""
    found = {"Open MPI": systems_open_mpi()}
    if shutil.which("micromamba"):
        found["Open MPI 5"] = open_mpi_5()
    if platform.machine() == "x86_64":
        found["Intel MPI"] = intel_mpi()
    return found
