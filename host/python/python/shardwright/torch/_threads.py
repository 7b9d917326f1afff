"""Who chose the number of threads, on which the bits of a CPU's products and sums depend."""

import contextlib
import functools
import os
import sys

import torch

from shardwright.torch._risks import Hazard

_VARIABLE = "OMP_NUM_THREADS"
_WAS_SET_AT_IMPORT = bool(os.environ.get(_VARIABLE))


def is_unchosen() -> bool:
    """Whether the count comes from the machine's cores, or from a launcher that divides them among its ranks."""
    if os.environ.get("MKL_NUM_THREADS") and torch.backends.mkl.is_available() and not os.environ.get(_VARIABLE):
        # PyTorch prefers this one to what torchrun sets.
        return False
    if not os.environ.get(_VARIABLE):
        return True
    # Lightning sets the variable in the first rank, as it starts the others.
    if not _WAS_SET_AT_IMPORT and not {"lightning", "lightning_fabric"}.isdisjoint(sys.modules):
        return True
    return "ACCELERATE_USE_CPU" in os.environ and _is_set_by_accelerate()


@functools.cache
def _is_set_by_accelerate() -> bool:
    """`accelerate launch` always sets the variable, so only the launcher's own start shows whether the user did."""
    with contextlib.suppress(ImportError):
        import psutil

        with contextlib.suppress(psutil.Error):
            # Between it and a rank there may be mpirun and its proxy.
            for parent in psutil.Process().parents()[:3]:
                words = parent.cmdline()
                if "accelerate" in " ".join(words[:3]) and "launch" in " ".join(words[:4]):
                    is_given = any(word.replace("-", "_").startswith("__num_cpu_threads") for word in words)
                    return not is_given and _VARIABLE not in parent.environ()
    return False


def hazards() -> list[Hazard]:
    """torchrun sets the variable to 1 for several ranks. On one it does not, and the count would then become 1."""
    threads = torch.get_num_threads()
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
    if threads == 1 or not is_torchrun or os.environ.get(_VARIABLE) != "1" or os.environ.get("MKL_NUM_THREADS"):
        return []
    message = f"torch.set_num_threads({threads}) would not hold on one rank; set {_VARIABLE}={threads} in its place"
    return [Hazard("threads", message)]
