# mypy: allow-untyped-calls
"""PyTorch's distributed checkpoints, both ways, on real processes over Gloo."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from _checkpoints import Tensors, require, require_hashes, sha256, shardwright
from torch.distributed.checkpoint import hf_storage
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.multiprocessing.spawn import start_processes

RANKS = 4


def sharded_tensors() -> Tensors:
    torch.manual_seed(0)
    return {
        "matrix": torch.randn(37, 13).bfloat16(),
        "experts": torch.randn(3, 7, 10),
        "wide": torch.randn(301, 1001),
        "short": torch.arange(3),
        "scalar": torch.tensor(1.5),
    }


def unusual_tensors() -> Tensors:
    """Storage that is not row-major, and types with their own way of being saved."""
    torch.manual_seed(0)
    return {
        "transposed": torch.randn(2, 3).t(),
        "permuted": torch.randn(2, 3, 4).half().permute(2, 0, 1),
        "view": torch.arange(20, dtype=torch.int16)[5:9],
        "fp8": torch.randn(4, 3).to(torch.float8_e4m3fn).t(),
        "fp4": torch.arange(6, dtype=torch.uint8).reshape(3, 2).view(torch.float4_e2m1fn_x2),
        "mask": torch.arange(5) > 2,
        "complex": torch.randn(2, dtype=torch.complex64),
        "empty": torch.zeros(0, 3),
    }


def worker(rank: int, scratch: Path, loading: bool) -> None:
    dist.init_process_group("gloo", init_method=f"file://{scratch}/{loading}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (2, 2))
    placements: list[list[Placement]] = [
        [Replicate(), Replicate()],
        [Shard(0), Shard(0)],
        [Shard(0), Shard(1)],
        [Shard(2), Replicate()],
    ]
    tensors = sharded_tensors()

    def distributed(values: Tensors) -> dict[str, DTensor]:
        return {name: distribute_tensor(value, mesh, placements[value.ndim]) for name, value in values.items()}

    if loading:
        for name in ("fsdp3", "fsdp8"):
            state = distributed({name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
            load(
                state,
                storage_reader=hf_storage.HuggingFaceStorageReader(str(scratch / name)),
            )
            for key, value in state.items():
                require(
                    sha256(value.full_tensor()) == sha256(tensors[key]),
                    f"{key} of {name}",
                )
    else:
        state = distributed(tensors)
        save(state, checkpoint_id=scratch / "native")
        save(state, checkpoint_id=scratch / "uncoordinated", use_collectives=False)
        save(
            state,
            storage_writer=hf_storage.HuggingFaceStorageWriter(str(scratch / "shards"), save_distributed=True),
        )
    dist.destroy_process_group()


def main(scratch: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    start_processes(worker, (scratch, False), nprocs=RANKS, start_method="fork")
    for name in ("native", "uncoordinated", "shards"):
        require_hashes(scratch / name, sharded_tensors())
    shardwright("reshard", scratch / "native", scratch / "fsdp3", "--fsdp", 3)
    shardwright("reshard", scratch / "shards", scratch / "fsdp8", "--fsdp", 8)
    start_processes(worker, (scratch, True), nprocs=RANKS, start_method="fork")

    unusual = unusual_tensors() | {"large": torch.randn(700, 300).t()}
    save(unusual, checkpoint_id=scratch / "unusual", no_dist=True)
    require_hashes(scratch / "unusual", unusual)
    count = len(sharded_tensors())
    print(f"{3 * count + len(unusual)} tensors read from PyTorch, and {2 * count} loaded by it from --fsdp output")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
