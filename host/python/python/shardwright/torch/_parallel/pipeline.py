"""A step's passes as the micro-batches of `torch.distributed.pipelining`.

Its messages have one shape, while leaves may differ. So a leaf's hidden states travel at the start of a buffer that
has room for the largest, and are computed in their own shape. The tallies' bytes travel in the same buffer, since HCCL
may swap two messages to one peer.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.torch._parallel.stage import Carried
from shardwright.torch._parallel.step import Step


def works_on_hosts() -> bool:
    """PyTorch's early schedules wait only for the last message of a batch, which never ends over Gloo."""
    from torch.distributed.pipelining import schedules

    return hasattr(schedules, "_wait_batch_p2p")


class Pipeline:
    """Keeps a schedule for as long as its buffers suit the leaves."""

    def __init__(self) -> None:
        self._schedule: Any = None
        self._stages: list[_Stage] = []
        self._capacity = 0

    def run(self, step: Step) -> None:
        if step.passes == 0:
            return
        network = step.network
        passes = _passes(step)
        needed = max(sum(map(len, _flat(step.blank(index)))) for index in range(passes))
        if self._schedule is None or not needed <= self._capacity < 2 * needed:
            self._build(step, passes, needed)
        indices = torch.arange(passes, device=_wire(step))
        schedule, self._schedule = self._schedule, None
        for stage in self._stages:
            stage.step, stage.passes = step, 0
        try:
            schedule.step(*[indices] * (0 in network.stages), target=indices)
        finally:
            for stage in self._stages:
                del stage.step
        # After a failure it is in mid-step, and is not kept.
        self._schedule = schedule

    def _build(self, step: Step, passes: int, capacity: int) -> None:
        from torch.distributed import pipelining

        network, device = step.network, _wire(step)
        self._capacity = capacity
        self._stages = [_Stage(number, capacity) for number in network.stages]
        message = (_packed(step, step.blank(0), capacity).requires_grad_(),)
        first = (torch.zeros(1, dtype=torch.long, device=device),)
        last = (message[0].new_zeros(1).requires_grad_(),)
        # Given their shapes, stages make no trial pass.
        stages: list[Any] = [
            pipelining.PipelineStage(
                module,
                module.number,
                network.last_stage + 1,
                device,
                first if module.number == 0 else message,
                last if module.number == network.last_stage else message,
                group=network.grid.pp.process_group,
            )
            for module in self._stages
        ]
        if len(stages) > 1:
            self._schedule = pipelining.ScheduleInterleaved1F1B(stages, passes, _loss)
        else:
            self._schedule = pipelining.Schedule1F1B(stages[0], passes, _loss)


def _passes(step: Step) -> int:
    """PyTorch's schedules need a pass for each rank, and the interleaved one equal rounds. The others are spare."""
    ranks = step.network.grid.pp.size
    is_interleaved = len(step.network.stages) > 1
    counts = itertools.count(max(step.passes, ranks))
    return next(count for count in counts if not is_interleaved or count % (count // ranks) == 0)


def _loss(output: Tensor, _: Tensor) -> Tensor:
    """The last stage has formed the real one. This one only starts its backward pass."""
    return output.sum()


def _wire(step: Step) -> torch.device:
    return step.network.grid.pp.wire(step.setting.device)


def _flat(carried: Sequence[Carried]) -> list[Tensor]:
    """All in the type of the hidden states."""
    return [tensor.flatten().view(one.hidden.dtype) for one in carried for tensor in one]


def _packed(step: Step, carried: Sequence[Carried], capacity: int) -> Tensor:
    flat = _flat(carried)
    return torch.cat([*flat, flat[0].new_zeros(capacity - sum(map(len, flat)))]).to(_wire(step))


def _unpacked(step: Step, index: int, message: Tensor) -> list[Carried]:
    carried = [Carried(*map(torch.empty_like, one)) for one in step.blank(index)]
    start = 0
    for flat in _flat(carried):
        flat.copy_(message[start : start + len(flat)])
        start += len(flat)
    return carried


class _Stage(nn.Module):
    """It has no parameters, so the schedule neither scales nor reduces any gradient."""

    step: Step
    passes: int

    def __init__(self, number: int, capacity: int) -> None:
        super().__init__()
        self.number = number
        self.capacity = capacity

    def forward(self, message: Tensor) -> Any:
        if self.number == 0:
            message = message.new_zeros((), dtype=torch.float32).requires_grad_()
        self.passes += 1
        return _Through.apply(self, self.passes - 1, message)


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, stage: _Stage, index: int, message: Tensor) -> Tensor:
        context.place = (stage, index)
        step = stage.step
        given = step.blank(index) if stage.number == 0 else _unpacked(step, index, message)
        carried = step.forward(stage.number, index, given)
        if stage.number == step.network.last_stage:
            return message.new_zeros(1)
        return _packed(step, carried, stage.capacity)

    @staticmethod
    def backward(context: Any, message: Tensor) -> tuple[None, None, Tensor | None]:
        stage, index = context.place
        step = stage.step
        is_last = stage.number == step.network.last_stage
        given = step.backward(stage.number, index, [] if is_last else _unpacked(step, index, message))
        return None, None, None if stage.number == 0 else _packed(step, given, stage.capacity)
