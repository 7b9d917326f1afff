"""ZeRO checkpoints give the f32 weights of DeepSpeed's own script, and the moments of its optimizer."""

import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from _checkpoints import Tensors, require, require_hashes, sha256, shardwright
from _forked import on_ranks

os.environ["DS_ACCELERATOR"] = "cpu"
vars(torch.jit).setdefault("script", lambda function: function)
deepspeed = importlib.import_module("deepspeed")
script = importlib.import_module("deepspeed.utils.zero_to_fp32")
# Its shared-memory reduction would have to be compiled.
vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None


def train(stage: int, folder: Path) -> Tensors:
    """A model with a tied weight, a frozen one and a buffer, in sizes that no number of ranks divides."""
    torch.manual_seed(0)
    layers: list[Any] = [
        torch.nn.Embedding(13, 7),
        torch.nn.Linear(7, 11),
        torch.nn.Linear(11, 7),
        torch.nn.Linear(7, 13),
    ]
    layers[3].weight = layers[0].weight
    layers[1].weight.requires_grad = False
    model = torch.nn.Sequential(*layers)
    model.register_buffer("scale", torch.randn(5))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [{"params": [parameter for parameter in trained.values() if parameter.ndim == dims]} for dims in (2, 1)]
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 10_000}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=1e-2), config=config)
    for _ in range(2):
        engine.backward(engine(torch.randint(13, (4,))).float().square().mean())
        engine.step()
    engine.save_checkpoint(folder)
    if stage < 3:
        # It links parameters to their moments before PyTorch's Adam has made them.
        engine.optimizer._relink_hp_params_optimizer_state()
    return {
        f"optimizer.state.{name}.{state}": deepspeed.utils.safe_get_full_optimizer_state(parameter, state)
        for name, parameter in trained.items()
        for state in ["exp_avg", "exp_avg_sq"]
    }


def main() -> None:
    cases = [(1, 2), (2, 3), (3, 3)]
    for stage, ranks in cases:
        with tempfile.TemporaryDirectory() as folder:
            saved, native = Path(folder, "saved"), Path(folder, "native")
            moments = on_ranks(ranks, train, stage, saved)
            require_hashes(saved, script.get_fp32_state_dict_from_zero_checkpoint(saved))
            shardwright("reshard", saved, native, "--to=dcp")
            found = shardwright("inspect", native, "--sha256")["tensors"]
            require(all(found[name]["sha256"] == sha256(tensor) for name, tensor in moments.items()), "the moments")
    print(f"DeepSpeed {deepspeed.__version__}: weights and moments of {len(cases)} stages of ZeRO are identical")


if __name__ == "__main__":
    main()
