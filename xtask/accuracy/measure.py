"""Cross-validates the planner on measured runs and vendors' recipes, and fits the built-in profiles.

    python xtask/accuracy/measure.py RUNS.jsonl RECIPES.jsonl [--plot FILE] [--fitted FILE] [--picks]

Rows need a `source`, and runs a `sweep`, which only this script reads. It drives the binary that $SHARDWRIGHT names,
and prints the tables of docs/figures.md. `--plot` needs matplotlib.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from _picks import print_picks
from _shardwright import Row, on_table

FOLDS = 10
FRAMEWORKS = {
    "megatron-core": "MegatronCore",
    "megatron-lm": "MegatronLm",
    "megatron-deepspeed": "MegatronDeepSpeed",
    "mindspeed": "MindSpeed",
    "nanotron": "Nanotron",
    "torchtitan": "Torchtitan",
    "composer-fsdp": "ComposerFsdp",
    "mindformers": "MindFormers",
    "automodel": "Automodel",
}
# Running out of memory is the costly mistake, so an unknown framework keeps the cautious textbook figures.
HELD_IN_DEFAULT = "gradient_bytes,logit_bytes,usable_memory"
OF_FEATURES = {"expert_launch_us", "tp_overlap", "expert_overlap", "grouped_efficiency", "sorting_traffic"}
OF_FEATURES |= {"fused_bandwidth", "fp8_cast_traffic", "routing_spread"}
# These runs all recompute, and report what the allocator reserved, which says little of what a layer stores.
RESERVED_PEAKS = {"torchtitan"}
TEXTBOOK_ACTIVATIONS = 1.1
# A recipe with a shorter step is a cut-down test model.
SHORTEST_RECIPE_STEP = 3.0


def calibrate(rows: list[Row], start: Row | None, *options: str) -> Row:
    # No recipe is a failure, so fitting to "it fitted" could only shrink the memory estimate. It is left to be a test.
    rows = [row | {"status": None} if row["is_recipe"] else row for row in rows]
    (answer,) = on_table(rows, start, lambda runs: ["calibrate", runs, "--output", f"{runs}.toml", *options])
    return {"framework": answer["framework"], "constants": answer["constants"]}


def fit_default(rows: list[Row]) -> Row:
    """Recipes are all tuned, and would make it hopeful. So they settle only the constants of their features."""
    runs = [row for row in rows if not row["is_recipe"]]
    plain = calibrate(runs, None, "--framework", "default", "--from-textbook", "--hold", HELD_IN_DEFAULT)
    return calibrate(rows, plain, "--hold", ",".join(plain["constants"].keys() - OF_FEATURES))


def fit_framework(rows: list[Row], framework: str, default: Row) -> Row:
    if framework not in FRAMEWORKS:
        return default
    start = {**default, "framework": framework}
    own = [row for row in rows if row["framework"] == framework]
    held = ["usable_memory"] if any(row["is_recipe"] for row in own) else []
    if framework in RESERVED_PEAKS:
        start["constants"] = start["constants"] | {"activation_factor": TEXTBOOK_ACTIVATIONS}
        held += ["activation_factor"]
    return calibrate(own, start, *(f"--hold={name}" for name in held)) if own else start


def predict(rows: list[Row], profile: Row, key: str) -> None:
    for row, estimate in zip(rows, on_table(rows, profile, lambda runs: ["estimate", "--runs", runs]), strict=True):
        row[key] = estimate


def grouped(rows: Iterable[Row], key: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return dict(sorted(groups.items()))


def deal_folds(rows: list[Row], key: str) -> None:
    for index, group in enumerate(grouped(rows, key).values()):
        for row in group:
            row["fold"] = index % FOLDS


def shape(row: Row) -> str:
    """A source and a model's widths. Depth is left out, so that a cut-down model stays with the whole one."""
    widths = [row["model"][key] for key in ("hidden_size", "num_attention_heads", "intermediate_size")]
    return " ".join(map(str, [row["source"], *widths]))


def cross_validate(rows: list[Row]) -> None:
    """Gives each row a `held_out` estimate, fitted without its fold, and an `unknown` one, without its framework."""
    for fold in range(FOLDS):
        training = [row for row in rows if row["fold"] != fold]
        default = fit_default(training)
        for framework, held in grouped((row for row in rows if row["fold"] == fold), "framework").items():
            predict(held, fit_framework(training, framework, default), "held_out")
    for framework, held in grouped(rows, "framework").items():
        predict(held, fit_default([row for row in rows if row["framework"] != framework]), "unknown")


def timed(rows: list[Row]) -> list[Row]:
    steady = [row for row in rows if row.get("step_seconds") and not row.get("time_noisy")]
    return [row for row in steady if not row["is_recipe"] or row["step_seconds"] >= SHORTEST_RECIPE_STEP]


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


def recipe_row(name: str, rows: list[Row]) -> str:
    time = errors(timed(rows), "held_out", "step_seconds")
    complete = [row["held_out"] for row in rows if row.get("recipe_complete")]
    passing = sum(estimate["fits"] and not estimate["rejected"] for estimate in complete)
    cells = [
        name,
        f"{len(rows)} ({len(time)})",
        median(time),
        f"{time[len(time) * 9 // 10]:.1%}" if time else "-",
        f"{passing} of {len(complete)}" if complete else "-",
    ]
    return f"| {' | '.join(cells)} |"


