import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwright
import shardwright.torch as sw
from harness import assert_same_bits, on_ranks, spread
from models import Network, tokens, wrap

STORED = Path(__file__).with_name("stored") / "fingerprints-v1.jsonl"


def of(tensor):
    return sw.fingerprint({"tensor": tensor})["tensor"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
def test_every_bit_and_every_place_counts(dtype):
    tensor = torch.arange(6).to(dtype).view(2, 3)
    variants = [tensor, tensor.flip(0), tensor.flip(1), tensor.view(3, 2), tensor.t(), tensor.view(torch.int8)]
    for byte in range(tensor.nbytes):
        for bit in range(8):
            variants.append(tensor.clone())
            variants[-1].view(-1).view(torch.uint8)[byte] ^= 1 << bit
    assert len({of(one) for one in variants}) == len(variants)
    assert of(tensor.t()) == of(tensor.t().contiguous())


def test_no_sharding_changes_it():
    def work(_):
        mesh = init_device_mesh("cpu", (2, 2))
        for placements in [(Shard(0), Shard(-1)), (Shard(0), Shard(0)), (Replicate(), Shard(-1))]:
            for shape, dtype in [((301, 703), torch.float32), ((1, 5), torch.float64), ((3, 4, 5), torch.bfloat16)]:
                tensor = spread(0, shape, dtype)
                assert of(distribute_tensor(tensor, mesh, placements)) == of(tensor)

    on_ranks(4, work)


def test_fsdp_over_pytorchs_tensor_parallelism_changes_nothing():
    def work(_):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
        wanted, weights = sw.fingerprint(model), sw.full_tensors(model)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        assert sw.fingerprint(model) == wanted
        assert_same_bits(sw.full_tensors(model), weights)

    on_ranks(4, work)


def test_wrappers_do_not_show_in_the_names():
    def work(_):
        model = Network()
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        return sw.fingerprint(torch.compile(wrap(model, "ddp"), backend="eager"))

    [found] = on_ranks(1, work)
    assert found == sw.fingerprint(Network()) and list(found) == list(dict(Network().named_parameters()))


def train(path, how="plain", nudged_at=None):
    model = Network()
    wrapped = wrap(model, how)
    leaves, log = sw.Leaves(wrapped, 5), sw.FingerprintLog(path, wrapped)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    for step in range(4):
        for leaf in leaves:
            sw.seed_leaf(step, leaf)
            leaves.backward(wrapped(tokens(step, leaf)))
        if step == nudged_at:
            model.blocks[1].router.weight.grad.view(torch.int32)[2, 3] ^= 1
        log.record(step, leaves.loss)
        optimizer.step()


def command(*logs):
    done = subprocess.run([sys.executable, "-m", "shardwright.drift", *logs], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_it_names_the_step_and_tensor_where_runs_part(tmp_path):
    one, sharded, nudged = (tmp_path / name for name in ["one", "sharded", "nudged"])
    train(one)
    on_ranks(3, lambda _: train(sharded, "fsdp"))
    train(nudged, nudged_at=2)
    assert shardwright.find_drift(one, sharded) is None
    drift = shardwright.find_drift(sharded, nudged)
    assert (drift.step, drift.kind, drift.tensors) == (2, "gradient", ("blocks.1.router.weight",))
    assert command(one, sharded)[0] == 0
    assert command(one, nudged) == (1, "the runs part at step 2, in the gradient blocks.1.router.weight\n")
    assert command(one, tmp_path / "missing")[0] == 2


def write_fixed_log(path, steps=(0, 1), loss=0.5):
    model = nn.Linear(3, 2)
    model.weight.data, model.bias.data = torch.arange(6.0).view(2, 3), torch.tensor([-0.0, 1.5], dtype=torch.float64)
    model.weight.grad = -model.weight.data
    model.register_buffer("count", torch.tensor(7))
    log = sw.FingerprintLog(path, model)
    for step in steps:
        log.record(step, loss)


def test_a_stored_log_still_compares(tmp_path):
    write_fixed_log(tmp_path / "same")
    write_fixed_log(tmp_path / "other", loss=0.25)
    assert shardwright.find_drift(STORED, tmp_path / "same") is None
    assert shardwright.find_drift(STORED, tmp_path / "other").kind == "loss"


def test_settings_that_differ_are_given_as_the_likely_cause(tmp_path):
    (tmp_path / "log").write_text(STORED.read_text().replace('"threads": "1"', '"threads": "8"').replace("0.5", "0.6"))
    assert str(shardwright.find_drift(STORED, tmp_path / "log")).endswith("in the loss; threads: 1 against 8")


def test_precision_is_given_as_the_likely_cause(tmp_path):
    def run(name, is_cast=False, **options):
        model = wrap(Network(repeats=False), "fsdp", **options)
        leaves, log = sw.Leaves(model, 2), sw.FingerprintLog(tmp_path / name, model)
        for leaf in leaves:
            with sw.seed_leaf(0, leaf), torch.autocast("cpu", enabled=is_cast):
                loss = model(tokens(0, leaf))
            leaves.backward(loss)
        log.record(0, leaves.loss)

    policy = MixedPrecisionPolicy(torch.bfloat16)
    on_ranks(1, lambda _: [run("f32"), run("cast", True), run("policy", mp_policy=policy)])
    assert shardwright.find_drift(tmp_path / "f32", tmp_path / "cast").settings == ("autocast: off against bfloat16",)
    assert shardwright.find_drift(tmp_path / "f32", tmp_path / "policy").settings == (
        "param_dtype: off against bfloat16",
    )


@pytest.mark.parametrize("cut", [1, 30])
def test_a_killed_run_goes_on_in_the_same_file(tmp_path, cut):
    log = tmp_path / "log"
    write_fixed_log(log, [0])
    write_fixed_log(log, [1], loss=9.0)
    log.write_bytes(log.read_bytes()[:-cut])
    assert (shardwright.find_drift(STORED, log) is None) == (cut > 1)
    write_fixed_log(log, [1])
    assert shardwright.find_drift(STORED, log) is None


def test_files_that_cannot_be_compared_are_named(tmp_path):
    other = tmp_path / "other"
    write_fixed_log(other, [7])
    with pytest.raises(ValueError, match="no step in common"):
        shardwright.find_drift(STORED, other)
    for text in ["step,loss", '{"step": 0}\n', '{"format": 2, "step": 0, "settings": {}}\n']:
        other.write_text(text)
        with pytest.raises(ValueError, match="other, line 1: not a"):
            shardwright.find_drift(STORED, other)
    other.write_text("notes")
    with pytest.raises(ValueError, match="is not a fingerprint log"):
        write_fixed_log(other)
    assert other.read_text() == "notes"


def test_the_package_works_without_pytorch():
    program = f"""import sys; sys.modules["torch"] = None
import shardwright; log = {str(STORED)!r}
assert shardwright.__version__ and shardwright.find_drift(log, log) is None"""
    subprocess.run([sys.executable, "-c", program], check=True)
