"""Tensor parallelism whose logits and gradients do not depend on its degree.

A block is cut into a fixed number of leaves: one key-value group with its slice of the output projection, or one slice
of an MLP through gate, up and down. A leaf is a narrow copy of the model's own module, so each product has the same
shape at any degree. Ranks hold consecutive runs of leaves, and add their outputs along the canonical tree.
"""

import contextlib
import copy
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from shardwright import _native
from shardwright.torch import _hazards, _updates
from shardwright.torch._data import seed_leaf
from shardwright.torch._group import Group
from shardwright.torch._memory import Pool
from shardwright.torch._pieces import Cut, SplitBlock, shared_key
from shardwright.torch._sums import Deal, Sums

Model = TypeVar("Model", bound=nn.Module)

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_HEAD_NORMS = ("q_norm.weight", "k_norm.weight")
_MLP = ("gate_proj", "up_proj", "down_proj")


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
        blocks = _find_blocks(model)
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


def _find_blocks(model: nn.Module) -> list[tuple[str, bool]]:
    """Each block's name, and whether it is attention."""
    if any(isinstance(module, SplitBlock) for module in model.modules()):
        raise ValueError("the model is tensor parallel already")
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("the model is sharded already; call tensor_parallel first")
    blocks = []
    for name, module in model.named_modules():
        children = dict(module.named_children())
        for projections in (_ATTENTION, _MLP):
            if name and all(projection in children for projection in projections):
                _check_block(name, module, projections)
                blocks.append((name, projections is _ATTENTION))
    if not any(is_attention for _, is_attention in blocks):
        raise TypeError(f"{type(model).__name__} has no attention with {', '.join(_ATTENTION)}, as Llama and Qwen have")
    return blocks


def _check_block(name: str, block: Any, projections: Sequence[str]) -> None:
    for projection in projections:
        if type(layer := getattr(block, projection)) is not nn.Linear:
            raise TypeError(f"{name}.{projection} is a {type(layer).__name__}, and only nn.Linear can be cut")
    if projections is _ATTENTION:
        if not all(hasattr(block, needed) for needed in ("head_dim", "layer_idx")):
            raise TypeError(f"{name} has no head_dim and layer_idx, as the attention of Llama and Qwen has")
        if block.q_proj.out_features != block.o_proj.in_features or block.k_proj.out_features % block.head_dim:
            raise TypeError(f"the projections of {name} are not whole heads of {block.head_dim}")
    for key, tensor in (*block.named_parameters(), *block.named_buffers()):
        is_head_norm = key in _HEAD_NORMS and tensor.shape == (getattr(block, "head_dim", None),)
        if key.partition(".")[0] not in projections and not is_head_norm:
            raise TypeError(f"{name}.{key} spans the heads or slices of its block, so the block cannot be cut")


def _tree_sum(
    deal: Deal, leaves: Sequence[Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    sums = Sums(deal, Pool())
    one = sums.new(shape.numel(), dtype, device, torch.float32)
    for leaf in leaves:
        one.push(leaf)
    return sums.totals("sum")[one].view(shape)


class _Spread(torch.autograd.Function):
    """Gives each leaf the tensor, and adds up all ranks' gradients for it.

    The first result is an empty token for `_Gather`. It keeps a rank without leaves in the backward pass.
    """

    @staticmethod
    def forward(context: Any, deal: Deal, tensor: Tensor) -> tuple[Tensor, ...]:
        context.deal = deal
        context.like = (tensor.shape, tensor.dtype, tensor.device)
        return tensor.new_empty(0), *(tensor.view_as(tensor) for _ in deal.own)

    @staticmethod
    @once_differentiable
    def backward(context: Any, _: Tensor, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, _tree_sum(context.deal, gradients, *context.like)


class _Gather(torch.autograd.Function):
    """Adds up all ranks' leaves, and gives each the gradient of the sum."""

    @staticmethod
    def forward(context: Any, deal: Deal, like: tuple[Any, ...], *tokens_and_leaves: Tensor) -> Tensor:
        context.tokens, context.leaves = len(tokens_and_leaves) - len(deal.own), len(deal.own)
        # Activation checkpointing repeats the forward collectives when a saved tensor is first needed, and stops at
        # the last. Saving one here makes a rank without leaves do both at the same points as the others.
        context.save_for_backward(tokens_and_leaves[0])
        return _tree_sum(deal, tokens_and_leaves[context.tokens :], *like).clone()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [token] = context.saved_tensors
        return None, None, *[token] * context.tokens, *[gradient] * context.leaves


class _Split(SplitBlock):
    """What attention and MLP have in common. The last projection is cut by columns, and the others by rows."""

    def __init__(
        self, block: Any, ranks: Group, projections: Sequence[str], runs: dict[str, list[tuple[int, int]]]
    ) -> None:
        super().__init__()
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
        self.leaves = nn.ModuleDict({str(leaf): _narrow_copy(block, own) for leaf, own in sliced.items()})
        self.train(block.training)

    def _run_leaves(self, hidden: Tensor, run_leaf: Any) -> Tensor:
        """`run_leaf` takes the leaf's number, its module and its input."""
        token, *inputs = _Spread.apply(self.deal, hidden)
        tokens = [token]
        norm_weights = {}
        for name in (name for name in self.names if name in _HEAD_NORMS):
            token, *norm_weights[name.partition(".")[0]] = _Spread.apply(self.deal, self.shared[shared_key(name)])
            tokens.append(token)
        outputs = []
        for place, (leaf, module) in enumerate(self.leaves.items()):
            for norm, weights in norm_weights.items():
                vars(module.get_submodule(norm))["weight"] = weights[place]
            outputs.append(run_leaf(int(leaf), module, inputs[place]))
            for norm in norm_weights:
                del vars(module.get_submodule(norm))["weight"]
        is_cast = torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(hidden.device.type) if is_cast else hidden.dtype
        like = (torch.Size([*hidden.shape[:-1], self._width]), dtype, hidden.device)
        total: Tensor = _Gather.apply(self.deal, like, *tokens, *outputs)
        return total + self.shared[self._bias].to(dtype) if self._bias in self.shared else total


def _narrow_copy(module: nn.Module, slices: dict[int, nn.Parameter]) -> nn.Module:
    """A copy that has only the parameters in `slices`, by the `id` of the original, and shares the configuration."""
    narrow = copy.copy(module)
    vars(narrow).update({key: copy.copy(value) for key, value in vars(module).items() if isinstance(value, dict | set)})
    narrow._parameters = {name: slices.get(id(parameter)) for name, parameter in module._parameters.items()}
    narrow._modules = {name: _narrow_copy(child, slices) for name, child in module.named_children()}
    if isinstance(narrow, nn.Linear):
        narrow.out_features, narrow.in_features = narrow.weight.shape
    return narrow


class _SplitMlp(_Split):
    def __init__(self, block: Any, ranks: Group, count: int) -> None:
        width = block.down_proj.in_features
        super().__init__(block, ranks, _MLP, dict.fromkeys(_MLP, _native.even_runs(width, min(count, width))))

    def forward(self, hidden: Tensor) -> Tensor:
        return self._run_leaves(hidden, lambda _, module, own: module(own))


class _SplitAttention(_Split):
    def __init__(self, block: Any, ranks: Group) -> None:
        count = block.k_proj.out_features // block.head_dim
        queries = _native.even_runs(block.q_proj.out_features, count)
        keys = _native.even_runs(block.k_proj.out_features, count)
        super().__init__(block, ranks, _ATTENTION, dict(zip(_ATTENTION, (queries, keys, keys, queries), strict=True)))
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
