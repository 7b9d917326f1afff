"""The pieces of a model that one rank holds, and the three things that they compute: embedding, layers and head."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from shardwright import _native
from shardwright.torch._parallel import invariant
from shardwright.torch._parallel.anatomy import Anatomy, dissect
from shardwright.torch._parallel.blocks import EXPERT_WEIGHTS, Attention, Block, Experts, Mlp, Scope
from shardwright.torch._parallel.cuts import Cuts
from shardwright.torch._parallel.frame import Call, Frame, Tokens
from shardwright.torch._parallel.grid import Grid, Holders
from shardwright.torch._parallel.layout import Layout
from shardwright.torch._parallel.vocabulary import Vocabulary
from shardwright.torch._pieces import Place, shared_key
from shardwright.torch._split import Spread, attention_runs, find_blocks, mlp_runs

EMBEDDING = "embedding"
HEAD = "head"


class Use(NamedTuple):
    """Weights that one part computes with. A tied matrix has two uses, each with its own sum of gradients."""

    part: int | str
    module: nn.Module
    holders: Holders


class Part(NamedTuple):
    """The embedding, a layer by its number, or the head with whatever comes before it."""

    name: int | str
    dense: list[Use]
    experts: Use | None = None

    @property
    def uses(self) -> list[Use]:
        return [*self.dense, *filter(None, [self.experts])]


class Weights(nn.Module):
    """Holds what FSDP2 gathers together."""


class Network(nn.Module):
    """It is built from a skeleton, which it takes apart. Its parameters start as NaN."""

    def __init__(
        self, model: Any, anatomy: Anatomy, cuts: Cuts, layout: Layout, grid: Grid, device: torch.device
    ) -> None:
        super().__init__()
        self.cuts, self.layout, self.grid = cuts, layout, grid
        self.frame = Frame(model, anatomy)
        self.scope = Scope()
        self.is_tied = anatomy.is_tied
        self._places: list[tuple[str, nn.Module, str, tuple[int, ...], bool]] = []
        base = model.get_submodule(anatomy.base)
        embedding = base.get_submodule(anatomy.embedding)
        self.vocabulary = Vocabulary(embedding, cuts.vocabulary, grid.tp)
        self.width = embedding.embedding_dim
        self.embedding_name = f"{anatomy.base}.{anatomy.embedding}.weight"
        self.layers, self.experts = nn.ModuleDict(), nn.ModuleDict()
        self.stages: dict[int, list[Part]] = {}
        self.last_stage = len(layout.stages) - 1
        for stage in range(grid.pp.rank, len(layout.stages), grid.pp.size):
            parts = self.stages[stage] = []
            if stage == 0:
                self.embed_tokens = self._slices(self.embedding_name, embedding.weight, True)
                parts.append(Part(EMBEDDING, [Use(EMBEDDING, self.embed_tokens, grid.dense)]))
            for number in layout.stages[stage]:
                name = f"{anatomy.base}.{anatomy.layers}.{number}"
                parts.append(self._layer(number, name, model.get_submodule(name)))
            if stage == self.last_stage:
                parts.append(self._head(model, anatomy))
        self._allocate(device)

    def _note(self, name: str, module: nn.Module, key: str, offsets: tuple[int, ...], is_counted: bool) -> None:
        self._places.append((name, module, key, offsets, is_counted))

    def _note_whole(self, name: str, module: nn.Module, key: str) -> None:
        """Every tensor-parallel rank has such a parameter."""
        offsets = (0,) * module.get_parameter(key).dim()
        self._note(name, module, key, offsets, self.grid.dense.is_first and self.grid.tp.rank == 0)

    def _slices(self, name: str, stock: Tensor, is_counted: bool) -> Weights:
        slices = Weights()
        own = list(zip(map(str, self.vocabulary.deal.own), self.vocabulary.own, strict=True))
        slices.weight = _pieces(stock, [(key, slice(run.start, run.stop)) for key, run in own])
        for key, run in own:
            self._note(name, slices, f"weight.{key}", (run.start, 0), is_counted and self.grid.dense.is_first)
        return slices

    def _head(self, model: Any, anatomy: Anatomy) -> Part:
        self.final = Weights()
        for name, child in model.get_submodule(anatomy.base).named_children():
            if name not in (anatomy.embedding, anatomy.layers):
                self.final.add_module(name, child)
        for key, _ in self.final.named_parameters():
            self._note_whole(f"{anatomy.base}.{key}", self.final, key)
        if self.is_tied and 0 in self.stages:
            vars(self)["lm_head"] = self.embed_tokens
        else:
            name = self.embedding_name if self.is_tied else f"{anatomy.head}.weight"
            self.lm_head = self._slices(name, model.get_submodule(anatomy.head).weight, not self.is_tied)
        return Part(HEAD, [Use(HEAD, module, self.grid.dense) for module in (self.final, self.lm_head)])

    def _layer(self, number: int, prefix: str, layer: Any) -> Part:
        grid = self.grid
        self.layers[str(number)] = layer
        whole = [key for key, _ in layer.named_parameters()]
        experts = None
        replacements: dict[str, nn.Module] = {}
        for name, is_attention in find_blocks(layer):
            stock = layer.get_submodule(name)
            runs = attention_runs(stock) if is_attention else mlp_runs(stock, self.cuts.mlp)
            replacements[name] = block = (Attention if is_attention else Mlp)(stock, grid.tp, runs, self.scope)
            self._note_block(f"{prefix}.{name}", block)
        if (routed := experts_of(layer)) is not None:
            stock = layer.get_submodule(routed)
            replacements[routed] = dispatch = Experts(stock, grid, self.scope)
            experts = Use(number, self._experts(number, f"{prefix}.{routed}", stock, dispatch.own), grid.experts)
            layer.get_submodule(routed.rpartition(".")[0]).gate.register_forward_hook(self._note_routing)
        for name, module in replacements.items():
            layer.set_submodule(name, module)
        for key in whole:
            if not key.startswith(tuple(f"{name}." for name in replacements)):
                self._note_whole(f"{prefix}.{key}", layer, key)
        return Part(number, [Use(number, layer, grid.dense)], experts)

    def _experts(self, number: int, prefix: str, stock: nn.Module, own: range) -> Weights:
        """They stand outside their layer, since other ranks share them than share the layer."""
        self.experts[str(number)] = weights = Weights()
        for key in EXPERT_WEIGHTS:
            weights.add_module(key, _pieces(getattr(stock, key), [(str(expert), expert) for expert in own]))
            for expert in own:
                self._note(f"{prefix}.{key}", weights, f"{key}.{expert}", (expert, 0, 0), self.grid.experts.is_first)
        return weights

    def _note_block(self, prefix: str, block: Block) -> None:
        for name in block.names:
            if name not in block.cuts:
                self._note_whole(f"{prefix}.{name}", block, f"shared.{shared_key(name)}")
                continue
            shape, cut_dim, starts = block.cuts[name]
            for leaf, module in block.leaves.items():
                offsets = tuple(starts[int(leaf)] * (dim == cut_dim) for dim in range(len(shape)))
                self._note(f"{prefix}.{name}", module, name, offsets, self.grid.dense.is_first)

    def _note_routing(self, _: nn.Module, __: Any, output: Any) -> None:
        self.scope.routing.append(output if isinstance(output, Tensor) else output[0])

    def _allocate(self, device: torch.device) -> None:
        for use in {use.module: use for part in self.parts for use in part.uses}.values():
            if use.holders.shards.size > 1 and list(use.module.parameters()):
                assert use.holders.shards.process_group is not None
                fully_shard(use.module, mesh=DeviceMesh.from_group(use.holders.shards.process_group, device.type))
        self._apply(lambda one: torch.empty_like(one, device=device).fill_(torch.nan) if one.is_meta else one)

    @property
    def parts(self) -> list[Part]:
        return [part for parts in self.stages.values() for part in parts]

    def places(self) -> list[Place]:
        return [Place(name, module.get_parameter(key), *rest) for name, module, key, *rest in self._places]  # type: ignore[arg-type]

    def train(self, mode: bool = True) -> "Network":
        self.frame.train(mode)
        return super().train(mode)

    @contextlib.contextmanager
    def computing(self, precision: torch.dtype | None, is_invariant: bool, device: torch.device) -> Iterator[None]:
        """The kernels of a forward pass. Autocast's cache would outlive the weights that FSDP2 has gathered."""
        kernels = invariant.RowInvariant() if is_invariant else contextlib.nullcontext()
        with torch.autocast(device.type, precision, precision is not None, cache_enabled=False), kernels:
            yield

    def embed(self, tokens: Tokens) -> tuple[Tensor, list[Call]]:
        return self.frame.enter(tokens, functools.partial(self.vocabulary.embed, list(self.embed_tokens.parameters())))

    def layer(self, part: Part, hidden: Tensor, calls: Sequence[Call]) -> Tensor:
        """FSDP2's hooks would reduce the gradients, so this calls `forward` itself."""
        self.scope.routing = []
        self.scope.expert_weights = []
        if part.experts is not None:
            weights = list(part.experts.module.parameters())
            for _ in range(self.grid.ep.size):
                self.scope.expert_weights.append([one.detach().requires_grad_(one.requires_grad) for one in weights])
        arguments, keywords = calls[int(part.name)]
        # Each piece must see the same strides, whether its input was computed here or has travelled.
        output: Tensor = self.layers[str(part.name)].forward(hidden, *arguments, **keywords).contiguous()
        return output

    def logits(self, tokens: Tokens, hidden: Tensor) -> Iterator[Tensor]:
        """Those of each of this rank's slices, in at least f32."""
        output = self.frame.leave(tokens, hidden)
        _, *views = Spread.apply(self.vocabulary.deal, output.last_hidden_state)
        for view, weight in zip(views, self.lm_head.parameters(), strict=True):
            head = functools.partial(F.linear, weight=weight)
            yield invariant.widened(self.frame.logits(tokens, output, view, head))

    def log_probs(self, logits: Iterable[Tensor], targets: Tensor) -> Tensor:
        vocabulary = self.vocabulary
        return vocabulary.log_probs([vocabulary.summary(place, one, targets) for place, one in enumerate(logits)])


