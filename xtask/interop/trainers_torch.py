"""FSDP2 resumes from `reshard --to dcp`, and `torch.save` files are read and written as PyTorch does."""

import argparse
import itertools
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from _checkpoints import Tensors, keep_sample, refusal, require, require_hashes, shardwright
from _forked import on_ranks
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 51}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def new_model(family: str, seed: int) -> Any:
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES, **EXPERTS, tie_word_embeddings=family == "qwen3_moe")
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def train(family: str, load: Path | None, save: Path | None) -> list[float]:
    """Six steps, with a checkpoint after the third. Every rank has the same batch, so their number changes no bit."""
    model = new_model(family, seed=int(load is not None))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    def state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"app": {"model": weights, "optim": moments}, "lr_scheduler": schedule.state_dict()}

    if load:
        loaded = state()
        dcp.load(loaded, checkpoint_id=load, planner=dcp.DefaultLoadPlanner(allow_partial_load=False))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["app"]["model"], optim_state_dict=loaded["app"]["optim"]
        )
        schedule.load_state_dict(loaded["lr_scheduler"])
    losses = []
    for step in range(schedule.last_epoch, 6):
        if save and step == 3:
            dcp.save(state(), checkpoint_id=save / "native")
            # What verl saves.
            own = {"model": model, "optim": optimizer}
            parts = {kind: part.state_dict() for kind, part in own.items()}
            for kind, part in (parts | {"extra_state": {"lr_scheduler": schedule.state_dict()}}).items():
                torch.save(part, save / "verl" / f"{kind}_world_size_2_rank_{dist.get_rank()}.pt")
        tokens = torch.randint(SIZES["vocab_size"], (2, 8), generator=torch.Generator().manual_seed(step))
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def resumes(family: str, root: Path) -> int:
    (root / "verl").mkdir(parents=True)
    unbroken = on_ranks(2, train, family, None, root)[3:]
    shardwright("reshard", root / "native", root / "direct", "--to=dcp", "--fsdp=3")
    shardwright("reshard", root / "native", root / "safetensors", "--fsdp=4")
    shardwright("reshard", root / "safetensors", root / "back", "--to=dcp")
    keys = ["--model-key=app.model", "--optimizer-key=app.optim"]
    shardwright("reshard", root / "verl", root / "from-verl", "--to=dcp", *keys)
    cases = {"direct": 1, "back": 2, "from-verl": 1}
    for folder, ranks in cases.items():
        require(on_ranks(ranks, train, family, root / folder, None) == unbroken, f"{family} resumes from {folder}")
    dcp_to_torch_save(root / "direct", root / "whole.pt")
    require(shardwright("diff", root / "native", root / "whole.pt")["identical"], "dcp_to_torch_save reads our output")
    return len(cases)


def loads_as_live_model(family: str, root: Path) -> None:
    saved, other = new_model(family, seed=0), new_model(family, seed=1)
    saved.save_pretrained(root / "saved")
    shardwright("reshard", root / "saved", root / "live", "--to=dcp", "--fsdp=2")
    state = other.state_dict()
    dcp.load(state, checkpoint_id=root / "live", no_dist=True)
    require(all(torch.equal(state[name], tensor) for name, tensor in saved.state_dict().items()), f"a live {family}")


def refuses_other_adams(root: Path) -> None:
    """Megatron takes over only an optimizer that it would go on with in the same way."""
    root.mkdir()
    causes = {"rates": "whose lr is", "steps": "has taken", "maximize": "maximize = True", "coupled": "decoupled"}
    for name, cause in causes.items():
        model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(2, 2), "norm": torch.nn.RMSNorm(2)})
        groups: list[dict[str, Any]] = [
            {"params": [model.norm.weight], "weight_decay": 0.0},
            {"params": [model.embed_tokens.weight]},
        ]
        groups[0] |= {"lr": 0.5} if name == "rates" else {}
        kind = torch.optim.Adam if name == "coupled" else torch.optim.AdamW
        optimizer = kind(groups, weight_decay=0.1, maximize=name == "maximize")
        for step in range(2):
            for parameter in list(model.parameters())[: 1 if step and name == "steps" else 2]:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            optimizer.zero_grad()
        weights, state = get_state_dict(torch.nn.ModuleDict({"model": model}), optimizer)
        torch.save({"model": weights, "optimizer": state}, root / f"{name}.pt")
        require(cause in refusal("reshard", root / f"{name}.pt", root / "out", "--to=megatron"), name)
    keep_sample(root, "torch-other-adams")


