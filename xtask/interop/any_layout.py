"""SmolLM2, killed under FSDP 2 × PP 2 and resumed under TP 3, equals an unbroken run in one process."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from _torchrun import ENVIRONMENT, MODEL, output, torchrun
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright
import shardwright.torch as sw

STEPS = 4
SAVED_AFTER = 1
CUTS = sw.Cuts(leaves=4, match_sampler=True)
LAYOUTS = {"alone": {}, "killed": {"fsdp": 2, "pp": 2}, "resumed": {"tp": 3}}
TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"


def train(role: str, model: str, folder: Path) -> None:
    if role != "alone":
        dist.init_process_group("gloo")
    rows = AutoTokenizer.from_pretrained(model)(TEXT.read_text(), return_tensors="pt").input_ids[0].unfold(0, 32, 32)

    def batch(step: int, leaf: int) -> dict[str, torch.Tensor]:
        return dict.fromkeys(("input_ids", "labels"), rows[None, step * CUTS.leaves + leaf])

    trainer = sw.parallelize(model, CUTS, LAYOUTS[role], dtype=torch.float32)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-4, fused=False)
    start = trainer.load(folder / "saved", optimizer) + 1 if role == "resumed" else 0
    log = sw.FingerprintLog(folder / "fingerprints.jsonl", trainer)
    for step in range(start, STEPS):
        log.record(step, trainer.step(step, batch))
        sw.clip_grad_norm_(trainer, 1.0)
        optimizer.step()
        # The run dies a step after its checkpoint, so the next one has to make that step again.
        if role == "killed" and step == SAVED_AFTER:
            trainer.save(folder / "saved", optimizer, step)
        elif role == "killed" and step > SAVED_AFTER and dist.get_rank() == 3:
            os.kill(os.getpid(), signal.SIGKILL)
    trainer.save(folder / "last", optimizer)
    tokens, log_probs = trainer.sample([rows[0, :length].tolist() for length in (3, 20)], 8)
    torch.save((tokens, log_probs), folder / f"sampled-{os.environ.get('RANK', 0)}.pt")


def compare(model: str, alone: Path, moved: Path) -> None:
    def command(role: str, folder: Path) -> list[str]:
        return [__file__, "--model", model, "--role", role, "--folder", str(folder)]

    output([sys.executable, *command("alone", alone)])
    killed = subprocess.run(torchrun(4, command("killed", moved)), env=ENVIRONMENT, capture_output=True, text=True)
    assert "SIGKILL" in killed.stderr and not (moved / "last").exists(), killed.stderr
    output(torchrun(3, command("resumed", moved)))
    drift = shardwright.find_drift(alone / "fingerprints.jsonl", moved / "fingerprints.jsonl")
    assert drift is None, drift
    with shardwright.open(alone / "last") as one, shardwright.open(moved / "last") as other:
        names = [name for name in one if not name.startswith("train_state")]
        assert list(one) == list(other) and all(one.read(name).data == other.read(name).data for name in names)
    (tokens, log_probs), sampled = (torch.load(folder / "sampled-0.pt") for folder in (alone, moved))
    assert all(map(torch.equal, [*tokens, *log_probs], [*sampled[0], *sampled[1]]))

    shardwright.reshard(moved / "last", moved / "hf", to="hf")
    stock = AutoModelForCausalLM.from_pretrained(moved / "hf")
    prompt = AutoTokenizer.from_pretrained(model)(TEXT.read_text(), return_tensors="pt").input_ids[0, :20]
    logits = stock(torch.cat([prompt, tokens[1]])[None]).logits[0, len(prompt) - 1 : -1]
    gap = (logits.log_softmax(-1).gather(1, tokens[1][:, None])[:, 0] - log_probs[1]).abs().max()
    assert gap < 1e-3, gap
    print(
        f"{STEPS} losses, {len(names)} tensors of weights and moments, and the samples equal the unbroken run's; "
        f"transformers' log-probabilities on the converted checkpoint are within {gap:.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder; by default SmolLM2 is downloaded")
    parser.add_argument("--role", choices=LAYOUTS, help="runs one of the jobs")
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    if args.role is not None:
        train(args.role, args.model, args.folder)
        return
    model = args.model or snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        compare(model, Path(folder, "alone"), Path(folder, "moved"))


if __name__ == "__main__":
    main()
