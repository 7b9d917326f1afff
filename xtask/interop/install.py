"""The crates build from their packages, and `cargo install` gives a binary that works from any folder."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path.cwd()
# One build folder and no optimisation, since only the result of installing is under test.
BUILD = ["--locked", "--quiet", "--target-dir", str(ROOT / "target/install")]


def plans_and_sums(source: list[str]) -> str:
    """Installs from `source`, and returns the hash of a sum."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cargo", "install", *BUILD, "--debug", "--root", folder, *source], check=True)
        shutil.copy("examples/llama-3-8b.json", f"{folder}/config.json")
        shutil.copytree("examples/gradients", folder, dirs_exist_ok=True)

        def run(*arguments: str) -> str:
            return subprocess.check_output([f"{folder}/bin/shardwright", *arguments, "--json"], cwd=folder, text=True)

        assert json.loads(run("plan", ".", "--cluster", "h100-sxm", "--devices", "16"))["layouts"]
        leaves = sorted(name for name in os.listdir(folder) if name.endswith(".safetensors"))
        return str(json.loads(run("sum", *leaves, "--output", "sum", "--ranks", "3", "--backend", "shm"))["sha256"])


def main() -> None:
    subprocess.run(["cargo", "package", "--workspace", "--allow-dirty", *BUILD], check=True)
    packages = len(list((ROOT / "target/install/package").glob("*.crate")))
    assert plans_and_sums(["--path", "host/shardwright"]) == plans_and_sums(["--git", ROOT.as_uri(), "shardwright"])
    print(f"{packages} packages build; binaries from the checkout and from its git URL plan and sum")


if __name__ == "__main__":
    main()
