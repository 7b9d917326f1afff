"""Cross-validates the planner on a table of measured runs, and fits the built-in profiles.

    python xtask/accuracy/measure.py RUNS.jsonl [--plot FILE] [--fitted FILE]

Rows need a `source` and a `sweep`, which only this script reads. It drives the binary that $SHARDWRIGHT names, and
prints the tables of docs/accuracy.md. `--plot` needs matplotlib.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

FOLDS = 10
FRAMEWORKS = {
    "megatron-core": "MegatronCore",
    "megatron-lm": "MegatronLm",
    "megatron-deepspeed": "MegatronDeepSpeed",
    "mindspeed": "MindSpeed",
    "nanotron": "Nanotron",
    "torchtitan": "Torchtitan",
    "composer-fsdp": "ComposerFsdp",
}
# Running out of memory is the costly mistake, so an unknown framework keeps the cautious textbook figures.
HELD_IN_DEFAULT = "gradient_bytes,logit_bytes,usable_memory"


def shardwright(rows: list[Row], profile: Row | None, command: Callable[[str], list[str]]) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        arguments = [os.environ.get("SHARDWRIGHT", "shardwright"), "--json", *command(f"{folder}/runs.jsonl")]
        if profile:
            Path(folder, "profile.json").write_text(json.dumps(profile))
            arguments += ["--profile", f"{folder}/profile.json"]
        done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def calibrate(rows: list[Row], start: Row | None, *options: str) -> Row:
    (answer,) = shardwright(rows, start, lambda runs: ["calibrate", runs, "--output", f"{runs}.toml", *options])
    return {"framework": answer["framework"], "constants": answer["constants"]}


def fit_default(rows: list[Row]) -> Row:
    return calibrate(rows, None, "--framework", "default", "--from-textbook", "--hold", HELD_IN_DEFAULT)


def fit_framework(rows: list[Row], framework: str, default: Row) -> Row:
    if framework not in FRAMEWORKS:
        return default
    start = {**default, "framework": framework}
    own = [row for row in rows if row["framework"] == framework]
    return calibrate(own, start) if own else start


def predict(rows: list[Row], profile: Row, key: str) -> None:
    for row, estimate in zip(rows, shardwright(rows, profile, lambda runs: ["estimate", "--runs", runs]), strict=True):
        row[key] = estimate


def grouped(rows: Iterable[Row], key: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return dict(sorted(groups.items()))


def cross_validate(rows: list[Row]) -> None:
    """Gives each row a `held_out` estimate, fitted without its sweep, and an `unknown` one, without its framework."""
    fold_of = {sweep: index % FOLDS for index, sweep in enumerate(grouped(rows, "sweep"))}
    for fold in range(FOLDS):
        training = [row for row in rows if fold_of[row["sweep"]] != fold]
        default = fit_default(training)
        for framework, held in grouped((row for row in rows if fold_of[row["sweep"]] == fold), "framework").items():
            predict(held, fit_framework(training, framework, default), "held_out")
    for framework, held in grouped(rows, "framework").items():
        predict(held, fit_default([row for row in rows if row["framework"] != framework]), "unknown")


def timed(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.get("step_seconds") and not row.get("time_noisy")]


def errors(rows: list[Row], estimate: str, key: str) -> list[float]:
    return sorted(abs(row[estimate][key] / row[key] - 1) for row in rows if row.get(key))


def ranks(values: list[float]) -> list[float]:
    return [sum(other < value for other in values) + values.count(value) / 2 for value in values]


def median(values: list[float], form: str = ".1%") -> str:
    return format(statistics.median(values), form) if values else "-"


def table_row(name: str, rows: list[Row]) -> str:
    time = errors(timed(rows), "held_out", "step_seconds")
    correlations, slowdowns = [], []
    for sweep in grouped(timed(rows), "sweep").values():
        if len(sweep) >= 5:
            measured = [row["step_seconds"] for row in sweep]
            predicted = [row["held_out"]["step_seconds"] for row in sweep]
            correlations.append(statistics.correlation(ranks(measured), ranks(predicted)))
            slowdowns.append(measured[predicted.index(min(predicted))] / min(measured) - 1)
    right = statistics.mean(row["held_out"]["fits"] == (row["status"] == "ok") for row in rows)
    cells = [
        name,
        f"{len(rows)} ({len(time)})",
        median(time),
        f"{time[len(time) * 9 // 10]:.1%}" if time else "-",
        median(errors(timed(rows), "unknown", "step_seconds")),
        median(correlations, ".2f"),
        median(slowdowns) + (f" ({max(slowdowns):.1%})" if slowdowns else ""),
        median(errors(rows, "held_out", "peak_memory_gib")),
        f"{right:.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def print_tables(rows: list[Row]) -> None:
    for source, own in [*grouped(rows, "source").items(), ("all", rows)]:
        print(table_row(source, own))
    by_memory = statistics.mean((row["held_out"]["headroom_gib"] >= 0) == (row["status"] == "ok") for row in rows)
    print(f"\nJudged rightly by memory alone: {by_memory:.1%}")
    for status, verdict in [("oom", True), ("ok", False)]:
        wrong = sum(row["status"] == status and row["held_out"]["fits"] == verdict for row in rows)
        print(f"Rows with status {status} judged wrongly: {wrong}")
    for framework, own in grouped(timed(rows), "framework").items():
        print(f"{framework} left out, median error: {median(errors(own, 'unknown', 'step_seconds'))}")


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.2), layout="constrained")
    panels = [("step_seconds", "step time (s)", timed(rows)), ("peak_memory_gib", "peak memory (GiB)", rows)]
    sources = sorted(grouped(rows, "source").items(), key=lambda item: -len(item[1]))
    for axes, (key, label, chosen) in zip(figure.subplots(1, 2), panels, strict=True):
        for colour, (source, _) in enumerate(sources):
            points = [(row[key], row["held_out"][key]) for row in chosen if row["source"] == source and row.get(key)]
            if points:
                axes.scatter(
                    *zip(*points, strict=True), s=12, alpha=0.7, linewidths=0, color=f"C{colour}", label=source
                )
        ends = [extreme(row[key] for row in chosen if row.get(key)) for extreme in (min, max)]
        axes.fill_between(ends, [end / 1.25 for end in ends], [end * 1.25 for end in ends], color="0.92", zorder=0)
        axes.plot(ends, ends, color="0.3", linewidth=0.7)
        axes.set(xscale="log", yscale="log", xlabel=f"measured {label}", ylabel=f"predicted {label}")
        axes.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def write_fitted(rows: list[Row], path: Path) -> None:
    default = fit_default(rows)
    profiles = {"Generic": default} | {name: fit_framework(rows, key, default) for key, name in FRAMEWORKS.items()}
    arms = [
        f"        Framework::{name} => {[float(f'{value:.4g}') for value in profile['constants'].values()]},\n"
        for name, profile in profiles.items()
    ]
    path.write_text(
        "//! The constants of the built-in profiles, in the order of `Constant::ALL`.\n"
        "//! Written by `xtask/accuracy/measure.py --fitted`; do not edit.\n\n"
        "use crate::Framework;\nuse crate::profile::CONSTANTS;\n\n#[rustfmt::skip]\n#[allow(clippy::approx_constant)]\n"
        "pub(crate) fn values(framework: Framework) -> [f64; CONSTANTS] {\n"
        f"    match framework {{\n{''.join(arms)}    }}\n}}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Cross-validate the planner on measured runs.")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--plot", type=Path, help="draw predicted against measured")
    parser.add_argument("--fitted", type=Path, help="fit all runs, and write cost-model/src/profile/fitted.rs here")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.runs.read_text().splitlines() if line.strip()]
    if arguments.fitted:
        write_fitted(rows, arguments.fitted)
    cross_validate(rows)
    print_tables(rows)
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
