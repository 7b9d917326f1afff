"""PyTorch training that keeps its bits when the cluster changes.

import shardwright.torch as sw

leaves = sw.Leaves(model, 24)
for step in range(steps):
    for leaf in leaves:
        sw.seed_leaf(step, leaf)
        leaves.backward(model(**batch(step, leaf)).loss)
    sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
"""

from shardwright.torch import _backend
from shardwright.torch._boxes import RankShards
from shardwright.torch._collectives import all_gather, all_reduce, barrier, broadcast, reduce, reduce_scatter
from shardwright.torch._data import LeafSampler, seed_leaf
from shardwright.torch._fingerprint import FingerprintLog, fingerprint
from shardwright.torch._hazards import settle
from shardwright.torch._leaves import Leaves
from shardwright.torch._loading import Loaded, load_checkpoint
from shardwright.torch._mesh import device_mesh
from shardwright.torch._norm import clip_grad_norm_
from shardwright.torch._parallel.cuts import Cuts
from shardwright.torch._parallel.model import ParallelModel
from shardwright.torch._parallel.start import parallelize
from shardwright.torch._pieces import full_tensors
from shardwright.torch._risks import ReproducibilityWarning, accept_risk
from shardwright.torch._tensor_parallel import tensor_parallel
from shardwright.torch._weight_sync import WeightSync

__all__ = [
    "Cuts",
    "FingerprintLog",
    "LeafSampler",
    "Leaves",
    "Loaded",
    "ParallelModel",
    "RankShards",
    "ReproducibilityWarning",
    "WeightSync",
    "accept_risk",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "clip_grad_norm_",
    "device_mesh",
    "fingerprint",
    "full_tensors",
    "load_checkpoint",
    "parallelize",
    "reduce",
    "reduce_scatter",
    "seed_leaf",
    "settle",
    "tensor_parallel",
]

_backend.register()
