# mypy: allow-untyped-calls
"""The record of each family's tensors, against what transformers builds and saves.

The tests of `model_tensors` and of the split rules compare with that record. `--write` makes it afresh.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from _checkpoints import ranks, require
from _families import Config, build, configs
from transformers.utils import logging

RECORD = Path("host/reshard-io/tests/checkpoints/tensors-by-family.jsonl")


def describe(config: Config) -> dict[str, Any]:
    model = build(config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        (saved,) = ranks(Path(folder))
    live = model.state_dict()
    for tied in model.all_tied_weights_keys:
        del live[tied]
    entry = {"config": config, "saved": {name: list(saved[name].shape) for name in saved}}
    if live.keys() != saved.keys():
        entry["live"] = {name: list(live[name].shape) for name in live}
    return entry


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    entries = [describe(config) for config in configs()]
    if "--write" in sys.argv:
        RECORD.write_text("".join(json.dumps(entry, sort_keys=True, separators=(",", ":")) + "\n" for entry in entries))
    for entry, line in zip(entries, RECORD.read_text().splitlines(), strict=True):
        require(entry == json.loads(line), f"the tensors of {entry['config']}")
    print(f"the recorded tensors of {len(entries)} configs are those of transformers")


if __name__ == "__main__":
    main()
