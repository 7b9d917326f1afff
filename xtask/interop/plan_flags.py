"""Gives the flags that `plan` prints to Megatron-LM's and torchtitan's own parsers and checks.

Both are unpacked rather than installed, as only their argument handling runs and their requirements assume a GPU.
"""

import argparse
import contextlib
import importlib
import io
import json
import math
import os
import subprocess
import sys
import tempfile
import typing
import warnings
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import typing_extensions
from _stand_ins import StandIns

Json = dict[str, Any]

PACKAGES = ["megatron-core==0.21.0", "torchtitan==0.4.0", "spmd_types==0.3.1", "torch_remat==0.2.2"]
PACKAGES += ["torch_checkpointing==0.1.1", "attn-gym==0.0.17", "einops"]
# torchtitan imports these for its data and its logs, which no config needs.
ABSENT = ("grain", "datasets", "renderers", "wandb", "torchao")
PLANS = [
    ("llama-3-8b", 8, ""),
    ("llama-3-8b", 8, "--zero 0 --recompute full --precision fp16 --no-flash-attention"),
    ("llama-3-8b", 16, "--zero 2 --pp 1 --no-overlap"),
    ("llama-3-8b", 32, "--zero 3 --pp 1 --cp 2 --tp 1 --shard-group 8 --precision fp8"),
    ("llama-3-8b", 32, "--seq-len 65536 --global-batch 8 --cp 8 --tp 2 --cp-exchange hybrid"),
    ("llama-3-8b", 16, "--seq-len 32768 --global-batch 8 --cp 4 --cp-exchange ulysses --recompute selective"),
    ("llama-3-8b", 8, "--offload optimizer"),
    ("llama-3-8b", 8, "--offload activations --pp 1 --recompute none"),
    ("llama-3-8b", 16, "--pp 4 --vpp 1 --pipeline-schedule gpipe --global-batch 16"),
    ("llama-3-8b", 16, "--seq-len 32768 --global-batch 16 --document-len 1024 --fused-loss"),
    ("llama-3-8b", 16, "--framework torchtitan --tp 2 --recompute selective --loss-chunks 8"),
    ("deepseek-v3", 1024, "--framework torchtitan --cp 2 --seq-len 16384 --ep 64"),
    ("llama-3-70b", 256, ""),
    ("llama-3-70b", 64, "--pp 4 --vpp 5"),
    ("llama-3-70b", 72, "--pp 3"),
    ("llama-3-70b", 328, "--pp 41 --vpp 2"),
    ("qwen2.5-7b", 3, "--pp 3 --vpp 1"),
    ("mixtral-8x7b", 64, ""),
    ("mixtral-8x7b", 64, "--tp 2 --etp 2 --ep 4 --recompute selective"),
    ("deepseek-v3", 2048, "--precision fp8"),
    ("deepseek-v3", 1024, "--pp 8 --vpp 4 --ep 32 --recompute selective"),
    ("llama-3-70b", 64, "--tp 4 --pp 4 --vpp 2 --seq-len 8192 --micro-batch 2 --recompute-layers 12"),
    ("llama-3-70b", 64, "--optimizer-state-bytes 8 --gradient-bytes 2 --precision fp8 --fp8-weights --packed"),
    ("llama-3-8b", 16, "--graph-capture layer --recompute-modules norm,mlp --reuse-fp32-param"),
    ("llama-3-8b", 16, "--graph-capture step"),
    ("llama-3-8b", 16, "--pp 2 --pipeline-schedule dualpipev --framework torchtitan"),
    ("mixtral-8x7b", 64, "--precision fp8 --recompute selective --forced-balance --expert-dispatcher fused --ep 8"),
    ("mixtral-8x7b", 64, "--offload-modules attention,expert-input --expert-capacity 1.5 --graph-capture none"),
    ("mixtral-8x7b", 64, "--expert-dispatcher all-gather --recompute-modules moe --graph-capture layer"),
    ("mixtral-8x7b", 128, "--cluster v100 --recompute selective --seq-len 1024"),
    ("mixtral-8x7b", 64, "--cluster a100-80g --tp 2 --zero 3"),
    ("deepseek-v3", 1024, "--cluster h100-sxm --mtp-layers 1 --framework megatron-core"),
    ("deepseek-v3", 1024, "--cluster h100-sxm --expert-overlap within-layer"),
    ("deepseek-v3", 256, "--cluster gb200 --mtp-layers 1 --precision fp8 --tp 2 --framework megatron-core"),
]
CAPABILITIES = {"v100": (7, 0), "a100-80g": (8, 0), "h100-sxm": (9, 0), "h200": (9, 0), "gb200": (10, 0)}


