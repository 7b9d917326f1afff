"""What a subclass's own methods do, as far as their code shows it, and which of that cannot be kept."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from transformers.training_args import OptimizerNames

_LIBRARIES = ("transformers.", "trl.", "shardwright.")
_TESTED = {"SFTTrainer", "DPOTrainer", "RewardTrainer", "KTOTrainer", "GRPOTrainer"}
_PER_LEAF = ("training_step", "compute_loss", "_compute_loss", "_prepare_inputs")
_LOOP = ("_inner_training_loop", "_run_epoch")


def own(trainer: Any, *methods: str) -> list[CodeType]:
    """The code of each definition of these methods that is not a library's, the outermost first."""
    classes = [kind for kind in type(trainer).__mro__ if not kind.__module__.startswith(_LIBRARIES)]
    functions = [inspect.unwrap(vars(kind)[name]) for kind in classes for name in methods if name in vars(kind)]
    return [function.__code__ for function in functions if hasattr(function, "__code__")]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _loaded(code: CodeType) -> list[str]:
    """The variables and attributes that it reads, each as often as it does."""
    loads = [one for one in _instructions(code) if "LOAD" in one.opname and "CONST" not in one.opname]
    names = (one.argval if isinstance(one.argval, tuple) else (one.argval,) for one in loads)
    return [name for several in names for name in several if isinstance(name, str)]


def _increased(code: CodeType) -> list[str]:
    """The attributes that it adds to with `+=`."""
    steps = [one for one in _instructions(code) if one.opname not in ("SWAP", "ROT_TWO")]
    pairs = zip(steps, steps[1:], strict=False)
    adds = (after for one, after in pairs if one.opname == "INPLACE_ADD" or one.argrepr == "+=")
    return [store.argval for store in adds if store.opname == "STORE_ATTR"]


def tallies(trainer: Any) -> set[str]:
    """The attributes in which a trainer counts over its micro-batches. TRL counts its tokens in one."""
    return {name for code in own(trainer, *_PER_LEAF) for name in _increased(code)} | {"_total_train_tokens"}


def _ignores_the_step(code: CodeType) -> bool:
    """Whether a method looks neither at the step's count of items nor at its number of micro-batches."""
    # After `self`, the model and the inputs come the count, or the `*args` and `**kwargs` that pass it on.
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
    named = parameters[: len(parameters) - stars]
    counts = {*parameters[len(named) :], *(name for name in named[3:] if name != "return_outputs")}
    return not any(name in counts or "accumulation_steps" in name for name in _loaded(code))


def gives_plain_mean(trainer: Any, is_scaled: bool) -> bool:
    """Whether each micro-batch's loss reaches the backward pass as its own mean, with no regard to the others.

    Args:
        is_scaled: Whether the stock `training_step` would take the loss as already scaled, and not divide it.
    """
    if trainer.loss_is_scaled_for_ga:
        return False
    whole_steps = [code for code in own(trainer, "training_step") if "backward" in _loaded(code)]
    if whole_steps and any("accumulation_steps" in name for name in _loaded(whole_steps[0])):
        return False
    if not is_scaled:
        return bool(whole_steps)
    return any(map(_ignores_the_step, own(trainer, "training_step", "compute_loss")))


def _doubts(trainer: Any) -> Iterator[str]:
    args = trainer.args
    settings = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "DataParallel (start one process for each device, as torchrun does)": args.n_gpu > 1,
        "tensor, context or sequence parallelism": trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
        > 1,
        "auto_find_batch_size, which changes the leaves": args.auto_find_batch_size,
        "batch_rebalance, which deals samples by the number of ranks": args.train_sampling_strategy
        == "batch_rebalance",
        "split_batches, which cuts a micro-batch by the number of ranks": args.accelerator_config.split_batches,
        "LOMO, which steps within the backward pass": args.optim in (OptimizerNames.LOMO, OptimizerNames.ADALOMO),
        "a layerwise optimizer, which steps within the backward pass": "layerwise" in str(args.optim).lower(),
    }
    yield from (what for what, is_used in settings.items() if is_used)
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and "compute_loss" in vars(kind) and kind.__name__ not in _TESTED:
            yield f"TRL's {kind.__name__}; they are with {', '.join(sorted(_TESTED))}"
    for code in own(trainer, *_LOOP):
        if "super" not in _loaded(code):
            yield f"a {code.co_name} that replaces the training loop"
    for loaded in map(_loaded, own(trainer, "training_step")):
        if loaded.count("backward") > loaded.count("accelerator"):
            yield "a training_step that calls backward itself; call self.accelerator.backward(loss), once"
        if any(name == "grad" or name.startswith("clip_grad") for name in loaded):
            yield "a training_step that uses gradients before the step has them all; use on_pre_optimizer_step"
    codes = own(trainer, *_PER_LEAF)
    increased = [name for code in codes for name in _increased(code)]
    loaded = [name for code in codes for name in _loaded(code)]
    for name in sorted({name for name in increased if loaded.count(name) > increased.count(name)}):
        yield f"self.{name}, which one micro-batch counts up and the next one reads; go by self.state.global_step"


def refuse_unsupported(trainer: Any) -> None:
    for doubt in _doubts(trainer):
        raise ValueError(f"the bits cannot be kept with {doubt}")
