"""What stands in a stock layer for its attention, its MLP and its experts."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright import _native
from shardwright.torch._group import Group, digest
from shardwright.torch._parallel import invariant
from shardwright.torch._parallel.attention import Cache, Chunk
from shardwright.torch._parallel.exchange import Merge, MergeGradients, Swap, gather
from shardwright.torch._parallel.grid import Grid
from shardwright.torch._pieces import shared_key
from shardwright.torch._split import HEAD_NORMS, Runs, Split, narrow_copy, product_dtype

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


@dataclasses.dataclass
class Scope:
    """What a model's blocks know about the present call, which the stock layer between does not pass on."""

    keys: Chunk | Cache | None = None
    expert_weights: list[list[Tensor]] = dataclasses.field(default_factory=list)
    """A view of this rank's experts for each lane that sends them tokens, so that their gradients stay apart."""
    routing: list[Tensor] = dataclasses.field(default_factory=list)
    """The router's logits and its choices, once the layer has run."""

    def clear(self) -> None:
        self.keys = None
        self.expert_weights = []
        self.routing = []


class Block(Split):
    """Attention or an MLP."""

    def __init__(self, block: Any, ranks: Group, runs: Runs, scope: Scope) -> None:
        super().__init__(block, ranks, runs)
        self._scope = scope
        self._projected: list[Tensor] = []
        *_, last = runs
        leaves: list[Any] = list(self.leaves.values())
        # The sampler's kernels give a row the same bits in any company, so it runs the stock code once for all leaves.
        joined = narrow_copy(leaves[0], {}).eval()
        for name in runs:
            setattr(joined, name, _Joined([getattr(leaf, name) for leaf in leaves], name == last))
        vars(self)["_joined"] = joined
        for module in (*leaves, joined):
            module.scope = scope
        for leaf in leaves:
            getattr(leaf, last).register_forward_hook(lambda _, __, output: self._projected.append(output))

    def _run(self, hidden: Tensor, call: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
        if isinstance(self._scope.keys, Cache):
            joined = vars(self)["_joined"]
            for name in set(self.names).intersection(HEAD_NORMS):
                vars(joined.get_submodule(name.partition(".")[0]))["weight"] = self.shared[shared_key(name)]
            outputs = call(joined, hidden)
            with invariant.stock_kernels():
                return self._add(hidden, [hidden], outputs.chunk(len(self.leaves), -1))
        # Ranks hold different leaves, so each leaf, and whatever follows them, draws from a seed of its own.
        draw = int(torch.randint(1 << 62, (), device="cpu"))

        def run_leaf(leaf: int, module: nn.Module, own: Tensor) -> Tensor:
            _seed(hidden.device, f"{draw} {leaf}")
            output = call(module, own)
            if output is not self._projected.pop():
                raise TypeError(f"{type(module).__name__} changes its last projection's output, so it cannot be cut")
            return output

        total = self._run_leaves(hidden, run_leaf)
        _seed(hidden.device, f"{draw}")
        return total


def _seed(device: torch.device, text: str) -> None:
    torch.default_generator.manual_seed(digest(text))
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(digest(text))


class Attention(Block):
    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
        return self._run(hidden_states, lambda module, own: module.forward(own, *arguments, **keywords)[0]), None


class Mlp(Block):
    def forward(self, hidden: Tensor) -> Tensor:
        return self._run(hidden, lambda module, own: module.forward(own))


class _Joined(nn.Module):
    """All of a rank's leaves of one projection. The outputs of the last one are not yet added."""

    def __init__(self, leaves: list[nn.Linear], is_last: bool) -> None:
        super().__init__()
        self._leaves = leaves
        self._is_last = is_last

    def forward(self, rows: Tensor) -> Tensor:
        with invariant.stock_kernels():
            output = invariant.side_by_side(rows, [leaf.weight for leaf in self._leaves], self._is_last)
            if self._leaves[0].bias is None:
                return output
            return output + torch.cat([leaf.bias for leaf in self._leaves]).to(output.dtype)


class Experts(nn.Module):
    """Sends each token to the ranks that hold its experts. It has no weights: the scope brings them.

    Tensor-parallel ranks have the same tokens. They share out the experts, and then their expert-parallel ranks do.
    """

    def __init__(self, stock: Any, grid: Grid, scope: Scope) -> None:
        super().__init__()
        # What transformers' own kernels for experts call between the two products.
        self._apply_gate = narrow_copy(stock, {})._apply_gate
        self._grid = grid
        self._scope = scope
        self._count = len(stock.down_proj)
        first, end = _native.even_runs(self._count, grid.tp.size)[grid.tp.rank]
        self._runs = [
            range(first + start, first + stop) for start, stop in _native.even_runs(end - first, grid.ep.size)
        ]
        self.own = self._runs[grid.ep.rank]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._scope.routing.append(top_k_index)
        tp, ep = self._grid.tp, self._grid.ep
        tokens, slots = top_k_index.shape
        # With a row for each slot, a token's gradients are added in the order of its slots.
        rows = MergeGradients.apply(hidden_states[:, None].expand(-1, slots, -1).flatten(0, 1), tp)
        chosen = top_k_index.flatten()
        counts = gather(ep, F.one_hot(chosen, self._count).sum(0)).tolist()
        ends = [0, *itertools.accumulate(counts[ep.rank])]
        sent = chosen.argsort(stable=True)[ends[self._runs[0].start] : ends[self._runs[-1].stop]]
        outgoing = [ends[run.stop] - ends[run.start] for run in self._runs]
        sizes = [source[self.own.start : self.own.stop] for source in counts]
        incoming = [sum(source) for source in sizes]
        results = self._compute(Swap.apply(rows.index_select(0, sent), ep, outgoing, incoming), sizes)
        results = Swap.apply(results, ep, incoming, outgoing)
        by_slot = Merge.apply(results.new_zeros(rows.shape).index_copy(0, sent, results), tp).view(tokens, slots, -1)
        terms = (invariant.widened(by_slot) * invariant.widened(top_k_weights)[:, :, None]).unbind(1)
        return sum(terms[1:], terms[0]).to(hidden_states.dtype)

    def _compute(self, received: Tensor, sizes: Sequence[Sequence[int]]) -> Tensor:
        """One product for each lane's tokens of each expert, since joining them would change its shape."""
        blocks = iter(received.split([size for source in sizes for size in source]))
        # This keeps a rank whose experts are idle in the backward pass.
        outputs = [received[:0].to(product_dtype(received))]
        for weights in self._scope.expert_weights:
            for gate_up, down in zip(weights[: len(self.own)], weights[len(self.own) :], strict=True):
                if len(block := next(blocks)):
                    outputs.append(_Aligned.apply(self._expert(_Aligned.apply(block), gate_up, down)))
        return torch.cat(outputs)

    def _expert(self, rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return F.linear(self._apply_gate(F.linear(rows, gate_up)), down)


class _Aligned(torch.autograd.Function):
    """Copies a block and its gradient. A matrix library may choose its kernel by their addresses within a message."""

    @staticmethod
    def forward(context: Any, block: Tensor) -> Tensor:
        return block.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.clone()
