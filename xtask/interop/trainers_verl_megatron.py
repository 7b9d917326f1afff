"""What verl's own manager saves of a Megatron job converts as what Megatron's trainer saves of it does."""

import importlib
import shutil
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import _megatron
import torch
import transformers
from _checkpoints import keep_sample, require, shardwright
from _forked import on_ranks
from _unpacked import unpack
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

unpack("verl==0.9.1", "verl", "verl.utils", "verl.utils.checkpoint", "verl.utils.megatron", "verl.workers")
# The manager imports these for their types, and they would import Ray.
sys.modules["verl.workers.config"] = types.ModuleType("config")
vars(sys.modules["verl.workers.config"]).update(HFModelConfig=object, McoreEngineConfig=object)
manager = importlib.import_module("verl.utils.checkpoint.megatron_checkpoint_manager")

SIZES = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 4, "vocab_size": 16}
FLAGS = """--transformer-impl local --normalization RMSNorm --swiglu --disable-bias-linear --attention-dropout 0
    --position-embedding-type rope --max-position-embeddings 64 --hidden-dropout 0 --hidden-size 8 --ffn-hidden-size 6
    --num-layers 2 --num-attention-heads 4 --group-query-attention --num-query-groups 2 --vocab-size 16
    --norm-epsilon 1e-5 --make-vocab-size-divisible-by 8 --untie-embeddings-and-output-weights --bf16
    --use-distributed-optimizer --ckpt-format torch_dist"""
MOMENTS = ["exp_avg", "exp_avg_sq", "master_weight"]
EXPERTS = "--num-experts 2 --moe-router-topk 2 --rotary-base 1000000 --expert-model-parallel-size 2"
# Each job's family, ranks and flags, and whether its optimizer's state names the parameters.
RUNS = {
    "tp": ("llama", 2, "--tensor-model-parallel-size 2 --num-layers 1", False),
    "pp": ("llama", 4, "--pipeline-model-parallel-size 2", False),
    "reshardable": ("llama", 2, "--tensor-model-parallel-size 2", True),
    "experts": ("mixtral", 2, EXPERTS, False),
}


class Bridge:
    """Stands in for mbridge, which needs Transformer Engine. The weights are put in its place afterwards."""

    def save_weights(self, *_: Any, **__: Any) -> None:
        pass


class Settings(dict[str, Any]):
    __getattr__ = dict.get


def job(flags: str, config: Any, is_reshardable: bool, root: Path) -> None:
    save = _megatron.training.checkpointing.save_checkpoint

    def save_all_ways(step: int, chunks: Any, optimizer: Any, schedule: Any, *rest: Any) -> None:
        save(step, chunks, optimizer, schedule, *rest)
        megatron = Settings(dist_ckpt_optim_fully_reshardable=is_reshardable)
        for name in ["sharded", "bridged"]:
            saver = manager.MegatronCheckpointManager(
                config=Settings(model=Settings(), actor=Settings(megatron=megatron)),
                checkpoint_config=Settings(async_save=False, mbridge_config={}),
                model_config=config,
                transformer_config=_megatron.core.utils.get_model_config(chunks[0]),
                role="actor",
                model=chunks,
                arch=config.model_type,
                hf_config=config,
                param_dtype=None,
                share_embeddings_and_output_weights=False,
                processing_class=None,
                optimizer=optimizer,
                optimizer_scheduler=schedule,
                use_distributed_optimizer=True,
                use_dist_checkpointing=name == "sharded",
                bridge=Bridge() if name == "bridged" else None,
            )
            saver.save_checkpoint(str(root / name / f"global_step_{step}/actor"), global_step=step)

    _megatron.training.checkpointing.save_checkpoint = save_all_ways
    _megatron.job(f"{FLAGS} {flags} --save {root / 'megatron'}", steps=2, save_after=2)


def check(name: str, run: tuple[str, int, str, bool], root: Path) -> None:
    family, ranks, flags, is_reshardable = run
    others = {"num_key_value_heads": 2, "rms_norm_eps": 1e-5, "max_position_embeddings": 64}
    experts = {"num_local_experts": 2} if family == "mixtral" else {}
    config = transformers.AutoConfig.for_model(family, **SIZES, **others, **experts)
    config.num_hidden_layers = 1 if name == "tp" else 2
    config.save_pretrained(root / "config")
    on_ranks(ranks, job, flags, config, is_reshardable, root)
    given = f"--config={root / 'config'}"
    shardwright("reshard", root / "megatron", root / "hf", "--to=hf", given)
    shutil.copy(root / "hf/model.safetensors", root / "bridged/global_step_2/actor/model/huggingface")

    def tensors(source: str, target: str) -> Any:
        degrees = ["--vocab-multiple=128", f"--ep={2 if experts else 1}"] if target == "megatron" else []
        output = root / f"{source}-{target}"
        shardwright(
            "reshard", root / source, output, f"--to={target}", *degrees, *([] if source == "bridged" else [given])
        )
        return shardwright("inspect", output, "--sha256")["tensors"]

    for target in ["hf", "dcp", "megatron"]:
        wanted = tensors("megatron", target)
        require(target == "hf" or any("exp_avg" in key for key in wanted), "the optimizer is compared")
        for source in ["sharded", "bridged"]:
            require(tensors(source, target) == wanted, f"{name}: {source} to {target}")
    losses = [
        on_ranks(2, _megatron.job, f"{FLAGS} {flags} --load {root}/{source}-megatron --no-load-rng", 2).losses
        for source in ["megatron", "bridged"]
    ]
    require(losses[0] == losses[1], f"{name}: Megatron resumes")
    if name == "tp":
        # What verl leaves if it is told to save both forms of the model.
        actor = "global_step_2/actor/model/dist_ckpt"
        shutil.copytree(root / "sharded" / actor, root / "bridged" / actor, dirs_exist_ok=True)
        dcp_to_torch_save(root / "megatron-dcp", root / "whole.pt")
        states = torch.load(root / "whole.pt", weights_only=False)["optimizer"]["state"]
        moments = {f"optimizer.state.{key}.{kind}": own[kind] for key, own in states.items() for kind in MOMENTS}
        keep_sample(root / "bridged", "verl-megatron", model=load_file(root / "hf/model.safetensors"), moments=moments)


def main() -> None:
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            check(name, run, Path(folder))
    print(f"verl's Megatron folders of {len(RUNS)} jobs give the weights and the optimizer of Megatron's own")


if __name__ == "__main__":
    main()
