"""SmolLM2, killed under FSDP2 on 3 ranks and restarted under DDP on 2, equals an unbroken run on one rank."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed.checkpoint as dcp
from _torchrun import ENVIRONMENT, output, torchrun

import shardwright

EXAMPLE = ["examples/pytorch/finetune.py"]
CONTROL = ["xtask/interop/_stock_accumulation.py", *EXAMPLE]
STEPS = 4
SIZES = ["--steps", str(STEPS), "--leaves", "7", "--tokens", "16"]
# The checkpoint holds steps 0 and 1, so the restart has to make step 2 again.
KILLED_AFTER = "step 2 "


class Run(NamedTuple):
    losses: dict[int, float]
    state: dict[str, torch.Tensor]
    """The weights and AdamW's moments."""
    log: Path


def finished(folder: Path, lines: list[str]) -> Run:
    losses: dict[int, float] = {}
    for _, step, _, loss, *_ in (line.split() for line in lines if line.startswith("step ")):
        losses[int(step)] = float(loss)
    assert list(losses) == list(range(STEPS)), lines
    last = folder / f"step-{STEPS}"
    stored = dcp.FileSystemReader(last).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(one.size, dtype=one.properties.dtype) for name, one in stored.items() if hasattr(one, "size")
    }
    dcp.load(state, checkpoint_id=last, no_dist=True)
    for checkpoint in folder.glob("step-*"):
        shutil.rmtree(checkpoint)
    return Run(losses, state, folder / "fingerprints.jsonl")


def unbroken(script: list[str], folder: Path) -> Run:
    return finished(folder, output(torchrun(1, [*script, str(folder), *SIZES, "--save-every", str(STEPS)])))


def killed_and_restarted(script: list[str], folder: Path, backend: str) -> Run:
    command = torchrun(3, [*script, str(folder), *SIZES, "--wrap", "fsdp", "--backend", backend])
    lines = []
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout or []:
            lines.append(line)
            if line.startswith(KILLED_AFTER):
                psutil.Process(job.pid).children()[-1].kill()
    assert job.returncode != 0 and any(line.startswith(KILLED_AFTER) for line in lines), "".join(lines)
    rest = output(torchrun(2, [*script, str(folder), *SIZES, "--wrap", "ddp"]))
    assert any(line.startswith(KILLED_AFTER) for line in rest) and not any(
        line.startswith("step 1 ") for line in rest
    ), rest
    return finished(folder, lines + rest)


def differences(one: Run, other: Run) -> tuple[int, int]:
    """How many losses differ, and how many tensors."""
    assert one.state.keys() == other.state.keys()
    losses = sum(one.losses[step] != other.losses[step] for step in one.losses)
    bits = [
        [tensor.reshape(-1).view(torch.uint8) for tensor in (one.state[name], other.state[name])] for name in one.state
    ]
    return losses, sum(not torch.equal(*pair) for pair in bits)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        alone = unbroken(EXAMPLE, Path(folder, "alone"))
        moved = killed_and_restarted(EXAMPLE, Path(folder, "moved"), "shardwright")
        assert shardwright.find_drift(alone.log, moved.log) is None, shardwright.find_drift(alone.log, moved.log)
        assert differences(alone, moved) == (0, 0), differences(alone, moved)
        ours, tensors = alone.losses, len(alone.state)
        del alone, moved

        alone = unbroken(CONTROL, Path(folder, "stock-alone"))
        moved = killed_and_restarted(CONTROL, Path(folder, "stock-moved"), "gloo")
        losses, drifted = differences(alone, moved)
        assert drifted > 0 and all(abs(ours[step] - moved.losses[step]) < 1e-3 for step in ours), (ours, moved.losses)
        print(f"stock: {shardwright.find_drift(alone.log, moved.log)}")
    print(
        f"{STEPS} losses and {tensors} tensors of weights and optimizer state equal the one-rank run; "
        f"with stock accumulation {losses} and {drifted} differ"
    )


if __name__ == "__main__":
    main()
