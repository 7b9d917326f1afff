"""Starting PyTorch ranks, with one thread each and traffic on loopback."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def torchrun(ranks: int, arguments: Sequence[str]) -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1", "--master-port", str(port)]
    return [sys.executable, "-m", "torch.distributed.run", *flags, *arguments]


def output(command: Sequence[str]) -> list[str]:
    """The lines that a command prints. What it says besides is shown only if it fails."""
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    return done.stdout.splitlines()
