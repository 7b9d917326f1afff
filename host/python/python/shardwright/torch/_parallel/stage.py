"""One leaf's way through one stage, forwards and backwards.

Each part has a graph of its own for each chunk. So its weights need be whole only while it runs, each chunk's gradients
stay apart, and all ranks reach their collectives in the same order.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.torch._data import seed_leaf
from shardwright.torch._group import digest
from shardwright.torch._parallel.attention import Chunk, Earlier
from shardwright.torch._parallel.batches import Leaf
from shardwright.torch._parallel.frame import Call, Tokens, unknown_embedding
from shardwright.torch._parallel.gradients import Gradients, Values
from shardwright.torch._parallel.network import EMBEDDING, HEAD, Network, Part, gathered


class Carried(NamedTuple):
    """What a chunk takes from one part to the next, or the gradients of that."""

    hidden: Tensor
    """After the head, the log-probabilities."""
    tally: Tensor
    """How often each expert was chosen, and its probabilities, each summed over tokens and layers."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """How all leaves of one call are computed."""

    dtype: torch.dtype
    device: torch.device
    precision: torch.dtype | None
    is_invariant: bool
    experts: int = 0
    """How many the tally counts, which is none without an auxiliary loss."""
    step: int = 0
    seed: int = 0

    @property
    def wide_dtype(self) -> torch.dtype:
        """That of log-probabilities and losses."""
        return torch.promote_types(self.dtype, torch.float32)

    def blank(self, leaf: Leaf, width: int) -> Carried:
        """What the first part takes. A pipeline cannot send an empty tally, so that always has a column."""
        hidden = torch.zeros(leaf.rows, leaf.chunk_length, width, dtype=self.dtype, device=self.device)
        return Carried(hidden, hidden.new_zeros(2, max(1, self.experts), dtype=self.wide_dtype))


class _Graph(NamedTuple):
    inputs: Carried
    outputs: Carried
    experts: list[list[Tensor]]


def rounds(network: Network) -> int:
    """The chunks that each context-parallel rank runs, a spare one included."""
    return -(-network.cuts.chunks // network.grid.cp.size)


class Visit:
    def __init__(self, network: Network, stage: int, leaf: Leaf, number: int, setting: Setting) -> None:
        self._network = network
        self._parts = network.stages[stage]
        self._leaf = leaf
        self._number = number
        self._setting = setting
        cp = network.grid.cp
        numbers = range(cp.rank, rounds(network) * cp.size, cp.size)
        self._chunks = [Chunk(leaf, one, network.cuts.chunks, cp, setting.is_invariant) for one in numbers]
        self._calls: dict[Chunk, list[Call]] = {}
        self._kept: list[list[_Graph]] = []

    def forward(self, carried: Sequence[Carried]) -> Sequence[Carried]:
        """Keeps what the backward pass needs, if gradients are enabled."""
        is_training = torch.is_grad_enabled()
        for part in gathered(self._parts):
            is_recomputed = self._is_recomputed(part)
            with torch.set_grad_enabled(is_training and not is_recomputed):
                graphs = list(self._run(part, carried))
            if is_training:
                self._kept.append([_Graph(one, one, []) for one in carried] if is_recomputed else graphs)
            carried = [Carried(*(one.detach() for one in graph.outputs)) for graph in graphs]
        return carried

    def _is_recomputed(self, part: Part) -> bool:
        return self._network.layout.recompute and part.name not in (EMBEDDING, HEAD)

    def _run(self, part: Part, carried: Sequence[Carried]) -> Iterator[_Graph]:
        network, setting = self._network, self._setting
        earlier: dict[object, Earlier] = {}
        for chunk, given in zip(self._chunks, carried, strict=True):
            inputs = Carried(*(one.detach().requires_grad_(torch.is_grad_enabled()) for one in given))
            chunk.earlier = earlier
            network.scope.keys = chunk
            network.scope.expert_weights = []
            with network.computing(setting.precision, setting.is_invariant, setting.device):
                outputs = self._compute(part, chunk, *inputs)
            yield _Graph(inputs, outputs, network.scope.expert_weights)
            chunk.earlier = {}

    def _seed(self, name: int | str, chunk: Chunk) -> None:
        seed_leaf(self._setting.step, self._number, digest(f"{self._setting.seed} {name} {chunk.number}"))

    def _compute(self, part: Part, chunk: Chunk, hidden: Tensor, tally: Tensor) -> Carried:
        network, leaf = self._network, self._leaf
        tokens = Tokens(leaf.tokens[:, chunk.columns], leaf.positions[:, chunk.columns])
        if chunk not in self._calls:
            self._seed(EMBEDDING, chunk)
            if part.name == EMBEDDING:
                hidden, self._calls[chunk] = network.embed(tokens)
                return Carried(hidden.contiguous(), tally)
            _, self._calls[chunk] = network.frame.enter(tokens, unknown_embedding(hidden))
        self._seed(part.name, chunk)
        if part.name == HEAD:
            return Carried(network.log_probs(network.logits(tokens, hidden), leaf.targets[:, chunk.columns]), tally)
        hidden = network.layer(part, hidden, self._calls[chunk])
        if self._setting.experts and part.experts is not None:
            logits, chosen = network.scope.routing
            counts = F.one_hot(chosen, self._setting.experts).sum(1).to(tally.dtype)
            both = torch.stack([counts, logits.to(tally.dtype).softmax(-1)])
            tally = tally + both.where(leaf.is_real[:, chunk.columns].reshape(-1, 1), 0).sum(1)
        return Carried(hidden, tally)

    def backward(self, given: Sequence[Carried], gradients: Gradients) -> Sequence[Carried]:
        """Takes the gradients of the outputs, adds those of the weights, and returns those of the inputs."""
        for part in gathered(self._parts[::-1]):
            graphs = self._kept.pop()
            if self._is_recomputed(part):
                with torch.enable_grad():
                    graphs = list(self._run(part, [graph.inputs for graph in graphs]))
            dense: list[list[Tensor]] = [[*use.module.parameters()] for use in part.dense]
            # A chunk's keys get gradients from all later chunks, so those go first.
            found = [_differentiate(graphs.pop(), wanted, dense) for wanted in reversed(given)][::-1]
            given = [inputs for inputs, _ in found]
            by_lists = list(zip(*(weights for _, weights in found), strict=True))
            for use, by_round in zip(part.dense, by_lists, strict=False):
                gradients.totals[use].add([by_round])
            if part.experts is not None:
                gradients.totals[part.experts].add(by_lists[len(dense) :])
        return given


def _differentiate(graph: _Graph, wanted: Carried, dense: list[list[Tensor]]) -> tuple[Carried, list[Values]]:
    """The gradients of the inputs, and those of each list of dense weights and of experts."""
    trained = [[one for one in some if one.requires_grad] for some in (*dense, *graph.experts)]
    pairs = [pair for pair in zip(graph.outputs, wanted, strict=True) if pair[0].requires_grad]
    outputs, given = zip(*pairs, strict=True)
    inputs = [*graph.inputs, *(one for some in trained for one in some)]
    hidden, tally, *others = torch.autograd.grad(outputs, inputs, given, allow_unused=True)
    remaining = iter(others)
    # Nothing comes before the embedding, whose input has no gradient.
    carried = Carried(graph.inputs.hidden if hidden is None else hidden.contiguous(), tally)
    return carried, [[next(remaining) for _ in some] for some in trained]
