# mypy: allow-untyped-calls
"""A checkpoint of transformers' `Trainer` moves with its optimizer."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from _checkpoints import Tensors, keep_sample, require, shardwright
from torch.distributed.checkpoint.state_dict import get_state_dict

# Many tensors have one shape, so only their order tells them apart.
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 19}
EXPERTS = {"num_key_value_heads": 2, "head_dim": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "qwen2": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "gemma3_text": {"num_key_value_heads": 2, "head_dim": 4},
    "gpt_neox": {},
    "gpt_oss": EXPERTS | {"num_local_experts": 3},
    "mixtral": EXPERTS | {"num_local_experts": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 3},
}


def trainer_of(family: str, folder: Path, steps: int, seed: int = 0) -> Any:
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family]), experts_implementation="eager"
    )
    rows = torch.randint(SIZES["vocab_size"], (32, 6), generator=torch.Generator().manual_seed(1))
    args = transformers.TrainingArguments(
        str(folder), max_steps=steps, save_steps=2, weight_decay=0.1, lr_scheduler_type="constant", use_cpu=True
    )
    args.disable_tqdm = True
    return transformers.Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])


def moments(model: Any, optimizer: Any) -> Tensors:
    states = ((name, optimizer.state[parameter]) for name, parameter in model.named_parameters())
    return {f"optimizer.state.{name}.{key}": value for name, state in states for key, value in state.items()}


def require_equal(found: Tensors, wanted: Tensors, what: str) -> None:
    require(found.keys() == wanted.keys() and all(torch.equal(found[key], wanted[key]) for key in wanted), what)


def loads_as_live_job(family: str, root: Path) -> None:
    trained = trainer_of(family, root / "run", 2)
    trained.train()
    wanted = moments(trained.model, trained.optimizer)
    shardwright("reshard", root / "run", root / "dcp", "--to=dcp", "--model-key=model")
    other = trainer_of(family, root / "other", 2, seed=1)
    other.create_optimizer()
    weights, state = get_state_dict(other.model, other.optimizer)
    loaded = {"model": weights, "optimizer": state}
    dcp.load(loaded, checkpoint_id=root / "dcp", no_dist=True)
    require_equal(other.model.state_dict(), trained.model.state_dict(), f"the weights of {family}")
    require_equal(moments(other.model, other.optimizer), wanted, f"the moments of {family}")
    members = [
        group["params"] for group in get_state_dict(trained.model, trained.optimizer.optimizer)[1]["param_groups"]
    ]
    groups: Any = loaded["optimizer"]["param_groups"]
    require([group["params"] for group in groups] == members, f"the groups of {family}")
    if family == "qwen2":
        shardwright("reshard", root / "run", root / "megatron", "--to=megatron")
        shardwright("reshard", root / "megatron", root / "back", "--to=dcp")
        hashes = [shardwright("inspect", root / name, "--sha256")["tensors"] for name in ("dcp", "back")]
        require(all(hashes[0][name] == hashes[1][name] for name in wanted), "the moments after Megatron")
        # The arguments have this machine's paths.
        (root / "run/checkpoint-2/training_args.bin").unlink()
        keep_sample(root / "run/checkpoint-2", "transformers-trainer", moments=wanted)


def resumes_after_a_cut(root: Path) -> None:
    unbroken = trainer_of("llama", root / "run", 4)
    unbroken.train()
    shardwright("reshard", root / "run/checkpoint-2", root / "cut", "--tp=2")
    shardwright("reshard", root / "cut", root / "joined")
    resumed = trainer_of("llama", root / "resumed", 4, seed=1)
    resumed.train(resume_from_checkpoint=str(root / "joined"))
    require_equal(resumed.model.state_dict(), unbroken.model.state_dict(), "the resumed run")


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for family in FAMILIES:
            loads_as_live_job(family, Path(folder, family))
        resumes_after_a_cut(Path(folder, "cut"))
    print(f"The optimizers of {len(FAMILIES)} families load strictly, and Trainer resumes after a cut and a join")


if __name__ == "__main__":
    main()