def _pieces(stock: Tensor, indices: list[tuple[str, int | slice]]) -> nn.ParameterDict:
    pieces = [(key, nn.Parameter(stock.detach()[index].clone(), stock.requires_grad)) for key, index in indices]
    return nn.ParameterDict(pieces)


def experts_of(layer: nn.Module) -> str | None:
    """The name of a layer's routed experts, if it has some."""
    names = [name for name, _ in layer.named_modules() if name.rpartition(".")[2] == "experts"]
    if not names:
        return None
    experts = layer.get_submodule(names[0])
    weights = dict(experts.named_parameters())
    is_known = tuple(weights) == EXPERT_WEIGHTS and all(one.dim() == 3 for one in weights.values())
    has_router = hasattr(layer.get_submodule(names[0].rpartition(".")[0]), "gate")
    if len(names) > 1 or not is_known or not has_router or not hasattr(experts, "_apply_gate"):
        raise TypeError(f"{names[0]} is not a stack of gated MLPs without biases beside its gate, as Mixtral has")
    return names[0]


def gathered(parts: Sequence[Part]) -> Iterator[Part]:
    """Gives each part while its weights are whole, and meanwhile gathers those of the next."""
    sharded = [[use.module for use in part.uses if isinstance(use.module, FSDPModule)] for part in parts]
    for part, own, following in zip(parts, sharded, [*sharded[1:], []], strict=False):
        for module in own:
            module.unshard()
        for module in following:
            if module not in own:
                module.unshard(async_op=True)
        try:
            yield part
        finally:
            for module in own:
                module.reshard()


