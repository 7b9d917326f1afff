"""What verl's own checkpoint manager saves gives PyTorch's whole weights and moments, and adapters that peft loads.

With words as arguments, only the cases whose names have one of them are run.
"""

import copy
import importlib
import logging
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from _checkpoints import Tensors, check_runs, keep_sample, refusal, require, require_among, require_hashes, shardwright
from _forked import on_ranks
from _unpacked import unpack
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
unpack("verl==0.9.1", "verl", "verl.utils", "verl.utils.checkpoint")
manager = importlib.import_module("verl.utils.checkpoint.fsdp_checkpoint_manager")
policies = importlib.import_module("verl.utils.fsdp_utils")

SIZES = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2, "vocab_size": 19, "head_dim": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA = {"hidden_size_per_layer_input": 2, "vocab_size_per_layer_input": 19, "global_head_dim": 2}
GEMMA_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
TOKENS = torch.arange(3, 15)[None]


@dataclass
class Run:
    mesh: tuple[int, ...]
    strategy: str = "fsdp"
    family: str = "qwen2"
    config: dict[str, Any] = field(default_factory=dict)
    has_mesh: bool = True
    use_orig_params: bool = False
    policy: dict[str, Any] = field(default_factory=dict)
    lora_targets: Any = None
    is_lora_only: bool = False
    is_sample: bool = False


TIED = {"tie_word_embeddings": True}
ONE_LAYER = {"num_hidden_layers": 1}
RUNS = {
    "fsdp1": Run((3,), config=TIED, is_sample=True),
    "fsdp1-untied": Run((2,), family="qwen3"),
    "fsdp1-no-mesh": Run((2,), config=ONE_LAYER, has_mesh=False, use_orig_params=True, is_sample=True),
    "fsdp1-no-mesh-flat": Run((3,), has_mesh=False),
    "fsdp1-original": Run((3,), config=TIED, use_orig_params=True),
    "fsdp1-hybrid": Run((2, 2)),
    "fsdp1-hybrid-original": Run((2, 2), use_orig_params=True),
    "fsdp1-by-size": Run((2,), policy={"min_num_params": 100}),
    "fsdp1-one-unit": Run((2,), policy={"disable": True}),
    "fsdp1-one-rank": Run((1,)),
    "fsdp1-experts": Run((2,), family="mixtral", config={"num_local_experts": 2}),
    "fsdp1-buffers": Run((2,), family="gemma4_text", config=GEMMA | GEMMA_LAYERS),
    "fsdp1-lora": Run((2,), config=ONE_LAYER, lora_targets=["q_proj", "down_proj"], is_sample=True),
    "fsdp1-lora-only": Run((2,), lora_targets="all-linear", is_lora_only=True),
    "fsdp2-lora": Run((2,), "fsdp2", config=TIED, lora_targets="all-linear"),
    "fsdp2-buffers": Run(
        (1,), "fsdp2", "gemma4_text", GEMMA | ONE_LAYER | {"layer_types": ["full_attention"]}, is_sample=True
    ),
    "fsdp2-over-tp": Run((2, 2), "over-tp", "llama", ONE_LAYER | {"intermediate_size": 10}, is_sample=True),
    "fsdp2-over-uneven-tp": Run((2, 3), "over-tp", "llama", {"intermediate_size": 7}),
}


