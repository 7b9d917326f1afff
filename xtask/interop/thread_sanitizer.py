"""ThreadSanitizer finds no race in the runtime, and does find one once the barrier is weakened.

Processes run the same barrier, inbox and schedules as threads, which are what it can watch.
"""

import platform
import tempfile
from pathlib import Path

from _cargo import changed_copy, passed, test_with_own_std

TARGET = f"{platform.machine()}-unknown-linux-gnu"
VARIABLES = {"RUSTFLAGS": "-Zsanitizer=thread", "TSAN_OPTIONS": "halt_on_error=1"}
TESTS = ["--test", "runtime", "--", "threads::", "--skip", "every_shape", "--skip", "impossible_settings"]
ARRIVAL = "arrival.store(self.arrival, Release)"
WEAKENING = ("host/det-runtime/src/local/barrier.rs", ARRIVAL, ARRIVAL.replace("Release", "Relaxed"))


def main() -> None:
    count = passed(test_with_own_std(TARGET, TESTS, VARIABLES))
    with tempfile.TemporaryDirectory() as folder:
        changed_copy(Path(folder), *WEAKENING)
        control = test_with_own_std(TARGET, TESTS, VARIABLES, Path(folder))
    assert "ThreadSanitizer: data race" in control.stderr, f"the control found no race:\n{control.stderr}"
    print(f"no race in {count} tests of the thread back end; a relaxed barrier is caught")


if __name__ == "__main__":
    main()
