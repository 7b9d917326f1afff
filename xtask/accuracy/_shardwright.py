"""Runs the binary that $SHARDWRIGHT names."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def answers(arguments: list[str]) -> list[Row]:
    """Each line of its JSON. A negative answer, such as that nothing fits, is no failure."""
    command = [os.environ.get("SHARDWRIGHT", "shardwright"), "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        raise SystemExit(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def stated(row: Row) -> Row:
    """A row without what these scripts have added to it."""
    added = ("is_recipe", "fold", "shape", "group", "held_out", "unknown")
    return {key: value for key, value in row.items() if key not in added}


def on_table(rows: list[Row], profile: Row | None, command: Callable[[str], list[str]]) -> list[Row]:
    """Runs a command on the path of a table of these rows, under a profile if one is given."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "runs.jsonl").write_text("".join(json.dumps(stated(row)) + "\n" for row in rows))
        arguments = command(f"{folder}/runs.jsonl")
        if profile:
            Path(folder, "profile.json").write_text(json.dumps(profile))
            arguments += ["--profile", f"{folder}/profile.json"]
        return answers(arguments)
