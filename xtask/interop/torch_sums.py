"""`sum` equals the same tree computed by PyTorch, on every back end that the binary has."""

import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

LEAVES = 13
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
Add = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def tree(leaves: list[torch.Tensor], add: Add) -> torch.Tensor:
    if len(leaves) == 1:
        return leaves[0]
    middle = 1 << (len(leaves) - 1).bit_length() - 1
    return add(tree(leaves[:middle], add), tree(leaves[middle:], add))


def expected(leaves: list[torch.Tensor], op: str, wide: bool) -> torch.Tensor:
    dtype = leaves[0].dtype
    if wide and dtype.itemsize == 2:
        leaves = [leaf.float() for leaf in leaves]
    adds: dict[str, Add] = {"min": torch.minimum, "max": torch.maximum}
    total = tree(leaves, adds.get(op, torch.add))
    return (total.double() / LEAVES if op == "mean" else total).to(dtype)


def clusters() -> list[tuple[list[str], list[str]]]:
    """What goes before the command, and its flags."""
    found: list[tuple[list[str], str]] = [
        ([], "--ranks 1"),
        ([], "--servers 2 --per-server 3"),
        ([], "--per-server 3,2 --backend shm"),
    ]
    local = "--oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo -n 4".split()
    mpirun = ["mpirun", *local, *(["--allow-run-as-root"] if os.geteuid() == 0 else [])]
    over_mpi = [(mpirun, "--servers 2 --per-server 2 --backend mpi")] if shutil.which("mpicc") else []
    return [(launcher, flags.split()) for launcher, flags in [*found, *over_mpi]]


def main() -> None:
    torch.manual_seed(0)
    magnitudes = [2.0 ** torch.randint(-20, 8, (5003,)) for _ in range(LEAVES)]
    leaves = [
        {str(dtype): (torch.randn(5003).double() * scale / 3).to(dtype) for dtype in DTYPES} for scale in magnitudes
    ]
    modes = [("sum", False), ("sum", True), ("mean", False), ("min", False), ("max", False)]
    compared = 0
    with tempfile.TemporaryDirectory() as folder:
        files, result = [f"{folder}/{leaf}.safetensors" for leaf in range(LEAVES)], Path(folder, "result")
        for tensors, file in zip(leaves, files, strict=True):
            save_file(tensors, file)
        for (launcher, shape), (op, wide) in itertools.product(clusters(), modes):
            flags = [*shape, "--op", op, *(["--accumulate", "f32"] if wide else []), "--output", str(result)]
            subprocess.run(
                [*launcher, os.environ["SHARDWRIGHT"], "sum", *files, *flags], check=True, capture_output=True
            )
            for name, found in load_file(result).items():
                wanted = expected([tensors[name] for tensors in leaves], op, wide)
                # PyTorch's minimum and maximum do not order the two zeros, so those compare as numbers.
                bits = wanted.dtype if op in ("min", "max") else torch.uint8
                assert torch.equal(found.view(bits), wanted.view(bits)), (name, flags)
                compared += found.numel()
            result.unlink()
    print(f"{compared:,} elements equal PyTorch's tree, on {len(clusters())} clusters")


if __name__ == "__main__":
    main()