def unpack(folder: str) -> None:
    platform = ["--python-version", "3.12", "--platform", "manylinux_2_28_x86_64", "--only-binary", ":all:"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *platform, *PACKAGES], check=True
    )
    for wheel in Path(folder).glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    sys.path.insert(0, folder)
    sys.meta_path.append(StandIns(ABSENT))
    sys.modules["torch.utils.tensorboard"] = mock.MagicMock()
    # Megatron asks for Python 3.12, and this is all that it uses of it here.
    vars(typing).setdefault("override", typing_extensions.override)


def expect(**pairs: tuple[object, object]) -> None:
    for name, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise AssertionError(f"{name} is {theirs} for the framework, but {ours} in the plan")


def megatron_model(model: Json, seq_len: int) -> list[str]:
    sizes = {
        "num-layers": model["num_hidden_layers"],
        "hidden-size": model["hidden_size"],
        "ffn-hidden-size": model["intermediate_size"],
        "num-attention-heads": model["num_attention_heads"],
        "max-position-embeddings": seq_len,
        "num-experts": model.get("num_local_experts", model.get("n_routed_experts")),
        "moe-shared-expert-intermediate-size": model.get("n_shared_experts", 0) * model.get("moe_intermediate_size", 0),
        "moe-router-topk": model.get("num_experts_per_tok"),
        "position-embedding-type": "rope",
    }
    latent = ["--multi-latent-attention"]
    grouped = ["--group-query-attention", f"--num-query-groups={model['num_key_value_heads']}"]
    fixed = ["--swiglu", "--disable-bias-linear", "--untie-embeddings-and-output-weights", "--no-rope-fusion"]
    fixed += ["--attention-dropout=0", "--hidden-dropout=0"]
    return (
        [f"--{key}={value}" for key, value in sizes.items() if value]
        + fixed
        + (latent if "kv_lora_rank" in model else grouped)
    )