def rounds_as_torch_does(root: Path) -> None:
    """Random bits cover subnormals, ties and overflow. A NaN's payload is nobody's promise."""
    torch.manual_seed(0)
    wide = torch.randint(-(2**31), 2**31, (700, 500)).int().view(torch.float32).nan_to_num(0.0, torch.inf, -torch.inf)
    ties = (wide.view(torch.int32) & ~0xFFF).view(torch.float32)
    tensors = {
        "wide": wide,
        "ties": ties,
        "transposed": wide.t(),
        "bf16": wide.bfloat16(),
        "f16": wide.half()[::2, 1::3],
    }
    torch.save(tensors, root / "floats.pt")
    for name, dtype in {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}.items():
        shardwright("reshard", root / "floats.pt", root / name, "--dtype", name)
        require_hashes(root / name, {key: tensor.to(dtype) for key, tensor in tensors.items()})


def writes_past_four_gigabytes(root: Path) -> None:
    """Such an archive needs ZIP64. A stride of 0 keeps the source small."""
    row = torch.randint(256, (1, 1 << 20), dtype=torch.uint8)
    torch.save({"large": row.expand(4100, -1)}, root / "large.pt")
    shardwright("reshard", root / "large.pt", root / "large", "--to=dcp")
    written = torch.load(root / "large/__0_0.distcp", mmap=True)
    require(written.shape == (4100, 1 << 20) and torch.equal(written[-1:], row), "PyTorch reads a chunk of 4.3 GB")
    require(shardwright("diff", root / "large.pt", root / "large")["identical"], "a chunk of 4.3 GB")


def mindspeed_variant(model: Tensors, folder: Path, **options: Any) -> None:
    """A DeepSeek model as MindSpeed-LLM lays it out at TP 2, PP 2 and EP 2, with options that no sample has."""
    slots: list[list[int | None]] = [[0, None], [1, 2], [None, 3], [4, 5]]
    chunks = {0: [0, 3], 1: [1, 2]} if options.get("schedules_method") else {0: [0, 2], 1: [1, 3]}
    degrees = {f"{kind}_model_parallel_size": 2 for kind in ["tensor", "pipeline", "expert"]}
    sizes = {"num_layers": 8, "noop_layers": "1,4", "num_experts": 4, "num_attention_heads": 4}
    args = argparse.Namespace(model_type_hf="deepseek3", multi_latent_attention=True, **degrees, **sizes, **options)

    def layer(number: int, tp: int, ep: int) -> Tensors:
        def get(name: str) -> torch.Tensor:
            return model[f"model.layers.{number}.{name}.weight"]

        def mlp(name: str, index: int, count: int) -> list[torch.Tensor]:
            halves = [get(f"{name}.{half}_proj").chunk(count)[index] for half in ["gate", "up"]]
            return [torch.cat(halves), get(f"{name}.down_proj").chunk(count, 1)[index]]

        def named(prefix: str, pair: list[torch.Tensor]) -> Tensors:
            return {f"{prefix}.linear_fc{which}.weight": tensor for which, tensor in enumerate(pair, 1)}

        attention = {
            "linear_qkv": torch.cat([get("self_attn.q_a_proj"), get("self_attn.kv_a_proj_with_mqa")]),
            "linear_proj": get("self_attn.o_proj").chunk(2, 1)[tp],
            "q_layernorm": get("self_attn.q_a_layernorm"),
            "kv_layernorm": get("self_attn.kv_a_layernorm"),
        }
        for kind, names in {"q": ["linear_qk_nope", "linear_qk_rope"], "kv": ["linear_kv_nope", "linear_v"]}.items():
            heads = get(f"self_attn.{kind}_b_proj").unflatten(0, (4, -1)).chunk(2)[tp]
            parted = dict(zip(names, [heads[:, :4], heads[:, 4:]], strict=True))
            own = parted if options.get("mla_mm_split") else {f"linear_{kind}_up_proj": heads}
            attention |= {name: rows.flatten(0, 1) for name, rows in own.items()}
        tensors = {f"self_attention.{name}.weight": tensor for name, tensor in attention.items()}
        tensors["input_layernorm.weight"] = get("input_layernorm")
        tensors["pre_mlp_layernorm.weight"] = get("post_attention_layernorm")
        if number == 0:
            return tensors | named("mlp", mlp("mlp", tp, 2))
        tensors |= named("mlp.shared_experts", mlp("mlp.shared_experts", tp, 2))
        tensors["mlp.router.weight"] = get("mlp.gate")
        tensors["mlp.router.expert_bias"] = model[f"model.layers.{number}.mlp.gate.e_score_correction_bias"]
        owned = [(2 * ep + tp, 0, 1)] if options.get("moe_tp_extend_ep") else [(2 * ep + own, tp, 2) for own in (0, 1)]
        experts = [mlp(f"mlp.experts.{expert}", *part) for expert, *part in owned]
        if options.get("moe_grouped_gemm"):
            first, second = (torch.stack([pair[which].t() for pair in experts]) for which in (0, 1))
            return tensors | {"mlp.experts.weight1": first.view(16, -1), "mlp.experts.weight2": second.view(-1, 16)}
        for local, pair in enumerate(experts):
            tensors |= named(f"mlp.experts.local_experts.{local}", pair)
        return tensors

    for tp, stage, ep in itertools.product(range(2), repeat=3):
        saved: dict[str, Any] = {"args": args, "iteration": 1, "checkpoint_version": 3.0}
        for virtual, chunk in enumerate(chunks[stage]):
            tensors: Tensors = {}
            saved[f"model{virtual}"] = tensors
            for local, number in enumerate(slots[chunk]):
                held = {} if number is None else layer(number, tp, ep)
                tensors |= {f"decoder.layers.{local}.{name}": tensor for name, tensor in held.items()}
            if chunk == 0:
                tensors["embedding.word_embeddings.weight"] = model["model.embed_tokens.weight"].chunk(2)[tp]
            if chunk == 3:
                tensors["decoder.final_layernorm.weight"] = model["model.norm.weight"]
                tensors["output_layer.weight"] = model["lm_head.weight"].chunk(2)[tp]
        path = folder / f"iter_0000001/mp_rank_{tp:02}_{stage:03}_{ep:03}/model_optim_rng.pt"
        path.parent.mkdir(parents=True)
        torch.save(saved, path, pickle_protocol=4)
    (folder / "latest_checkpointed_iteration.txt").write_text("1")


