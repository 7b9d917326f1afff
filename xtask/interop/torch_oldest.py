"""The wheel's own tests pass on the oldest PyTorch that it supports.

`SHARDWRIGHT_OLDEST_VENV` names an environment to use in place of our own.
"""

import os
import re
import sys
import venv
from pathlib import Path

from _torchrun import output

OLDEST = re.findall(r'"torch>=([\d.]+)"', Path("pyproject.toml").read_text())[0]


def main() -> None:
    folder = Path(os.environ.get("SHARDWRIGHT_OLDEST_VENV", "target/tools/oldest-torch"))
    python = str(folder / "bin/python")
    if not folder.exists():
        venv.create(folder, with_pip=True)
    output([python, "-m", "pip", "install", "--quiet", f"torch=={OLDEST}", "numpy", "pytest", ".[transformers]"])
    summary = output([python, "-m", "pytest", "--quiet", "-p", "no:cacheprovider"])[-1]
    if " passed" not in summary:
        sys.exit(summary)
    print(f"on PyTorch {OLDEST}: {summary}")


if __name__ == "__main__":
    main()
