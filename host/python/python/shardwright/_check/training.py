"""The rows on training. Each runs our code before its reference, which so has the settings that `Leaves` makes."""

import io
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import shardwright.torch as sw
from shardwright._check import reference
from shardwright._check.findings import Findings, differing
from shardwright._check.job import Job
from shardwright._check.model import build
from shardwright._check.reference import Named, leaf_loss, spread
from shardwright.torch._shards import adds_by_place

# Accelerators may multiply f32 with ten bits of mantissa, and a bf16 sum rounds at each leaf.
ROUNDING = {torch.float32: 2e-3, torch.bfloat16: 5e-2}


class _Run:
    """The loop of the manual, under one wrapper."""

    def __init__(self, job: Job, how: str, group: Any = None, dtype: torch.dtype = torch.float32) -> None:
        self.device = job.device
        self.model = job.wrap(build(job.device, dtype), how, group)
        self.leaves = sw.Leaves(self.model, job.leaves, group if how == "plain" else None)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, fused=False)

    def backward(self, step: int, autocast: bool = False) -> None:
        for leaf in self.leaves:
            self.leaves.backward(leaf_loss(self.model, self.device, step, leaf, autocast))

    def gradients(self) -> Named:
        return {"loss": self.leaves.loss} | sw.full_tensors(self.model, gradients=True)

    def train(self, *steps: int) -> Named:
        """The last loss and the weights."""
        for step in steps:
            self.backward(step)
            sw.clip_grad_norm_(self.model, 0.1)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"loss": self.leaves.loss} | sw.full_tensors(self.model)


def leaves(job: Job, findings: Findings, how: str, precision: str) -> None:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    autocast = precision == "autocast"
    run = _Run(job, how, dtype=dtype)
    run.backward(0, autocast)
    found = run.gradients()
    wanted = reference.canonical_step(build(job.device, dtype), job.device, job.leaves, autocast)
    findings.same("against one process", found, wanted)
    stock = reference.stock_step(build(job.device, dtype), job.device, job.leaves, autocast)
    tolerance = ROUNDING[torch.bfloat16 if autocast else dtype]
    # The stock sum's own error grows with its length.
    findings.close("against stock PyTorch", found, stock, tolerance * math.sqrt(job.leaves / 7))


def clipping(job: Job, findings: Findings) -> None:
    for dtype, norm_type in itertools.product(ROUNDING, (2.0, math.inf)):
        run = _Run(job, "fsdp2", dtype=dtype)
        run.backward(0)
        gradients = sw.full_tensors(run.model, gradients=True)
        norm = sw.clip_grad_norm_(run.model, 0.01, norm_type)
        found = {"norm": norm.float()} | sw.full_tensors(run.model, gradients=True)
        results = []
        for clip in (sw.clip_grad_norm_, torch.nn.utils.clip_grad_norm_):
            whole = build(job.device, dtype)
            for name, parameter in whole.named_parameters():
                parameter.grad = gradients[name].clone()
            norm = clip(list(whole.parameters()), 0.01, norm_type)
            results.append({"norm": norm.float()} | reference.gradients(whole))
        findings.same(f"{dtype}, {norm_type:g}-norm, against one process", found, results[0])
        findings.close(f"{dtype}, {norm_type:g}-norm, against stock PyTorch", found, results[1], ROUNDING[dtype])


