"""Carries out a program of `det-pipeline` on tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.torch import _kernels
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU, SCRATCH, view
from shardwright.torch._program import Request, program

# A CPU is fastest with segments that stay in its cache, and an accelerator with few launches.
CPU_SEGMENT_BYTES = 3 << 20
_DEVICE_SEGMENT_BYTES = 64 << 20


def run(group: Group, job: Request, output: Tensor, inputs: Sequence[Tensor] = (), *, agreed: bool = False) -> None:
    """Runs `job` on contiguous tensors.

    Gloo ends the process when a message has the wrong size, so hosts that carry the data first compare their jobs,
    unless they have `agreed` already.
    """
    if not agreed and group.wire(output.device) == CPU:
        group.agree(job)
    if group.is_ours and job.leaves is None and output.is_cpu:
        group.host_backend.run_job(job, output, inputs[0] if inputs else None)
    else:
        execute(group, job, output, inputs)


def execute(group: Group, job: Request, output: Tensor, inputs: Sequence[Tensor]) -> None:
    """Runs the steps of `job` over the group's sends and receives."""
    device = output.device
    segment_bytes = CPU_SEGMENT_BYTES if group.wire(device) == CPU else _DEVICE_SEGMENT_BYTES
    scratch_bytes, spans, instructions = program(job, group.servers(device), group.rank, segment_bytes)
    scratch = group.scratch(scratch_bytes, device)
    buffers = [output, output, *inputs]  # The second only holds the place of the scratch.
    views = [scratch[span] if span.buffer == SCRATCH else view(buffers[span.buffer], span) for span in spans]
    in_flight: dict[int, list[Any]] = {}
    try:
        for instruction in instructions:
            match instruction:
                case "post", number, batches:
                    in_flight[number] = group.post(
                        [[(is_send, peer, views[at]) for is_send, peer, at in batch] for batch in batches]
                    )
                case "wait", number:
                    # On an accelerator it is the stream that waits, and not the host.
                    for work in in_flight.pop(number):
                        work.wait()
                case "add", target, left, right:
                    torch.add(views[left], views[right], out=views[target])
                case "finish", target, source, divisor:
                    _kernels.finish(views[target], views[source], divisor)
                case "copy", target, source, _:
                    views[target].copy_(views[source])
                case _, target, source, _:
                    _kernels.combine(views[target], views[source], job.op)
    except BaseException:
        group.abandon(device)
        raise
