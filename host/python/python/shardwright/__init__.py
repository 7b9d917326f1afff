"""Distributed training whose bits do not depend on the cluster: plans, checkpoints and sums.

This module needs no other package. `shardwright.torch` and `shardwright.transformers` need those that they name.
"""

from shardwright import serving
from shardwright._checkpoint import Array, Checkpoint, TensorInfo
from shardwright._checkpoint import open as open
from shardwright._commands import ShardwrightWarning, diff, estimate, groups, plan, reshard
from shardwright._drift import Drift, find_drift
from shardwright._native import __version__
from shardwright._results import Diff, Estimate, Groups, Plan, Resharded, Result

# `open` is left out, so that `from shardwright import *` does not hide Python's own.
__all__ = [
    "Array",
    "Checkpoint",
    "Diff",
    "Drift",
    "Estimate",
    "Groups",
    "Plan",
    "Resharded",
    "Result",
    "ShardwrightWarning",
    "TensorInfo",
    "__version__",
    "diff",
    "estimate",
    "find_drift",
    "groups",
    "plan",
    "reshard",
    "serving",
]
