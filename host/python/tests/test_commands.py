"""The commands as functions, against the command line itself and the safetensors library."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import shardwright
from harness import assert_same_bits

EXAMPLES = Path(__file__).parents[3] / "examples"
TINY, LLAMA = EXAMPLES / "tiny-llama", EXAMPLES / "llama-3-8b.json"
JOB = {"cluster": "h100-sxm", "devices": 16}


def command(*words):
    done = subprocess.run([sys.executable, "-m", "shardwright", *map(str, words), "--json"], stdout=subprocess.PIPE)
    assert done.returncode in (0, 1)
    return json.loads(done.stdout)


def test_results_are_the_json_of_the_commands(tmp_path):
    job = ["--cluster", "h100-sxm", "--devices", 16]
    pairs = [
        (shardwright.plan(LLAMA, **JOB, top=2, tp=2, pp=None), ["plan", LLAMA, *job, "--top", 2, "--tp", 2]),
        (
            shardwright.estimate(LLAMA, **JOB, tp=2, sequence_parallel=False),
            ["estimate", LLAMA, *job, "--tp", 2, "--no-sequence-parallel"],
        ),
        (
            shardwright.estimate(LLAMA, **JOB, tp=2, pp=2, stage_layers=[17, 15], tp_overlap=False),
            ["estimate", LLAMA, *job, "--tp", 2, "--pp", 2, "--stage-layers", "17,15", "--tp-overlap=false"],
        ),
        (shardwright.groups(8, tp=2, also=["tp-pp"]), ["groups", "--devices", 8, "--tp", 2, "--also", "tp-pp"]),
        (
            shardwright.reshard(TINY, tmp_path / "-a", stage_layers=(0, 2), force=False),
            ["reshard", TINY, tmp_path / "b", "--stage-layers", "0,2"],
        ),
        (shardwright.diff(TINY, tmp_path / "-a", atol=1e-9), ["diff", TINY, tmp_path / "b", "--atol", 1e-9]),
    ]
    for result, words in pairs:
        assert result.to_dict() == command(*words)
        assert set(type(result).__annotations__) <= set(result.to_dict())
        assert pickle.loads(pickle.dumps(result)) == result
        assert repr(result).splitlines()[0] in result._repr_html_()


def test_keywords_take_every_spelling(tmp_path):
    plain = {"tp": 2, "pp": 2, "sequence_parallel": False, "overlap": False, "stage_layers": [17, 15]}
    plain |= {"recompute_modules": ["mlp"], "recompute_module_layers": {"norm": [2, 1]}, "seq_len": 2048}
    other = {"tp": torch.tensor(2).numpy()[()], "pp": "2", "no_sequence_parallel": True, "no_overlap": True}
    other |= {"stage_layers": "17,15", "recompute_modules": "mlp", "recompute_module_layers": ["norm=2,1"]}
    other |= {"seq-len": "2k", "offload_modules": [], "no_flash_attention": False}
    words = ["--tp=2", "--pp=2", "--no-sequence-parallel", "--no-overlap", "--stage-layers=17,15", "--seq-len=2k"]
    words += ["--recompute-modules=mlp", "--recompute-module-layers=norm=2,1", "--cluster=h100-sxm", "--devices=16"]
    expected = command("estimate", LLAMA, *words)
    assert shardwright.estimate(LLAMA, **JOB, **plain).to_dict() == expected
    assert shardwright.estimate(LLAMA, **JOB, **other).to_dict() == expected

    page, layout = tmp_path / "plan.html", tmp_path / os.fsdecode(b"caf\xe9.json")
    plan = shardwright.plan(LLAMA, **JOB, top=1, html=page, output=layout, headroom=4 << 30)
    assert "<svg" in page.read_text() and shardwright.estimate(layout=layout) == plan.best


def test_a_plan_warns_where_it_was_called():
    with pytest.warns(shardwright.ShardwrightWarning, match="not 16384") as caught:
        shardwright.plan(LLAMA, **JOB, seq_len="16k", top=1)
    assert caught[0].filename == __file__


def test_a_table_of_runs_gives_a_list():
    runs = shardwright.estimate(runs=EXAMPLES / "runs.csv").runs
    assert len(runs) > 1 and all(run["step_seconds"] > 0 for run in runs)


def test_a_plan_is_a_layout_for_the_other_calls(tmp_path):
    plan = shardwright.plan(AutoConfig.from_pretrained(TINY), "ascend-a2", 4, tp=2)
    assert plan == shardwright.plan(json.loads((TINY / "config.json").read_text()), "ascend-a2", 4, tp=2)
    assert shardwright.estimate(layout=plan).step_seconds == plan.best.step_seconds
    assert shardwright.groups(layout=plan.best).groups["tp"] == [[0, 1], [2, 3]]
    plan.save(tmp_path / "layout.json")
    assert shardwright.reshard(TINY, tmp_path / "ranks", layout=tmp_path / "layout.json").files == 4
    with pytest.raises(ValueError, match="can be saved"):
        shardwright.groups(layout=plan.layouts[1])


@pytest.mark.filterwarnings("error")
def test_a_plan_that_does_not_fit_says_by_how_much():
    plan = shardwright.plan(EXAMPLES / "llama-3-70b.json", "h100-sxm", 1)
    assert plan.layouts == [] and not plan.nearest.fits
    with pytest.raises(ValueError, match="misses by"):
        _ = plan.best


def test_errors_are_the_usual_exceptions(tmp_path):
    (tmp_path / "taken").write_text("")
    for kind, words, call in [
        (TypeError, 'no option "tpp".* tp,', lambda: shardwright.plan(LLAMA, **JOB, tpp=2)),
        (ValueError, "invalid value '-1'", lambda: shardwright.plan(LLAMA, **JOB, tp=-1)),
        (ValueError, "is full", lambda: shardwright.estimate(LLAMA, **JOB, recompute="full", recompute_layers=0)),
        (ValueError, "cannot be used with", lambda: shardwright.estimate(runs=EXAMPLES / "runs.csv", tp=2)),
        (FileNotFoundError, "nowhere", lambda: shardwright.plan("nowhere", **JOB)),
        (FileNotFoundError, "--help", lambda: shardwright.open("--help")),
        (ValueError, "tp 3", lambda: shardwright.reshard(TINY, tmp_path / "out", tp=3)),
        (FileExistsError, "force", lambda: shardwright.reshard(TINY, tmp_path / "taken")),
        (KeyError, "nothing", lambda: shardwright.open(TINY).read("nothing")),
        (ValueError, "no rank 2", lambda: shardwright.open(TINY).read("lm_head.weight", 2, tp=2)),
        (ValueError, "holds none", lambda: shardwright.open(TINY).read("lm_head.weight", 0, pp=2)),
        (TypeError, "BF16", lambda: shardwright.open(TINY).read("lm_head.weight").numpy()),
        (TypeError, "neither true nor false", lambda: bool(shardwright.diff(TINY, TINY))),
    ]:
        with pytest.raises(kind, match=words):
            call()


def test_an_open_checkpoint_reads_tensors_and_shards(tmp_path):
    shardwright.reshard(TINY, tmp_path / "stored", fsdp=3)
    shardwright.reshard(TINY, tmp_path / "ranks", tp=2, pp=2)
    with shardwright.open(tmp_path / "stored") as checkpoint:
        assert checkpoint.format == "rank-files" and checkpoint.tensors["lm_head.weight"] == ("BF16", (100, 16), 3200)
        whole = {name: checkpoint.read(name).torch() for name in checkpoint}
        assert_same_bits(whole, dict(sorted(load_file(TINY / "model.safetensors").items())))
        for rank, path in enumerate(sorted((tmp_path / "ranks").glob("*.safetensors"))):
            names = checkpoint.shard_shapes(rank, tp=2, pp=2)
            shards = {name: checkpoint.read(name, rank, tp=2, pp=2).torch() for name in names}
            assert_same_bits(shards, dict(sorted(load_file(path).items())))
    with pytest.raises(ValueError, match="closed"):
        checkpoint.read("lm_head.weight")


def zeros(path, name, length):
    """A file with one tensor, which takes no space on disk."""
    header = json.dumps({name: {"dtype": "U8", "shape": [length], "data_offsets": [0, length]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + length)
    return path


def test_notes_are_warnings_and_names_stay_text(tmp_path):
    zeros(tmp_path / "model.safetensors", "<b>\x1b", 2)
    with pytest.warns(shardwright.ShardwrightWarning, match="config.json") as caught:
        comparison = shardwright.diff(tmp_path, TINY)
    assert caught[0].filename == __file__
    for result in (comparison, shardwright.open(tmp_path)):
        assert "\x1b" not in repr(result) and "&lt;b&gt;" in result._repr_html_()
    assert torch.from_numpy(result.read("<b>\x1b").numpy()).tolist() == [0, 0]


def test_other_threads_run_meanwhile_and_ctrl_c_leaves_nothing(tmp_path):
    source = zeros(tmp_path / "big.safetensors", "w", 4 << 30)

    def interrupt():
        while not list(tmp_path.glob(".out*")):
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        shardwright.reshard(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_the_package_imports_no_other():
    script = f"import shardwright, sys; shardwright.open({str(TINY)!r}); print({{'torch', 'numpy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_command_starts_itself_again_for_its_ranks(tmp_path):
    words = ["sum", *sorted((EXAMPLES / "gradients").glob("*.safetensors")), "--output", tmp_path / "sum"]
    assert command(*words, "--ranks", 2, "--backend", "shm") == command(*words, "--ranks", 1)