def check_megatron(plan: Json, launch: Json, model: Json, devices: int, capability: tuple[int, int]) -> None:
    arguments = importlib.import_module("megatron.training.arguments")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    arguments.add_megatron_arguments(parser)
    args = parser.parse_args(launch["arguments"] + megatron_model(model, plan["seq_len"]))
    args.rank, args.world_size = 0, devices
    # It sees the planned device, the printed environment, and a recent Transformer Engine.
    with (
        mock.patch.dict(os.environ, launch["environment"], clear=True),
        mock.patch.object(arguments, "get_device_arch_version", lambda: capability[0]),
        mock.patch("torch.cuda.get_device_capability", lambda *_: capability),
        mock.patch(
            "megatron.core.utils.get_te_version", lambda: importlib.import_module("packaging.version").Version("2.99")
        ),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        arguments.validate_args(args)
        config = arguments.core_transformer_config_from_args(args)
    layout = launch["layout"]
    granularity = "selective" if layout["recompute_modules"] else layout["recompute"]
    layers_per_chunk = config.recompute_num_layers if config.recompute_method == "block" else 0
    sizes = None
    if chunks := config.pipeline_model_parallel_layout:
        in_order = (chunks.layout[stage][turn] for turn in range(layout["vpp"]) for stage in range(layout["pp"]))
        sizes = [sum(layer.name == "decoder" for layer in chunk) for chunk in in_order]
    expect(
        tp=(config.tensor_model_parallel_size, layout["tp"]),
        cp=(config.context_parallel_size, layout["cp"]),
        pp=(config.pipeline_model_parallel_size, layout["pp"]),
        vpp=(config.virtual_pipeline_model_parallel_size or 1, layout["vpp"]),
        dp=(args.data_parallel_size, layout["dp"]),
        ep=(config.expert_model_parallel_size, layout["ep"]),
        etp=(config.expert_tensor_parallel_size, layout["etp"]),
        micro_batch=(args.micro_batch_size, layout["micro_batch"]),
        global_batch=(args.global_batch_size, plan["global_batch"]),
        recompute=(config.recompute_granularity or "none", "full" if layout["recompute_layers"] else granularity),
        recomputed=(layers_per_chunk * layout["vpp"] or None, layout["recompute_layers"]),
        stages=(sizes or layout["stage_layers"], layout["stage_layers"]),
        prediction=(config.mtp_num_layers or 0, layout["mtp_layers"]),
        expert_overlap=(config.overlap_moe_expert_parallel_comm, layout["expert_overlap"] == "across-micro-batches"),
        packed=(args.dataloader_inter_document_masking, layout["packed"]),
        fused_loss=(
            config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl == "te",
            layout["fused_loss"],
        ),
        sharded=(args.use_distributed_optimizer, layout["zero"] > 0),
    )


def check_torchtitan(plan: Json, launch: Json, model: Json, devices: int) -> None:
    """Runs the recipe on one of torchtitan's own, which validates the result."""
    family, flavor, base = ("llama3", "70B", "llama3_70b")
    if "num_experts_per_tok" in model:
        family, flavor, base = ("deepseek_v3", "671B", "deepseek_v3_671b")
    elif model["num_hidden_layers"] <= 32:
        flavor, base = "8B", "llama3_8b"
    names: Json = {}
    exec(launch["recipe"], names)
    config = names["planned"](
        getattr(importlib.import_module(f"torchtitan_recipes.models.{family}"), base)(),
        importlib.import_module(f"torchtitan.models.{family}").build_model_config,
        flavor,
    )
    given, training, layout = config.parallelism, config.training, launch["layout"]
    given.__post_init__()
    training.__post_init__()
    chunks = pp = given.pipeline_parallel_degree
    if pp > 1:
        schedules = importlib.import_module("torch.distributed.pipelining.schedules")
        schedule = schedules.get_schedule_class(given.pipeline_parallel_schedule)
        chunks *= 2 if issubclass(schedule, schedules.PipelineScheduleMulti) else 1
        if per_chunk := given.pipeline_parallel_layers_per_stage:
            ends = given.pipeline_parallel_first_stage_less_layers + given.pipeline_parallel_last_stage_less_layers
            chunks = math.ceil((model["num_hidden_layers"] + ends) / per_chunk)
    tp, cp, ep = given.tensor_parallel_degree, given.context_parallel_degree, given.expert_parallel_degree
    dp = given.data_parallel_replicate_degree * given.data_parallel_shard_degree
    tokens = training.num_tokens_per_microbatch_per_dp_rank
    expect(
        degrees=((tp, cp, pp, ep, dp), tuple(layout[key] for key in ("tp", "cp", "pp", "ep", "dp"))),
        devices=(tp * cp * pp * dp, devices),
        shards=(given.data_parallel_shard_degree * cp, layout["shard_group"] or layout["dp"] * layout["cp"]),
        ranks_left_by_experts=(given.data_parallel_shard_degree * cp * tp % ep, 0),
        chunks=(chunks, layout["pp"] * layout["vpp"]),
        micro_batch=(tokens, layout["micro_batch"] * plan["seq_len"]),
        global_batch=(training.num_tokens_per_train_step, plan["global_batch"] * plan["seq_len"]),
        tokens_left_over=(training.num_tokens_per_train_step % (tokens * dp * given.num_pp_microbatches), 0),
        recomputes=(config.activation_remat is not None, layout["recompute"] != "none"),
        loss_chunks=(getattr(config.loss, "num_chunks", 1), layout["loss_chunks"]),
    )


def main() -> None:
    warnings.simplefilter("ignore")
    checked = {"megatron": 0, "torchtitan": 0}
    with tempfile.TemporaryDirectory() as folder:
        unpack(folder)
        for name, devices, pins in PLANS:
            path = Path("examples", f"{name}.json")
            flags = pins.split() if "--cluster" in pins else [*pins.split(), "--cluster", "h200"]
            command = [os.environ["SHARDWRIGHT"], "plan", str(path), "--devices", str(devices), "--json", *flags]
            plan = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
            model = json.loads(path.read_text())
            for framework in checked:
                launch = plan["launch"][framework]
                if launch["layout"]:
                    print(f"{name} on {devices} {pins}: {framework}", flush=True)
                    if framework == "megatron":
                        check_megatron(plan, launch, model, devices, CAPABILITIES[flags[flags.index("--cluster") + 1]])
                    else:
                        check_torchtitan(plan, launch, model, devices)
                    checked[framework] += 1
    print(f"of {len(PLANS)} plans, this many have flags, and all pass the framework's own checks: {checked}")
    raise SystemExit(min(checked.values()) < len(PLANS) // 3)


if __name__ == "__main__":
    main()
