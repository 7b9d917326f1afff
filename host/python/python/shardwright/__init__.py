"""Distributed training whose bits do not depend on the cluster.

This module needs no other package. `shardwright.torch` and `shardwright.transformers` need those that they name.
"""

from shardwright._drift import Drift, find_drift
from shardwright._native import __version__

__all__ = ["Drift", "__version__", "find_drift"]