def reads_mindspeed_variants(root: Path) -> None:
    latent = {"q_lora_rank": 8, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3}
    sizes = SIZES | {"num_hidden_layers": 6, "vocab_size": 50, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    experts = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 10,
        "n_group": 1,
        "topk_group": 1,
    }
    model = transformers.AutoModelForCausalLM.from_config(transformers.DeepseekV3Config(**sizes, **latent, **experts))
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.save_pretrained(root / "deepseek")
    tensors = load_file(root / "deepseek/model.safetensors")
    variants: list[dict[str, Any]] = [
        {"mla_mm_split": True, "moe_tp_extend_ep": True},
        {"schedules_method": "dualpipev", "moe_tp_extend_ep": True, "moe_grouped_gemm": True},
        {"moe_grouped_gemm": True},
    ]
    for number, options in enumerate(variants):
        mindspeed_variant(tensors, root / f"variant-{number}", **options)
        same = shardwright("diff", root / "deepseek", root / f"variant-{number}", "--as=hf")["identical"]
        require(same, f"MindSpeed's layout with {options}")

    layout = ["--tp=2", "--pp=2", "--vpp=2", "--ep=2", "--noop-layers=1,4"]
    shardwright("reshard", root / "deepseek", root / "ours", "--to=mindspeed", *layout)
    for path in (root / "variant-2").rglob("*.pt"):
        our_path = root / "ours" / path.relative_to(root / "variant-2")
        require(zipfile.ZipFile(our_path).testzip() is None, "the CRCs of our archives")
        with torch.serialization.safe_globals([argparse.Namespace]):
            ours, theirs = torch.load(our_path, mmap=True), torch.load(path, weights_only=False)
        for chunk in ["model0", "model1"]:
            torch.testing.assert_close(ours[chunk], theirs[chunk], rtol=0, atol=0)


def main() -> None:
    transformers.logging.disable_progress_bar()
    resumed = 0
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for family in ["mixtral", "qwen3_moe"]:
            resumed += resumes(family, root / family)
            loads_as_live_model(family, root / family)
        refuses_other_adams(root / "adams")
        rounds_as_torch_does(root)
        reads_mindspeed_variants(root)
        writes_past_four_gigabytes(root)
    print(f"FSDP2 resumes {resumed} times with equal losses; rounding and MindSpeed's variants agree with PyTorch")


if __name__ == "__main__":
    main()