def wrapped(model: Any, run: Run) -> Any:
    names = ("ddp", "fsdp")[-len(run.mesh) :]
    mesh = dist.init_device_mesh("cpu", run.mesh, mesh_dim_names=names)
    if run.strategy == "fsdp":
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=policies.get_fsdp_wrap_policy(model, run.policy, is_lora=bool(run.lora_targets)),
            device_id=torch.device("cpu"),
            sharding_strategy=ShardingStrategy.HYBRID_SHARD if mesh.ndim == 2 else ShardingStrategy.FULL_SHARD,
            device_mesh=mesh if run.has_mesh else None,
            use_orig_params=run.use_orig_params,
        )
    if run.strategy == "fsdp2":
        policies.apply_fsdp2(model, {"mesh": mesh}, {})
        return model
    for layer in model.model.layers:
        cuts = {name: ColwiseParallel(use_local_output=False) for name in ["gate_proj", "up_proj"]}
        parallelize_module(layer.mlp, mesh["fsdp"], cuts | {"down_proj": RowwiseParallel()})
        fully_shard(layer, mesh=mesh["ddp"])
    return fully_shard(model, mesh=mesh["ddp"])


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(model: Any, run: Run, folder: Path) -> tuple[Tensors, Tensors]:
    """The whole weights and moments that PyTorch gathers after two steps."""
    model = wrapped(model, run)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for _ in range(2):
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    contents = {"save_contents": ["model", "optimizer", "extra"], "save_lora_only": run.is_lora_only}
    manager.FSDPCheckpointManager(model, optimizer, schedule, checkpoint_config=contents).save_checkpoint(str(folder))
    moments: Tensors = {}
    for kind in ["exp_avg", "exp_avg_sq"]:
        if run.strategy == "fsdp":
            # On a CPU, FSDP would gather both moments into one buffer, so it is shown one at a time.
            own = optimizer.state_dict()
            own["state"] = {number: {kind: states[kind]} for number, states in own["state"].items()}
            state = FullyShardedDataParallel.optim_state_dict(model, optimizer, own)
        else:
            state = get_optimizer_state_dict(model, optimizer)
        moments |= {f"optimizer.state.{name}.{kind}": whole(states[kind]) for name, states in state["state"].items()}
    weights = model.state_dict()
    return {name: whole(tensor) for name, tensor in weights.items()}, moments


def check_adapter(trained: Any, run: Run, root: Path) -> Tensors:
    trained.save_pretrained(root / "peft")
    adapter = load_file(root / "peft/adapter_model.safetensors")
    if run.is_lora_only:
        shardwright("reshard", root / "actor", root / "adapter", "--to=hf")
        base = root / "initial"
    else:
        require("*lora_*" in refusal("reshard", root / "actor", root / "both", "--to=hf"), "the flag is named")
        shardwright("reshard", root / "actor", root / "adapter", "--to=hf", "--only=*lora_*")
        base = root / "base"
        shardwright("reshard", root / "actor", base, "--to=hf", "--skip=*lora_*")
        require_hashes(base, load_file(root / "initial/model.safetensors"))
    require_hashes(root / "adapter", adapter)
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), root / "adapter")
    require(torch.equal(loaded(TOKENS).logits, trained(TOKENS).logits), "peft computes what was trained")
    return adapter


def check(name: str, run: Run, root: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(run.family, **SIZES | HEADS | run.config)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.save_pretrained(root / "initial")
    if run.lora_targets:
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=6, target_modules=run.lora_targets)
        model = peft.get_peft_model(model, lora)
    weights, moments = on_ranks(torch.Size(run.mesh).numel(), train, copy.deepcopy(model), run, root / "actor")
    model.load_state_dict(weights)
    stored = {key: tensor for key, tensor in weights.items() if "lora_" in key or not run.is_lora_only}
    lists = {"weights": stored, "moments": moments}
    require_hashes(root / "actor", stored)
    shardwright("reshard", root / "actor", root / "native", "--to=dcp")
    require_among(root / "native", moments, "optimizer.state.")
    if run.lora_targets:
        lists["adapter"] = check_adapter(model, run, root)
        lists["base"] = load_file(root / "initial/model.safetensors")
    else:
        model.save_pretrained(root / "trained")
        lists["model"] = load_file(root / "trained/model.safetensors")
        shardwright("reshard", root / "actor", root / "hf", "--to=hf")
        require_hashes(root / "hf", lists["model"])
    if run.is_sample:
        keep_sample(root / "actor", f"verl-{name}", **lists)


def main() -> None:
    transformers.logging.disable_progress_bar()
    count = check_runs(RUNS, check)
    print(f"verl: the weights and moments of {count} runs are identical")


if __name__ == "__main__":
    main()
