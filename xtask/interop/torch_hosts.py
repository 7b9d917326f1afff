"""Training and collectives between network namespaces give the bytes of `shardwright sum` on the same leaves."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from _hosts import Hosts
from _torchrun import ENVIRONMENT
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardwright.torch as sw

RANKS_PER_HOST = [3, 1]
RANKS = sum(RANKS_PER_HOST)
LEAVES = 13
BACK_ENDS = ["gloo", "shardwright"]


def network(dtype: torch.dtype) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(301, 257), nn.Tanh(), nn.Linear(257, 5)).to(dtype)


def loss(model: nn.Module, leaf: int, dtype: torch.dtype) -> torch.Tensor:
    torch.manual_seed(leaf)
    return model(torch.randn(3, 301).to(dtype)).square().mean()


def leaf_gradients(leaf: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    model = network(dtype)
    loss(model, leaf, dtype).backward()
    return {name: one.grad for name, one in model.named_parameters()}


def command_line_mean(folder: Path, leaves: int, dtype: torch.dtype) -> None:
    files = [folder / f"{leaf}.safetensors" for leaf in range(leaves)]
    for leaf, file in enumerate(files):
        save_file(leaf_gradients(leaf, dtype), file)
    flags = ["--op", "mean", "--ranks", "1", "--output", str(folder / f"{leaves} {dtype}")]
    subprocess.run([os.environ["SHARDWRIGHT"], "sum", *map(str, files), *flags], check=True, capture_output=True)


def compare(found: dict[str, torch.Tensor], wanted: Path) -> int:
    for name, tensor in load_file(wanted).items():
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), (wanted.name, name)
    return sum(tensor.numel() for tensor in found.values())


def rank(backend: str, folder: Path) -> None:
    dist.init_process_group(backend)
    compared = 0
    for dtype in [torch.float32, torch.bfloat16]:
        for all_reduce in [sw.all_reduce, *([dist.all_reduce] if backend == "shardwright" else [])]:
            gradients = leaf_gradients(dist.get_rank(), dtype)
            for tensor in gradients.values():
                all_reduce(tensor, dist.ReduceOp.AVG)
            compared += compare(gradients, folder / f"{RANKS} {dtype}")
        for shape in [None, (RANKS,), (2, RANKS // 2)]:
            model: nn.Module = network(dtype)
            if shape is None:
                model = DistributedDataParallel(model)
            else:
                mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
                for module in [*model.children(), model]:
                    fully_shard(module, mesh=mesh)
            leaves = sw.Leaves(model, LEAVES)
            for leaf in leaves:
                leaves.backward(loss(model, leaf, dtype))
            compared += compare(sw.full_tensors(model, gradients=True), folder / f"{LEAVES} {dtype}")
    print(compared)
    dist.barrier()
    dist.destroy_process_group()


def launch(hosts: Hosts, backend: str, folder: Path, port: int) -> int:
    jobs = []
    for host, ranks in enumerate(RANKS_PER_HOST):
        place = ["--nnodes", str(len(RANKS_PER_HOST)), "--node-rank", str(host), "--nproc-per-node", str(ranks)]
        master = ["--master-addr", hosts.address(0), "--master-port", str(port)]
        command = [sys.executable, "-m", "torch.distributed.run", *place, *master, __file__, backend, str(folder)]
        variables = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "eth0"}
        jobs.append(subprocess.Popen(hosts.command(host, command), env=variables, stdout=subprocess.PIPE, text=True))
    said = [job.communicate(timeout=600)[0] for job in jobs]
    assert [job.returncode for job in jobs] == [0] * len(jobs), said
    return int(said[-1].split()[-1])


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, Hosts(len(RANKS_PER_HOST)) as hosts:
        for dtype in [torch.float32, torch.bfloat16]:
            for leaves in [RANKS, LEAVES]:
                command_line_mean(Path(name), leaves, dtype)
        compared = sum(launch(hosts, backend, Path(name), 29500 + index) for index, backend in enumerate(BACK_ENDS))
    print(
        f"{compared:,} elements a rank equal `sum`, on hosts of {RANKS_PER_HOST} ranks over {' and '.join(BACK_ENDS)}"
    )


if __name__ == "__main__":
    rank(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
