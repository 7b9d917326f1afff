"""Parameters that a loss depends on and that are not in the model, such as a temperature or a value head.

They have no names, so ranks match them by their values. Every leaf of a step must use the same ones.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.torch import _updates
from shardwright.torch._fingerprint import fingerprint
from shardwright.torch._gradients import BackwardPass, WholeGradient
from shardwright.torch._hazards import gather
from shardwright.torch._partials import Sum
from shardwright.torch._risks import accepted, refuse
from shardwright.torch._rounds import Rounds
from shardwright.torch._wrappers import Wrappers

_ADVICE = "put it into the module that Leaves is given, such as an nn.ModuleList of all, or freeze it"


def graph_of(loss: Tensor) -> list[Any]:
    """The nodes of its backward pass."""
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(loss).node]
    seen = {None, *nodes}
    for node in nodes:
        for other, _ in node.next_functions:
            if other not in seen:
                seen.add(other)
                nodes.append(other)
    return nodes


def trained_tensors(nodes: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if not node.next_functions and hasattr(node, "variable")]


class OutsideGradients:
    """Their gradients during one step."""

    def __init__(self, wrappers: Wrappers, rounds: Rounds, accumulate: torch.dtype | None) -> None:
        self._wrappers = wrappers
        self._step_rounds = rounds
        self._accumulate = accumulate
        self._rounds = Rounds(rounds.deal, rounds.shards, rounds.pool)
        self._own = {id(one) for one in wrappers.model.parameters()}
        self._of_other_models = _updates.parameters_besides(wrappers.model)
        self._parameters: list[nn.Parameter] | None = None
        self._sources: list[WholeGradient] = []
        self._waiting: list[tuple[int, list[Tensor]]] = []
        self._is_irregular = False
        self.operations: set[type] = set()
        """The kinds of node that the search has met in the step's graphs."""
        self._unseen = _updates.unseen[wrappers.model] = _updates.Unseen()
        for one in wrappers.model.parameters() if _updates.unreduced else ():
            _updates.unreduced.pop(one, None)

    @property
    def exist(self) -> bool:
        return bool(self._parameters) or self._is_irregular

    @contextlib.contextmanager
    def taken_from(self, loss: Tensor, backward: BackwardPass) -> Iterator[None]:
        """Around a leaf's backward pass. Hooks get a gradient before another wrapper mixes it with other ranks'."""
        found: dict[int, Tensor] = {}

        def note(key: int, gradient: Tensor) -> None:
            found[key] = found[key] + gradient if key in found else gradient

        candidates = self._candidates(loss)
        with contextlib.ExitStack() as hooks:
            for one in candidates:
                one.grad = None
                hooks.callback(one.register_hook(partial(note, id(one))).remove)
            yield
        # FSDP2 takes the gradients of another sharded model for itself.
        parameters = [one for one in candidates if one.grad is not None and id(one) in found]
        self._unseen.shards |= len(parameters) < len(found)
        if self._parameters is None:
            self._parameters = sorted(parameters, key=_describe)
            name = "a parameter outside the model"
            self._sources = [WholeGradient(name, one, self._rounds, self._accumulate) for one in self._parameters]
        for one in parameters:
            one.grad = None
        self._is_irregular |= set(map(id, parameters)) != set(map(id, self._parameters))
        if self._parameters and not self._is_irregular:
            gradients = [backward.cleaned(found[id(one)]) for one in self._parameters]
            self._waiting.append((self._step_rounds.senders, gradients))
            # Among shards, adding is a collective, and must wait until the ranks have compared what they found.
            if self._rounds.shards.size == 1:
                self._add_waiting()

    def _candidates(self, loss: Tensor) -> list[nn.Parameter]:
        records = [one for unit in self._wrappers.units for one in unit.fsdp_params]
        own = self._own | {id(getattr(one, "_unsharded_param", None)) for one in records}
        candidates = []
        for one in (one for one in self._inputs_of(loss) if id(one) not in own):
            # A plain tensor may be an input, and another model's own loop replaces its gradients.
            if (
                type(one) is nn.Parameter
                and id(one) not in self._of_other_models
                and "outside_parameters" not in accepted
            ):
                candidates.append(one)
            else:
                _updates.unreduced[one] = True
        return candidates

    def _inputs_of(self, loss: Tensor) -> list[Tensor]:
        """The tensors whose `.grad` its backward pass adds to, but for those used only in a reentrant checkpoint."""
        nodes = graph_of(loss)
        self.operations.update(map(type, nodes))
        self._unseen.checkpoints = any(kind.__name__ == "CheckpointFunctionBackward" for kind in self.operations)
        return trained_tensors(nodes)

    def _add_waiting(self) -> None:
        for senders, gradients in self._waiting:
            self._rounds.senders = senders
            for source, gradient in zip(self._sources, gradients, strict=True):
                source.push(gradient)
        self._rounds.drain()
        self._waiting = []

    def totals(self, op: str) -> dict[Sum, Tensor]:
        """All ranks call it, if any has such parameters."""
        grid = (self._rounds.shards, self._rounds.deal.group)
        described = [_describe(one) for one in self._parameters or ()]
        met = [found for _, found in gather(grid, None if self._is_irregular else described)]
        if None in met or any(len(found) != len(met[0]) for found in met):
            refuse("outside_parameters", f"only some leaves use a parameter that is outside the model; {_ADVICE}")
        if any(found != met[0] for found in met):
            refuse("outside_parameters", f"a parameter outside the model has other values on other ranks; {_ADVICE}")
        self._add_waiting()
        for number, one in enumerate(self._parameters or ()):
            _updates.adopted[one] = (number, grid)
            _updates.unreduced.pop(one, None)
        return self._rounds.sums.totals(op)

    def give(self, totals: dict[Sum, Tensor]) -> None:
        for source in self._sources:
            source.give([totals[source.bundles[0].sum]], [True])

    def discard(self) -> None:
        self._rounds.sums.discard()
        self._waiting = []


def _describe(parameter: Tensor) -> str:
    return fingerprint({"": parameter})[""]
