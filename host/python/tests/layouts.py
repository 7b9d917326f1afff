"""Tiny models, batches of every kind, and a short run of `parallelize`."""

import contextlib

import torch

import shardwright.torch as sw
from models import causal_lm
from shardwright.torch._parallel import probe

VOCABULARY = 53
# No degree divides these, so some ranks always have fewer pieces or a spare pass.
CUTS = sw.Cuts(leaves=5, chunks=3, mlp=5, vocabulary=7)
EXPERTS = {"num_experts_per_tok": 3, "output_router_logits": True, "router_aux_loss_coef": 0.1}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **WINDOWS},
    "gemma3_text": {"final_logit_softcapping": 2.0, **WINDOWS},
    "mixtral": {"num_local_experts": 5, **EXPERTS},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 10, "norm_topk_prob": True, **EXPERTS},
}


def family(name, **settings):
    return causal_lm(name, **FAMILIES.get(name, {}) | settings)


def everything(**settings):
    """A model with a piece for each axis: tied, with dropout, a dense layer, experts and an auxiliary loss."""
    deep = {"num_hidden_layers": 4, "mlp_only_layers": [1], "tie_word_embeddings": True, "attention_dropout": 0.1}
    return family("qwen3_moe", **deep | settings)


def batch(step, leaf):
    """Leaves of different sizes: plain, padded on the right, padded on the left, and packed."""
    generator = torch.Generator().manual_seed(1000 * step + leaf)
    rows, length = 1 + (step + leaf) % 2 + (leaf % 4 in (1, 2)), 8 + (3 * step + leaf) % 5
    tokens = torch.randint(VOCABULARY, (rows, length), generator=generator)
    made = {"input_ids": tokens, "labels": tokens.clone()}
    if leaf % 4 in (1, 2):
        mask = torch.ones_like(tokens)
        mask[0, slice(-3, None) if leaf % 4 == 1 else slice(3)] = 0
        made["attention_mask"] = mask
        # Only a real token predicts the next.
        made["labels"][(mask == 0) | (mask.roll(1, 1) == 0)] = -100
    if leaf % 4 == 3:
        made["position_ids"] = torch.cat([torch.arange(3), torch.arange(length - 3)]).expand(rows, -1)
    return made


def without_miniatures(_):
    """For ranks whose model the test has parallelized already. Each would try the same miniature again."""
    probe.check = lambda *_: None


def mixed(is_mixed):
    return torch.autocast("cpu", torch.bfloat16) if is_mixed else contextlib.nullcontext()


def adamw(trainer):
    return torch.optim.AdamW(trainer.parameters(), lr=0.01, fused=False)


def train(trainer, steps=range(2), optimizer=None, is_mixed=False):
    """Every loss and norm, and the last weights."""
    optimizer = optimizer or adamw(trainer)
    figures = []
    for step in steps:
        with mixed(is_mixed):
            loss = trainer.step(step, batch)
        figures.append((loss, sw.clip_grad_norm_(trainer, 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    return figures, sw.full_tensors(trainer)


def stock_step(model, leaves, batches=batch):
    """The mean loss over all labelled tokens and its gradients, from the model's own forward pass."""
    model.set_attn_implementation("eager")
    model.config._experts_implementation = "eager"
    made = [batches(0, leaf) for leaf in range(leaves)]
    counts = [(one["labels"][:, 1:] != -100).sum() for one in made]
    loss = sum(model(**one, use_cache=False).loss * count for one, count in zip(made, counts, strict=True))
    loss = loss / sum(counts)
    loss.backward()
    return loss.detach(), {name: one.grad for name, one in model.named_parameters() if one.requires_grad}


def assert_near(found, wanted, tolerance=1e-5):
    """Relative to each tensor's norm. A gradient that is zero but for rounding is held to the largest."""
    assert list(found) == list(wanted)
    floor = max(one.norm() for one in wanted.values()) * 1e-2
    for name, one in wanted.items():
        assert (found[name] - one).norm() <= tolerance * max(one.norm(), floor), name
