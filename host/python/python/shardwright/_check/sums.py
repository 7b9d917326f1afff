"""The rows on arithmetic and on moving tensors."""

import math

import torch

import shardwright.torch as sw
from shardwright._check.findings import Findings
from shardwright._check.job import Job
from shardwright._check.model import build
from shardwright._check.reference import mean, spread, tree
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU, Pool
from shardwright.torch._partials import Deal
from shardwright.torch._sums import Sums

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# It has two segments on any device.
_LONG = 17 << 20
_PERIOD = 4099


def arithmetic(job: Job, findings: Findings) -> None:
    for dtype in _FLOATS:
        limits = torch.finfo(dtype)
        # These sums are subnormal, overflow, stay infinite, or keep the sign of zero.
        edges = torch.tensor([limits.smallest_normal / 16, limits.max, -math.inf, -0.0], dtype=dtype)
        leaves = [torch.cat([spread(leaf, _PERIOD, dtype), edges]) for leaf in range(7)]
        for op, accumulate, wanted in [
            ("sum", None, tree(leaves)),
            ("mean", None, mean(leaves)),
            ("sum", torch.float32, tree([leaf.float() for leaf in leaves]).to(dtype)),
        ]:
            sums = Sums(Deal(len(leaves), Group(None)), Pool())
            one = sums.new(len(wanted), dtype, job.device, accumulate)
            for leaf in leaves:
                one.push(leaf.to(job.device))
            findings.same(f"{op} of {dtype}{' in f32' if accumulate else ''}", sums.totals(op)[one], wanted)


def collectives(job: Job, findings: Findings) -> None:
    root = job.ranks - 1
    # The length chooses the form of a schedule.
    for dtype, length in [*((dtype, 37) for dtype in _FLOATS), (torch.float32, 70001), (torch.bfloat16, 70001)]:
        leaves = [spread(rank, length, dtype) for rank in range(job.ranks)]
        own = leaves[job.rank].to(job.device)
        total = tree(leaves)
        what = f"of {length} {dtype}"
        for op, accumulate, wanted in [
            ("sum", None, total),
            ("mean", None, mean(leaves)),
            ("max", None, tree(leaves, torch.maximum)),
            ("sum", torch.float32, tree([leaf.float() for leaf in leaves]).to(dtype)),
        ]:
            tensor = own.clone()
            sw.all_reduce(tensor, op, accumulate=accumulate)
            findings.same(f"all_reduce {op} {what}{' in f32' if accumulate else ''}", tensor, wanted)

        share = total.tensor_split(job.ranks)[job.rank]
        part = own.new_zeros(share.shape)
        sw.reduce_scatter(part, own)
        findings.same(f"reduce_scatter {what}", part, share)
        tensor = torch.zeros_like(own)
        sw.all_gather(tensor, share.to(job.device))
        findings.same(f"all_gather {what}", tensor, total)
        tensor = own.clone()
        sw.reduce(tensor, root)
        findings.same(f"reduce {what}", tensor, total if job.rank == root else own)
        tensor = own.clone()
        sw.broadcast(tensor, root)
        findings.same(f"broadcast {what}", tensor, leaves[root])

    # A long tensor repeats a short one, so that no rank has to hold all ranks' tensors.
    leaves = [spread(rank, _PERIOD) for rank in range(job.ranks)]
    tensor = leaves[job.rank].to(job.device).repeat(_LONG // _PERIOD, 1)
    sw.all_reduce(tensor)
    findings.same("a long all_reduce", tensor[0], tree(leaves))
    findings.require(bool((tensor == tensor[0]).all()), "a long all_reduce: its segments have other bits")


def fingerprints(job: Job, findings: Findings) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        wanted = sw.fingerprint(build(CPU, dtype))
        whole = build(job.device, dtype)
        findings.require(sw.fingerprint(whole) == wanted, f"{dtype}: the device's fingerprints are not the host's")
        shards = sw.fingerprint(job.wrap(whole, "fsdp2"))
        findings.require(shards == wanted, f"{dtype}: the shards' fingerprints are not those of the whole")
        changed = build(CPU, dtype)
        changed.head.weight.detach().view(torch.int8)[-1, 0] ^= 1
        found = sw.fingerprint(job.wrap(changed.to(job.device), "fsdp2"))
        differing = [name for name in wanted if found[name] != wanted[name]]
        findings.require(differing == ["head.weight"], f"{dtype}: one changed bit of head.weight shows in {differing}")


def weight_sync(job: Job, findings: Findings) -> None:
    def engine(dtype: torch.dtype) -> torch.nn.Module:
        return build(job.device, dtype, seed=1)

    trainer = job.wrap(build(job.device), "fsdp2")
    split = sw.tensor_parallel(engine(torch.bfloat16))
    sw.WeightSync(trainer, split, bucket_bytes=1 << 15).run()
    findings.same("from FSDP2 to tensor parallelism", sw.full_tensors(split), build(CPU, torch.bfloat16).state_dict())

    # Here the ranks between the first and the last have nothing to move, in a group that is new.
    def weights(seed: int) -> dict[str, torch.Tensor]:
        lengths = [64, 64, 3, 1 << 17, 1 << 17]
        return {f"tensor {index}": spread(seed + index, length).to(job.device) for index, length in enumerate(lengths)}

    target = weights(100) if job.rank == job.ranks - 1 else None
    sw.WeightSync(weights(0) if job.rank == 0 else None, target, job.split([list(range(job.ranks))])).run()
    if target is not None:
        findings.same("from the first rank to the last", target, weights(0))
