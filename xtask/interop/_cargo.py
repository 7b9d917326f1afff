"""Running Cargo's tests with a standard library that is built from its sources."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_with_own_std(
    target: str, arguments: list[str], variables: dict[str, str], root: Path = Path(".")
) -> subprocess.CompletedProcess[str]:
    sources = os.environ.get("SHARDWRIGHT_RUST_SOURCES") or sys.exit("needs rust-src, which .ci/run installs")
    # Both are unsupported switches, so they are set for this command alone.
    switches = {"RUSTC_BOOTSTRAP": "1", "__CARGO_TESTS_ONLY_SRC_ROOT": sources}
    build = ["-Zbuild-std", "--target", target, "--target-dir", str(Path("target/own-std").resolve())]
    command = ["cargo", "test", *build, "-p", "shardwright-det-runtime", *arguments]
    environment = os.environ | switches | variables
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)


def passed(done: subprocess.CompletedProcess[str]) -> int:
    """How many tests passed; exits if any failed or none ran."""
    count = sum(map(int, re.findall(r"test result: ok\. (\d+) passed", done.stdout)))
    if done.returncode != 0 or count == 0:
        sys.exit(done.stdout + done.stderr)
    return count
