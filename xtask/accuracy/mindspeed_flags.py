"""Checks the flags that `plan` prints for MindSpeed-LLM against a list of those that it accepts.

    python xtask/accuracy/mindspeed_flags.py FLAGS.json

The list is `{"flags": {NAME: {"takes": "none" | "one" | "many" | "optional", "choices": [...] | null}}}`. MindSpeed-LLM
needs an NPU to import, so its own parser cannot run here. The flags are then read back, to see that they describe the
planned pipeline.
"""

import itertools
import json
import sys
from pathlib import Path

from _shardwright import Row, answers

JOBS = [("llama-3-8b", 16), ("qwen2.5-7b", 24), ("llama-3-70b", 128), ("mixtral-8x7b", 64), ("deepseek-v3", 1024)]
PINS = [
    "",
    "--seq-len 32768 --global-batch 384 --packed",
    "--cp 4 --cp-exchange hybrid --ulysses-degree 2",
    "--zero 3",
    "--pipeline-schedule dualpipev --mtp-layers 1 --forced-balance",
    "--pp 4 --vpp 2 --recompute-layers 3 --recompute-module-layers activation=2,norm=1",
    "--offload both --recompute-modules mlp,moe",
    "--recompute-modules activation,dispatch,mla-up",
    "--recompute selective --expert-dispatcher all-gather --expert-capacity 1.25",
    "--lora-rank 16",
    "--optimizer-state-bytes 8 --gradient-bytes 2",
    "--precision fp16 --gradient-bytes 4 --no-overlap",
]
# These parse, but none of Huawei's scripts uses them.
UNUSED = {"flex", "--tp-comm-overlap", "--cp-comm-type", "--recompute-modules", "--enable-cuda-graph", "--o2-gradient"}
EXCLUSIVE = [
    ("--swap-optimizer", "--reuse-fp32-param"),
    ("--use-ascend-mc2", "--moe-grouped-gemm"),
    ("--lora-r", "--use-ascend-coc", "--swap-attention"),
    ("--schedules-method", "--overlap-grad-reduce", "--swap-attention", "--context-parallel-size", "--use-custom-fsdp"),
    ("--moe-fb-overlap", "--overlap-grad-reduce", "--swap-attention", "--moe-alltoall-overlap-comm"),
    ("--num-layer-list", "--noop-layers", "--num-layers-per-virtual-pipeline-stage", "--schedules-method"),
]


def parse(words: list[str], known: Row) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            assert word in known and word not in flags, f"{word} is unknown or repeated"
            values = flags[word] = []
        else:
            values.append(word)
    for name, values in flags.items():
        counts = {"none": [0], "one": [1], "optional": [0, 1]}.get(known[name]["takes"], range(1, 100))
        assert len(values) in counts, f"{name} has {values}"
        assert not known[name]["choices"] or set(values) <= set(map(str, known[name]["choices"])), f"{name} {values}"
    assert not UNUSED & set(words)
    for first, *others in EXCLUSIVE:
        assert first not in flags or not flags.keys() & others, f"{first} excludes {others}"
    return flags


def stage_layers(flags: dict[str, list[str]], layers: int) -> list[int]:
    """The layers of each chunk, as MindSpeed-LLM would deal them."""

    def numbers(name: str, default: list[int]) -> list[int]:
        return [int(number) for number in flags[name][0].split(",")] if name in flags else default

    (padded,), (pp,) = numbers("--num-layers", [layers]), numbers("--pipeline-model-parallel-size", [1])
    (size,) = numbers(
        "--num-layers-per-virtual-pipeline-stage", [padded // pp // (1 + ("--schedules-method" in flags))]
    )
    assert "--num-layer-list" in flags or padded % (pp * size) == 0
    empty = numbers("--noop-layers", [])
    dealt = [sum(layer not in empty for layer in range(start, start + size)) for start in range(0, padded, size)]
    return numbers("--num-layer-list", dealt)


def main() -> None:
    known = json.loads(Path(sys.argv[1]).read_text())["flags"]
    checked = 0
    seen: set[str] = set()
    for (name, devices), cluster, pins in itertools.product(JOBS, ["ascend-a2", "ascend-a3"], PINS):
        path = Path("examples", f"{name}.json")
        try:
            (plan,) = answers(["plan", str(path), "--cluster", cluster, "--devices", str(devices), *pins.split()])
        except SystemExit as refusal:
            assert "no layout can start" in str(refusal), refusal
            continue
        if not plan["layouts"]:
            continue
        launch, layout = plan["launch"]["mindspeed"], plan["layouts"][0]
        if "has no flag for" in (launch["obstacle"] or ""):
            continue
        assert launch["obstacle"] is None and launch["layout"] == layout, (name, pins, launch["obstacle"])
        flags = parse(launch["arguments"], known)
        assert stage_layers(flags, json.loads(path.read_text())["num_hidden_layers"]) == layout["stage_layers"]
        needs_one_queue = layout["tp"] * layout["cp"] > 1 and "--use-custom-fsdp" not in flags
        assert launch["environment"] == ({"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if needs_one_queue else {})
        checked, seen = checked + 1, seen | flags.keys()
    print(f"{checked} plans pass, with {len(seen)} different flags")
    raise SystemExit(checked < len(JOBS) * len(PINS))


if __name__ == "__main__":
    main()
