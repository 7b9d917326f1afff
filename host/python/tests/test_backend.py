"""`torch.distributed` on the shardwright back end: the calls, and what is built on them."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness import assert_same_bits, mean, needs_back_end, on_machines, on_ranks, spread, tree
from models import whole, wrap

pytestmark = [needs_back_end, pytest.mark.parametrize("machines", [[4], [3, 1]], ids=["one machine", "two machines"])]
RANKS = 4


def run(work, machines):
    return on_ranks(RANKS, work, "shardwright", before=on_machines(machines))


def test_reductions_have_the_canonical_bits(machines):
    def work(rank):
        for dtype, is_async in [(torch.float32, False), (torch.bfloat16, True), (torch.float64, True)]:
            leaves = [spread(leaf, (RANKS, 1501), dtype) for leaf in range(RANKS)]
            for op, wanted in [
                (ReduceOp.SUM, tree(leaves)),
                (ReduceOp.AVG, mean(leaves)),
                (ReduceOp.MIN, tree(leaves, torch.minimum)),
                (ReduceOp.PRODUCT, tree(leaves, torch.mul)),
                (ReduceOp.PREMUL_SUM(0.3), tree([leaf * 0.3 for leaf in leaves])),
            ]:
                everywhere, at_root = leaves[rank].clone(), leaves[rank].t().contiguous().t()
                part, from_list = torch.empty(2, 1501, dtype=dtype)
                works = [
                    dist.all_reduce(everywhere, op, async_op=is_async),
                    dist.reduce(at_root, 2, op, async_op=is_async),
                    dist.reduce_scatter_single(part, leaves[rank].flatten(), op, async_op=is_async),
                    dist.reduce_scatter(from_list, list(leaves[rank]), op, async_op=is_async),
                ]
                assert all(work.wait() for work in reversed(works) if is_async)
                kept = wanted if rank == 2 else leaves[rank]
                assert_same_bits([everywhere, at_root, part, from_list], [wanted, kept, wanted[rank], wanted[rank]], op)

    run(work, machines)


def test_other_types_and_operations(machines):
    def reduced(tensor, op):
        dist.all_reduce(tensor, op)
        return tensor.to_dense().tolist()

    def work(rank):
        bit = torch.tensor([1 << rank | 16, 1])
        assert [reduced(bit.clone(), op) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)] == [
            [16, 1],
            [31, 1],
            [15, 0],
        ]
        assert reduced(torch.tensor([rank == 1, False, True]), ReduceOp.SUM) == [True, False, True]
        assert reduced(torch.tensor([rank + 1j]), ReduceOp.SUM) == [6 + 4j]
        assert reduced(torch.eye(5)[rank % 3].to_sparse(), ReduceOp.SUM) == [2, 1, 1, 0, 0]
        assert reduced(torch.empty(0, 2), ReduceOp.SUM) == []
        assert reduced(torch.ones((), requires_grad=True), ReduceOp.SUM) == 4

    run(work, machines)


def test_data_moves_unchanged(machines):
    def work(rank):
        own = torch.tensor([[rank, 10 + rank], [20 + rank, 30 + rank]], dtype=torch.int16).t()
        everyones = [own - rank + peer for peer in range(RANKS)]

        def room():
            return [torch.empty(2, 4, dtype=torch.int16)[:, ::2] for _ in range(RANKS)]

        dist.all_gather(found := room(), own)
        assert_same_bits(found, everyones)
        dist.all_gather_single(joined := torch.empty(2, 2 * RANKS, dtype=torch.int16).t(), own)
        assert_same_bits(joined, torch.cat(everyones))
        dist.gather(own, (found := room()) if rank == 3 else None, dst=3)
        assert rank != 3 or torch.equal(torch.stack(found), torch.stack(everyones))
        dist.scatter(part := room()[0], everyones if rank == 1 else None, src=1)
        assert_same_bits(part, own)
        dist.broadcast(part, 3)
        assert_same_bits(part, everyones[3])
        dist.all_to_all(found := room(), [own + 100 * peer for peer in range(RANKS)])
        assert_same_bits(found, [one + 100 * rank for one in everyones])

        dist.all_gather(uneven := [torch.empty(peer) for peer in range(RANKS)], torch.full((rank,), float(rank)))
        assert torch.cat(uneven).tolist() == [1, 2, 2, 3, 3, 3]
        sent = [[2, 0, 1, 0], [0, 0, 3, 0], [1, 0, 0, 0], [0, 0, 0, 0]]
        received = [row[rank] for row in sent]
        tokens = torch.empty(sum(received), dtype=torch.int64)
        dist.all_to_all_single(tokens, 10 * (rank + 1) + torch.arange(sum(sent[rank])), received, sent[rank])
        assert tokens.tolist() == [[10, 11, 30], [], [12, 20, 21, 22], []][rank]

    run(work, machines)


def test_objects(machines):
    def work(rank):
        dist.all_gather_object(found := [None] * RANKS, {"rank": "x" * rank})
        assert found == [{"rank": "x" * peer} for peer in range(RANKS)]
        dist.broadcast_object_list(found := [rank, (rank,)], src=2)
        assert found == [2, (2,)]
        dist.scatter_object_list(own := [None], list("abcd"), src=3)
        dist.gather_object(own[0], found := [None] * RANKS if rank == 0 else None)
        assert rank != 0 or found == list("abcd")

    run(work, machines)


def test_sends_and_receives_do_not_block(machines):
    def work(rank):
        right, left = (rank + 1) % RANKS, (rank - 1) % RANKS
        large, strided, nothing = torch.empty(1 << 19), torch.empty(3, 2).t(), torch.empty(0)
        works = [
            dist.isend(torch.full((1 << 19,), float(rank)), right, tag=1),
            dist.isend(torch.arange(6.0).view(2, 3), right, tag=2),
            dist.isend(nothing, right, tag=3),
        ]
        dist.barrier()
        works += [dist.irecv(nothing, left, tag=3), dist.irecv(strided, left, tag=2), dist.irecv(large, left, tag=1)]
        assert works[-1].get_future().wait()[0] is large
        assert all(work.wait() and work.is_completed() for work in works)
        assert (large == left).all() and strided.tolist() == [[0, 1, 2], [3, 4, 5]]
        if rank == 0:
            value = torch.empty(1)
            assert sorted((dist.recv(value), value.item()) for _ in range(3)) == [(1, 1), (2, 2), (3, 3)]
        else:
            dist.send(torch.tensor([float(rank)]), 0)

    run(work, machines)


def test_asynchronous_work_returns_before_the_other_ranks_arrive(machines, tmp_path):
    def work(rank):
        tensor = torch.ones(3)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            assert not work.is_completed()
            doubled = work.get_future().then(lambda future: future.value()[0] * 2)
            for peer in range(1, RANKS):
                dist.send(torch.ones(1), peer)
            dist.all_reduce(later := torch.ones(1))
            assert work.is_completed() and doubled.wait().tolist() == [8] * 3 and later == 4
        else:
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(tensor)
            dist.all_reduce(torch.ones(1))

    run(work, machines)


def test_subgroups(machines):
    def work(rank):
        made, split = dist.new_group([1, 3]), dist.split_group(split_ranks=[[0, 1], [3, 2]])
        dist.all_reduce(tensor := torch.tensor([rank]), group=split)
        if rank % 2:
            dist.all_reduce(tensor, group=made)
            dist.destroy_process_group(made)
        dist.monitored_barrier()
        return tensor.item()

    assert run(work, machines) == [1, 6, 5, 6]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 4))


def gradients(model, seed):
    model(spread(seed, (4, 6)).tanh()).square().sum().backward()
    return [whole(one.grad) for one in model.parameters()]


@pytest.mark.parametrize("how", ["ddp", "fsdp", "hsdp"])
def test_stock_wrappers_average_gradients(how, machines):
    wanted = [sum(one) / RANKS for one in zip(*(gradients(network(), rank) for rank in range(RANKS)), strict=True)]
    torch.testing.assert_close(run(lambda rank: gradients(wrap(network(), how), rank), machines), [wanted] * RANKS)


def test_dtensor_and_checkpoints(machines, tmp_path):
    def work(rank):
        mesh, full = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).view(5, 7)
        tensor = distribute_tensor(full, mesh, [Shard(0), Shard(1)])
        assert torch.equal(tensor.redistribute(placements=[Shard(1), Replicate()]).full_tensor(), full)
        partial = DTensor.from_local(full, mesh, [Partial(), Partial()])
        assert torch.equal(partial.redistribute(placements=[Shard(0), Replicate()]).full_tensor(), 4 * full)

        line = init_device_mesh("cpu", (RANKS,))
        dcp.save({"tensor": tensor}, checkpoint_id=tmp_path)
        dcp.load(loaded := {"tensor": distribute_tensor(full * 0, line, [Shard(1)])}, checkpoint_id=tmp_path)
        assert torch.equal(loaded["tensor"].full_tensor(), full)

        model = parallelize_module(network(), line, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        torch.testing.assert_close(gradients(model, 0), gradients(network(), 0))

    run(work, machines)


def test_a_pipeline(machines):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def work(rank):
        torch.manual_seed(0)
        layers, batch = nn.Sequential(*(nn.Linear(4, 4) for _ in range(RANKS))), torch.randn(8, 4)
        nn.functional.mse_loss(layers(batch), batch).backward()
        wanted = layers[rank].weight.grad
        layers.zero_grad()
        stage = PipelineStage(layers[rank], rank, RANKS, torch.device("cpu"))
        Schedule1F1B(stage, 4, nn.functional.mse_loss).step(*[batch][: rank == 0], target=batch)
        torch.testing.assert_close(layers[rank].weight.grad, wanted)

    run(work, machines)


def test_pytorchs_detailed_checks_pass(machines):
    def before(rank):
        on_machines(machines)(rank)
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        dist.set_debug_level_from_env()

    def work(_):
        dist.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    assert on_ranks(RANKS, work, "shardwright", before=before) == [4] * RANKS
