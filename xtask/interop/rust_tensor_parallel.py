"""Both Rust decoders have equal logits at degrees 1 to 4, and those of transformers to rounding."""

import json
import subprocess
import tempfile
from pathlib import Path

import torch
from _torchrun import MODEL
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

OUTSIDE = ["--manifest-path", "examples/elastic-training/Cargo.toml", "--target-dir", "target/elastic-training"]
RUN = ["cargo", "run", "--quiet", "--release", "--locked"]
DECODERS = {
    "plain loops": [*RUN, "-p", "tensor-parallel", "--"],
    "candle": [*RUN, *OUTSIDE, "--bin", "tensor-parallel", "--"],
}


def largest_difference(decoder: list[str], model: str) -> float:
    """Runs a decoder, which fails unless its degrees agree, and compares it with transformers in f32."""
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run([*decoder, model, "--new-tokens", "16", "--output", output.name], check=True)
        ours = json.loads(Path(output.name).read_text())
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    theirs = stock(torch.tensor([ours["tokens"][:-1]])).logits[0].detach()
    assert theirs.argmax(-1).tolist()[-16:] == ours["tokens"][-16:]
    difference = float((torch.tensor(ours["logits"]) - theirs).abs().max())
    assert difference < 2e-5 * float(theirs.abs().max()), difference
    return difference


def save_with_scaled_rotation(folder: str) -> None:
    """A tiny model with Llama 3's rotary scaling, in several files, whose weights are large enough to show it."""
    config = AutoConfig.from_pretrained("examples/tiny-llama", head_dim=16, initializer_range=0.3)
    config.rope_parameters |= {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    config.rope_parameters |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder, max_shard_size="20KB")


def main(smol: str) -> None:
    found = []
    with tempfile.TemporaryDirectory() as scaled:
        save_with_scaled_rotation(scaled)
        for name, decoder in DECODERS.items():
            largest_difference(decoder, scaled)
            found.append(f"{largest_difference(decoder, smol):.1e} with {name}")
    print(f"SmolLM2's logits are identical at degrees 1 to 4, and off transformers' by {' and '.join(found)}")


if __name__ == "__main__":
    main(snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors"]))
