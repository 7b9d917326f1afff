"""`sw.all_reduce` beside the shared-memory all-reduces of DeepSpeed and vLLM, from Python on 2 ranks.

Both are built from their source packages, with g++, for a processor with AVX-512. They spin, so each rank needs a core.
"""

import os
import sys
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from _gloo import AllReduce, median_seconds
from _ranks import on_ranks
from _timing import SIZES, Race, output, print_table, processor, workspace
from torch.utils import cpp_extension

import shardwright.torch as sw

VERSIONS = {"deepspeed": "0.20.3", "vllm": "0.35.0"}
FLAGS = ["-O3", "-march=native", "-fopenmp", "-w"]
RANKS = 2


def sources(package: str) -> Path:
    """The `csrc` folder of a package's source archive."""
    folder, release = workspace(package), f"{package}-{VERSIONS[package]}"
    if not (folder / release).exists():
        command = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "-d",
            str(folder),
        ]
        only_metadata = {
            "DS_ACCELERATOR": "cpu",
            "VLLM_TARGET_DEVICE": "empty",
            "VLLM_VERSION_OVERRIDE": VERSIONS["vllm"],
        }
        output([*command, "--no-binary", package, f"{package}=={VERSIONS[package]}"], **only_metadata)
        with tarfile.open(folder / f"{release}.tar.gz") as archive:
            wanted = [member for member in archive if member.name.startswith(f"{release}/csrc/")]
            archive.extractall(folder, wanted, filter="data")
    return folder / release / "csrc"


def build(package: str, files: list[Path], flags: list[str], is_python_module: bool) -> Any:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    folder = str(workspace(f"{package}/build"))
    paths = [str(file) for file in files]
    return cpp_extension.load(
        f"{package}_shm",
        paths,
        FLAGS + flags,
        extra_ldflags=["-fopenmp"],
        build_directory=folder,
        is_python_module=is_python_module,
    )


def deepspeed(module: Any, name: str, rank: int) -> AllReduce:
    os.environ.update(LOCAL_SIZE=str(RANKS), MASTER_ADDR=name, MASTER_PORT="0")
    module.initialize(RANKS, rank)
    all_reduce: AllReduce = torch.ops.deepspeed.inference_all_reduce_.default
    return all_reduce


def vllm(name: str, rank: int) -> AllReduce:
    handle = torch.ops.vllm_shm.init(name, RANKS, rank, 1)
    dist.barrier()
    torch.ops.vllm_shm.join(handle, name)
    dist.barrier()
    return partial(torch.ops.vllm_shm.all_reduce.default, handle)


def measure(start: Callable[[str, int], AllReduce], size: int) -> float:
    name = f"shardwright_bench_{os.getpid()}"

    def work(rank: int) -> float:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
        all_reduce, check = start(name, rank), torch.full((1000,), rank + 1.0)
        all_reduce(check)
        assert (check == 3).all()
        return median_seconds(size, all_reduce)

    try:
        return float(on_ranks(RANKS, work, "shardwright"))
    finally:
        for left_behind in Path("/dev/shm").glob(f"*{name}_*"):
            left_behind.unlink()


def main() -> None:
    folder = sources("deepspeed") / "cpu/comm"
    module = build("deepspeed", [folder / "shm.cpp", folder / "shm_interface.cpp"], ["-D__AVX512__"], True)
    folder = sources("vllm")
    build("vllm", [folder / "cpu/shm.cpp", Path(__file__).with_name("_vllm_binding.cpp")], [f"-I{folder}"], False)
    print(processor(), end="\n\n")
    starts: dict[str, Callable[[str, int], AllReduce]] = {
        "DeepSpeed": partial(deepspeed, module),
        "vLLM": vllm,
        "`sw.all_reduce`": lambda _, __: sw.all_reduce,
    }
    *peers, ours = starts
    rows = []
    for label, size in SIZES.items():
        race = Race({name: partial(measure, start, size) for name, start in starts.items()})
        rows.append([label, *map(race.time, starts), f"{race.times_as_fast(ours, peers):.1f}"])
    print_table(["Size", *starts, "Times as fast"], rows)


if __name__ == "__main__":
    main()
