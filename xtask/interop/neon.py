"""The NEON kernels, under qemu, give the hashes that x86-64 gives.

Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
"""

import shutil
import sys
from pathlib import Path

from _cargo import passed, test_with_own_std

TARGET = "aarch64-unknown-linux-gnu"
VARIABLES = {
    "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER": "aarch64-linux-gnu-gcc",
    "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER": "qemu-aarch64 -L /usr/aarch64-linux-gnu",
}


def main() -> None:
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        sys.exit("needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    kernels = test_with_own_std(TARGET, ["--lib"], VARIABLES)
    count = passed(kernels) + passed(test_with_own_std(TARGET, ["--test", "runtime", "threads::the_suite"], VARIABLES))
    assert "neon_is_detected ... ok" in kernels.stdout
    hashes = Path("host/det-runtime/tests/stored/reductions.txt").read_text().splitlines()
    print(f"{len(hashes)} hashes from x86-64 hold on aarch64, with NEON and without, in {count} tests")


if __name__ == "__main__":
    main()