def print_recipes(rows: list[Row]) -> None:
    kinds = {
        "on Ascend": [row for row in rows if row["cluster"].startswith("ascend")],
        "with experts": [row for row in rows if "num_experts_per_tok" in row["model"]],
        "all": rows,
    }
    print()
    for name, own in (grouped(rows, "source") | kinds).items():
        print(recipe_row(name, own))
    for row in rows:
        estimate = row["held_out"]
        if row.get("recipe_complete") and (estimate["rejected"] or not estimate["fits"]):
            print(f"{row['id']}: {estimate['rejected'] or format(estimate['headroom_gib'], '.1f') + ' GiB'}")
    resident = [
        abs(sum(row["held_out"]["memory"][part] for part in ("weights", "gradients", "optimizer")) / measured - 1)
        for row in rows
        if (measured := row.get("resident_gib"))
    ]
    print(f"Memory after a step, median error: {median(resident)} on {len(resident)} recipes")


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.2), layout="constrained")
    runs = [row for row in rows if not row["is_recipe"]]
    panels = [("step_seconds", "step time (s)", timed(rows)), ("peak_memory_gib", "peak memory (GiB)", runs)]
    sources = sorted(grouped(rows, "source").items(), key=lambda item: -len(item[1]))
    for axes, (key, label, chosen) in zip(figure.subplots(1, 2), panels, strict=True):
        for colour, (source, _) in enumerate(sources):
            points = [(row[key], row["held_out"][key]) for row in chosen if row["source"] == source and row.get(key)]
            if points:
                axes.scatter(
                    *zip(*points, strict=True),
                    s=12,
                    alpha=0.7,
                    linewidths=0,
                    color=colormaps["tab20"](colour % 20),
                    label=source,
                )
        ends = [extreme(row[key] for row in chosen if row.get(key)) for extreme in (min, max)]
        axes.fill_between(ends, [end / 1.25 for end in ends], [end * 1.25 for end in ends], color="0.92", zorder=0)
        axes.plot(ends, ends, color="0.3", linewidth=0.7)
        axes.set(xscale="log", yscale="log", xlabel=f"measured {label}", ylabel=f"predicted {label}")
        axes.legend(fontsize=7, frameon=False)
    figure.savefig(path, dpi=110)


def fitted_source(profiles: dict[str, dict[str, float]]) -> str:
    """A row for each constant, and a column for each framework in the order of `Framework::ALL`."""
    # The frameworks' names are wider than their columns, so they take turns on three lines.
    header = [" " * (24 + 8 * line) + "".join(f"{name:24}" for name in list(profiles)[line::3]) for line in range(3)]
    lines = [f"//{line}".rstrip() for line in header]
    for constant in profiles["Generic"]:
        figures = " ".join(f"{float(f'{profile[constant]:.4g}')},".ljust(7) for profile in profiles.values())
        lines.append(f"{constant.title().replace('_', '') + ' =>':25}[{figures.rstrip(', ')}],")
    rows = "".join(f"        {line}\n" for line in lines)
    return (
        "//! The constants of the built-in profiles.\n"
        "//! Written by `xtask/accuracy/measure.py --fitted`; do not edit.\n\n"
        "use crate::Constant::{self, *};\nuse crate::Framework;\n\n"
        "#[rustfmt::skip]\n#[allow(clippy::approx_constant)]\n"
        "pub(crate) fn by_framework(constant: Constant) -> [f64; Framework::ALL.len()] {\n"
        f"    match constant {{\n{rows}    }}\n}}\n"
    )


def write_fitted(rows: list[Row], path: Path) -> None:
    default = fit_default(rows)
    profiles = {"Generic": default} | {name: fit_framework(rows, key, default) for key, name in FRAMEWORKS.items()}
    path.write_text(fitted_source({name: profile["constants"] for name, profile in profiles.items()}))


def read(path: Path, is_recipe: bool) -> list[Row]:
    return [json.loads(line) | {"is_recipe": is_recipe} for line in path.read_text().splitlines() if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Cross-validate the planner on measured runs.")
    parser.add_argument("runs", type=Path)
    parser.add_argument("recipes", type=Path)
    parser.add_argument("--picks", action="store_true", help="only compare plan's picks with the vendors' layouts")
    parser.add_argument("--plot", type=Path, help="draw predicted against measured")
    parser.add_argument("--fitted", type=Path, help="fit all runs, and write cost-model/src/profile/fitted.rs here")
    arguments = parser.parse_args()
    runs, recipes = read(arguments.runs, is_recipe=False), read(arguments.recipes, is_recipe=True)
    if arguments.picks:
        print_picks(timed(recipes))
        return
    deal_folds(runs, "sweep")
    for row in recipes:
        row["shape"] = shape(row)
    deal_folds(recipes, "shape")
    rows = runs + recipes
    if arguments.fitted:
        write_fitted(rows, arguments.fitted)
    cross_validate(rows)
    print_tables(runs)
    print_recipes(recipes)
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
