"""On-policy reinforcement learning, with a trainer and a sampler in different layouts.

A tiny Llama learns to count on from its prompt. The sampler's log-probabilities are the trainer's bit for bit, so the
importance ratio is exactly 1, and any pair of layouts prints the same lines:

    python examples/pytorch/reinforce.py
    torchrun --nproc-per-node 2 examples/pytorch/reinforce.py --trainer pp=2 --sampler tp=2
    torchrun --nproc-per-node 4 examples/pytorch/reinforce.py --trainer fsdp=2 tp=2 --sampler tp=4
"""

import argparse
import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright.torch as sw

DIGITS = 8
GROUP = 16  # completions of each prompt, which are compared with each other
NEW_TOKENS = 3
CUTS = sw.Cuts(leaves=2, mlp=4, vocabulary=4, match_sampler=True)


def build() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=DIGITS, eos_token_id=None, **sizes))


class Episodes:
    """One step's completions, with their rewards."""

    def __init__(self, sampler: sw.ParallelModel, step: int) -> None:
        prompts = [[digit] for digit in range(DIGITS) for _ in range(GROUP)]
        tokens, log_probs = sampler.sample(prompts, max_new_tokens=NEW_TOKENS, seed=step)
        self.tokens = torch.cat([torch.tensor(prompts), torch.stack(tokens)], dim=1)
        self.log_probs = torch.stack(log_probs)
        self.rewards = (self.tokens.diff() % DIGITS == 1).float().mean(1)
        by_prompt = self.rewards.view(DIGITS, GROUP)
        self.advantages = (by_prompt - by_prompt.mean(1, keepdim=True)).view(-1, 1)
        self.largest_gap = torch.zeros(())

    def batch(self, _: int, leaf: int) -> dict[str, Tensor]:
        rows = slice(leaf, None, CUTS.leaves)
        own = {"sampled": self.log_probs[rows], "advantages": self.advantages[rows]}
        return {"input_ids": self.tokens[rows], "labels": self.tokens[rows], **own}

    def loss(self, log_probs: Tensor, batch: dict[str, Any]) -> Tensor:
        gaps = log_probs - batch["sampled"]
        self.largest_gap = self.largest_gap.maximum(gaps.detach().abs().max())
        return -gaps.exp() * batch["advantages"]


def layout(degrees: list[str]) -> dict[str, int]:
    return {name: int(ranks) for name, _, ranks in (degree.partition("=") for degree in degrees)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trainer", nargs="*", default=[], help="its layout, such as fsdp=2 pp=2")
    parser.add_argument("--sampler", nargs="*", default=[], help="its layout, such as tp=4")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    is_first = not dist.is_initialized() or dist.get_rank() == 0

    trainer = sw.parallelize(build(), CUTS, layout(args.trainer))
    sampler = sw.parallelize(build(), CUTS, layout(args.sampler))
    sync = sw.WeightSync(trainer, sampler)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=0.01, fused=False)
    for step in range(args.steps):
        episodes = Episodes(sampler, step)
        trainer.step(step, episodes.batch, loss=episodes.loss)
        norm = sw.clip_grad_norm_(trainer, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sync.run()
        # Only a pipeline's last stage calls the loss.
        sw.all_reduce(episodes.largest_gap, "max")
        if episodes.largest_gap != 0:
            raise SystemExit(f"the log-probabilities of step {step} differ by up to {episodes.largest_gap}")
        if is_first:
            print(f"step {step}: reward {episodes.rewards.mean():.3f}, ratio exactly 1, norm {norm.item()!r}")

    weights = hashlib.sha256(str(sw.fingerprint(sampler)).encode()).hexdigest()[:16]
    if is_first:
        print(f"weights {weights}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
