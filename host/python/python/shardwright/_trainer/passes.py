"""Runs a trainer's own `training_step` for each of a rank's leaves."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright._trainer import overrides
from shardwright._trainer.alone import Collectives, FromOtherRanks, alone, from_all_ranks
from shardwright._trainer.records import Records
from shardwright._trainer.steps import Step
from shardwright.torch import seed_leaf
from shardwright.torch._patching import replacing

_AMBIGUOUS = (
    "this trainer's loss ignores num_items_in_batch, so the stock Trainer would average it over the ranks but add it "
    "up over gradient_accumulation_steps, and a step would follow their number. For the mean, set "
    "loss_is_scaled_for_ga = False on the class, and have an own training_step divide by "
    "self.current_gradient_accumulation_steps. For the sum, set loss_is_scaled_for_ga = True"
)


class Passes:
    """One step. Within a pass, the trainer sees a single process that accumulates all the step's leaves."""

    def __init__(self, trainer: Any, step: Step, items: Any) -> None:
        self._trainer = trainer
        self._step = step
        self._items = items
        is_scaled = trainer.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = trainer.model_accepts_loss_kwargs and items is not None
            is_scaled = is_scaled or trainer.compute_loss_func is not None
        self._is_plain = overrides.gives_plain_mean(trainer, is_scaled)
        if self._is_plain and trainer.args.gradient_accumulation_steps > 1:
            raise ValueError(_AMBIGUOUS)
        # Dividing once, after the sum, rounds less than dividing each leaf.
        self._is_divided = not is_scaled and not self._is_plain
        self._leaves = trainer._leaves_of(step.count, "sum" if is_scaled and not self._is_plain else "mean")
        self._computed: Tensor | None = None
        self._given: Tensor | None = None

    def run(self, training_step: Callable[..., Tensor], model: nn.Module) -> Tensor:
        """Leaves the step's gradients on the model, and returns its loss."""
        trainer = self._trainer
        has_peers = dist.is_initialized() and dist.get_world_size() > 1
        records = Records(trainer) if has_peers else None
        reports = []
        for index, leaf in enumerate(self._leaves):
            is_spare = index >= len(self._leaves._kept)
            collectives = Collectives()
            if records:
                records.begin_pass()
            with seed_leaf(trainer.state.global_step, leaf, trainer.args.seed), collectives.watched():
                returned = self._pass(training_step, model, leaf)
            changes = records.end_pass(is_local=not collectives.were_called) if records else ({}, {})
            if not is_spare:
                reports.append((leaf, returned, changes))
        reports = sorted((report for own in from_all_ranks(reports) for report in own), key=lambda one: one[0])
        if records:
            records.apply([changes for *_, changes in reports])
        return self._loss([returned for _, returned, _ in reports])

    def _pass(self, training_step: Callable[..., Tensor], model: nn.Module, leaf: int) -> tuple[float, bool]:
        """Returns what `training_step` does, and whether that is the loss that it differentiated."""
        trainer, batch = self._trainer, self._step.batches[leaf]
        compute_loss = trainer.compute_loss

        def noting_loss(*arguments: Any, **keywords: Any) -> Any:
            self._computed = compute_loss(*arguments, **keywords)
            return self._computed

        self._given = None
        with (
            alone(),
            trainer._accumulating(),
            replacing(trainer, "current_gradient_accumulation_steps", self._step.count),
            replacing(trainer, "compute_loss", noting_loss),
            replacing(trainer.accelerator, "backward", self._backward),
        ):
            # A spare pass repeats a batch, which the trainer may have taken apart.
            returned = training_step(model, copy.copy(batch), self._items)
        self._computed = None
        if self._given is None:
            raise ValueError("the bits cannot be kept with a training_step that never calls accelerator.backward")
        return float(returned.detach()), torch.equal(returned.detach().reshape(()), self._given.reshape(()))

    def _backward(self, loss: Tensor) -> None:
        if self._given is not None:
            raise ValueError("the bits cannot be kept with a training_step that calls accelerator.backward twice")
        if isinstance(loss, FromOtherRanks) and dist.get_world_size() > 1:
            raise ValueError(
                "the bits cannot be kept with a loss that uses a collective of torch.distributed, which mixes the "
                "leaves that happen to run at the same time; a count over the step is in num_items_in_batch"
            )
        self._given = loss.detach()
        if self._is_divided:
            loss = self._undivided(loss)
        scaler = self._trainer.accelerator.scaler
        self._leaves.backward(loss if scaler is None else scaler.scale(loss))

    def _undivided(self, loss: Tensor) -> Tensor:
        computed, count = self._computed, self._step.count
        node: Any = loss.grad_fn
        if isinstance(computed, Tensor) and node is not None and node.name() == "DivBackward0":
            if node.next_functions[0][0] is computed.grad_fn and node._saved_other == count:
                return computed
        return loss * count

    def _loss(self, returned: list[tuple[float, bool]]) -> Tensor:
        device, scaler = self._trainer.args.device, self._trainer.accelerator.scaler
        if all(is_differentiated for _, is_differentiated in returned):
            loss: Tensor = self._leaves.loss
            return (loss if scaler is None else loss / scaler.get_scale()).to(device)
        total = sum(value for value, _ in returned)
        return torch.tensor(total / self._step.count if self._is_plain else total, device=device)
