# mypy: allow-untyped-calls
"""Weight sync from an FSDP2 trainer to tensor-parallel ranks, beside gathering each tensor whole and slicing it."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from _ranks import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import shardwright.torch as sw

SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 14, "vocab_size": 32_000}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4}
ROUNDS = 7
ARRANGEMENTS = {"on the same 2 ranks": ([0, 1], [0, 1]), "on 2 ranks each": ([0, 1], [2, 3])}


def unfilled(mesh: DeviceMesh, shard: Callable[[Any, DeviceMesh], None]) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES), dtype=torch.bfloat16)
    shard(model, mesh)
    return model.to_empty(device="cpu")


def with_fsdp(model: Any, mesh: DeviceMesh) -> None:
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)


def with_tp(model: Any, mesh: DeviceMesh) -> None:
    styles: dict[str, Any] = {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up", "self_attn.o", "mlp.down"):
        styles[f"model.layers.*.{name}_proj"] = (
            RowwiseParallel() if name.endswith((".o", "down")) else ColwiseParallel()
        )
    parallelize_module(model, mesh, styles)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def measure(rank: int, trainers: list[int], servers: list[int], dims: dict[str, int | None]) -> dict[str, float]:
    meshes = [DeviceMesh("cpu", ranks) for ranks in (trainers, servers)]
    to_servers = dist.new_group(sorted({trainers[0], *servers}))
    trainer = unfilled(meshes[0], with_fsdp) if rank in trainers else None
    engine = unfilled(meshes[1], with_tp) if rank in servers else None
    sources, targets = (dict(model.named_parameters()) if model else {} for model in (trainer, engine))
    torch.manual_seed(rank)
    for weight in sources.values():
        local(weight).view(torch.int16).random_(1, 1 << 14)
    shapes = {name: weight.shape for name, weight in (sources or targets).items()}
    # The peer keeps one buffer for all tensors, which spares it the page faults of `full_tensor`.
    kept = torch.zeros(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16)

    def gather_and_slice(reuses: bool) -> None:
        for name, shape in shapes.items():
            whole = kept[: shape.numel()].view(shape)
            if sources and reuses:
                dist.all_gather(list(whole.chunk(len(trainers))), local(sources[name]), meshes[0].get_group())
            elif sources:
                whole = sources[name].full_tensor()
            if trainers != servers and (targets or rank == trainers[0]):
                dist.broadcast(whole, trainers[0], to_servers)
            if targets:
                dim = dims[name]
                local(targets[name]).copy_(
                    whole if dim is None else whole.chunk(len(servers), dim)[servers.index(rank)]
                )

    sync = sw.WeightSync(trainer, engine)
    contenders: dict[str, Callable[[], None]] = {"WeightSync": sync.run}
    contenders["full_tensor"] = lambda: gather_and_slice(False)
    contenders["all_gather into one buffer"] = lambda: gather_and_slice(True)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    digests = set()
    for turn in range(ROUNDS + 1):
        for name, run in contenders.items():
            if turn == 0:
                for weight in targets.values():
                    local(weight).zero_()
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            if turn == 0:
                digests.add(tuple(hash(local(one).view(torch.int16).numpy().tobytes()) for one in targets.values()))
    assert len(digests) == 1, "the contenders left different weights"
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def cut_dimensions(_: int) -> tuple[dict[str, int | None], int]:
    engine = unfilled(DeviceMesh("cpu", [0]), with_tp)
    dims: dict[str, int | None] = {}
    for name, weight in engine.named_parameters():
        dims[name] = (
            weight.placements[0].dim
            if isinstance(weight, DTensor) and isinstance(weight.placements[0], Shard)
            else None
        )
    return dims, sum(2 * weight.numel() for weight in engine.parameters())


def main() -> None:
    dims, size = on_ranks(1, cut_dimensions)
    print(f"{size / 1e6:.0f} MB in bf16, from FSDP 2 to TP 2 over Gloo; medians of {ROUNDS} runs in turn")
    for title, (trainers, servers) in ARRANGEMENTS.items():
        times = on_ranks(max(servers) + 1, lambda rank: measure(rank, trainers, servers, dims))  # noqa: B023
        ours = times.pop("WeightSync")
        peers = "; ".join(f"{name} {seconds:.3f} s, {seconds / ours:.1f} times" for name, seconds in times.items())
        print(f"{title}: WeightSync {ours:.3f} s; {peers}")


if __name__ == "__main__":
    main()
