"""Runs a row on all ranks, and ends even if some of them do not.

A row runs on a thread of its own, and the ranks' outcomes meet in the store, which needs no process group.
"""

import json
import threading
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from shardwright._check.findings import Findings
from shardwright._check.job import Job
from shardwright._check.rows import Row

_POLL_SECONDS = 0.02
# How long the other ranks may take to end a row, once one has raised.
GRACE_SECONDS = 10.0


@dataclass
class Outcome:
    """What became of a row, on one rank or on all."""

    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    comparisons: int = 0
    seconds: float = 0.0
    raised_at: str | None = None
    is_in_step: bool = True
    """Whether the ranks can go on to another row."""


def run(job: Job, row: Row, timeout: float) -> Outcome:
    """The first rank judges, and the others take its word."""
    start = time.monotonic()
    own: list[Outcome] = []
    thread = threading.Thread(target=lambda: own.append(_attempt(job, row)), daemon=True)
    thread.start()
    heard: dict[int, Outcome] = {}
    verdict_key = f"{row.name}/verdict"
    deadline = start + timeout
    try:
        while not job.store.check([verdict_key]):
            if own:
                job.store.set(f"{row.name}/{job.rank}", json.dumps(asdict(own.pop())))
            if job.rank == 0:
                heard |= _listen(job, row, heard)
                if any(outcome.raised_at for outcome in heard.values()):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                if len(heard) == job.ranks or time.monotonic() > deadline:
                    verdict = _judge(heard, job.ranks)
                    verdict.seconds = round(time.monotonic() - start, 2)
                    job.store.set(verdict_key, json.dumps(asdict(verdict)))
                    return verdict
            elif time.monotonic() > deadline + timeout:
                return Outcome("failed", "rank 0 does not answer", is_in_step=False)
            time.sleep(_POLL_SECONDS)
        return Outcome(**json.loads(job.store.get(verdict_key)))
    except RuntimeError as error:
        return Outcome("failed", f"the job's store is gone: {error}", is_in_step=False)


def _attempt(job: Job, row: Row) -> Outcome:
    findings = Findings()
    try:
        for obstacle in row.obstacles:
            if reason := obstacle(job):
                return Outcome("skipped", reason)
        job.select_device()
        row.run(job, findings)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
        return Outcome("failed", f"{type(error).__name__}: {error}", findings.compared, raised_at=place)
    if findings.faults:
        count = f"; {len(findings.faults)} of {findings.compared} comparisons fail"
        return Outcome("failed", findings.faults[0] + count, findings.compared)
    if findings.compared == 0:
        return Outcome("failed", "it compared nothing")
    return Outcome("passed", findings.note, findings.compared)


def _listen(job: Job, row: Row, heard: dict[int, Outcome]) -> dict[int, Outcome]:
    keys = {rank: f"{row.name}/{rank}" for rank in range(job.ranks) if rank not in heard}
    return {rank: Outcome(**json.loads(job.store.get(key))) for rank, key in keys.items() if job.store.check([key])}


def _judge(heard: dict[int, Outcome], ranks: int) -> Outcome:
    """`heard` is in the order of arrival, so an error comes before those that it caused on other ranks."""
    silent = [rank for rank in range(ranks) if rank not in heard]
    failed = [rank for rank, outcome in heard.items() if outcome.status == "failed"]
    skipped = [rank for rank, outcome in heard.items() if outcome.status == "skipped"]
    comparisons = sum(outcome.comparisons for outcome in heard.values())
    # Ranks that all left a row at the same line have made the same calls.
    ends = {(outcome.raised_at, outcome.status == "skipped") for outcome in heard.values()}
    is_in_step = not silent and len(ends) == 1
    if not (silent or failed) and is_in_step:
        return Outcome(heard[0].status, heard[0].detail, comparisons)
    problems = []
    raised_at = None
    if failed:
        first = next((rank for rank in failed if heard[rank].raised_at), min(failed))
        raised_at = heard[first].raised_at
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        problems.append(f"rank {first}{others}: {heard[first].detail}")
    if 0 < len(skipped) < ranks:
        problems.append(f"rank {skipped[0]} skipped it, as {heard[skipped[0]].detail}")
    if silent:
        problems.append(f"{len(silent)} of {ranks} ranks did not end in time, such as rank {silent[0]}")
    return Outcome("failed", "; ".join(problems), comparisons, raised_at=raised_at, is_in_step=is_in_step)
