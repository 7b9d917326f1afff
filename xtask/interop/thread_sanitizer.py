"""ThreadSanitizer finds no race in the runtime, and does find one once the barrier is weakened.

Processes run the same barrier, outbox and schedules as threads, which are what it can watch.
"""

import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from _cargo import passed, test_with_own_std

TARGET = f"{platform.machine()}-unknown-linux-gnu"
VARIABLES = {"RUSTFLAGS": "-Zsanitizer=thread", "TSAN_OPTIONS": "halt_on_error=1"}
TESTS = ["--test", "runtime", "--", "threads::", "--skip", "every_shape", "--skip", "impossible_settings"]
ARRIVAL = "arrival.store(self.arrival, Release)"


def weakened_copy(root: Path) -> None:
    for file in subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file)
    barrier = root / "host/det-runtime/src/local/barrier.rs"
    assert ARRIVAL in barrier.read_text()
    barrier.write_text(barrier.read_text().replace(ARRIVAL, ARRIVAL.replace("Release", "Relaxed")))


def main() -> None:
    count = passed(test_with_own_std(TARGET, TESTS, VARIABLES))
    with tempfile.TemporaryDirectory() as folder:
        weakened_copy(Path(folder))
        control = test_with_own_std(TARGET, TESTS, VARIABLES, Path(folder))
    assert "ThreadSanitizer: data race" in control.stderr, f"the control found no race:\n{control.stderr}"
    print(f"no race in {count} tests of the thread back end; a relaxed barrier is caught")


if __name__ == "__main__":
    main()
