"""`python -m shardwright.drift A B` names the first step and tensor at which two fingerprint logs differ."""

import argparse
import sys

from shardwright._drift import find_drift


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m shardwright.drift", description="Find where two runs part.")
    parser.add_argument("logs", nargs=2, metavar="LOG", help="a file that shardwright.torch.FingerprintLog wrote")
    try:
        drift = find_drift(*parser.parse_args().logs)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(drift or "the runs agree at every step that both logged")
    return 1 if drift else 0


if __name__ == "__main__":
    sys.exit(_main())
