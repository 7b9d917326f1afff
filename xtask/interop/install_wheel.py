"""The wheel installs into a fresh environment from a built file, from its source archive and from a git URL.

Each time, from outside the checkout, it plans and converts a checkpoint with no other package installed. Then it is
given this environment's PyTorch and runs the fine-tuning example on two ranks.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from _torchrun import ENVIRONMENT, torchrun

ROOT = Path.cwd()
# One build folder and no optimisation, since only the result of installing is under test.
BUILD = {"CARGO_TARGET_DIR": str(ROOT / "target/install-wheel"), "MATURIN_PEP517_ARGS": "--profile dev"}
WITHOUT_PYTORCH = """
import importlib.util, sys, shardwright
assert importlib.util.find_spec("torch") is None and shardwright.__file__.startswith(sys.prefix)
assert shardwright.plan("llama-3-8b.json", cluster="h100-sxm", devices=16).best.fits
shardwright.reshard("tiny-llama", "ranks", tp=2, pp=2)
"""


def run(command: list[str | Path], folder: Path) -> str:
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"} | BUILD
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command}\n{done.stdout}{done.stderr}")
    return done.stdout


def check(source: str | Path, folder: Path) -> list[str]:
    """Returns the steps that the example printed."""
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    python, command = folder / "venv/bin/python", folder / "venv/bin/shardwright"
    run([python, "-m", "pip", "install", "--no-cache-dir", source], folder)
    shutil.copytree(ROOT / "examples/tiny-llama", folder / "tiny-llama")
    for name in ("examples/llama-3-8b.json", "examples/pytorch/finetune.py", "LICENSE-APACHE"):
        shutil.copy(ROOT / name, folder)
    run([python, "-c", WITHOUT_PYTORCH], folder)
    assert json.loads(run([command, "diff", "tiny-llama", "ranks", "--json"], folder))["identical"]

    # A path file comes after the environment's own packages, so the wheel under test still wins.
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "pytorch.pth").write_text(sysconfig.get_path("purelib") + os.linesep)
    sizes = ["--steps", "1", "--leaves", "2", "--tokens", "8", "--text", "LICENSE-APACHE"]
    example = torchrun(2, ["finetune.py", "run", "--wrap", "fsdp", "--backend", "shardwright", *sizes])
    return [line for line in run([python, *example[1:]], folder).splitlines() if line.startswith("step ")]


def main() -> None:
    with tempfile.TemporaryDirectory() as built:
        maturin = Path(sys.executable).with_name("maturin")
        run([maturin, "build", "--interpreter", sys.executable, "--out", built], ROOT)
        run([maturin, "sdist", "--out", built], ROOT)
        sources: list[str | Path] = [*Path(built).glob("*.whl"), *Path(built).glob("*.tar.gz"), f"git+{ROOT.as_uri()}"]
        steps = []
        for source in sources:
            with tempfile.TemporaryDirectory() as folder:
                steps.append(check(source, Path(folder)))
    assert len(steps) == 3 and steps[0] and steps == [steps[0]] * 3, steps
    print("from a wheel, a source archive and a git URL, it plans, converts and trains")


if __name__ == "__main__":
    main()
