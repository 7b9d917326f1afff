"""Cutting attention and MLP blocks into leaves, and adding the leaves' outputs along the canonical tree.

A leaf is one key-value group with its slice of the output projection, or one slice of an MLP through gate, up and down.
It is a narrow copy of the model's own module, so each product has the same shape at any degree. Ranks hold consecutive
runs of leaves.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from shardwright import _native
from shardwright.torch._group import Group
from shardwright.torch._memory import Pool
from shardwright.torch._partials import Deal
from shardwright.torch._pieces import Cut, SplitBlock, shared_key
from shardwright.torch._sums import Sums

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
HEAD_NORMS = ("q_norm.weight", "k_norm.weight")
MLP = ("gate_proj", "up_proj", "down_proj")

Runs = dict[str, list[tuple[int, int]]]
"""For each projection of a block, in the order in which they run, where each leaf starts and ends."""


def attention_runs(block: Any) -> Runs:
    count = block.k_proj.out_features // block.head_dim
    queries, keys = (_native.Pieces.groups(one.out_features, count).columns() for one in (block.q_proj, block.k_proj))
    return dict(zip(ATTENTION, (queries, keys, keys, queries), strict=True))


def mlp_runs(block: Any, most: int) -> Runs:
    return dict.fromkeys(MLP, _native.Pieces.slices(block.down_proj.in_features, most).columns())


def product_dtype(like: Tensor) -> torch.dtype:
    """The type in which this tensor's products are computed, which autocast may choose."""
    is_cast = torch.is_autocast_enabled(like.device.type) and like.dtype != torch.float64
    return torch.get_autocast_dtype(like.device.type) if is_cast else like.dtype


def find_blocks(model: nn.Module) -> list[tuple[str, bool]]:
    """Each block's name, and whether it is attention."""
    if any(isinstance(module, SplitBlock) for module in model.modules()):
        raise ValueError("the model is tensor parallel already")
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("the model is sharded already; call tensor_parallel first")
    blocks = []
    for name, module in model.named_modules():
        children = dict(module.named_children())
        for projections in (ATTENTION, MLP):
            if name and all(projection in children for projection in projections):
                _check_block(name, module, projections)
                blocks.append((name, projections is ATTENTION))
    if not any(is_attention for _, is_attention in blocks):
        raise TypeError(f"{type(model).__name__} has no attention with {', '.join(ATTENTION)}, as Llama and Qwen have")
    return blocks


def _check_block(name: str, block: Any, projections: Sequence[str]) -> None:
    for projection in projections:
        if type(layer := getattr(block, projection)) is not nn.Linear:
            raise TypeError(f"{name}.{projection} is a {type(layer).__name__}, and only nn.Linear can be cut")
    if projections is ATTENTION:
        if not all(hasattr(block, needed) for needed in ("head_dim", "layer_idx")):
            raise TypeError(f"{name} has no head_dim and layer_idx, as the attention of Llama and Qwen has")
        if block.q_proj.out_features != block.o_proj.in_features or block.k_proj.out_features % block.head_dim:
            raise TypeError(f"the projections of {name} are not whole heads of {block.head_dim}")
    for key, tensor in (*block.named_parameters(), *block.named_buffers()):
        is_head_norm = key in HEAD_NORMS and tensor.shape == (getattr(block, "head_dim", None),)
        if key.partition(".")[0] not in projections and not is_head_norm:
            raise TypeError(f"{name}.{key} spans the heads or slices of its block, so the block cannot be cut")


