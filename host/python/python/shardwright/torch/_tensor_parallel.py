"""Tensor parallelism whose logits and gradients do not depend on its degree, within the model's own forward pass."""

import contextlib
import copy
import operator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.torch import _hazards, _updates
from shardwright.torch._data import seed_leaf
from shardwright.torch._group import Group
from shardwright.torch._split import Split, attention_runs, find_blocks, mlp_runs

Model = TypeVar("Model", bound=nn.Module)


def tensor_parallel(model: Model, group: dist.ProcessGroup | None = None, *, mlp_leaves: int = 8) -> Model:
    """Splits the attention and MLP blocks of a Llama-like transformers model over the ranks of `group`, in place.

    The logits and gradients then have the same bits on any number of ranks, one included. They differ by rounding from
    those of the model before the call. Every rank must hold the same weights, and later pass the same inputs. Call it
    before building the optimizer. Embeddings, norms, the head and routed experts stay whole on every rank.

    Args:
        group: All ranks by default. Any number works, but ranks beyond a block's leaves are idle in that block.
        mlp_leaves: How many slices an MLP has. The bits depend on it, so keep it when the degree changes.

    Raises:
        TypeError: The model has no such blocks, or one that cannot be cut. The model is then unchanged.
    """
    ranks = Group.of(group)
    with ranks.checking("tensor_parallel"):
        if operator.index(mlp_leaves) < 1:
            raise ValueError(f"mlp_leaves must be at least 1, not {mlp_leaves}")
        blocks = find_blocks(model)
    ranks.agree(f"tensor_parallel of {len(blocks)} blocks with mlp_leaves={mlp_leaves}")
    device = next(model.parameters()).device
    _hazards.settle_model(model, device)
    _hazards.meet([ranks], model, device)
    _updates.watch(model)
    for name, is_attention in blocks:
        parent, _, child = name.rpartition(".")
        block = model.get_submodule(name)
        split = _SplitAttention(block, ranks) if is_attention else _SplitMlp(block, ranks, mlp_leaves)
        setattr(model.get_submodule(parent), child, split)
    for parameter in model.parameters():
        parameter._is_in_split_model = True  # type: ignore[attr-defined]
    return model


class _SplitMlp(Split):
    def __init__(self, block: Any, ranks: Group, count: int) -> None:
        super().__init__(block, ranks, mlp_runs(block, count))

    def forward(self, hidden: Tensor) -> Tensor:
        return self._run_leaves(hidden, lambda _, module, own: module(own))


class _SplitAttention(Split):
    def __init__(self, block: Any, ranks: Group) -> None:
        super().__init__(block, ranks, attention_runs(block))
        self.layer_idx = block.layer_idx
        self.head_dim = block.head_dim
        self._layers = block.config.num_hidden_layers
        self._has_dropout = bool(getattr(block, "attention_dropout", 0))

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
        cache_name = next((name for name in ("cache", "past_key_values") if keywords.get(name) is not None), None)
        if cache_name is not None:
            self._prepare_cache(keywords[cache_name], hidden_states)
        # Ranks draw one number each, however many leaves they hold, and each leaf's dropout follows from that.
        draw = int(torch.randint(1 << 62, (), device="cpu")) if self.training and self._has_dropout else None

        def run_leaf(leaf: int, module: nn.Module, hidden: Tensor) -> Any:
            own = dict(keywords)
            if cache_name is not None:
                own[cache_name] = _LeafCache(keywords[cache_name], self._layers * (leaf - self.deal.own.start))
            with contextlib.nullcontext() if draw is None else seed_leaf(draw, leaf):
                return module(hidden, *arguments, **own)[0]

        return self._run_leaves(hidden_states, run_leaf), None

    def _prepare_cache(self, cache: Any, hidden: Tensor) -> None:
        """A rank's second and later leaves get cache layers of their own, after the model's."""
        if self.layer_idx == 0 and len(cache.layers) == self._layers:
            cache.layers.extend(copy.deepcopy(layer) for layer in list(cache.layers) * (len(self.leaves) - 1))
        if not self.leaves:
            # The model reads the position from the cache, so a rank without leaves must count the tokens too.
            nothing = hidden.new_zeros(hidden.shape[0], 1, hidden.shape[1], 1)
            cache.update(nothing, nothing, self.layer_idx)


class _LeafCache:
    """A key-value cache, with its layers moved by `offset`."""

    def __init__(self, cache: Any, offset: int) -> None:
        self._cache = cache
        self._offset = offset

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *arguments: Any, **keywords: Any) -> Any:
        return self._cache.update(keys, values, layer_idx + self._offset, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
