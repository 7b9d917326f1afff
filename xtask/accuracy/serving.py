"""Cross-validates the serving model on measured runs, and fits its built-in profiles.

    python xtask/accuracy/serving.py FOLDER [--fitted FILE] [--split NAME]

FOLDER has `runs.jsonl`, `kv_capacity.jsonl` and `recipes.jsonl`, whose rows need a `source`. It drives the binary that
$SHARDWRIGHT names, and prints the tables of docs/figures.md.
"""

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from _shardwright import Row, on_table
from measure import grouped

STACKS = {"vllm": "Vllm", "sglang": "Sglang", "tensorrt-llm": "TensorRtLlm", "amd": "Amd", "ascend": "Ascend"}
# What differs between engines on the same hardware. The other constants are fitted once, to all of NVIDIA's runs.
OF_ENGINE = {"layer_us", "request_us", "prompt_launch", "wait_steps", "wait_prompts", "hand_over_ms", "acceptance"}
# Other makers' devices have kernels and libraries of their own, but too few runs to tell many constants apart.
OF_MAKER = {
    "amd": {"wait_steps", "wait_prompts", "hand_over_ms", "expert_efficiency"},
    "ascend": {"layer_us", "request_us", "expert_efficiency", "link_bandwidth"},
}
# Ascend's launches and small kernels take about twice as long, so its fit starts from there, and may go further.
DOUBLED = ("layer_us", "expert_layer_us", "latent_layer_us", "sparse_layer_us", "request_us", "elementwise_traffic")
ASCEND_ROUNDS = 4
# This source ran software of 2024, so it is predicted but not fitted to.
OUTDATED = "llm-inference-bench"
# How many folds of models, and of devices, each way of splitting has.
SPLITS = {"models": (8, 1), "devices": (1, 7), "both": (4, 4)}


def stack(row: Row) -> str:
    if row["hardware"].startswith("ascend"):
        return "ascend"
    return "amd" if row["hardware"].startswith("mi") else row["engine"]


def calibrate(rows: list[Row], start: Row | None, *options: str) -> Row:
    (answer,) = on_table(rows, start, lambda runs: ["serving", "calibrate", runs, "--output", f"{runs}.toml", *options])
    return {"format": "shardwright-serving-profile", "version": 1} | {
        key: answer[key] for key in ("stack", "constants")
    }


def fit(rows: list[Row]) -> dict[str, Row]:
    """A profile for each stack. One that has no runs keeps the shared constants."""
    rows = [row for row in rows if row["source"] != OUTDATED and "starts" not in row]
    shared = calibrate([row for row in rows if stack(row) not in ("amd", "ascend")], None, "--from-textbook")
    profiles = dict.fromkeys(STACKS, shared)
    doubled = {name: 2 * shared["constants"][name] for name in DOUBLED}
    profiles["ascend"] = shared | {"constants": shared["constants"] | doubled}
    for name, own in grouped((row | {"group": stack(row)} for row in rows), "group").items():
        held = ",".join(shared["constants"].keys() - OF_MAKER.get(name, OF_ENGINE))
        for _ in range(ASCEND_ROUNDS if name == "ascend" else 1):
            profiles[name] = calibrate(own, profiles[name], "--hold", held)
    return profiles


def predict(rows: list[Row], profiles: dict[str, Row]) -> None:
    for name, profile in profiles.items():
        own = [row for row in rows if stack(row) == name]
        estimates = on_table(own, profile, lambda runs: ["serving", "estimate", "--runs", runs]) if own else []
        for row, estimate in zip(own, estimates, strict=True):
            row["held_out"] = estimate


def family(row: Row) -> str:
    """Models that differ only in size or release stay together, such as every dense Qwen."""
    config = json.loads(Path(row["model"]).read_text())
    name = config.get("text_config", config)["model_type"]
    return {"deepseek_v32": "deepseek_v3", "qwen2": "qwen3"}.get(name, name)


def dealer(rows: list[Row], group: Callable[[Row], str], folds: int) -> list[int]:
    """Each row's fold. Groups are dealt whole, the largest first."""
    groups = [group(row) for row in rows]
    order = sorted(Counter(groups).items(), key=lambda item: (-item[1], item[0]))
    fold = {name: index % folds for index, (name, _) in enumerate(order)}
    return [fold[name] for name in groups]


