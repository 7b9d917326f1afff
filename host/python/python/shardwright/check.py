"""`python -m shardwright.check`, alone or under `torchrun`, tries each promise on your devices and process group."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def _seconds(text: str) -> float:
    seconds = float(text)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"it must be a positive number of seconds, not {text}")
    return seconds


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m shardwright.check",
        description="Try each promise of shardwright.torch on this job's devices, against one process.",
        epilog="The exit status is 0 if no row fails, 1 if one does, and 2 if the check cannot start.",
    )
    parser.add_argument("--device", help="such as cpu, cuda or npu; by default the accelerator, if there is one")
    parser.add_argument(
        "--backend", help="as for init_process_group; by default the device's own, or gloo if ranks share a device"
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="ROW", help="run the rows whose names start so")
    parser.add_argument("--timeout", type=_seconds, default=120.0, metavar="SECONDS", help="for each row; 120")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, in place of the table")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the report as JSON to this file")
    return parser


def _main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        from shardwright._check.command import check
    except ImportError as error:
        print(f"error: the check needs PyTorch 2.6 or later: {error}", file=sys.stderr)
        return 2
    try:
        return check(options)
    except Exception as error:
        # Status 1, which Python would give, says that a promise is broken.
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    status = _main()
    sys.stdout.flush()
    sys.stderr.flush()
    # A row may still be stuck in a collective, and an orderly exit would wait for it.
    os._exit(status)
