"""What a checkpoint records of the steps, so that a run goes on with the same ones on any ranks."""

import contextlib
import json
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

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