def optimizers(job: Job, findings: Findings) -> None:
    length = 1 << 14

    def stepped(kind: Any, dtype: torch.dtype, cuts: list[int], **options: Any) -> Tensor:
        """Each shard is a view, so it starts wherever its cut falls."""
        weights = spread(0, length, dtype).to(job.device)
        shards = [nn.Parameter(shard) for shard in weights.tensor_split(cuts)]
        optimizer = kind(shards, lr=0.01, weight_decay=0.1, **options)
        for step in range(1, 4):
            gradients = spread(step, length, dtype).to(job.device).tensor_split(cuts)
            for shard, gradient in zip(shards, gradients, strict=True):
                shard.grad = gradient
            optimizer.step()
        return weights

    cuttings = {"aligned": list(range(1024, length, 1024)), "unaligned": list(range(3, length, 251))}
    kinds = [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})]
    for (kind, own), dtype, foreach in itertools.product(kinds, ROUNDING, (False, True)):
        # `Leaves` refuses this on shards, so it is not promised.
        if kind is torch.optim.SGD and adds_by_place(job.device.type, dtype):
            continue
        options = own | {"foreach": foreach, "fused": False}
        whole = stepped(kind, dtype, [], **options)
        for name, cuts in cuttings.items():
            what = f"{kind.__name__} with foreach={foreach} on {name} shards of {dtype}"
            findings.same(what, stepped(kind, dtype, cuts, **options), whole)
    try:
        whole = stepped(torch.optim.AdamW, torch.float32, [], fused=True)
        counts = [
            f"{differing(stepped(torch.optim.AdamW, torch.float32, cuts, fused=True), whole)} on {name} shards"
            for name, cuts in cuttings.items()
        ]
        findings.note = f"fused AdamW is not promised; of {length} elements it changes {' and '.join(counts)}"
    except RuntimeError:
        findings.note = "fused AdamW is not promised, and does not run here"


def resume(job: Job, findings: Findings) -> None:
    """The state travels in memory, as the ranks may share no folder."""
    first = _Run(job, "fsdp2")
    first.train(0)
    state = {"weight": sw.full_tensors(first.model)}
    for moment in ("exp_avg", "exp_avg_sq"):
        for parameter in first.model.parameters():
            parameter.grad = first.optimizer.state[parameter][moment]
        state[moment] = sw.full_tensors(first.model, gradients=True)
    saved = io.BytesIO()
    torch.save({key: {name: one.cpu() for name, one in named.items()} for key, named in state.items()}, saved)
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)

    # All ranks but the last go on as one job, and the last as another.
    group = job.split([list(range(job.ranks - 1)), [job.ranks - 1]])
    second = _Run(job, "fsdp2", group)

    def fill(sharded: Any, whole: Tensor) -> Any:
        assert isinstance(sharded, DTensor)
        rows = -(-len(whole) // group.size())
        sharded.to_local().copy_(whole[group.rank() * rows :][:rows])
        return sharded

    with torch.no_grad():
        for name, parameter in second.model.named_parameters():
            fill(parameter, state["weight"][name])
            moments = {key: fill(torch.zeros_like(parameter), state[key][name]) for key in ("exp_avg", "exp_avg_sq")}
            second.optimizer.state[parameter] = {"step": torch.tensor(1.0)} | moments
    findings.same("against one process", second.train(1, 2), _Run(job, "plain", job.alone).train(0, 1, 2))


def repeatability(job: Job, findings: Findings) -> None:
    for dtype in ROUNDING:
        first, second = (_Run(job, "ddp", dtype=dtype).train(0, 1) for _ in range(2))
        findings.same(f"{dtype}, against the first run", second, first)
        findings.same(f"{dtype}, against one process", first, _Run(job, "plain", job.alone, dtype).train(0, 1))


def tensor_parallel(job: Job, findings: Findings) -> None:
    def result(model: nn.Module) -> Named:
        loss = leaf_loss(model, job.device, 0, 0)
        loss.backward()
        return {"loss": loss} | sw.full_tensors(model, gradients=True)

    for dtype, tolerance in ROUNDING.items():
        found = result(sw.tensor_parallel(build(job.device, dtype)))
        wanted = result(sw.tensor_parallel(build(job.device, dtype), job.alone))
        findings.same(f"{dtype}, against degree 1", found, wanted)
        findings.close(f"{dtype}, against the unsplit model", found, result(build(job.device, dtype)), tolerance)
