"""`shardwright.serving`, against the command line."""

import pytest

import shardwright
from shardwright import serving
from test_commands import EXAMPLES, LLAMA, command

LOAD = {"cluster": "h100-sxm", "input_len": 1000, "output_len": 200}


def test_an_estimate_is_the_commands():
    estimate = serving.estimate(LLAMA, **LOAD, tp=2, concurrency=8)
    flags = "--cluster h100-sxm --input-len 1000 --output-len 200 --tp 2 --concurrency 8"
    assert estimate.to_dict() == command("serving", "estimate", LLAMA, *flags.split())
    assert estimate.fits and "tpot_ms" in str(estimate)


def test_a_plan_stands_for_its_first_deployment():
    plan = serving.plan(LLAMA, devices=4, **LOAD, max_tpot_ms=20, tp=2, disaggregated=False)
    assert serving.estimate(layout=plan).tpot_ms == plan.best.tpot_ms <= 20
    assert shardwright.groups(layout=plan).groups["tp"] == [[0, 1], [2, 3]]


def test_modules_take_a_dict():
    worker = {"engine": "cann-recipes-infer", "weight_dtype": "int8", "dp": 32, "ep": 32}
    whole = serving.estimate(EXAMPLES / "deepseek-v3.json", "ascend-a3", **worker)
    cut = serving.estimate(EXAMPLES / "deepseek-v3.json", "ascend-a3", **worker, module_tp={"o_proj": 8})
    assert cut.kv_tokens > whole.kv_tokens


def test_only_bad_input_raises():
    missed = serving.plan(LLAMA, devices=1, **LOAD, max_tpot_ms=0.1)
    assert not missed.deployments and "keeps the limits" in str(missed)
    with pytest.raises(TypeError, match="tpp"):
        serving.estimate(LLAMA, **LOAD, tpp=2)
    with pytest.raises(ValueError, match="tp"):
        serving.estimate(LLAMA, **LOAD, tp=0)
