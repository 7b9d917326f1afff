"""DeepSpeed's checkpoints give the f32 weights and the moments of its live engine, also with AutoTP or experts.

With words as arguments, only the cases whose names have one of them are run.
"""

import importlib
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from _checkpoints import Tensors, check_runs, keep_sample, refusal, require, require_among, require_hashes, shardwright
from _forked import on_ranks
from safetensors.torch import load_file

logging.disable(logging.WARNING)
os.environ["DS_ACCELERATOR"] = "cpu"
vars(torch.jit).setdefault("script", lambda function: function)
deepspeed = importlib.import_module("deepspeed")
script = importlib.import_module("deepspeed.utils.zero_to_fp32")
# Its shared-memory reduction would have to be compiled.
vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
moe = importlib.import_module("deepspeed.moe.layer")
moe_utils = importlib.import_module("deepspeed.moe.utils")

STATES = ["exp_avg", "exp_avg_sq"]
EXPERTS = "deepspeed_experts."
STACKS = ("experts.w1", "experts.w2", "experts.w3")


@dataclass
class Run:
    model: Callable[[], Any]
    ranks: int
    stage: int
    config: dict[str, Any] = field(default_factory=dict)
    zero: dict[str, Any] = field(default_factory=dict)
    is_sample: bool = False


def awkward() -> Any:
    """A model with a tied weight, a frozen one and a buffer, in sizes that no number of ranks divides."""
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
    return model


class Routed(torch.nn.Module):
    """Layers with these numbers of experts, each on that many expert-parallel ranks."""

    def __init__(self, *layers: tuple[int, int]) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(13, 5)
        expert = torch.nn.Linear(5, 5)
        self.blocks = torch.nn.ModuleList(
            moe.MoE(5, expert, count, ep, capacity_factor=2.0, min_capacity=0) for count, ep in layers
        )
        torch.manual_seed(dist.get_rank())
        for parameter in self.blocks.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, tokens: torch.Tensor) -> Any:
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)[0]
        return hidden


def decoder(family: str, **changes: Any) -> Callable[[], Any]:
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 14, "pad_token_id": 0}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | changes)
    return lambda: transformers.AutoModelForCausalLM.from_config(config)


TP_2 = {"tensor_parallel": {"autotp_size": 2}}
FUSED_SPECS = [
    {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
]
FUSED = {
    "tensor_parallel": {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": FUSED_SPECS}}
}
AUTO_EP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "use_grouped_mm": False}}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6, "shared_expert_intermediate_size": 4}
LATENT = {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 2}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4}
UNEVEN = {"hidden_size": 12, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 13}
RUNS = {
    "zero1-frozen": Run(awkward, 2, 1, is_sample=True),
    "zero2": Run(awkward, 3, 2),
    "zero3": Run(awkward, 3, 3),
    "zero3-subgroups": Run(awkward, 2, 3, zero={"sub_group_size": 20}, is_sample=True),
    "no-zero": Run(awkward, 2, 0),
    "autotp": Run(decoder("llama"), 4, 1, TP_2, is_sample=True),
    "autotp-fused": Run(decoder("phi3"), 2, 1, FUSED, is_sample=True),
    "autotp-biases": Run(decoder("llama", attention_bias=True, mlp_bias=True), 2, 2, TP_2),
    "autotp-tied": Run(decoder("qwen2", tie_word_embeddings=True), 2, 1, TP_2),
    "autotp-uneven": Run(decoder("llama", **UNEVEN), 2, 1, TP_2),
    "autotp-zero3": Run(decoder("llama"), 4, 3, TP_2),
    "autotp-no-zero": Run(decoder("llama", tie_word_embeddings=True), 2, 0, TP_2),
    "experts": Run(lambda: Routed((4, 2)), 4, 2, is_sample=True),
    "experts-data-first": Run(lambda: Routed((4, 2)), 4, 1, {"use_data_before_expert_parallelism": True}),
    "experts-pyramid": Run(lambda: Routed((2, 2), (8, 4), (2, 1)), 4, 2),
    "autoep": Run(decoder("mixtral", num_local_experts=4), 4, 2, AUTO_EP),
    "autoep-shared": Run(decoder("qwen2_moe", **ROUTED), 2, 1, AUTO_EP),
    "autoep-bias": Run(decoder("deepseek_v3", **ROUTED, **LATENT, **DEEPSEEK), 2, 1, AUTO_EP),
}


def joined(model: Any, own: Tensors) -> Tensors:
    """What all ranks hold, with each expert under its number in the whole model."""
    named = {}
    for name, tensor in own.items():
        if EXPERTS in name:
            start, rest = name.split(EXPERTS)
            local, rest = rest.split(".", 1)
            layer = model.get_submodule(start.split(".deepspeed_moe")[0])
            owner = deepspeed.utils.groups._get_expert_parallel_rank(layer.expert_group_name)
            name = f"{start}{EXPERTS}{owner * layer.num_local_experts + int(local)}.{rest}"
        elif name.endswith(STACKS):
            group = deepspeed.utils.groups._get_expert_parallel_group("ep_size_2")
            stacks = [torch.empty_like(tensor) for _ in range(2)]
            dist.all_gather(stacks, tensor, group)
            tensor = torch.cat(stacks)
        named[name] = tensor
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, named)
    return {name: tensor for rank in ranks for name, tensor in rank.items()}


