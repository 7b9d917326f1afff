"""AddressSanitizer finds no use of freed memory after a fault, and does find one once a guard is taken out.

It watches the heap: the buffers of threads, and those that the loopback network still holds after a
rank is killed or cut off. It cannot see into memory that processes share; a test of its own covers that.
"""

import platform
import tempfile
from pathlib import Path

from _cargo import changed_copy, passed, test_with_own_std

TARGET = f"{platform.machine()}-unknown-linux-gnu"
# The buffer of a transfer that cannot be cancelled is leaked on purpose.
VARIABLES = {"RUSTFLAGS": "-Zsanitizer=address", "ASAN_OPTIONS": "detect_leaks=0"}
FAULTS = ["--lib", "--", "in_a_stage", "at_any_step", "--test-threads=1"]
THREADS = ["--test", "runtime", "--", "threads::", "--skip", "every_shape", "--skip", "impossible_settings"]
GUARD = ("host/det-runtime/src/local/machine.rs", "while !is_revoked &&", "while is_revoked &&")


def main() -> None:
    count = sum(passed(test_with_own_std(TARGET, tests, VARIABLES)) for tests in (FAULTS, THREADS))
    with tempfile.TemporaryDirectory() as folder:
        changed_copy(Path(folder), *GUARD)
        control = test_with_own_std(TARGET, ["--lib", "--", "a_panic_frees_no_buffer"], VARIABLES, Path(folder))
    assert "heap-use-after-free" in control.stderr, f"the control found nothing:\n{control.stdout}{control.stderr}"
    print(f"no memory error in {count} tests of faults and threads; a panic that waits for nobody is caught")


if __name__ == "__main__":
    main()
