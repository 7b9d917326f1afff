"""NVIDIA's real libraries, as far as they go without a GPU: NVRTC compiles the kernel, and NCCL has what we call."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from _cargo import passed

NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
PACKAGES = [NVIDIA / "cu13", NVIDIA / "nccl"]


def compiles_against_the_headers(source: Path, *, quiet: bool = False) -> bool:
    folders = [f"-I{package}/include" for package in PACKAGES] + ["-Ihost/nccl/tests/stand_in"]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-DREAL_HEADERS", *folders, str(source)]
    return subprocess.run(command, capture_output=quiet, check=False).returncode == 0


def main() -> None:
    sources = sorted(Path("host/nccl/tests/stand_in").glob("*.cpp"))
    assert sources and all(map(compiles_against_the_headers, sources))
    with tempfile.TemporaryDirectory() as folder:
        # A function with another signature shows that the comparison can fail.
        control = Path(folder, "control.cpp")
        control.write_text('#include "device.h"\nextern "C" ncclResult_t ncclGroupEnd(int) { return ncclSuccess; }\n')
        assert not compiles_against_the_headers(control, quiet=True)
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(f"{package}/lib" for package in PACKAGES)}
    command = ["cargo", "test", "-p", "shardwright-nccl", "--lib", "--", "--ignored"]
    count = passed(subprocess.run(command, env=environment, capture_output=True, text=True, check=False))
    print(f"{count} tests pass on the real NVRTC and NCCL, and the stand-in has the signatures of their headers")


if __name__ == "__main__":
    main()
