"""Finding the parts of a stock model, and copying it without its weights."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright._commands import StrPath
from shardwright.torch._parallel import attention
from shardwright.torch._split import narrow_copy

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The hooks that transformers itself leaves on a model, to record outputs and for checkpointing. They change no value.
_OWN_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")
# Marks a module whose forward pass `from_pretrained` has replaced by a fused kernel. We use the module's own, so that
# the bits do not depend on how the model was loaded.
_HUB_KERNEL = "_kernel_repo"


class Anatomy(NamedTuple):
    """The names of a model's children, and of its base's."""

    base: str
    head: str
    embedding: str
    layers: str
    depth: int
    is_tied: bool


def dissect(model: Any) -> Anatomy:
    """Refuses a model that is not an embedding, a stack of layers and a head."""
    import transformers

    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"parallelize takes a transformers model or the path of a checkpoint, not {kind}")
    if getattr(model.config, "quantization_config", None):
        raise TypeError(f"{kind} is quantised, so its weights cannot be cut")
    base, head, embedding = model.base_model, model.get_output_embeddings(), model.get_input_embeddings()
    outer = {child: name for name, child in model.named_children()}
    inner = {child: name for name, child in base.named_children()}
    stacks = [child for child in inner if isinstance(child, nn.ModuleList)]
    if base not in outer or head not in outer or embedding not in inner or len(stacks) != 1:
        raise TypeError(f"{kind} is not a language model of one embedding, one stack of layers and a head")
    if type(head) is not nn.Linear or head.bias is not None or not isinstance(embedding, nn.Embedding):
        raise TypeError(f"the vocabulary of {kind} can be cut only in an nn.Embedding and an nn.Linear without bias")
    if len(head.weight) != len(embedding.weight) or len(list(embedding.parameters())) != 1:
        raise TypeError(f"the embedding and the head of {kind} do not have one row for each token and nothing else")
    is_tied = head.weight is embedding.weight
    anatomy = Anatomy(outer[base], outer[head], inner[embedding], inner[stacks[0]], len(stacks[0]), is_tied)
    _check_tensors(model, anatomy)
    _check_modules(model)
    return anatomy


def _check_tensors(model: Any, anatomy: Anatomy) -> None:
    parameters = dict(model.named_parameters())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name == f"{anatomy.head}.weight":
            continue
        if name not in parameters:
            raise TypeError(f"{name} is shared with another module, and only the embedding and the head can be")
        if not name.startswith(f"{anatomy.base}.") or name.count(".") < 2:
            raise TypeError(f"{name} belongs to no layer, so no stage would hold it")
        if type(parameter) is not nn.Parameter:
            raise TypeError(f"{name} is a {type(parameter).__name__}; give parallelize a model that is not wrapped")
    if len(dtypes := {str(one.dtype) for one in parameters.values()}) > 1:
        raise TypeError(f"the model has parameters of {' and '.join(sorted(dtypes))}; give all one type")
    if len({one.is_meta for one in parameters.values()}) > 1:
        raise ValueError("only some of the model's parameters are on the meta device; give the checkpoint's path")
    if stored := [name for name in model.state_dict() if name in dict(model.named_buffers())]:
        raise TypeError(f"{stored[0]} is a buffer that belongs to the model's state, which is not reproduced")


def _check_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        hooks = [hook for kind in _HOOKS for hook in getattr(module, kind).values()]
        is_replaced = "forward" in vars(module) and _HUB_KERNEL not in vars(module)
        if is_replaced or any(getattr(hook, "__module__", "") not in _OWN_HOOKS for hook in hooks):
            raise TypeError(f"{name or 'the model'} has a hook or a replaced forward, which would see only pieces")


def from_path(path: StrPath, dtype: torch.dtype | None) -> Any:
    """The model that a checkpoint's config describes, on the meta device."""
    import transformers

    if not Path(path, "config.json").is_file():
        raise ValueError(
            f"{os.fspath(path)} is not a folder with a config.json; for a checkpoint without one, build the model on "
            "the meta device and call sw.load_checkpoint on the result"
        )
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    # The type also rounds some buffers, such as Gemma's scale of the embeddings.
    config.dtype = dtype or config.dtype
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False).train()
    if Path(path, "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(path)
    return model


def skeleton(model: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A copy that calls our attention, with its parameters on the meta device and its buffers on `device`."""
    attention.register()
    blanks = {id(one): torch.empty_like(one, dtype=dtype, device="meta") for one in model.parameters()}
    copied = narrow_copy(
        model, {id(one): nn.Parameter(blanks[id(one)], one.requires_grad) for one in model.parameters()}
    )
    config = copy.deepcopy(model.config)
    config._attn_implementation_internal = attention.IMPLEMENTATION
    config.output_router_logits = config.output_hidden_states = config.output_attentions = False
    config.return_dict = True
    for name, module in copied.named_modules():
        if vars(module).get("config") is not None:
            module.config = config
        for setting in ("gradient_checkpointing", "_use_kernels"):
            if vars(module).get(setting):
                setattr(module, setting, False)
        vars(module).pop("forward", None)
        for kind in _HOOKS:
            getattr(module, kind).clear()
        _fill_buffers(model, name, module, device)
    return copied


def _fill_buffers(model: Any, name: str, module: nn.Module, device: torch.device) -> None:
    """No checkpoint holds these, so those on the meta device are computed as `from_pretrained` computes them."""
    buffers = dict(module.named_buffers(recurse=False))
    for key, buffer in buffers.items():
        blank = torch.full_like(buffer, torch.nan, device="cpu") if buffer.is_meta else buffer.clone()
        module._buffers[key] = blank
    if any(buffer.is_meta for buffer in buffers.values()):
        model._init_weights(module)
    for key, buffer in module.named_buffers(recurse=False):
        if buffer.isnan().any():
            raise TypeError(f"{name}.{key} is on the meta device, and the model does not say how to compute it")
        module._buffers[key] = buffer.to(device)