def tree_sum(
    deal: Deal, leaves: Sequence[Tensor | None], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    sums = Sums(deal, Pool())
    one = sums.new(shape.numel(), dtype, device, torch.float32)
    for leaf in leaves:
        one.push(leaf)
    return sums.totals("sum")[one].view(shape)


class Spread(torch.autograd.Function):
    """Gives each leaf the tensor, and adds up all ranks' gradients for it.

    The first result is an empty token for `Gather`. It keeps a rank without leaves in the backward pass.
    """

    @staticmethod
    def forward(context: Any, deal: Deal, tensor: Tensor) -> tuple[Tensor, ...]:
        context.deal = deal
        context.like = (tensor.shape, tensor.dtype, tensor.device)
        return tensor.new_empty(0), *(tensor.view_as(tensor) for _ in deal.own)

    @staticmethod
    @once_differentiable
    def backward(context: Any, _: Tensor, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, tree_sum(context.deal, gradients, *context.like)


class Gather(torch.autograd.Function):
    """Adds up all ranks' leaves, and gives each the gradient of the sum."""

    @staticmethod
    def forward(context: Any, deal: Deal, like: tuple[Any, ...], *tokens_and_leaves: Tensor) -> Tensor:
        context.tokens, context.leaves = len(tokens_and_leaves) - len(deal.own), len(deal.own)
        # Activation checkpointing repeats the forward collectives when a saved tensor is first needed, and stops at
        # the last. Saving one here makes a rank without leaves do both at the same points as the others.
        context.save_for_backward(tokens_and_leaves[0])
        return tree_sum(deal, tokens_and_leaves[context.tokens :], *like).clone()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [token] = context.saved_tensors
        return None, None, *[token] * context.tokens, *[gradient] * context.leaves


class Split(SplitBlock):
    """What attention and MLP have in common. The last projection is cut by columns, and the others by rows."""

    def __init__(self, block: Any, ranks: Group, runs: Runs) -> None:
        super().__init__()
        projections = list(runs)
        self.ranks = ranks
        self.deal = Deal(len(runs[projections[0]]), ranks)
        self.names = [name for name, _ in block.named_parameters()]
        self.cuts = {}
        self.shared = nn.ParameterDict()
        self._bias = shared_key(f"{projections[-1]}.bias")
        self._width = getattr(block, projections[-1]).out_features
        sliced: dict[int, dict[int, Any]] = {leaf: {} for leaf in self.deal.own}
        for name, parameter in block.named_parameters():
            layer = name.partition(".")[0]
            if layer not in projections or shared_key(name) == self._bias:
                self.shared[shared_key(name)] = parameter
                continue
            dim = int(layer == projections[-1])
            self.cuts[name] = Cut(tuple(parameter.shape), dim, [start for start, _ in runs[layer]])
            for leaf, replacements in sliced.items():
                start, end = runs[layer][leaf]
                values = parameter.detach().narrow(dim, start, end - start)
                values = values.clone(memory_format=torch.contiguous_format)
                replacements[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
        self.leaves = nn.ModuleDict({str(leaf): narrow_copy(block, own) for leaf, own in sliced.items()})
        self.train(block.training)

    def _run_leaves(self, hidden: Tensor, run_leaf: Any) -> Tensor:
        """`run_leaf` takes the leaf's number, its module and its input."""
        token, *inputs = Spread.apply(self.deal, hidden)
        tokens = [token]
        norm_weights = {}
        for name in (name for name in self.names if name in HEAD_NORMS):
            token, *norm_weights[name.partition(".")[0]] = Spread.apply(self.deal, self.shared[shared_key(name)])
            tokens.append(token)
        outputs = []
        for place, (leaf, module) in enumerate(self.leaves.items()):
            for norm, weights in norm_weights.items():
                vars(module.get_submodule(norm))["weight"] = weights[place]
            outputs.append(run_leaf(int(leaf), module, inputs[place]))
            for norm in norm_weights:
                del vars(module.get_submodule(norm))["weight"]
        return self._add(hidden, tokens, outputs)

    def _add(self, hidden: Tensor, tokens: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        """The block's output, from those of this rank's leaves."""
        dtype = product_dtype(hidden)
        like = (torch.Size([*hidden.shape[:-1], self._width]), dtype, hidden.device)
        total: Tensor = Gather.apply(self.deal, like, *tokens, *outputs)
        return total + self.shared[self._bias].to(dtype) if self._bias in self.shared else total


def shallow_copy(module: Any) -> Any:
    """A module with the same parameters and children, which can be replaced without changing the original."""
    other = copy.copy(module)
    vars(other).update({key: copy.copy(value) for key, value in vars(module).items() if isinstance(value, dict | set)})
    return other


def narrow_copy(module: nn.Module, slices: Mapping[int, nn.Parameter]) -> Any:
    """A copy that has only the parameters in `slices`, by the `id` of the original, and shares the configuration."""
    narrow = shallow_copy(module)
    narrow._parameters = {name: slices.get(id(parameter)) for name, parameter in module._parameters.items()}
    narrow._modules = {name: narrow_copy(child, slices) for name, child in module.named_children()}
    if isinstance(narrow, nn.Linear) and narrow.weight is not None:
        narrow.out_features, narrow.in_features = narrow.weight.shape
    return narrow
