"""The rows on `parallelize`, with a tiny mixture of experts from transformers, which is imported only if they run."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import shardwright.torch as sw
from shardwright._check.findings import Findings
from shardwright._check.job import Job
from shardwright._check.model import tokens
from shardwright._check.reference import Named
from shardwright._check.training import ROUNDING

_CUTS = sw.Cuts(leaves=3, chunks=3, mlp=5, vocabulary=5)
_SIZES = {
    "vocab_size": 67,
    "hidden_size": 48,
    "intermediate_size": 75,
    "moe_intermediate_size": 24,
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "output_router_logits": True,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,
}


def _degree(job: Job) -> int | None:
    return next((degree for degree in (2, 3) if job.ranks % degree == 0), None)


def obstacle(job: Job) -> str | None:
    return None if _degree(job) else "it needs a multiple of two or three ranks"


def _build(job: Job, dropout: float) -> Any:
    import transformers

    torch.default_generator.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", attention_dropout=dropout, **_SIZES)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(job.device)


def _batch(step: int, leaf: int) -> dict[str, Tensor]:
    return dict.fromkeys(("input_ids", "labels"), tokens(step, leaf))


def stock(job: Job, findings: Findings) -> None:
    trainer = sw.parallelize(_build(job, 0.0), _CUTS)
    found = {"loss": trainer.step(0, _batch)} | sw.full_tensors(trainer, gradients=True)
    model = _build(job, 0.0)
    leaves = [tokens(0, leaf).to(job.device) for leaf in range(_CUTS.leaves)]
    counts = [one[:, 1:].numel() for one in leaves]
    loss: Any = sum(
        model(one, labels=one).loss * count / sum(counts) for one, count in zip(leaves, counts, strict=True)
    )
    loss.backward()
    wanted = {"loss": loss} | {name: one.grad for name, one in model.named_parameters()}
    findings.close("against the stock model", found, wanted, ROUNDING[torch.float32])


def axis(job: Job, findings: Findings, name: str) -> None:
    def trained(layout: dict[str, Any] | None, group: Any) -> Named:
        """One step in f32, and one in mixed precision."""
        trainer = sw.parallelize(_build(job, 0.1), _CUTS, layout, group)
        optimizer = torch.optim.AdamW(trainer.parameters(), lr=0.01, fused=False)
        found = {}
        for step in range(2):
            with _mixed(job, step == 1):
                found[f"loss {step}"] = trainer.step(step, _batch)
            found[f"norm {step}"] = sw.clip_grad_norm_(trainer, 0.1)
            optimizer.step()
        return found | sw.full_tensors(trainer)

    findings.same("against one process", trained({name: _degree(job)}, None), trained(None, job.alone))


def _mixed(job: Job, is_mixed: bool) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(job.device.type, torch.bfloat16, is_mixed)


def sampler(job: Job, findings: Findings) -> None:
    cuts = sw.Cuts(leaves=1, chunks=2, match_sampler=True)
    spread = sw.parallelize(_build(job, 0.0), cuts, {"tp": _degree(job) or 1})
    trainer = sw.parallelize(_build(job, 0.0), cuts, group=job.alone)
    prompts = tokens(0, 0)
    for is_mixed in (False, True):
        what = "under autocast" if is_mixed else "in f32"
        with _mixed(job, is_mixed):
            drawn, log_probs = spread.sample(prompts.tolist(), 4, stop_tokens=())
            _, [alone] = trainer.sample(prompts[:1].tolist(), 4, stop_tokens=())
            scored = trainer.log_probs({"input_ids": torch.cat([prompts, torch.stack(drawn).cpu()], 1)})
        findings.same(f"{what}, one prompt against the batch", alone, log_probs[0])
        findings.same(f"{what}, the trainer against the sampler", scored[:, -4:], torch.stack(log_probs))
