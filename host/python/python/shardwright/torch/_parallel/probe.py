"""Holding our computation to the stock model's, on a miniature of it.

Nothing says that a block's leaves add up to the block, that a layer treats each position by itself, or that the loss is
the usual one. So the model's own class is built with tiny sizes, and both compute the same steps. Windows and caps are
made small enough to matter, and dropout is switched off.
"""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.torch._data import seed_leaf
from shardwright.torch._memory import CPU
from shardwright.torch._parallel.batches import IGNORED
from shardwright.torch._parallel.cuts import Cuts
from shardwright.torch._pieces import full_tensors

_VOCABULARY = 37
_SIZES = {
    "hidden_size": 32,
    "head_dim": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 12,
    "moe_intermediate_size": 6,
    "shared_expert_intermediate_size": 10,
    "num_experts": 3,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "vocab_size": _VOCABULARY,
    "sliding_window": 3,
    "attn_logit_softcapping": 1.5,
    "final_logit_softcapping": 1.5,
}
_RANDOM = ("dropout", "jitter", "pdrop")
_MOST_PARAMETERS = 20_000_000
# The stock code computes norms, softmax and the loss in f32, whatever the model's type.
_LOSS_TOLERANCE = 2e-6
_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
CUTS = Cuts(leaves=1, chunks=2, mlp=2, vocabulary=2)


def check(model: Any, parallelize: Callable[[Any], Any]) -> None:
    """Raises `TypeError` unless `parallelize`, which runs in this process alone, reproduces the miniature."""
    # A default device slows every operation, so it is set only where the caller has another.
    on_host = contextlib.nullcontext() if torch.get_default_device() == CPU else CPU
    with (
        seed_leaf(0, 0),
        on_host,
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        try:
            miniature = _miniature(model)
            _compare(miniature, parallelize(copy.deepcopy(miniature)))
        except Exception as error:
            raise TypeError(f"{type(model).__name__} cannot be parallelized: {error}") from error


def _is_random(name: str) -> bool:
    return any(word in name for word in _RANDOM)


def _miniature(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    with torch.device("meta"):
        fresh = type(model)(config)
    changes = _changes(model, fresh)
    for name, value in list(vars(config).items()):
        if name in _SIZES and value:
            setattr(config, name, _SIZES[name])
        elif _is_random(name) and isinstance(value, float):
            setattr(config, name, 0.0)
    config.pad_token_id = None if config.pad_token_id is None else 0
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        if sum(one.numel() for one in type(model)(config).parameters()) > _MOST_PARAMETERS:
            raise ValueError("its config has sizes under unknown names, so no miniature of it can be tried")
    miniature = type(model)(config).double().train()
    for name, attributes in changes.items():
        vars(miniature.get_submodule(name)).update(attributes)
    for module in miniature.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    for parameter in miniature.parameters():
        mean, spread = (0.5, 0.2) if parameter.dim() == 1 else (0.0, parameter.shape[-1] ** -0.5)
        nn.init.normal_(parameter.requires_grad_(), mean, spread)
    return miniature


def _changes(model: Any, fresh: Any) -> dict[str, dict[str, Any]]:
    """The settings that a program has changed on the model's modules. It may not have changed the modules."""
    ours, theirs = (dict(one.named_modules()) for one in (model, fresh))
    for name in ours | theirs:
        kinds = [type(one.get(name)) for one in (ours, theirs)]
        keys = [[key for key, _ in one[name].named_parameters(recurse=False)] for one in (ours, theirs) if name in one]
        if kinds[0] is not kinds[1] or keys[0] != keys[1]:
            raise ValueError(f"{name or 'the model'} is not the module that its config describes")
    if model.loss_function is not fresh.loss_function:
        raise ValueError("its loss_function was replaced; pass the loss to step")
    return {
        name: {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, int | float) and value != vars(theirs[name]).get(key)
            if not key.startswith("_") and key not in ("training", "gradient_checkpointing") and not _is_random(key)
        }
        for name, module in ours.items()
    }


def _batches() -> list[dict[str, Tensor]]:
    tokens = torch.randint(_VOCABULARY, (2, 7))
    tokens[0, 1] = 0
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    padded = {"input_ids": tokens, "labels": tokens.masked_fill(mask == 0, IGNORED), "attention_mask": mask}
    return [
        padded,
        {"input_ids": tokens[:1], "labels": tokens[:1], "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3, 4]])},
    ]


def _compare(stock: Any, ours: Any) -> None:
    _check_positions(ours)
    for batch in _batches():
        stock.zero_grad()
        output = stock(**batch, use_cache=False)
        output.loss.backward()
        if "attention_mask" in batch:
            wanted = output.logits[:1, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:1, 1:, None])[..., 0]
            _check_close("log-probabilities", ours.log_probs(batch)[:1], wanted, _TOLERANCE)
        _check_close("loss", ours.step(0, lambda *_, own=batch: own), output.loss, _LOSS_TOLERANCE)
        found = full_tensors(ours, gradients=True)
        for name, one in stock.named_parameters():
            wanted = torch.zeros_like(one) if one.grad is None else one.grad
            _check_close(f"gradient of {name}", found[name], wanted, _GRADIENT_TOLERANCE)
    [tokens], [log_probs] = ours.sample([[1, 2, 3, 4]], max_new_tokens=2, stop_tokens=())
    logits = stock.eval()(input_ids=torch.tensor([[1, 2, 3, 4, int(tokens[0])]]), use_cache=False).logits[0, -2:]
    _check_close("decoding", log_probs, logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0], _TOLERANCE)


def _check_positions(ours: Any) -> None:
    """Some rotary embeddings rescale all positions once one of them is far, and some remember that."""
    tokens = torch.tensor([[1, 2, 3, 4]])
    far = 4 * getattr(ours.config, "max_position_embeddings", 1)
    near, mixed = (
        ours.log_probs({"input_ids": tokens, "position_ids": torch.tensor([[0, 1, 2, last]])}) for last in (3, far)
    )
    if not torch.equal(near, mixed):
        raise ValueError("a token's output depends on later positions, as under dynamic or long rotary scaling")


def _check_close(what: str, found: Tensor, wanted: Tensor, tolerance: float) -> None:
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    if not (found - wanted).norm() <= tolerance * (wanted.norm() + 1e-3):
        raise ValueError(f"it does something that is not reproduced, since a miniature of it differs in its {what}")
