"""The settings of a process that are put right or refused, and accepting a risk."""

import os
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import shardwright.torch as sw
from harness import on_ranks
from shardwright.torch import _data, _hazards
from test_leaves_loop import one_step

# Its products are long enough for threads to share their sums.
LOOP = """
import os, torch, shardwright.torch as sw
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
leaves = sw.Leaves(model, 4)
for leaf in leaves:
    sw.seed_leaf(0, leaf)
    leaves.backward(model(torch.randn(50000, 8)).square().mean())
os.write(1, f"{torch.get_num_threads()} {sw.fingerprint(model, gradients=True)} {leaves.loss.item()}\\n".encode())
"""


def test_without_a_thread_count_every_launcher_gives_the_same_bits(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    unset = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    launchers = [
        [],
        ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"],
        ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"],
    ]
    options = {"cwd": tmp_path, "env": unset, "text": True}
    lines = [subprocess.check_output([sys.executable, *one, "loop.py"], **options).splitlines() for one in launchers]
    assert lines == [lines[0], lines[0] * 2, lines[0]] and lines[0][0].startswith("1 ")


def test_a_chosen_thread_count_stays_and_indexing_is_ordered():
    def work(_):
        os.environ["OMP_NUM_THREADS"] = "2"
        torch.set_num_threads(2)
        model = nn.ParameterList([torch.zeros(4)])
        leaves, gradients = sw.Leaves(model, 1), set()
        indices, factors = torch.randint(4, (400000,)), torch.randn(400000)
        for _ in range(5):
            for _ in leaves:
                leaves.backward((model[0][indices] * factors).sum())
            gradients.add(tuple(model[0].grad.tolist()))
        return torch.get_num_threads(), len(gradients)

    assert on_ranks(1, work, None) == [(2, 1)]


def test_one_rank_without_a_thread_count_gives_all_one_thread():
    def work(rank):
        os.environ["OMP_NUM_THREADS"] = ["", "2"][rank]
        torch.set_num_threads(2)
        sw.Leaves(nn.Linear(2, 2), 2)
        return torch.get_num_threads()

    assert on_ranks(2, work) == [1, 1]


def threads_by_rank(rank, _):
    torch.set_num_threads(1 + rank)


def threads_that_only_torchrun_would_keep(*_):
    os.environ |= {"TORCHELASTIC_RUN_ID": "job", "LOCAL_WORLD_SIZE": "2"}
    torch.set_num_threads(2)


HAZARDS = [
    ("threads", "threads: rank 0 has 1, and rank 1 has 2", threads_by_rank),
    ("threads", "set OMP_NUM_THREADS=2", threads_that_only_torchrun_would_keep),
    ("hardware", "differ in their MKL_CBWR", lambda rank, _: rank and os.environ.update(MKL_CBWR="AUTO")),
    ("subnormals", "set_flush_denormal", lambda rank, _: torch.set_flush_denormal(rank == 1)),
    ("sync_batch_norm", "use BatchNorm", lambda _, model: model.add_module("norm", nn.SyncBatchNorm(2))),
]


@pytest.mark.parametrize(("risk", "words", "cause"), HAZARDS)
def test_a_hazard_is_refused_on_every_rank_until_it_is_accepted(risk, words, cause):
    def work(rank):
        model = nn.Linear(2, 1)
        cause(rank, model)
        with sw.accept_risk(risk), pytest.warns(sw.ReproducibilityWarning, match=words):
            one_step(model, sw.Leaves(model, 2))
        assert model.weight.grad.tolist() == [[1.5, 1.5]]
        with sw.accept_risk("loader"), pytest.raises(ValueError, match=f'{words}.*accept_risk\\("{risk}"\\)'):
            sw.Leaves(model, 2)

    on_ranks(2, work)


def test_a_hazard_that_comes_later_on_one_rank_leaves_no_gradient_on_any():
    def work(rank):
        model = nn.Linear(2, 1)
        model.norm = nn.SyncBatchNorm(2).eval()
        leaves = sw.Leaves(model, 2)
        torch.set_flush_denormal(rank == 1)
        with pytest.raises(ValueError, match="subnormals"):
            one_step(model, leaves)
        assert model.weight.grad is None
        torch.set_flush_denormal(False)
        one_step(model, leaves)
        with pytest.raises(ValueError, match="sync_batch_norm"):
            one_step(model.train(), leaves)

    on_ranks(2, work)


def test_risks_are_known_by_name_and_accepted_by_all_ranks():
    def work(rank):
        with pytest.raises(ValueError, match="no risk 'thread'; they are buffers"):
            sw.accept_risk("thread")
        sw.accept_risk(*["threads"][:rank])
        with pytest.raises(ValueError, match="some ranks accept"):
            sw.Leaves(nn.Linear(2, 2), 2)

    on_ranks(2, work)


def without_a_device():
    """PyTorch's switches for CUDA work without a device. These two calls do not."""
    chosen = []
    torch.cuda.set_device = chosen.append
    torch.cuda.get_device_name = lambda _: "a device"
    torch.backends.cudnn.version = lambda: 9
    return chosen


def test_a_device_becomes_the_current_one_and_gets_ordered_kernels():
    def work(_):
        chosen, device = without_a_device(), torch.device("cuda:1")
        torch.backends.cudnn.benchmark = True
        with sw.accept_risk("kernels"):
            sw.settle(device)
        before = _hazards.settings(device)
        assert [risk for risk, _ in _hazards.of_process(device)] == ["kernels"]
        sw.settle("cuda:1")
        torch.backends.cuda.matmul.allow_tf32 = True
        assert chosen == [device] * 2 and not _hazards.of_process(device)
        return dict(_hazards.settings(device).items() - before.items())

    [changed] = on_ranks(1, work, None)
    assert changed == {
        "deterministic": "True",
        "cudnn.benchmark": "False",
        "FLASH_ATTENTION_DETERMINISTIC": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "matmul_precision": "tf32",
    }


def test_warnings_only_are_not_enough_and_a_chosen_workspace_stays():
    def work(_):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
        sw.settle("cuda")
        return torch.is_deterministic_algorithms_warn_only_enabled(), os.environ["CUBLAS_WORKSPACE_CONFIG"]

    assert on_ranks(1, work, None) == [(False, ":16:8")]


def test_every_device_of_a_model_is_seeded_and_restored():
    def work(_):
        states, current = {0: "a", 1: "b", 2: "c"}, []

        class Current:
            def __init__(self, device):
                self.index = device.index

            def __enter__(self):
                current.append(self.index)

            def __exit__(self, *_):
                current.pop()

        def index(device=None):
            return current[-1] if device is None else device.index

        torch.cuda.set_device = lambda device: current.append(device.index)
        _data._accelerator = lambda: types.SimpleNamespace(
            current_device=index,
            device=Current,
            manual_seed=lambda seed: states.update({index(): seed}),
            get_rng_state=lambda device=None: states[index(device)],
            set_rng_state=lambda state, device=None: states.update({index(device): state}),
        )
        sw.settle("cuda:2")
        sw.settle("cuda:1")
        with sw.seed_leaf(0, 0):
            assert states == {0: "a", 1: torch.initial_seed(), 2: torch.initial_seed()}
        assert states == {0: "a", 1: "b", 2: "c"}

    on_ranks(1, work, None)
