"""Takes each leaf's gradients from a model as autograd makes them, and gives the totals back as `.grad`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardwright.torch._kernels import NAMES
from shardwright.torch._patching import replacing
from shardwright.torch._risks import refuse
from shardwright.torch._rounds import Bundle, Rounds, Slot
from shardwright.torch._wrappers import sharded_parameters

_SECOND_GRADIENT = (
    "{name} got a second gradient in one backward pass, as a parameter does when reentrant activation checkpointing "
    "shares it with the rest of the model; checkpoint with use_reentrant=False"
)


class BackwardPass:
    """Runs a leaf's backward pass, and tells hooks whether they are in it."""

    def __init__(self) -> None:
        self.is_running = False
        self._task: int | None = None
        self._is_void: bool | Tensor = False

    def run(self, loss: Tensor, is_void: bool | Tensor) -> None:
        """`is_void` says that the leaf's weight is zero. It is a tensor where only a device knows."""

        def note_task(_: Tensor) -> None:
            self._task = torch._C._current_graph_task_id()

        loss.register_hook(note_task)
        self._is_void = is_void
        self.is_running = True
        try:
            loss.backward()
        finally:
            self.is_running = False

    def cleaned(self, gradient: Tensor) -> Tensor:
        """A leaf of no weight adds nothing, though zero times the gradient of a mean over no tokens is NaN."""
        if self._is_void is False or gradient.layout != torch.strided:
            return gradient
        finite = gradient.nan_to_num(0.0, 0.0, 0.0)
        return finite if self._is_void is True else torch.where(self._is_void.to(gradient.device), finite, gradient)

    @property
    def is_outermost(self) -> bool:
        """False within a reentrant checkpoint, which runs a pass of its own. More may be added after that one."""
        return self.is_running and torch._C._current_graph_task_id() == self._task


