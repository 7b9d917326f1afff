"""Runs the Python blocks of the manual's page on the wheel."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness import on_ranks

ROOT = Path(__file__).parents[3]


def test_the_page_on_python(tmp_path):
    alone, in_a_job = (ROOT / "docs/python.md").read_text().split("## With PyTorch")
    scripts = ["".join(re.findall(r"```python\n(.*?)```", part, re.DOTALL)) for part in (alone, in_a_job)]
    assert all(scripts)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    subprocess.run([sys.executable, "-W", "error", "-c", scripts[0]], cwd=tmp_path, check=True)
    on_ranks(4, lambda _: exec(scripts[1], {}), before=lambda _: os.chdir(tmp_path))
