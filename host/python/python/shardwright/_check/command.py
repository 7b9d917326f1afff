"""The check from its start to its report."""

import argparse
import contextlib
import json
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

from shardwright._check import report, runner
from shardwright._check.job import Job, start
from shardwright._check.rows import ROWS, Row
from shardwright._check.runner import Outcome
from shardwright.torch._group import digest, machine

_FAREWELL = timedelta(seconds=10)


def check(options: argparse.Namespace) -> int:
    """Runs the rows, and returns the exit status. Only the first rank prints and writes."""
    rows = _chosen(options.only)
    if options.output is not None and os.environ.get("RANK", "0") == "0":
        _check_output(options.output)
    # A back end that gave up first might end the process, and the report with it.
    job = start(options.device, options.backend, timedelta(seconds=2 * options.timeout + 60))
    shows_table = job.rank == 0 and not options.json
    if shows_table:
        print(f"{job.ranks} {'rank' if job.ranks == 1 else 'ranks'} on {job.device.type}, over {job.backend}\n")
    width = max(len(row.name) for row in rows)
    results = []
    stopped_by = None
    for row in rows:
        if stopped_by is None:
            # What the libraries print must not end up among the JSON.
            with contextlib.redirect_stdout(sys.stderr):
                outcome = runner.run(job, row, options.timeout)
            stopped_by = None if outcome.is_in_step else row.name
        else:
            outcome = Outcome("skipped", f"the ranks are out of step since {stopped_by}")
        results.append(_result(row, outcome))
        if shows_table:
            words = results[-1]["detail"] or row.promise
            print(f"{row.name:{width}}  {outcome.status:7}  {words}", flush=True)

    counts = Counter(result["status"] for result in results)
    if shows_table:
        print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped", flush=True)
    # OpenMP keeps a count of threads for each thread, and only a new one has that of the rows.
    with ThreadPoolExecutor(1) as pool:
        own = json.dumps([digest(machine()), pool.submit(report.describe, job).result()])
    with contextlib.suppress(RuntimeError):
        job.store.set(f"rank {job.rank}", own)
    if job.rank == 0:
        text = json.dumps(_report(job, own, results), indent=2)
        if options.json:
            print(text, flush=True)
        if options.output is not None:
            options.output.write_text(text + "\n", encoding="utf-8")
    _part(job)
    if counts["failed"]:
        return 1
    if not counts["passed"]:
        raise ValueError("none of the chosen rows can run in this job")
    return 0


def _chosen(starts: list[str]) -> list[Row]:
    for prefix in starts:
        if not any(row.name.startswith(prefix) for row in ROWS):
            raise ValueError(f"no row starts with {prefix!r}; the rows are {', '.join(row.name for row in ROWS)}")
    return [row for row in ROWS if not starts or row.name.startswith(tuple(starts))]


def _check_output(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write the report to {path}")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(64)
        if head and report.FORMAT.encode() not in head:
            raise ValueError(f"{path} exists and is not a report of the check")


def _result(row: Row, outcome: Outcome) -> dict[str, Any]:
    return {
        "name": row.name,
        "promise": row.promise,
        "status": outcome.status,
        "detail": report.scrubbed(outcome.detail),
        "raised_at": outcome.raised_at,
        "comparisons": outcome.comparisons,
        "seconds": outcome.seconds,
    }


def _report(job: Job, own: str, results: list[dict[str, Any]]) -> dict[str, Any]:
    """Ranks that are alike are described once. One that has died is left out."""
    keys = {rank: f"rank {rank}" for rank in range(1, job.ranks)}
    described = {0: json.loads(own)}
    _meet(job, list(keys.values()))
    with contextlib.suppress(RuntimeError):
        described |= {rank: json.loads(job.store.get(key)) for rank, key in keys.items() if job.store.check([key])}
    kinds: dict[str, dict[str, Any]] = {}
    for rank, (_, description) in described.items():
        kinds.setdefault(json.dumps(description), {"ranks": []} | description)["ranks"].append(rank)
    return {
        "format": report.FORMAT,
        "version": 1,
        "passed": {result["status"] for result in results} - {"skipped"} == {"passed"},
        "ranks": job.ranks,
        "ranks_by_machine": list(Counter(place for place, _ in described.values()).values()),
        "device": job.device.type,
        "backend": job.backend,
        "leaves": job.leaves,
        "processes": list(kinds.values()),
        "rows": results,
    }


def _part(job: Job) -> None:
    """A launcher ends all ranks once one has failed, so none leaves before the report is out."""
    if job.rank == 0:
        with contextlib.suppress(RuntimeError):
            job.store.set("reported", "")
    else:
        _meet(job, ["reported"], 3 * _FAREWELL)


def _meet(job: Job, keys: list[str], patience: timedelta = _FAREWELL) -> None:
    if keys:
        with contextlib.suppress(RuntimeError):
            job.store.wait(keys, patience)
