"""The model's own forward pass, run around stand-ins for its layers, its embedding and its head.

Whatever else it does, such as scaling the embeddings, choosing each layer's mask or capping the logits, is so done by
its own code.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.torch._parallel.anatomy import Anatomy
from shardwright.torch._split import narrow_copy, shallow_copy


class Tokens(NamedTuple):
    ids: Tensor
    positions: Tensor


class Call(NamedTuple):
    """What the model passes to a layer besides the hidden states."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _Done(Exception):
    """Ends a forward pass once it has reached its last layer."""


class Frame:
    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        self._name = type(model).__name__
        self._anatomy = anatomy
        self._base = shallow_copy(model.get_submodule(anatomy.base))
        self._outer = shallow_copy(model)
        self._embedding = _stand_in(self._base, anatomy.embedding)
        self._output = _stand_in(self._outer, anatomy.base)
        self._head = _stand_in(self._outer, anatomy.head)
        layers = _stand_in(self._base, anatomy.layers)
        for number, layer in enumerate(layers):
            layer.forward = functools.partial(self._layer, number)
        self._calls: list[Call] = []
        self._hidden: Tensor | None = None
        self._version = 0
        self._last: Tensor | None = None

    def train(self, mode: bool) -> None:
        self._base.train(mode)
        self._outer.train(mode)

    def _layer(self, number: int, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if number != len(self._calls):
            raise TypeError(f"{self._name} does not run each of its layers once and in order")
        if number > 0 and (hidden_states is not self._hidden or hidden_states._version != self._version):
            raise TypeError(f"{self._name} changes the hidden states between its layers {number - 1} and {number}")
        self._hidden, self._version = hidden_states, hidden_states._version
        self._calls.append(Call(arguments, keywords))
        if number + 1 < self._anatomy.depth:
            return hidden_states
        if self._last is None:
            raise _Done
        return self._last

    def _run(self, tokens: Tokens, embed: Callable[[Tensor], Tensor], last: Tensor | None) -> Any:
        self._embedding.forward = embed
        self._calls, self._last = [], last
        # Padding is our own attention's business. A mask keeps the model from looking for packed sequences.
        mask = torch.ones_like(tokens.ids)
        try:
            return self._base(input_ids=tokens.ids, attention_mask=mask, position_ids=tokens.positions, use_cache=False)
        finally:
            self._last = None

    def enter(self, tokens: Tokens, embed: Callable[[Tensor], Tensor]) -> tuple[Tensor, list[Call]]:
        """The first layer's input, and the call of each layer."""
        with contextlib.suppress(_Done):
            self._run(tokens, embed, None)
        hidden, self._hidden = self._hidden, None
        if hidden is None or len(self._calls) != self._anatomy.depth:
            raise TypeError(f"{self._name} does not run all of its {self._anatomy.depth} layers")
        return hidden, self._calls

    def leave(self, tokens: Tokens, hidden: Tensor) -> Any:
        """What the model makes of its last layer's output, before the head."""
        return self._run(tokens, unknown_embedding(hidden), hidden)

    def logits(self, tokens: Tokens, output: Any, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """The logits of one slice of the head. `hidden` is that slice's view of the hidden states in `output`."""
        output = copy.copy(output)
        output.last_hidden_state = hidden
        self._output.forward = lambda *_, **__: output
        self._head.forward = head
        try:
            logits: Tensor = self._outer(input_ids=tokens.ids, position_ids=tokens.positions, use_cache=False).logits
        finally:
            del self._output.forward
        return logits


def unknown_embedding(like: Tensor) -> Callable[[Tensor], Tensor]:
    """For stages without the embedding. Anything but the first layer that depends on it becomes NaN."""
    return lambda _: torch.full_like(like, torch.nan)


def _stand_in(parent: nn.Module, name: str) -> Any:
    """Replaces a child by a copy that is never cut or filled, so that the parent can still read its attributes."""
    child = parent.get_submodule(name)
    setattr(parent, name, narrow_copy(child, {id(one): one for one in child.parameters()}))
    return parent.get_submodule(name)
