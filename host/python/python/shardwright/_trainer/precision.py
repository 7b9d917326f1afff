"""Mixed precision with the same bits under FSDP2 as under DDP.

Under DDP, accelerate keeps f32 weights and runs the model under autocast. Under FSDP2 it casts the weights instead.
"""

from typing import Any

import torch
from torch import nn


def _plugin(trainer: Any) -> Any:
    """That of FSDP2, if it runs in mixed precision."""
    is_mixed = trainer.is_fsdp_enabled and trainer.accelerator.mixed_precision in ("bf16", "fp16")
    return trainer.accelerator.state.fsdp_plugin if is_mixed else None


def drop_policy(trainer: Any) -> None:
    """It must go before TRL shards its reference model."""
    if plugin := _plugin(trainer):
        plugin.mixed_precision_policy = None


def match_ddp(trainer: Any) -> None:
    if not _plugin(trainer):
        return
    drop_policy(trainer)
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise ValueError(
                f"{name} is {parameter.dtype}. Under FSDP2 accelerate would train it in float32, and under DDP as it "
                "is, so load the model in float32"
            )
    for model in [trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]:
        if isinstance(model, nn.Module) and not hasattr(model, "_original_forward"):
            trainer.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
