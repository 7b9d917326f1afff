"""What happens to gradients after the loop. `Leaves` is never handed the optimizer, so this hooks into PyTorch.

Every hook leaves alone the tensors of models that were not given to `Leaves`, `tensor_parallel` or `parallelize`.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwright.torch import _accelerate, _shards
from shardwright.torch._group import Group
from shardwright.torch._pieces import CutModel, SplitBlock
from shardwright.torch._risks import accepted, refuse

_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_FUSED_KERNELS = ("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")
# Their kernels, and their quantized states, work on blocks of a rank's own shard.
_LOCAL_LIBRARIES = ("apex.", "bitsandbytes.", "deepspeed.", "torchao.", "transformer_engine.")


@dataclass
class Unseen:
    """Where a model's last step may have given gradients to parameters that it could not see."""

    checkpoints: bool = False
    """Within reentrant checkpoints."""
    shards: bool = False
    """In another model under FSDP2."""


_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_with_schedulers_checked: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()
# The optimizer's step that is running, and what to undo after it.
_running: list[tuple[FrameType, contextlib.ExitStack]] = []

unseen: "weakref.WeakKeyDictionary[nn.Module, Unseen]" = weakref.WeakKeyDictionary()
unreduced = WeakIdKeyDictionary()
"""Tensors outside a model, whose gradient is that of this rank's leaves alone."""
adopted = WeakIdKeyDictionary()
"""Parameters outside a model that were reduced with it, each with its number in the step and the ranks."""


def watch(model: nn.Module) -> None:
    _install()
    _models.add(model)


def parameters_besides(model: nn.Module | None) -> set[int]:
    """The `id`s of the parameters of all other watched models."""
    return {id(one) for other in _models if other is not model for one in other.parameters()}


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # `clip_grad_norm_` looks this up in each call, so it is reached however the caller imported that.
    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = _whole_norm(clip_grad._get_total_norm)
    for name in _FUSED_KERNELS:
        setattr(torch, name, _whole_kernel(getattr(torch, name)))


