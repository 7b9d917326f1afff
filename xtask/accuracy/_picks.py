"""Compares the layout that `plan` picks for each recipe's job with the one that its vendor runs."""

import json
import statistics
import tempfile
from pathlib import Path

from _shardwright import Row, answers, on_table

# What a recipe trains, which `plan` is told. Every other choice is left to it.
JOB = ["devices", "seq_len", "global_batch", "precision", "framework", "mtp_layers", "optimizer_state_bytes"]
JOB += ["gradient_bytes", "fp8_weights", "expert_capacity", "forced_balance", "packed"]
MACHINES = {"Atlas 800T A2": "atlas-800t-a2", "Atlas 900 A2 PODc": "atlas-900-a2"}
DEGREES = ["tp", "cp", "pp", "ep"]


def cluster(row: Row) -> str:
    return str(MACHINES.get(row.get("machine", ""), row["cluster"]))


def pick(row: Row) -> Row | None:
    """The fastest layout that published recipes back. It may offload only if the vendor does."""
    flags = [f"--{key.replace('_', '-')}={str(row[key]).lower()}" for key in JOB if row.get(key) is not None]
    flags += ["--cluster", cluster(row), "--top=1", "--backed-only"]
    flags += ["--allow-offload"] if row.get("offload", "none") != "none" else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(row["model"]))
        (plan,) = answers(["plan", folder, *flags])
    return plan["layouts"][0] if plan["layouts"] else None


def degrees(layout: Row) -> str:
    return " ".join(f"{key}{layout[key]}" for key in [*DEGREES, "vpp"] if layout[key] > 1) or "dp"


def print_picks(rows: list[Row]) -> None:
    same, gains = 0, []
    rows = sorted(rows, key=lambda row: (row["source"], cluster(row), row["model"]["hidden_size"], row["id"]))
    for row, theirs in zip(rows, on_table(rows, None, lambda runs: ["estimate", "--runs", runs]), strict=True):
        size = f"{theirs['parameters'] / 1e9:.0f}B"
        model = f"{row['model']['model_type']} {size}, {row['seq_len'] // 1024}k, {row['precision']}"
        cells = [row["source"], model, f"{row['devices']} {cluster(row)}", degrees(theirs)]
        cells += [f"{row['step_seconds']:.1f}", f"{theirs['step_seconds']:.1f}"]
        if ours := pick(row):
            same += all(ours[key] == theirs[key] for key in DEGREES)
            gains.append(1 - ours["step_seconds"] / theirs["step_seconds"])
            cells += [degrees(ours), f"{ours['step_seconds']:.1f}"]
        else:
            cells += ["none fits", "-"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nThe same tp, cp, pp and ep in {same} of {len(rows)}.")
    print(f"The pick is predicted to take {statistics.median(gains):.1%} less time, at the median.")
    print(f"The vendor's layout is within 5% of it in {sum(gain < 0.05 for gain in gains)}.")
    print(f"The pick is slower in {sum(gain < -0.001 for gain in gains)}.")
