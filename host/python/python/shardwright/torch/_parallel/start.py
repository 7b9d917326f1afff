"""`parallelize`: checking a model and a layout on every rank, and then cutting the model."""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwright import _native
from shardwright.torch import _hazards, _updates
from shardwright.torch._fingerprint import fingerprint
from shardwright.torch._group import Group, digest
from shardwright.torch._memory import CPU
from shardwright.torch._parallel import probe, weights
from shardwright.torch._parallel.anatomy import dissect, from_path
from shardwright.torch._parallel.cuts import Cuts
from shardwright.torch._parallel.grid import ALONE
from shardwright.torch._parallel.layout import Given, Layout, read_layout
from shardwright.torch._parallel.model import ParallelModel
from shardwright.torch._parallel.network import check_degrees
from shardwright.torch._parallel.pipeline import works_on_hosts
from shardwright.torch._parallel.stage import Setting

_DTYPES = (torch.float32, torch.bfloat16, torch.float64)


def parallelize(
    model: Any,
    cuts: Cuts,
    layout: Given = None,
    group: dist.ProcessGroup | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> ParallelModel:
    """Spreads a transformers language model over the ranks, so that it trains to the bits of one process.

    All ranks of `group` call it together. Build the optimizer from the result.

    Args:
        model: The path of a checkpoint, of which each rank reads only its own pieces; or a model, whose weights move
            into the result. One on the meta device has none until you load or `initialize` them.
        cuts: The pieces of the work, which decide the bits.
        layout: Who computes them: a plan, the path of a saved layout, or a dict of `tp`, `cp`, `pp`, `fsdp`, `ep`,
            `vpp`, `stage_layers` and `recompute`. Data parallelism takes the ranks that remain.
        group: All ranks by default.
        dtype: That of the weights; by default the model's own, which a checkpoint has in its config.
        device: By default the model's, or else the present accelerator of the group, or else the CPU.

    Raises:
        TypeError: The model has a module that cannot be cut, or does something that is not reproduced.
        ValueError: A degree is above its number of pieces, or the layout does not fit the ranks.
    """
    ranks = Group.of(group)
    own, summaries = ranks.prepared(
        lambda: _prepare(model, cuts, layout, ranks, dtype, device),
        lambda own: own.summary(cuts, ranks),
        "parallelize its model",
    )
    if len(calls := sorted({call for call, _ in summaries})) > 1:
        raise RuntimeError(f"ranks disagree: some parallelize {calls[0]}, and others {calls[1]}")
    first = summaries[0][1]
    for _, other in summaries:
        if name := next((name for name in first | other if first.get(name) != other.get(name)), None):
            raise ValueError(f"the ranks' models differ in {name}; seed them alike, or pass a checkpoint's path")
    _hazards.meet([ranks], own.stock, own.device)
    result = ParallelModel(own.stock, cuts, own.layout, ranks, own.dtype, own.device)
    if own.stock is not model:
        ranks.outcomes(lambda: weights.read(model, result, cuts), "read its weights")
    # The stock model will not be trained. Without its weights, it cannot be saved or stepped by mistake.
    own.stock.to("meta")
    _updates.watch(result)
    return result


class _Prepared(NamedTuple):
    stock: Any
    layout: Layout
    dtype: torch.dtype
    device: torch.device

    def summary(self, cuts: Cuts, ranks: Group) -> tuple[str, dict[str, str]]:
        """What all ranks must have alike: the call, and the weights if there are any."""
        stock = self.stock
        frozen = digest(str([name for name, one in stock.named_parameters() if not one.requires_grad]))
        model = f"{type(stock).__name__} in {self.dtype}, training={stock.training}, frozen {frozen:x}"
        is_compared = ranks.size > 1 and not next(stock.parameters()).is_meta
        return f"{model}, {cuts}, {self.layout}", fingerprint(stock) if is_compared else {}


def _prepare(
    model: Any, cuts: Cuts, given: Given, ranks: Group, dtype: torch.dtype | None, device: torch.device | str | None
) -> _Prepared:
    """Refuses all that one rank can judge by itself."""
    if not isinstance(cuts, Cuts):
        raise TypeError(f"cuts must be a sw.Cuts, not {type(cuts).__name__}")
    stock = from_path(model, dtype) if isinstance(model, str | os.PathLike) else model
    anatomy = dissect(stock)
    like = next(stock.parameters())
    dtype = dtype or like.dtype
    if dtype not in _DTYPES:
        raise TypeError(f"weights of {dtype} would need a scaled loss; pass dtype=torch.float32")
    usual = torch.device(ranks.accelerator or CPU) if like.is_meta else like.device
    device = torch.empty(0, device=device or usual).device
    _hazards.settle(device)
    layout = read_layout(given, ranks.size, anatomy.depth, stock.is_activation_checkpointing)
    if layout.pp > 1 and ranks.wire(device) == CPU and not works_on_hosts():
        raise ValueError(f"the pipelines of PyTorch {torch.__version__} hang on a CPU's back end; use a later one")
    probe.check(stock, _alone)
    check_degrees(stock, cuts, layout)
    return _Prepared(stock, layout, dtype, device)


def _alone(miniature: Any) -> ParallelModel:
    """Two stages show whether anything but the hidden states passes from one layer to the next."""
    depth = dissect(miniature).depth
    stages = [end - start for start, end in _native.even_runs(depth, 2)]
    layout = read_layout({"stage_layers": stages}, 1, depth, False)
    return _Miniature(miniature, probe.CUTS, layout, ALONE, torch.float64, CPU)


class _Miniature(ParallelModel):
    """It is compared only to rounding, so neither the process's settings nor its kernels matter."""

    def _check(self, setting: Setting) -> None:
        pass