def _whole_norm(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def total_norm(tensors: Any, *arguments: Any, **keywords: Any) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        given = set(map(id, tensors))
        models = [model for model in _models if any(id(one.grad) in given for one in model.parameters())]
        if any(isinstance(model, CutModel) for model in models):
            refuse("clipping", "PyTorch's norm adds this rank's pieces alone; call sw.clip_grad_norm_(model, max_norm)")
        elif any(isinstance(one, SplitBlock) and one.ranks.size > 1 for model in models for one in model.modules()):
            message = "PyTorch's norm sees only this rank's part of a tensor-parallel model"
            refuse("clipping", f"{message}; call sw.clip_grad_norm_(model, max_norm)")
        if models and any(isinstance(one, DTensor) for one in tensors):
            if "clipping" not in accepted:
                return _shards.total_norm(stock, tensors, *arguments, **keywords)
            refuse("clipping", "PyTorch's norm adds shard by shard; call sw.clip_grad_norm_")
        return stock(tensors, *arguments, **keywords)

    return total_norm


def _whole_kernel(stock: Callable[..., None]) -> Callable[..., None]:
    def kernel(*lists: Sequence[Tensor], **options: Any) -> None:
        shards = {id(one) for one in lists[0] if isinstance(one, DTensor)} if lists else set()
        if not shards or shards.isdisjoint(parameters_besides(None)):
            return stock(*lists, **options)
        if "optimizer" not in accepted:
            return _shards.fused_step(stock, *lists, **options)
        refuse("optimizer", "a fused optimizer rounds by an element's place in its shard")
        return stock(*lists, **options)

    return kernel


def end_failed_step() -> None:
    """PyTorch calls no hook after an optimizer's step that raised."""
    frame: FrameType | None = sys._getframe()
    while _running and frame is not None and frame is not _running[0][0]:
        frame = frame.f_back
    if _running and frame is None:
        _running.pop()[1].close()


def _before_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        _check_compiled_step(optimizer)
        return
    end_failed_step()
    # An optimizer that is stepped by another one was judged with it.
    if _running:
        return
    cleanup = contextlib.ExitStack()
    if _check_step(optimizer, can_gather=True):
        cleanup.enter_context(_shards.WholeOperations())
    _running.append((sys._getframe(1), cleanup))


@torch._disable_dynamo
def _check_compiled_step(optimizer: optim.Optimizer) -> None:
    _check_step(optimizer, can_gather=False)


def _check_step(optimizer: optim.Optimizer, can_gather: bool) -> bool:
    """Refuses a step that would follow the ranks. Returns whether it must gather shards in order not to."""
    held = [one for group in optimizer.param_groups for one in group["params"]]
    watched = parameters_besides(None)
    ours = [one for one in held if id(one) in watched]
    _check_outside(held, watched)
    if ours and optimizer not in _with_schedulers_checked:
        _accelerate.check_schedulers(optimizer)
        _with_schedulers_checked.add(optimizer)
    kind: Any = type(optimizer)
    if not _is_elementwise(kind) and any(hasattr(one, "_is_piece") for one in ours):
        message = f"{kind.__name__} would take each piece of a parallelized model for a whole tensor"
        refuse("optimizer", f"{message}; use one of PyTorch's optimizers that go element by element, such as AdamW")
    if not any(isinstance(one, DTensor) for one in ours):
        return False
    _check_additions(optimizer)
    if _is_elementwise(kind):
        return False
    if "optimizer" in accepted or isinstance(optimizer, optim.LBFGS) or _sees_local_shards(kind):
        refuse("optimizer", f"{kind.__name__} works on each rank's shard by itself; use DDP, or another optimizer")
    elif not can_gather:
        refuse("optimizer", f"a compiled {kind.__name__} adds shard by shard; do not compile its step")
    return "optimizer" not in accepted


def _check_additions(optimizer: optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        # Adam has a scaled addition only for coupled weight decay.
        is_safe_adam = isinstance(optimizer, optim.Adam) and not group["weight_decay"]
        if group.get("fused") or is_safe_adam or isinstance(optimizer, optim.AdamW):
            continue
        for one in group["params"]:
            if isinstance(one, DTensor) and _shards.adds_by_place(one.device.type, one.dtype):
                refuse(
                    "optimizer",
                    f"on a CPU, this PyTorch rounds {type(optimizer).__name__}'s additions in {one.dtype} by an "
                    "element's place in its shard; use float32 parameters, AdamW, DDP or a later PyTorch",
                )
                return


def _after_step(*_: Any) -> None:
    if not torch.compiler.is_compiling() and _running and _running[0][0] is sys._getframe(1):
        _running.pop()[1].close()


def _check_outside(held: Sequence[Tensor], watched: set[int]) -> None:
    """Refuses to update a tensor that is in no watched model, if a loop gave it a gradient and did not reduce that."""
    ids = set(map(id, held))
    has_checkpoints = any(
        where.checkpoints and not ids.isdisjoint(map(id, model.parameters())) for model, where in unseen.items()
    )
    has_shards = any(where.shards for where in unseen.values())
    for one in held:
        may_be_unseen = has_checkpoints or (has_shards and isinstance(one, DTensor))
        is_stranger = may_be_unseen and id(one) not in watched and one not in adopted
        if (is_stranger or one in unreduced) and one.grad is not None:
            refuse(
                "outside_parameters",
                f"the optimizer has a tensor of shape {list(one.shape)} whose gradient is that of this rank's leaves "
                "alone; make it an nn.Parameter of the module that Leaves is given, such as an nn.ModuleList of all",
            )
    places = [(index, adopted[one][0]) for index, one in enumerate(held) if one in adopted]
    # Ranks match these by their values, which cannot tell equal ones apart.
    grid: Sequence[Group] = adopted[held[places[0][0]]][1] if places else ()
    for ranks in grid:
        ranks.agree(f"a step of parameters outside the model, at {places}")


def _is_elementwise(kind: type) -> bool:
    """Whether all of its step is the code of one of PyTorch's optimizers that go element by element."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.optim.", "builtins"))]
    is_known = issubclass(kind, tuple(getattr(optim, name) for name in _ELEMENTWISE))
    # PyTorch gives each class a `step` of its own, which wraps the one that it inherits.
    steps = [inspect.unwrap(vars(base)["step"]) for base in own if "step" in vars(base)]
    return is_known and all(step.__module__.startswith("torch.optim.") for step in steps)


@functools.cache
def _sees_local_shards(kind: type) -> bool:
    if any(base.__module__.startswith(_LOCAL_LIBRARIES) for base in kind.__mro__):
        return True
    methods = [one for base in kind.__mro__ if not base.__module__.startswith("torch.") for one in vars(base).values()]
    return not {"to_local", "_local_tensor"}.isdisjoint(_names(methods))


def _names(functions: list[Any]) -> Iterator[str]:
    """The names that these functions use, and that the functions of the same module which they call use."""
    seen = set()
    while functions:
        function = functions.pop()
        function = inspect.unwrap(getattr(function, "__func__", function))
        if inspect.isfunction(function) and function not in seen:
            seen.add(function)
            codes = [function.__code__]
            for code in codes:
                codes += filter(inspect.iscode, code.co_consts)
                yield from code.co_names
                called = filter(inspect.isfunction, map(function.__globals__.get, code.co_names))
                functions += [one for one in called if one.__module__ == function.__module__]
