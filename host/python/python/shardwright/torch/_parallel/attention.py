"""Attention for one chunk of a leaf, and for the sampler's cache. The stock attention modules call it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.torch._group import Group
from shardwright.torch._parallel import invariant
from shardwright.torch._parallel.batches import Leaf
from shardwright.torch._parallel.exchange import gather, swap, tree
from shardwright.torch._split import product_dtype

IMPLEMENTATION = "shardwright"
# What models pass to every attention function, and which the mask already says or which changes no output.
_HARMLESS = {"sliding_window", "position_ids", "use_cache", "cache_position", "output_attentions", "return_dict"}
_QUERY_BLOCK = 128


class Rule:
    """The model's own rule for which keys a query sees. It stands where the model expects its mask."""

    def __init__(self, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self._function = mask_function

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """For places within a sequence, `[rows, queries]` and `[rows, keys]`."""
        first = queries.new_zeros(1, 1, 1)
        return self._function(first, first, queries[:, :, None], keys[:, None, :])


class Scores(NamedTuple):
    """What a layer does to its products of queries and keys."""

    scaling: float
    cap: float | None
    dropout: float


@functools.cache
def register() -> None:
    import transformers

    transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, Rule)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Rule,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The tensors are `[rows, heads, tokens, width]`, and the result has the tokens before the heads."""
    if not isinstance(attention_mask, Rule):
        raise TypeError(f"{type(module).__name__} does not get its mask from transformers' own mask functions")
    if unknown := [name for name, one in others.items() if one is not None and name not in _HARMLESS]:
        raise TypeError(f"the attention of {type(module).__name__} takes {unknown[0]}, which is not reproduced")
    with invariant.stock_kernels():
        dtype = product_dtype(query)
        scores = Scores(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
        output = module.scope.keys.attend(
            module, *(one.to(dtype) for one in (query, key, value)), attention_mask, scores
        )
        return output.transpose(1, 2), None


def _stock(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scores: Scores) -> Tensor:
    """One key-value group. Without `visible` it is causal. A query that sees no key gives zeros."""
    key, value = (one.expand(-1, query.shape[1], -1, -1) for one in (key, value))
    if visible is None:
        return F.scaled_dot_product_attention(query, key, value, None, scores.dropout, True, scale=scores.scaling)
    is_blind = ~visible.any(-1, keepdim=True)[:, None]
    visible = visible[:, None] | is_blind
    if scores.cap is None:
        output = F.scaled_dot_product_attention(query, key, value, visible, scores.dropout, scale=scores.scaling)
    else:
        capped = torch.tanh(invariant.widened(query @ key.mT) * scores.scaling / scores.cap) * scores.cap
        weights = capped.masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype)
        output = F.dropout(weights, scores.dropout) @ value
    return output.masked_fill(is_blind, 0)


def _row_invariant(query: Tensor, key: Tensor, transposed_value: Tensor, visible: Tensor, scores: Scores) -> Tensor:
    """The keys start at their sequence's first token. Hidden keys after the last visible one change nothing."""
    rows, heads, tokens, width = query.shape
    groups = key.shape[1]
    logits = invariant.product(query.reshape(rows * groups, -1, width), key.flatten(0, 1)).mul_(scores.scaling)
    if scores.cap is not None:
        logits = invariant.elementwise(torch.tanh, logits.div_(scores.cap)).mul_(scores.cap)
    logits.view(rows, heads, tokens, -1).masked_fill_(~visible[:, None], -torch.inf)
    top = logits.amax(-1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
    weights = invariant.elementwise(torch.exp, logits.sub_(top))
    # The largest weight is 1, so only a query that sees no key has a smaller sum.
    output = invariant.product(weights, transposed_value.flatten(0, 1)) / invariant.row_sum(weights).clamp_(min=1)
    return output.view(rows, heads, tokens, -1).to(query.dtype)


class _AsTheSampler(torch.autograd.Function):
    """The sampler's attention on each sequence of a chunk, with the gradients of the stock kernel."""

    @staticmethod
    def forward(context: Any, chunk: "Chunk", rule: Rule, scores: Scores, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        context.mask = (chunk.visible(rule, scores), scores)
        query, key, value = tensors
        visible, offset = chunk.mask(rule), chunk.columns.start
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        transposed = value.mT.contiguous()
        for (start, end), rows in chunk.sequences.items():
            some = slice(None) if len(rows) == len(query) else torch.tensor(rows, device=query.device)
            end = min(end, chunk.columns.stop)
            for first in range(max(start, offset), end, _QUERY_BLOCK):
                keys = slice(start, min(first + _QUERY_BLOCK, end))
                own = slice(first - offset, keys.stop - offset)
                operands = (query[some, :, own], key[some, :, keys], transposed[some, :, :, keys])
                output[some, :, own] = _row_invariant(*operands, visible[some, own, keys], scores)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = tensors = [one.detach().requires_grad_() for one in context.saved_tensors]
        with torch.enable_grad():
            output = _stock(query, key, value, *context.mask)
        return None, None, None, *torch.autograd.grad(output, tensors, gradient)


class Earlier:
    """The keys and values of one key-value group in all chunks so far, and the gradients that later chunks give them.

    Context-parallel ranks take the chunks in turn, so a round needs only its own chunks and those of earlier rounds.
    The backward pass takes the rounds in reverse.
    """

    def __init__(self) -> None:
        self.chunks: list[Tensor] = []
        self.gradients: list[tuple[Tensor, ...]] = []
        """From this rank's chunk of each round, the latest round last, for each chunk up to that one."""


class _WithEarlier(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, chunk: "Chunk", earlier: Earlier) -> Tensor:
        context.place = (chunk, earlier)
        earlier.chunks += gather(chunk.ranks, own.detach()).unbind()
        return torch.cat(earlier.chunks[: chunk.number + 1], dim=-2)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        chunk, earlier = context.place
        ranks = chunk.ranks
        earlier.gradients.insert(0, gradient.chunk(chunk.number + 1, dim=-2))
        nothing = torch.zeros_like(earlier.gradients[0][0])
        first = chunk.number - ranks.rank
        sent = [
            torch.stack([given[owner] if owner < len(given) else nothing for given in earlier.gradients])
            for owner in range(first, first + ranks.size)
        ]
        by_chunk = swap(ranks, torch.stack(sent)).transpose(0, 1).flatten(0, 1)
        terms = [by_chunk[other - first] if other >= chunk.number else None for other in range(chunk.count)]
        return tree(terms, nothing), None, None


class Chunk:
    """The queries of one chunk of a leaf, which see the keys up to its end."""

    def __init__(self, leaf: Leaf, number: int, count: int, ranks: Group, is_invariant: bool) -> None:
        self.leaf = leaf
        self.number = number
        self.count = count
        self.ranks = ranks
        self.columns = leaf.columns(number)
        self.earlier: dict[Any, Earlier] = {}
        """By the module of the key-value group. All chunks of a rank share it while they are in one layer."""
        self.sequences = leaf.sequences() if is_invariant else {}
        self._masks: dict[Rule, Tensor] = {}

    def mask(self, rule: Rule) -> Tensor:
        """`[rows, queries, keys]`."""
        if rule not in self._masks:
            leaf, own, keys = self.leaf, self.columns, slice(self.columns.stop)
            is_same_sequence = leaf.starts[:, own, None] == leaf.starts[:, None, keys]
            allowed = rule.allows(leaf.places[:, own], leaf.places[:, keys])
            self._masks[rule] = (allowed & is_same_sequence & leaf.is_real[:, None, keys]).tril(own.start)
        return self._masks[rule]

    def visible(self, rule: Rule, scores: Scores) -> Tensor | None:
        """The mask, unless it is only causal, for which there are faster kernels."""
        places = self.leaf.places[:1]
        if self.leaf.is_plain and self.count == 1 and scores.cap is None and rule.allows(places[:, -1:], places).all():
            return None
        return self.mask(rule)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, rule: Rule, scores: Scores) -> Tensor:
        if self.count > 1:
            earlier = self.earlier.setdefault(module, Earlier())
            key, value = _WithEarlier.apply(torch.stack([key, value]), self, earlier).unbind()
        # The sampler has no dropout, so there is nothing to match under it.
        if self.sequences and not scores.dropout:
            output: Tensor = _AsTheSampler.apply(self, rule, scores, query, key, value)
            return output
        return _stock(query, key, value, self.visible(rule, scores), scores)


class Cache:
    """The keys and values of the sampler's sequences, by their positions."""

    def __init__(self, rows: int, capacity: int) -> None:
        self._shape = (rows, _whole_lanes(capacity))
        self._layers: dict[Any, tuple[Tensor, Tensor]] = {}

    def point_at(self, rows: slice, positions: Tensor) -> None:
        """Says which tokens the next pass has."""
        self._rows = rows
        self._positions = positions
        self._indices = torch.arange(len(positions), device=positions.device)[:, None]
        self._keys = torch.arange(_whole_lanes(int(positions.max()) + 1), device=positions.device)[None]
        self._masks: dict[Rule, Tensor] = {}

    def keep(self, rows: list[int]) -> None:
        for module, (keys, values) in self._layers.items():
            self._layers[module] = (keys[rows], values[rows])

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, rule: Rule, scores: Scores) -> Tensor:
        if module not in self._layers:
            (rows, capacity), groups = self._shape, key.shape[1]
            keys = key.new_zeros(rows, groups, capacity, key.shape[-1])
            self._layers[module] = (keys, value.new_zeros(rows, groups, value.shape[-1], capacity))
        if rule not in self._masks:
            is_earlier = self._keys[:, None] <= self._positions[:, :, None]
            self._masks[rule] = rule.allows(self._positions, self._keys) & is_earlier
        keys, values = (one[self._rows] for one in self._layers[module])
        keys[self._indices, :, self._positions] = key.transpose(1, 2)
        values[self._indices, :, :, self._positions] = value.transpose(1, 2)
        end = self._keys.shape[1]
        blocks = zip(query.split(_QUERY_BLOCK, 2), self._masks[rule].split(_QUERY_BLOCK, 1), strict=True)
        return torch.cat(
            [_row_invariant(own, keys[:, :, :end], values[..., :end], mask, scores) for own, mask in blocks], 2
        )


def _whole_lanes(keys: int) -> int:
    """A few hidden keys more spare the kernel a padded copy of the cache."""
    return keys + -keys % invariant.LANES
