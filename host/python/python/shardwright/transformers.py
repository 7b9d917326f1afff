"""The Hugging Face `Trainer`, with weights and logged losses that do not depend on the number of ranks.

from shardwright.transformers import Trainer

Trainer(model=model, args=args, train_dataset=dataset, leaves=24).train()
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from transformers.training_args import OptimizerNames

from shardwright._trainer import grpo, overrides, precision, resume
from shardwright._trainer.alone import alone
from shardwright._trainer.passes import Passes
from shardwright._trainer.steps import Step, Steps
from shardwright.torch import Leaves, all_reduce, clip_grad_norm_, load_checkpoint, settle
from shardwright.torch._patching import replacing

__all__ = ["LeavesMixin", "Trainer"]

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


class LeavesMixin(_Base):
    """Makes a subclass of `transformers.Trainer` keep its bits: `class Mine(LeavesMixin, SFTTrainer)`.

    Each step is `leaves` micro-batches of `per_device_train_batch_size`, under DDP or FSDP2 on any number of ranks.
    It trains as the same class does in a single process whose `gradient_accumulation_steps` is `leaves`, with its own
    `training_step`, loss, loader and sampler. The collator's randomness and dropout follow the step and the leaf.
    The fused AdamW, which is `Trainer`'s default, gives way to the ordinary one.

    Args:
        leaves: By default those of the checkpoint that it resumes from, or else `gradient_accumulation_steps` times
            the number of ranks, which is `Trainer`'s own batch.
    """

    args: Any

    def __init__(self, *arguments: Any, leaves: int | None = None, **keywords: Any) -> None:
        if leaves is not None and leaves < 1:
            raise ValueError(f"a step needs at least one leaf, not {leaves}")
        super().__init__(*arguments, **keywords)
        overrides.refuse_unsupported(self)
        self._given_leaves = leaves
        self.leaf_count: int = leaves or self.args.gradient_accumulation_steps * self.args.world_size
        self._is_grpo = grpo.is_grpo(self)
        if self._is_grpo:
            grpo.refuse_unsupported(self)
        self.args = copy.copy(self.args)
        if self.args.optim == OptimizerNames.ADAMW_TORCH_FUSED:
            self.args.optim = OptimizerNames.ADAMW_TORCH
        self._generation_sizes = grpo.sizes(self) if self._is_grpo else {}
        self._leaves: Leaves | None = None
        self._loss_to_log: tuple[float, float] | None = None

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        precision.drop_policy(self)
        # TRL may compute reference values before there are any leaves.
        settle(self.args.device)

    def _precompute_ref_logps(self, *arguments: Any, **keywords: Any) -> Any:
        """TRL would fill the ranks' last batches with other samples, which changes their padding."""
        with alone(as_first=True):
            return super()._precompute_ref_logps(*arguments, **keywords)

    def _inner_training_loop(self, *arguments: Any, resume_from_checkpoint: str | None = None, **keywords: Any) -> Any:
        """Hooks in around the methods that a subclass may have, on whichever side of this class it stands."""
        self._saved = resume.read(self, resume_from_checkpoint)
        self.leaf_count = self._given_leaves or self._saved.get("leaves") or self.leaf_count
        if self._is_grpo:
            self._generation_sizes = grpo.sizes(self)
            if resume_from_checkpoint is not None:
                grpo.load(self, Path(resume_from_checkpoint))
        self._leaves = None
        precision.match_ddp(self)
        # TRL switches a reference model's dropout off only if it shards it.
        if isinstance(getattr(self, "ref_model", None), nn.Module):
            self.ref_model.eval()
        hooks: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": self._steps_of_loader,
            "get_batch_samples": self._next_step,
            "training_step": self._run_step,
        }
        with contextlib.ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(replacing(self, name, partial(hook, getattr(self, name))))
            stack.enter_context(replacing(self.accelerator, "clip_grad_norm_", self._clip))
            return super()._inner_training_loop(*arguments, resume_from_checkpoint=resume_from_checkpoint, **keywords)

    @contextlib.contextmanager
    def _accumulating(self) -> Iterator[None]:
        """The arguments are those of a single process that runs every leaf."""
        with contextlib.ExitStack() as stack:
            for name, value in ({"gradient_accumulation_steps": self.leaf_count} | self._generation_sizes).items():
                stack.enter_context(replacing(self.args, name, value))
            yield

    def _leaves_of(self, count: int, op: str = "mean") -> Leaves:
        """The model is wrapped only after the data loader is made, so this waits until the first batch is asked for."""
        if self._leaves is None:
            self._leaves = Leaves(self.model_wrapped, self.leaf_count)
        return self._leaves._with(count, op)

    # The data

    @property
    def _needs_every_leaf(self) -> bool:
        return self._is_grpo or bool(overrides.own(self, "get_batch_samples", "_get_num_items_in_batch"))

    def _steps_of_loader(self, make: Callable[[], Any]) -> Steps:
        def order(count: int) -> Iterable[int]:
            return range(count) if self._needs_every_leaf else dict.fromkeys(self._leaves_of(count).order)

        self._steps = Steps.of(self, make, order)
        return self._steps

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(self._train_batch_size * self.leaf_count)

    def _step_sizes(self) -> dict[str, Any]:
        """What decides which samples a step has."""
        sizes = {"leaves": self.leaf_count, "per_device_train_batch_size": self._train_batch_size}
        if isinstance(self._steps, Sized):
            sizes["steps_per_epoch"] = len(self._steps) // self.args.gradient_accumulation_steps
        return sizes | {"data_seed": self._steps.seed} | self._generation_sizes

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        resume.require_same(self._saved, self._step_sizes())
        epoch, batches = super()._init_training_state(*arguments, **keywords)
        if self.state.global_step and not isinstance(self._steps, Sized) and not self.args.ignore_data_skip:
            epoch, steps = self._steps.locate(self.state.global_step)
            resume.require_same(self._saved, {"epoch_and_step": [epoch, steps]})
            batches = steps * self.args.gradient_accumulation_steps
        return epoch, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.skipped = num_batches // self.args.gradient_accumulation_steps
        return dataloader

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *arguments: Any, **keywords: Any) -> None:
        if resume.is_of_other_wrapper(self, resume_from_checkpoint):
            load_checkpoint(self.model, resume_from_checkpoint)
            return
        with resume.renaming(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *arguments, **keywords)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and resume.is_of_other_wrapper(self, checkpoint):
            resume.load_optimizer(self, Path(checkpoint))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        with resume.renaming(self, self.state.best_model_checkpoint):
            super()._load_best_model()

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.state.stateful_callbacks[resume.KEY] = self._step_sizes() | {"epoch_and_step": list(self._steps.place)}
        if self._is_grpo and self.args.should_save and not self.args.save_only_model:
            grpo.save(self, Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"))
        super()._save_checkpoint(model, trial)

    def _next_step(self, own: Any, steps: Iterator[Step], _: int, device: Any) -> tuple[list[Any], Any]:
        """`Trainer` counts `gradient_accumulation_steps` batches a step, so empty ones come before the whole step."""
        step = next(steps, None)
        if step is None:
            return [], None
        kept = self._leaves_of(step.count)._kept
        with alone(), self._accumulating():
            if self._needs_every_leaf:
                batches, items = own(iter(step.batches.values()), step.count, device)
                step = Step(len(batches), dict(enumerate(batches)))
                kept = self._leaves_of(step.count)._kept
            else:
                items = self._get_num_items_in_batch(list(step.batches.values())[: max(1, len(kept))], device)
        if items is not None and not self._needs_every_leaf:
            items = torch.as_tensor(items, device=device).round().long() * bool(kept)
            all_reduce(items)
        names = [getattr(self.model, "main_input_name", "input_ids"), "attention_mask"]
        step.count_inputs(names, kept)
        empty = {name: tensor[:0] for name, tensor in step.items()}
        return [*[empty] * (self.args.gradient_accumulation_steps - 1), step], items

    # The step

    def _run_step(self, own: Any, model: nn.Module, step: Any, items: Any = None) -> Tensor:
        if not isinstance(step, Step):
            return torch.zeros((), device=self.args.device)
        if not self._is_grpo:
            return Passes(self, step, items).run(own, model)
        grpo.prepare(self, step)
        with grpo.training(self):
            return Passes(self, step, items).run(own, model)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """`Leaves` broadcasts and reduces the parameters that FSDP2 does not shard, such as adapters."""

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """Our clipping takes shards and whole tensors alike."""
        return False

    def _clip(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(list(parameters), max_norm, norm_type)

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
