"""The Hugging Face `Trainer`, with weights and logged losses that do not depend on the number of ranks.

from shardwright.transformers import Trainer

Trainer(model=model, args=args, train_dataset=dataset, leaves=24).train()
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from transformers.training_args import OptimizerNames

from shardwright.torch import Leaves, all_reduce, clip_grad_norm_, seed_leaf
from shardwright.torch._steps import Steps

__all__ = ["LeavesMixin", "Trainer"]

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


class LeavesMixin(_Base):
    """Makes a subclass of `transformers.Trainer` keep its bits: `class Mine(LeavesMixin, SFTTrainer)`.

    Each step is `leaves` micro-batches of `per_device_train_batch_size`, under DDP or FSDP2 on any number of ranks.
    The data order, the collator's randomness and dropout follow the step and the leaf. The fused AdamW, which is
    `Trainer`'s default, gives way to the ordinary one.

    Args:
        leaves: By default `gradient_accumulation_steps` times the number of ranks, which is `Trainer`'s own batch.
    """

    args: Any

    def __init__(self, *arguments: Any, leaves: int | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _refuse_unsupported(self)
        self.leaf_count = self.args.gradient_accumulation_steps * self.args.world_size if leaves is None else leaves
        if self.leaf_count < 1:
            raise ValueError(f"a step needs at least one leaf, not {leaves}")
        self.args = copy.copy(self.args)
        self.args.gradient_accumulation_steps = 1
        if self.args.optim == OptimizerNames.ADAMW_TORCH_FUSED:
            self.args.optim = OptimizerNames.ADAMW_TORCH
        self._leaves: Leaves | None = None
        self._loss_to_log: tuple[float, float] | None = None

    def _leaves_of(self, count: int, op: str = "mean") -> Leaves:
        """The model is wrapped only after the data loader is made, so this waits until the first batch is asked for."""
        if self._leaves is None:
            self._leaves = Leaves(self.model_wrapped, self.leaf_count)
        return self._leaves._with(count, op)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """`Leaves` broadcasts and reduces the parameters that FSDP2 does not shard, such as adapters."""

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(self._train_batch_size * self.leaf_count)

    def get_train_dataloader(self) -> Any:
        self._leaves = None
        return Steps.of(self)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        resumed = copy.copy(dataloader)
        resumed.skipped = num_batches
        return resumed

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        step = next(epoch_iterator, None)
        if step is None:
            return [], None
        with _own_tokens_only(self.args):
            items = self._get_num_items_in_batch(step.batches[: max(1, step.kept)], device)
        if items is not None:
            items = torch.as_tensor(items, device=device).round().long() * (step.kept > 0)
            all_reduce(items)
        return [step], items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_scaled = is_scaled or self.compute_loss_func is not None
        leaves = self._leaves_of(inputs.count, "sum" if is_scaled else "mean")
        scaler = self.accelerator.scaler
        for leaf, batch in zip(leaves, inputs.batches, strict=True):
            with seed_leaf(self.state.global_step, leaf, self.args.seed), _own_tokens_only(self.args):
                with self.compute_loss_context_manager():
                    # `compute_loss` may take the labels out, so it gets the copy that this makes.
                    loss = self.compute_loss(model, self._prepare_inputs(batch), num_items_in_batch=num_items_in_batch)
                leaves.backward(loss if scaler is None else scaler.scale(loss))
        return (leaves.loss if scaler is None else leaves.loss / scaler.get_scale()).to(self.args.device)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None:
            self.accelerator.unscale_gradients()
            return clip_grad_norm_(model, float("inf"))
        return grad_norm

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *arguments: Any, **keywords: Any) -> None:
        # Every rank has the whole loss. Trainer would average those equal numbers, which rounds on 3 ranks.
        steps = self.state.global_step - self._globalstep_last_logged
        if self.control.should_log and steps > 0:
            self._loss_to_log = (tr_loss.item() / steps, self._total_loss_scalar + tr_loss.item())
        super()._maybe_log_save_evaluate(tr_loss, *arguments, **keywords)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        if self._loss_to_log is not None and "loss" in logs:
            logs["loss"], self._total_loss_scalar = self._loss_to_log
            self._loss_to_log = None
        super().log(logs, *arguments, **keywords)


class Trainer(LeavesMixin, transformers.Trainer):
    """`transformers.Trainer` with `LeavesMixin`."""


@contextlib.contextmanager
def _own_tokens_only(args: Any) -> Iterator[None]:
    """Stops `Trainer` from gathering token counts, and from multiplying the loss by the number of ranks."""
    before, args.average_tokens_across_devices = args.average_tokens_across_devices, False
    try:
        yield
    finally:
        args.average_tokens_across_devices = before


def _refuse_unsupported(trainer: Any) -> None:
    args = trainer.args
    unsupported = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "DataParallel (start one process for each device, as torchrun does)": args.n_gpu > 1,
        "tensor, context or sequence parallelism": trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
        > 1,
        "auto_find_batch_size, which changes the leaves": args.auto_find_batch_size,
        "batch_rebalance, which deals samples by the number of ranks": args.train_sampling_strategy
        == "batch_rebalance",
        "LOMO, which steps within the backward pass": args.optim in (OptimizerNames.LOMO, OptimizerNames.ADALOMO),
    }
    for what, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"the bits cannot be kept with {what}")
