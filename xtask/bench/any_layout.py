"""`parallelize` on SmolLM2: training and sampling beside the stock model, and ranks beside PyTorch's own layouts."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from _ranks import on_ranks
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import shardwright.torch as sw

VOCABULARY = 49152
Work = Callable[[], object]


def stock_model(args: argparse.Namespace) -> Any:
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()


def leaf(args: argparse.Namespace, _: int, number: int) -> dict[str, Tensor]:
    tokens = torch.randint(VOCABULARY, (1, args.tokens), generator=torch.Generator().manual_seed(number))
    return {"input_ids": tokens, "labels": tokens}


def our_step(args: argparse.Namespace, layout: dict[str, int] | None = None, **cuts: Any) -> Work:
    trainer = sw.parallelize(stock_model(args), sw.Cuts(leaves=args.leaves, **cuts), layout)
    return partial(trainer.step, 0, partial(leaf, args))


def stock_step(args: argparse.Namespace, model: Any) -> None:
    model.zero_grad()
    for number in range(args.leaves):
        (model(**leaf(args, 0, number), use_cache=False).loss / args.leaves).backward()


def race(args: argparse.Namespace, stock: Work, ours: dict[str, Work]) -> list[str]:
    """Contenders take turns, and times are divided within a round, because a shared machine's speed drifts."""

    def seconds(work: Work) -> float:
        clock = time.perf_counter if dist.is_initialized() else time.process_time
        sw.barrier()
        start = clock()
        work()
        sw.barrier()
        return clock() - start

    _, *rounds = ([seconds(work) for work in (stock, *ours.values())] for _ in range(args.rounds + 1))
    rows = []
    for place, name in enumerate(ours, start=1):
        ratios = [one[place] / one[0] for one in rounds]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append(f"| {name} | {statistics.median(one[0] for one in rounds):.2f} s | {spread} |")
    return rows


def training(args: argparse.Namespace) -> list[str]:
    ours = {"a step": our_step(args), "a step with `match_sampler`": our_step(args, match_sampler=True)}
    return race(args, partial(stock_step, args, stock_model(args)), ours)


def sampling(args: argparse.Namespace) -> list[str]:
    model = stock_model(args).eval()
    sampler = sw.parallelize(stock_model(args), sw.Cuts(match_sampler=True))
    rows = []
    for count in (8, 1):
        prompts = torch.randint(VOCABULARY, (count, 32), generator=torch.Generator().manual_seed(0))
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "attention_mask": torch.ones_like(prompts)}
        stock = torch.inference_mode()(partial(model.generate, prompts, max_new_tokens=args.new_tokens, **options))
        ours = partial(sampler.sample, prompts.tolist(), args.new_tokens, stop_tokens=())
        rows += race(args, stock, {f"sampling {count} at once": ours})
    return rows


def tensor_parallel(args: argparse.Namespace, _: int) -> list[str]:
    """On three ranks, since PyTorch cannot cut SmolLM2's three key-value groups in two."""
    model = stock_model(args)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    attention = {name: ColwiseParallel() for name in ("q_proj", "k_proj", "v_proj")} | {"o_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, plan)
        parallelize_module(layer.self_attn, mesh, attention)
    head = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, mesh, {"lm_head": head})
    return race(args, partial(stock_step, args, model), {"a step under TP 3": our_step(args, {"tp": 3})})


class Half(nn.Module):
    """One of two stages of the stock model."""

    def __init__(self, model: Any, rank: int) -> None:
        super().__init__()
        self.rank = rank
        self.model = model
        middle = len(model.model.layers) // 2
        model.model.layers = model.model.layers[middle:] if rank else model.model.layers[:middle]
        if rank == 0:
            model.model.norm = nn.Identity()

    def forward(self, given: Tensor) -> Any:
        if self.rank == 0:
            return self.model.model(input_ids=given, use_cache=False).last_hidden_state
        return self.model(inputs_embeds=given, use_cache=False).logits


def pipeline(args: argparse.Namespace, rank: int) -> list[str]:
    half = Half(stock_model(args), rank)
    stage = PipelineStage(half, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, args.leaves, partial(half.model.loss_function, vocab_size=VOCABULARY))
    tokens = torch.cat([leaf(args, 0, number)["input_ids"] for number in range(args.leaves)])

    def stock() -> None:
        half.zero_grad()
        schedule.step(*[tokens] * (rank == 0), target=tokens, return_outputs=False)
        dist.all_reduce(half.model.lm_head.weight.grad)

    return race(args, stock, {"a step under PP 2": our_step(args, {"pp": 2})})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=["tp", "pp", "training", "sampling"])
    parser.add_argument("--leaves", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    parts = {
        "tp": partial(on_ranks, 3, partial(tensor_parallel, args)),
        "pp": partial(on_ranks, 2, partial(pipeline, args)),
        "training": partial(training, args),
        "sampling": partial(sampling, args),
    }
    print("| Work | Stock | Of stock's time: median (range) |\n|---|---|---|")
    for name in args.only or parts:
        print("\n".join(parts[name]()), flush=True)


if __name__ == "__main__":
    main()