def cross_validate(rows: list[Row], model_folds: int, device_folds: int) -> None:
    """Gives each row an estimate whose fit saw no run of its fold of models, and none of its fold of devices."""
    models = dealer(rows, family, model_folds)
    devices = dealer(rows, lambda row: row["hardware"], device_folds)
    folded = list(zip(rows, models, devices, strict=True))
    for fold in sorted(set(zip(models, devices, strict=True))):
        training = [
            row
            for row, model, device in folded
            if (model != fold[0] or model_folds == 1) and (device != fold[1] or device_folds == 1)
        ]
        predict([row for row, *own in folded if tuple(own) == fold], fit(training))


def cell(rows: list[Row], key: str) -> str:
    errors = sorted(abs(row["held_out"][key] / row[key] - 1) for row in rows if row.get(key))
    return f"{statistics.median(errors):.1%} / {errors[len(errors) * 9 // 10]:.0%}" if errors else "-"


def print_table(rows: list[Row]) -> None:
    timed = [row for row in rows if "load" in row]
    gpus = [row for row in timed if stack(row) != "ascend"]
    closed = [row for row in gpus if row["load"] == "closed"]
    kinds = {
        "closed loop on GPUs": closed,
        "of those, disaggregated": [row for row in closed if "prefill_workers" in row],
        "of those, speculative": [row for row in closed if "speculative" in row],
        "of those, on AMD": [row for row in closed if stack(row) == "amd"],
        "bursts on GPUs": [row for row in gpus if row["load"] == "burst"],
        "Ascend": [row for row in timed if stack(row) == "ascend"],
    }
    for name, own in kinds.items():
        cells = [cell(own, key) for key in ("tpot_ms", "tokens_per_s_per_device", "ttft_ms")]
        print(f"| {name} | {len(own)} | {' | '.join(cells)} |")
    print(f"Cache size: {cell(rows, 'kv_tokens')}")
    recipes = [row for row in rows if "starts" in row]
    wrong = [row for row in recipes if row["starts"] != (row["held_out"]["rejected"] is None)]
    print(f"Recipes judged rightly: {len(recipes) - len(wrong)} of {len(recipes)}")
    for row in wrong:
        print(f"  {row['id']}: {row['held_out']['rejected']}")
    print(f"Timed runs judged not to start: {sum(bool(row['held_out']['rejected']) for row in timed)} of {len(timed)}")


def fitted_source(profiles: dict[str, Row]) -> str:
    """A row for each constant, and a column for each stack in the order of `Stack::ALL`."""
    lines = [f"//{' ' * 24}{', '.join(STACKS.values())}"]
    for constant in profiles["vllm"]["constants"]:
        values = [own["constants"][constant] for own in profiles.values()]
        figures = " ".join(f"{float(f'{value:.4g}')},".ljust(7) for value in values)
        lines.append(f"{constant.title().replace('_', '') + ' =>':25}[{figures.rstrip(', ')}],")
    rows = "".join(f"        {line}\n" for line in lines)
    return (
        "//! The constants of the built-in serving profiles.\n"
        "//! Written by `xtask/accuracy/serving.py --fitted`; do not edit.\n\n"
        "use super::ServingConstant::{self, *};\nuse super::Stack;\n\n"
        "#[rustfmt::skip]\n#[allow(clippy::approx_constant)]\n"
        "pub(super) fn by_stack(constant: ServingConstant) -> [f64; Stack::ALL.len()] {\n"
        f"    match constant {{\n{rows}    }}\n}}\n"
    )


def read(folder: Path) -> list[Row]:
    files = [folder / f"{name}.jsonl" for name in ("runs", "kv_capacity", "recipes")]
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines() if line.strip()]
    return [row | {"model": str(folder.resolve() / row["model"])} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description="Cross-validate the serving model on measured runs.")
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--fitted", type=Path, help="only fit all runs, and write cost-model/src/serving/fitted.rs here"
    )
    parser.add_argument("--split", choices=SPLITS, action="append", help="what to leave out; by default, each in turn")
    arguments = parser.parse_args()
    rows = read(arguments.folder)
    if arguments.fitted:
        profiles = fit(rows)
        arguments.fitted.write_text(fitted_source(profiles))
        predict(rows, profiles)
        print_table(rows)
        return
    for split in arguments.split or SPLITS:
        print(f"\nWith {split} left out:")
        cross_validate(rows, *SPLITS[split])
        print_table(rows)


if __name__ == "__main__":
    main()
