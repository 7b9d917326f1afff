"""What a checkpoint records of the steps, so that a run goes on with the same ones on any ranks."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.trainer import OPTIMIZER_NAME, OPTIMIZER_NAME_BIN, SCHEDULER_NAME, TRAINER_STATE_NAME

from shardwright.torch import load_checkpoint
from shardwright.torch._patching import replacing

KEY = "shardwright.Leaves"
"""Its place among the `stateful_callbacks` of `trainer_state.json`."""


def read(trainer: Any, checkpoint: str | None) -> dict[str, Any]:
    """The record of a checkpoint. It is empty if there is none, or if the place in the data is to be ignored."""
    path = Path(checkpoint or "", TRAINER_STATE_NAME)
    if checkpoint is None or not path.is_file():
        return {}
    state = json.loads(path.read_text("utf-8"))
    record: dict[str, Any] = (state.get("stateful_callbacks") or {}).get(KEY) or {}
    if trainer.args.ignore_data_skip:
        return {"leaves": record["leaves"]} if record and trainer._given_leaves is None else {}
    ranks = len(list(path.parent.glob("rng_state_*.pth"))) or int((path.parent / "rng_state.pth").exists())
    if not record and trainer._given_leaves is None and ranks != trainer.args.world_size:
        raise ValueError(
            f"{checkpoint} does not record the leaves of a step, and is not from {trainer.args.world_size} ranks. Pass "
            "leaves=, which was that run's gradient_accumulation_steps times its ranks"
        )
    return {"per_device_train_batch_size": state.get("train_batch_size")} | record


def require_same(saved: dict[str, Any], now: dict[str, Any]) -> None:
    for name, value in now.items():
        if saved.get(name) not in (None, value):
            raise ValueError(
                f"the checkpoint has {name} = {saved[name]}, and this run {value}, so it would repeat or skip samples. "
                "Resume with the checkpoint's, or set ignore_data_skip=True to start the data afresh"
            )


def renaming(trainer: Any, checkpoint: str) -> contextlib.AbstractContextManager[None]:
    """Around `Trainer`'s loading of a model.

    It saves many families' experts under other names than the live ones, and then loads by name, which only warns.
    """
    warn = trainer._issue_warnings_after_load

    def after_load(found: Any) -> None:
        if found.missing_keys and found.unexpected_keys:
            load_checkpoint(trainer.model, checkpoint)
        else:
            warn(found)

    return replacing(trainer, "_issue_warnings_after_load", after_load)


def is_of_other_wrapper(trainer: Any, checkpoint: str) -> bool:
    """Whether DDP saved what FSDP2 is to load, or the reverse. `Trainer` has another optimizer file for each."""
    is_adapter = Path(checkpoint, "adapter_config.json").is_file()
    return not is_adapter and Path(checkpoint, _other_file(trainer)).is_file()


def _other_file(trainer: Any) -> str:
    return str(OPTIMIZER_NAME if trainer.is_fsdp_enabled else OPTIMIZER_NAME_BIN)


def load_optimizer(trainer: Any, checkpoint: Path) -> None:
    """One file numbers the parameters and the other names them, and both list each group's in the same order."""
    saved = torch.load(checkpoint / _other_file(trainer), "cpu", weights_only=True, mmap=True)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = [parameter for group in trainer.optimizer.param_groups for parameter in group["params"]]
    for key, parameter in zip(keys, parameters, strict=True):
        state = saved["state"].get(key, {})
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim > 0 and isinstance(parameter, DTensor):
                state[name] = distribute_tensor(value, parameter.device_mesh, parameter.placements)
            elif isinstance(value, torch.Tensor):
                state[name] = value.clone()
    trainer.optimizer.load_state_dict(saved)
    trainer.lr_scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER_NAME, weights_only=True))
