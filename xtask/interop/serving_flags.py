"""Gives the flags that `serving estimate` prints to vLLM's and SGLang's own parsers, and to vLLM-Ascend's checks.

All are unpacked rather than installed, as only their argument handling runs and their requirements assume a device.
"""

import argparse
import dataclasses
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import warnings
from types import SimpleNamespace
from typing import Any
from unittest import mock

from _stand_ins import StandIns

Json = dict[str, Any]

ENGINES = ["vllm==0.36.0", "sglang==1.0.1", "vllm-ascend==0.23.0"]
IMPORTED = "pydantic msgspec cachetools psutil pyzmq cbor2 blake3 py-cpuinfo pybase64 orjson cloudpickle requests"
IMPORTED += " aiohttp pillow openai uvloop setproctitle prometheus_client meteorjson openai-harmony fastapi"
IMPORTED += " partial-json-parser"
ABSENT = ("llguidance", "xgrammar", "torchvision", "sentencepiece")
POOLS = "--prefill-workers 2 --prefill-tp 8 --prefill-dp 2 --prefill-ep 16"
ON_GPUS = [
    ("llama-3-8b", "h100-sxm", ""),
    ("llama-3-8b", "l40s", "--weight-dtype fp16 --tp 2 --speculative eagle3"),
    ("llama-3-70b", "h100-sxm", "--tp 8 --pp 2 --weight-dtype fp8 --kv-dtype fp8"),
    ("llama-3-70b", "b200", "--tp 2 --prefill-workers 1 --prefill-tp 4 --speculative dflash"),
    ("mixtral-8x7b", "mi300x", "--tp 2 --dp 2 --ep 4"),
    ("deepseek-v3", "h200", "--tp 8 --speculative mtp"),
    ("deepseek-v3", "h200", f"--dp 32 --ep 32 --redundant-experts 32 {POOLS}"),
    ("deepseek-v3", "gb200", "--dp 24 --ep 24 --weight-dtype nvfp4 --kv-dtype fp8"),
]
ON_ASCEND = [
    ("qwen2.5-7b", "ascend-a2", "--tp 2"),
    ("deepseek-v3", "ascend-a3", "--weight-dtype int8 --tp 4 --dp 8 --ep 32 --speculative mtp"),
    ("deepseek-v3", "ascend-a3", f"--weight-dtype int8 --dp 32 --ep 32 --redundant-experts 32 {POOLS}"),
    ("deepseek-v3", "ascend-a3", f"--weight-dtype w4a8 --dp 16 --ep 16 --module-tp o_proj=8,dense=4,embed=8 {POOLS}"),
]


def unpack(folder: str) -> None:
    install = [sys.executable, "-m", "pip", "install", "-q", "--target"]
    subprocess.run([*install, f"{folder}/engines", "--no-deps", *ENGINES], check=True)
    subprocess.run([*install, f"{folder}/imported", *IMPORTED.split()], check=True)


def expect(**pairs: tuple[object, object]) -> None:
    wrong = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    assert not wrong, f"the engine read other values than were priced: {wrong}"


def check_vllm(arguments: list[str], worker: Json, ascend: Json | None) -> None:
    empty = importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser(allow_abbrev=False)
    parser = importlib.import_module("vllm.entrypoints.common.cli_args").make_arg_parser(empty)
    given = parser.parse_args(["MODEL", *arguments])
    drafts = dataclasses.fields(importlib.import_module("vllm.config").SpeculativeConfig)
    expect(
        tp=(given.tensor_parallel_size, worker["tp"]),
        dp=(given.data_parallel_size, worker["dp"]),
        pp=(given.pipeline_parallel_size, worker["pp"]),
        ep=(worker["tp"] * worker["dp"] if given.enable_expert_parallel else 1, worker["ep"]),
        unknown_keys=(set(given.speculative_config or ()) - {field.name for field in drafts}, set()),
    )
    if ascend:
        own = given.additional_config
        model = SimpleNamespace(is_moe=worker["ep"] > 1, enforce_eager=given.enforce_eager)
        whole = SimpleNamespace(parallel_config=given, model_config=model, kv_transfer_config=given.kv_transfer_config)
        degrees = own.get("finegrained_tp_config", {})
        read = ascend["FinegrainedTPConfig"](degrees, whole)
        expect(modules=({key: getattr(read, key) for key in degrees}, degrees))
        ascend["EplbConfig"](own.get("eplb_config"))


def check_sglang(arguments: list[str], worker: Json) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    importlib.import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    given = parser.parse_args(["--model-path", "MODEL", *arguments])
    expect(
        stage=(given.tp_size, worker["tp"] * worker["dp"]),
        dp=(given.attn_dp_size or 1, worker["dp"]),
        pp=(given.pp_size, worker["pp"]),
        ep=(given.ep_size, worker["ep"]),
    )


def workers(name: str, cluster: str, engine: str, pins: str) -> list[tuple[Json, Json]]:
    """The degrees and the launch of each pool."""
    command = [
        os.environ["SHARDWRIGHT"],
        "serving",
        "estimate",
        f"examples/{name}.json",
        "--cluster",
        cluster,
        "--json",
    ]
    done = subprocess.run([*command, "--engine", engine, *pins.split()], stdout=subprocess.PIPE, check=True)
    estimate = json.loads(done.stdout)
    assert not estimate["rejected"], estimate["rejected"]
    launch = estimate["launch"]
    if "prefill" not in launch:
        return [(estimate, launch)]
    prefill = {key: estimate[f"prefill_{key}"] for key in ("tp", "dp", "ep")} | {"pp": 1}
    return [(prefill, launch["prefill"]), (estimate, launch["decode"])]


def check_all(engines: str, imported: str) -> None:
    sys.path[:] = [engines, *sys.path, imported]
    # It must look for torchvision before a stand-in answers.
    importlib.import_module("transformers.utils").is_torchvision_available()
    sys.meta_path.append(StandIns(ABSENT))
    importlib.import_module("vllm.platforms").current_platform.device_type = "cuda"
    ascend = runpy.run_path(f"{engines}/vllm_ascend/ascend_config.py")
    checked = {}
    for engine, cases in [("vllm", ON_GPUS), ("sglang", ON_GPUS + ON_ASCEND[:3]), ("vllm-ascend", ON_ASCEND)]:
        checked[engine] = 0
        for name, cluster, pins in cases:
            print(f"{name} on {cluster} {pins}: {engine}", flush=True)
            for worker, launch in workers(name, cluster, engine, pins):
                for arguments in [launch["arguments"], *launch["other_hosts"]]:
                    with mock.patch.dict(os.environ, launch["environment"]):
                        if engine == "sglang":
                            check_sglang(arguments, worker)
                        else:
                            check_vllm(arguments, worker, ascend if engine == "vllm-ascend" else None)
                    checked[engine] += 1
    print(f"this many hosts' command lines pass: {checked}")


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        unpack(folder)
        check_all(f"{folder}/engines", f"{folder}/imported")


if __name__ == "__main__":
    main()