def gathered(model: Any, own: Tensors) -> Tensors:
    """Has each of AutoTP's layers gather these tensors as if they were its parameters."""
    whole = dict(own)
    for path, layer in model.named_modules():
        names = [name for name in (f"{path}.weight", f"{path}.bias") if name in own]
        if hasattr(layer, "gather_params") and names:
            stand_ins = [torch.nn.Parameter(own[name].clone()) for name in names]
            layer.gather_params(stand_ins)
            whole |= {name: parameter.data for name, parameter in zip(names, stand_ins, strict=True)}
    return whole


def train(run: Run, folder: Path, rate: float = 1e-2) -> tuple[Tensors, Tensors]:
    """The whole weights and moments of the live engine, after two steps."""
    torch.manual_seed(0)
    model = run.model()
    config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}} | run.config
    config["zero_optimization"] = {"stage": run.stage, "reduce_bucket_size": 10_000} | run.zero

    def adam(parameters: Any) -> Any:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [one for one in trained if min(one.ndim, 2) == dims], "name": str(dims)} for dims in (2, 1)
        ]
        groups[1]["weight_decay"] = 0.0
        if any(map(moe_utils.is_moe_param, trained)):
            groups = moe_utils.split_params_into_different_moe_groups_for_optimizer(groups)
        return torch.optim.AdamW([group for group in groups if group["params"]], lr=rate)

    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)
    tp = run.config.get("tensor_parallel", {}).get("autotp_size", 1)
    for step in range(2):
        torch.manual_seed(100 * step + dist.get_rank() // tp)
        output = engine(torch.randint(13, (4, 3)))
        engine.backward(getattr(output, "logits", output).float().square().mean())
        engine.step()
    engine.save_checkpoint(folder, client_state={"epoch": 3, "position": dist.get_rank() // tp})
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad and run.stage}
    if run.stage in (1, 2):
        # It links parameters to their moments before PyTorch's Adam has made them.
        engine.optimizer._relink_hp_params_optimizer_state()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=run.stage == 3):
        weights = {name: parameter.data.clone() for name, parameter in model.named_parameters()}
    weights |= {name: deepspeed.utils.safe_get_full_fp32_param(parameter) for name, parameter in trained.items()}
    weights = joined(model, gathered(model, weights))
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in weights:
            weights[name] = weights.get(first_names.get(tensor, ""), tensor.float() if run.stage else tensor)
    moments: Tensors = {}
    for state in STATES:
        own = {name: deepspeed.utils.safe_get_full_optimizer_state(one, state) for name, one in trained.items()}
        whole = joined(model, gathered(model, own))
        moments |= {f"optimizer.state.{name}.{state}": tensor for name, tensor in whole.items()}
    return weights, moments


def check(name: str, run: Run, root: Path) -> None:
    saved = root / "saved"
    weights, moments = on_ranks(run.ranks, train, run, saved)
    require_hashes(saved, weights)
    if run.model is awkward and run.stage:
        theirs = script.get_fp32_state_dict_from_zero_checkpoint(saved)
        require(all(torch.equal(weights[key], tensor) for key, tensor in theirs.items()), "DeepSpeed's own script")
    if run.stage:
        shardwright("reshard", saved, root / "native", "--to=dcp")
        require_among(root / "native", moments, "optimizer.state.")
    else:
        require("without ZeRO" in refusal("reshard", saved, root / "native", "--to=dcp"), "the cause is named")
    if run.is_sample:
        keep_sample(saved, f"deepspeed-{name}", weights=weights, moments=moments)
    if name.startswith("auto"):
        gives_back_its_model(name, run, root)


def gives_back_its_model(name: str, run: Run, root: Path) -> None:
    """At a rate of 0, `--to hf` must give the files of the model that DeepSpeed cut."""
    torch.manual_seed(0)
    run.model().bfloat16().float().save_pretrained(root / "initial")
    on_ranks(run.ranks, train, run, root / "still", 0.0)
    shardwright("reshard", root / "still", root / "hf", "--to=hf", "--dtype=f32", "--config", root / "initial")
    initial = load_file(root / "initial/model.safetensors")
    require_hashes(root / "hf", initial)
    if name == "autoep":
        shutil.copy(root / "initial/config.json", root / "still")
        keep_sample(root / "still", "deepspeed-autoep-untrained", model=initial)


def main() -> None:
    transformers.logging.disable_progress_bar()
    count = check_runs(RUNS, check)
    print(f"DeepSpeed {deepspeed.__version__}: the weights and moments of {count} runs are identical")


if __name__ == "__main__":
    main()
