"""A training step with `Leaves` beside the stock step, on 2 ranks over Gloo: time and peak memory."""

import argparse
import contextlib
import ctypes
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from _ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig

import shardwright.torch as sw

sys.path.append(str(Path(__file__).parents[1] / "interop"))
from _hosts import Hosts  # noqa: E402

# A Llama of 67 million parameters.
CONFIG = LlamaConfig(
    vocab_size=32000, hidden_size=512, intermediate_size=2048, num_hidden_layers=8, num_attention_heads=8
)
RANKS = 2
CONTENDERS = {
    "DDP": ["stock", "stock, bucket views", "`Leaves`"],
    "FSDP2": ["stock", "stock, whole gradients kept", "`Leaves`"],
}


def wrapped(how: str, contender: str) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIG).train()
    if how == "DDP":
        return DistributedDataParallel(model, gradient_as_bucket_view=contender == "stock, bucket views")
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def new_step(how: str, contender: str, count: int, tokens: int) -> Callable[[], None]:
    """Each contender has a model of its own. Two steps make the optimizer's state, and DDP's final buckets."""
    model = wrapped(how, contender)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batches = torch.randint(CONFIG.vocab_size, (count, 1, tokens), generator=torch.Generator().manual_seed(0))

    def loss(leaf: int) -> Any:
        return model(input_ids=batches[leaf], labels=batches[leaf], use_cache=False).loss

    def update(clip: Callable[..., object]) -> None:
        clip(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def ours(leaves: sw.Leaves) -> None:
        for leaf in leaves:
            leaves.backward(loss(leaf))
        update(sw.clip_grad_norm_)

    def stock() -> None:
        own = range(dist.get_rank(), count, RANKS)
        for leaf in own:
            reduces = leaf == own[-1] or (how, contender) == ("FSDP2", "stock")
            if how != "DDP":
                model.set_requires_gradient_sync(reduces)
            with model.no_sync() if how == "DDP" and not reduces else contextlib.nullcontext():
                (loss(leaf) / len(own)).backward()
        update(torch.nn.utils.clip_grad_norm_)

    step = partial(ours, sw.Leaves(model, count)) if contender == "`Leaves`" else stock
    step()
    step()
    return step


def seconds(step: Callable[[], None]) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def peak_gib(how: str, contender: str, args: argparse.Namespace, _: int) -> float:
    """The highest resident size of any rank in a step, in processes that run nothing else."""
    step = new_step(how, contender, args.leaves, args.tokens)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    step()
    peak = torch.tensor(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak) / (1 << 20)


def rounds_of(how: str, args: argparse.Namespace, _: int) -> list[dict[str, float]]:
    steps = {name: new_step(how, name, args.leaves, args.tokens) for name in CONTENDERS[how]}
    return [{name: seconds(step) for name, step in steps.items()} for _ in range(args.rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wrappers", nargs="+", choices=["DDP", "FSDP2"], default=["DDP", "FSDP2"])
    parser.add_argument("--leaves", type=int, choices=range(RANKS, 65, RANKS), default=24)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--link", help="puts each rank on a host whose link has this rate, such as 1gbit; needs root")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"| {args.leaves} leaves of {args.tokens} tokens | Step | Of stock's time | Peak memory of a rank |")
    print("|---|---|---|---|")
    for how in args.wrappers:
        with Hosts(RANKS) if args.link else contextlib.nullcontext() as hosts:
            for host in range(RANKS) if hosts else ():
                hosts.limit(host, args.link)  # type: ignore[union-attr]
            run = partial(on_ranks, RANKS, hosts=hosts.names if hosts else ())
            rounds = run(partial(rounds_of, how, args))
            for name in CONTENDERS[how]:
                taken = statistics.median(one[name] for one in rounds)
                ratio = statistics.median(one[name] / one["stock"] for one in rounds)
                peak = run(partial(peak_gib, how, name, args))
                print(f"| {how}, {name} | {taken:.2f} s | {ratio:.2f} | {peak:.2f} GiB |", flush=True)


if __name__ == "__main__":
    main()