class WholeGradient:
    """A parameter of which every rank has all, as in a plain module or DDP."""

    def __init__(self, name: str, parameter: nn.Parameter, rounds: Rounds, accumulate: torch.dtype | None) -> None:
        like = _real(parameter.detach())
        dtype = (getattr(parameter, "grad_dtype", None) or parameter.dtype).to_real()
        if dtype not in NAMES:
            raise TypeError(f"{name} is {dtype}, whose gradients cannot be added")
        self.bundles = [Bundle(rounds, [Slot(tuple(like.shape))], dtype, like.device, accumulate)]
        self.used = [False]
        self._name = name
        self._parameter = parameter
        self._rounds = rounds
        self._is_taken = False
        parameter.grad = None

    def attach(self, cleanup: contextlib.ExitStack, backward: BackwardPass) -> None:
        """Adding a gradient as soon as it exists saves holding a whole leaf."""

        def on_gradient(_: Tensor) -> None:
            if backward.is_outermost:
                self._take()

        self._backward = backward

        # Among shards, taking is a collective, and so must wait for an order that all ranks share.
        if self._rounds.shards.size == 1:
            cleanup.callback(self._parameter.register_post_accumulate_grad_hook(on_gradient).remove)

    def _take(self) -> None:
        gradient, self._parameter.grad = self._parameter.grad, None
        self.push(None if gradient is None else self._backward.cleaned(gradient))
        self._is_taken = True

    def push(self, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.layout != torch.strided:
            raise TypeError(f"{self._name} has a sparse gradient; build its module with sparse=False")
        self.used[0] |= gradient is not None and self._rounds.has_leaf
        self.bundles[0].push([None if gradient is None else _real(gradient.detach())])

    def end_leaf(self) -> None:
        if not self._is_taken:
            self._take()
        elif self._parameter.grad is not None:
            raise RuntimeError(_SECOND_GRADIENT.format(name=self._name))
        self._is_taken = False

    def give(self, totals: Sequence[Tensor], used: Sequence[bool]) -> None:
        if used[0]:
            [gradient] = self.bundles[0].split(totals[0])
            if self._parameter.is_complex():
                gradient = torch.view_as_complex(gradient)
            if not self._parameter.is_contiguous():
                gradient = torch.empty_like(self._parameter, dtype=gradient.dtype).copy_(gradient)
            self._parameter.grad = gradient

    def discard(self) -> None:
        self._parameter.grad = None


class LocalGradient:
    """A parameter that is this rank's own. Its gradient is the sum over this rank's leaves."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        self.total: Tensor | None = None
        parameter.grad = None

    def end_leaf(self, has_leaf: bool, backward: BackwardPass) -> None:
        gradient, self.parameter.grad = self.parameter.grad, None
        if gradient is not None and has_leaf:
            gradient = backward.cleaned(gradient)
            self.total = gradient if self.total is None else self.total + gradient

    def give(self, divisor: Tensor | int) -> None:
        self.parameter.grad = None if self.total is None else self.total / divisor


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class ShardedGradients:
    """The parameters of one unit that FSDP2 gathers together, or of several units that share a parameter.

    FSDP2's public hook for its reduce-scatter is too new for us, skips a single shard, and cannot tell an unused
    parameter from a zero gradient. So we take the gradients just before FSDP2 looks for them, and it finds none.
    """

    def __init__(self, units: Sequence[Any], rounds: Rounds, accumulate: torch.dtype | None) -> None:
        self._units = units
        self._rounds = rounds
        alike: dict[tuple[torch.dtype, torch.dtype | None], dict[Tensor, list[Any]]] = {}
        for unit in units:
            for sharded, one in sharded_parameters(unit):
                sharded.grad = None
                if sharded.requires_grad:
                    # Gradients travel as the policy says, and are added in the type in which the optimizer gets them.
                    dtype = getattr(sharded, "grad_dtype", None) or sharded.dtype
                    wire_dtype = one.mp_policy.reduce_dtype or one.mp_policy.param_dtype
                    alike.setdefault((dtype, wire_dtype), {}).setdefault(sharded, []).append(one)
        self._sizes = [len(same) for same in alike.values()]
        self._parameters = [aliases for same in alike.values() for aliases in same.values()]
        self.bundles = [
            Bundle(rounds, [_slot(one) for one, *_ in same.values()], dtype, units[0].device, accumulate, wire_dtype)
            for (dtype, wire_dtype), same in alike.items()
        ]
        self.used = [False] * len(self._parameters)
        for one, *others in self._parameters:
            if others and one._orig_size[one.fsdp_placement.dim] % rounds.shards.size:
                refuse(
                    "tied_parameters",
                    f"a tied parameter of shape {list(one._orig_size)} is in two FSDP2 units and splits unevenly. "
                    "FSDP2 then pads a copy for each, and one of them misses the optimizer's updates; put the modules "
                    "that share it in one fully_shard call, or use a number of shards that divides it",
                )
        self._begin_leaf()

    def _begin_leaf(self) -> None:
        self._gradients: list[Tensor | None] = [None] * len(self._parameters)
        self._forwards_by_grad_mode = {True: 0, False: 0}
        self._backwards = 0
        self._is_sent = False

    def attach(self, cleanup: contextlib.ExitStack, backward: BackwardPass) -> None:
        def after_forward(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            if not backward.is_running:
                self._forwards_by_grad_mode[torch.is_grad_enabled()] += 1
            return stock(*arguments, **keywords)

        def after_backward(stock: Callable[..., None], *arguments: Any) -> None:
            self._backwards += 1
            self._collect()
            # A module that ran twice has its gradients after the second backward. Under a reentrant checkpoint, every
            # forward ran without gradients.
            expected = self._forwards_by_grad_mode[True] or self._forwards_by_grad_mode[False]
            if not self._is_sent and self._backwards >= expected:
                self._send()
            stock(*arguments)

        self._backward = backward
        for unit in self._units:
            cleanup.enter_context(replacing(unit, "post_forward", partial(after_forward, unit.post_forward)))
            cleanup.enter_context(replacing(unit, "post_backward", partial(after_backward, unit.post_backward)))
            watch = partial(_watch_inputs, unit, unit._register_post_backward_hook)
            cleanup.enter_context(replacing(unit, "_register_post_backward_hook", watch))
            cleanup.enter_context(replacing(unit, "reduce_grads", True))
            cleanup.enter_context(replacing(unit, "reduce_scatter_unused_params", False))

    def _with_gradients(self) -> Iterator[tuple[int, Any]]:
        """A parameter's gathered form, which gets the gradient, exists from its first forward pass on."""
        for index, aliases in enumerate(self._parameters):
            for one in aliases:
                if hasattr(one, "_unsharded_param") and one._unsharded_param.grad is not None:
                    yield index, one

    def _collect(self) -> None:
        for index, one in self._with_gradients():
            if self._is_sent:
                raise RuntimeError(_SECOND_GRADIENT.format(name=one._param_fqn))
            gradient = self._backward.cleaned(one.unsharded_grad_data.detach())
            earlier = self._gradients[index]
            self._gradients[index] = gradient if earlier is None else earlier + gradient
            self.used[index] |= self._rounds.has_leaf
            one._unsharded_param.grad = None

    def _send(self) -> None:
        for bundle, size in zip(self.bundles, self._sizes, strict=True):
            bundle.push(self._gradients[:size])
            del self._gradients[:size]
        self._is_sent = True

    def end_leaf(self) -> None:
        self._collect()
        if not self._is_sent:
            self._send()
        self._begin_leaf()

    def give(self, totals: Sequence[Tensor], used: Sequence[bool]) -> None:
        # Parameters that stayed gathered between the leaves would miss the optimizer's update.
        for unit in self._units:
            unit.reshard()
        shards = [shard for bundle, total in zip(self.bundles, totals, strict=True) for shard in bundle.split(total)]
        for (one, *_), shard, is_used in zip(self._parameters, shards, used, strict=True):
            if is_used:
                # With CPU offloading, the parameter is not where its gradient was added.
                local = shard.view(one.sharded_size).to(one.sharded_param.device)
                one.sharded_param.grad = one.to_sharded_dtensor(local)

    def discard(self) -> None:
        for _, one in self._with_gradients():
            one._unsharded_param.grad = None


def _watch_inputs(unit: Any, stock: Callable[..., Any], *inputs: Any) -> Any:
    """Ends a unit's backward pass when autograd reaches what made its inputs, and leaves the graph as DDP has it.

    FSDP2 puts a node of its own before the inputs. The gradients of a tensor that several units read, such as an
    encoder's output, are then added within each unit first, which rounds differently.
    """
    makers = [leaf.grad_fn for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
    if not makers or not torch.is_grad_enabled():
        return stock(*inputs)

    # Autograd runs later nodes first, so the whole unit is done before any of these.
    def on_reached(_: Any) -> None:
        for hook in hooks:
            hook.remove()
        unit.post_backward()

    hooks = [maker.register_prehook(on_reached) for maker in dict.fromkeys(makers)]
    return inputs


def _slot(parameter: Any) -> Slot:
    return Slot(tuple(parameter._orig_size), parameter.fsdp_placement.dim)
