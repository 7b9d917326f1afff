"""Building the runtime's tests and examples, also with a standard library that is built from its sources."""

import json
import os
import re
import shutil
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


def changed_copy(root: Path, file: str, old: str, new: str) -> None:
    """Copies the project to `root` with one change, which a check must then be seen to catch."""
    for tracked in subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]:
        (root / tracked).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tracked, root / tracked)
    text = (root / file).read_text()
    assert old in text
    (root / file).write_text(text.replace(old, new))


def passed(done: subprocess.CompletedProcess[str]) -> int:
    """How many tests passed; exits if any failed or none ran."""
    count = sum(map(int, re.findall(r"test result: ok\. (\d+) passed", done.stdout)))
    if done.returncode != 0 or count == 0:
        sys.exit(done.stdout + done.stderr)
    return count


def executable(arguments: list[str], variables: dict[str, str] | None = None) -> str:
    """Builds one test or example of the runtime with the MPI back end, and returns its path."""
    command = ["cargo", "build", "-q", "--message-format=json", "-p", "shardwright-det-runtime", "--features=mpi"]
    output = subprocess.check_output([*command, *arguments], env=os.environ | (variables or {}), text=True)
    paths = [json.loads(line).get("executable") for line in output.splitlines()]
    return str(next(path for path in reversed(paths) if path))