def check_degrees(model: Any, cuts: Cuts, layout: Layout) -> None:
    """Refuses a degree that would leave a rank without a piece."""
    anatomy = dissect(model)
    slices = len(_native.Pieces.slices(len(model.get_input_embeddings().weight), cuts.vocabulary).columns())
    limits = [("tp", layout.tp, slices, "slices of the vocabulary"), ("cp", layout.cp, cuts.chunks, "chunks")]
    has_experts = False
    for layer in model.base_model.get_submodule(anatomy.layers):
        for name, is_attention in find_blocks(layer):
            block = layer.get_submodule(name)
            [runs, *_] = (attention_runs(block) if is_attention else mlp_runs(block, cuts.mlp)).values()
            limits.append(("tp", layout.tp, len(runs), "key-value groups" if is_attention else "slices of an MLP"))
        if (experts := experts_of(layer)) is not None:
            has_experts = True
            limits.append(("ep", layout.ep, len(layer.get_submodule(experts).down_proj), "experts"))
    if layout.ep > 1 and not has_experts:
        raise ValueError(f"ep={layout.ep} needs experts, and {type(model).__name__} has none")
    for degree, ranks, pieces, kind in limits:
        if ranks > pieces:
            raise ValueError(f"{degree}={ranks} is above the number of {kind}, which is {pieces}")
