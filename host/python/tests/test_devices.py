"""Every path that moves a device's tensors, over Gloo and over a back end as harsh as NCCL and HCCL."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import devices
import layouts
import shardwright.torch as sw
from harness import GONE, assert_same_bits, mean, on_machines, on_ranks, spread, tree
from shardwright._check.findings import Findings
from shardwright._check.job import Job
from shardwright._check.rows import ROWS
from shardwright.torch import _collectives, _group, _schedule

pytestmark = pytest.mark.skipif(not devices.HAS_STAND_IN, reason="this PyTorch has no devices in Python")
on_both = pytest.mark.parametrize("backend", ["gloo", "hccl"])


def on_npus(machines, work, backend):
    def play(rank):
        on_machines(machines)(rank)
        _schedule.CPU_SEGMENT_BYTES = _schedule._DEVICE_SEGMENT_BYTES = 1 << 16
        devices.attach_npu()
        devices.serve_npu(backend)
        return work(rank)

    return on_ranks(sum(machines), play)


def test_the_stand_in_shuffles_one_peers_messages_and_needs_every_rank_at_first():
    def work(rank):
        pair = [torch.full((1,), float(value * (rank == 0)), device="npu") for value in (1, 2)]
        unused = dist.new_group([0, 1, 2])
        dist.all_gather([pair[0].clone() for _ in range(3)], pair[0], group=dist.group.WORLD)
        if rank < 2:
            start = [dist.isend, dist.irecv][rank]
            dist.batch_isend_irecv([dist.P2POp(start, one, 1 - rank) for one in pair])
            assert [one.item() for one in pair] == [[1, 2], [2, 1]][rank]
            devices.PATIENCE = timedelta(seconds=0.5)
            with pytest.raises(TimeoutError, match="first batch"):
                dist.batch_isend_irecv([dist.P2POp(start, pair[0], 1 - rank, unused)])

    on_npus([3], work, "hccl")


def test_one_batch_for_each_exchange_sticks_in_the_stand_in():
    def work(_):
        post = _group.Group.post
        _group.Group.post = lambda group, batches: post(group, [sum(batches, [])])
        devices.PATIENCE = timedelta(seconds=1)
        # The first rank to give up breaks its connections.
        with pytest.raises((TimeoutError, RuntimeError), match=f"{GONE}|lockstep"):
            sw.all_reduce(torch.ones(70001, device="npu"))

    on_npus([2, 2], work, "hccl")


@on_both
def test_collectives_end_with_the_canonical_bits(backend):
    ranks = 4

    def work(rank):
        for dtype, length in [(torch.float32, 70001), (torch.bfloat16, 37)]:
            leaves = [spread(leaf, (length,), dtype) for leaf in range(ranks)]
            tensor = leaves[rank].to("npu")
            sw.all_reduce(tensor, "mean", accumulate=torch.float32)
            assert_same_bits(tensor.cpu(), mean([one.float() for one in leaves], dtype))
            part = torch.empty_like(tensor.tensor_split(ranks)[rank])
            sw.reduce_scatter(part, leaves[rank].to("npu"))
            sw.all_gather(tensor, part)
            assert_same_bits(tensor.cpu(), tree(leaves))
            tensor = leaves[rank].to("npu")
            sw.reduce(tensor, 1, "max")
            sw.broadcast(tensor, 1)
            assert_same_bits(tensor.cpu(), tree(leaves, torch.maximum))

    on_npus([2, 2], work, backend)


def test_hosts_that_carry_the_data_compare_their_calls():
    def work(rank):
        with pytest.raises(RuntimeError, match="ranks disagree"):
            _collectives.reduce_in_place(_group.Group.of(None), torch.ones(2 + rank, device="npu"), "sum")

    on_npus([2], work, "gloo")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 2001), nn.Tanh(), nn.Linear(2001, 3))


@on_both
def test_leaves_add_along_the_tree(backend):
    inputs = [spread(leaf, (2, 5)) for leaf in range(7)]
    alone = network()
    gradients = [torch.autograd.grad(alone(one).sum(), list(alone.parameters())) for one in inputs]

    def work(_):
        model = network().to("npu")
        leaves = sw.Leaves(model, 7)
        for leaf in leaves:
            leaves.backward(model(inputs[leaf].to("npu")).sum())
        return [one.grad.cpu() for one in model.parameters()]

    assert_same_bits(on_npus([2, 2], work, backend), [[mean(one) for one in zip(*gradients, strict=True)]] * 4)


@pytest.mark.parametrize(
    ("backend", "machines", "names"),
    [("gloo", [2], ["leaves-fsdp2-f32", "tensor-parallel"]), ("hccl", [2, 2], ["leaves-hsdp-bf16"])],
)
def test_fsdp2_and_tensor_parallelism_pass_the_check(backend, machines, names):
    def work(rank):
        # The stand-in is slow.
        Job.leaves = 3
        job = Job(torch.device("npu:0"), backend, rank, sum(machines), None)
        findings = Findings()
        for row in ROWS:
            if row.name in names:
                row.run(job, findings)
        assert findings.compared > 0 and findings.faults == []

    on_npus(machines, work, backend)


def sharded(whole, group=None):
    mesh = DeviceMesh.from_group(group or dist.group.WORLD, "npu")
    own = whole.chunk(mesh.size())[mesh.get_local_rank()].to("npu")
    return DTensor.from_local(own, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


@on_both
def test_norms_and_fingerprints_of_shards_are_those_of_the_whole(backend):
    def measured(cut):
        weight = cut(spread(0, (8, 5)))
        weight.grad = cut(spread(1, (8, 5)))
        return sw.fingerprint({"weight": weight}), sw.clip_grad_norm_(weight, 1.0).cpu()

    found = on_npus([2, 1], lambda _: measured(sharded), backend)
    assert_same_bits(found, [measured(torch.clone)] * 3)


# Equal sizes could land in each other's place unnoticed. The last two are too large to be packed with others.
SHAPES = [(4, 6), (4, 6), (4, 6), (6, 1), (600, 500), (600, 500)]
WEIGHTS = {f"weight {index}": spread(index, shape) for index, shape in enumerate(SHAPES)}


def engine_types():
    return {
        name: one.to(torch.bfloat16 if name in ("weight 2", "weight 3") else one.dtype) for name, one in WEIGHTS.items()
    }


@on_both
@pytest.mark.parametrize("place", [lambda one: one.to("npu"), devices.tiled], ids=["plain", "tiled"])
def test_a_sync_puts_each_box_in_its_place(place, backend):
    def work(rank):
        trainers = dist.new_group([0, 1])
        source = {name: sharded(one, trainers) for name, one in WEIGHTS.items()} if rank < 2 else None
        target = {name: place(torch.zeros_like(one)) for name, one in engine_types().items()}
        sw.WeightSync(source, target).run()
        assert_same_bits({name: one.cpu() for name, one in target.items()}, engine_types())

    on_npus([2, 2], work, backend)


def test_a_sync_ends_although_a_rank_has_nothing_to_move():
    def work(rank):
        # This is the group's first call on the host, and the device's is still to come.
        sw.all_reduce(torch.ones(1))
        weight = torch.full((3,), float(rank < 2), device="npu")
        sw.WeightSync(*[{"weight": weight} if is_held else None for is_held in (rank < 2, rank == 2)]).run()
        return weight.tolist()

    assert on_npus([3], work, "hccl") == [[1, 1, 1]] * 3


def test_tensors_in_a_private_format_are_staged():
    leaves = [spread(rank, (6, 4)) for rank in range(2)]

    def work(rank):
        tensor = devices.tiled(leaves[rank])
        sw.all_reduce(tensor)
        copy = devices.tiled(torch.zeros(6, 4))
        sw.WeightSync({"weight": tensor} if rank == 0 else None, {"weight": copy}).run()
        return copy.cpu(), sw.fingerprint({"weight": tensor})

    assert_same_bits(on_npus([2], work, "hccl"), [(tree(leaves), sw.fingerprint({"weight": tree(leaves)}))] * 2)


@pytest.mark.parametrize(("backend", "axis"), [("gloo", "pp"), ("hccl", "tp"), ("hccl", "ep"), ("hccl", "cp")])
def test_parallelize_trains_and_samples_as_on_one_device(backend, axis):
    cuts = sw.Cuts(leaves=2, chunks=2, mlp=2, vocabulary=2)
    # Imports transformers before the ranks have a device, and tries the miniature once.
    sw.parallelize(layouts.everything(num_hidden_layers=2), cuts)

    def work(rank):
        layouts.without_miniatures(rank)
        results = []
        for layout, group in [({axis: 2}, None), (None, dist.new_subgroups(1)[0])]:
            model = sw.parallelize(layouts.everything(num_hidden_layers=2), cuts, layout, group, device="npu:0")
            results.append([model.step(0, layouts.batch), *sw.full_tensors(model, gradients=True).values()])
            results[-1] += model.sample([[1, 2]], 2)[1] if axis == "tp" else []
        assert_same_bits(*([one.cpu() for one in some] for some in results))

    on_npus([2], work, backend)
