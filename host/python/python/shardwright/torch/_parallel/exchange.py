"""Moving activations between ranks without changing them, forwards and backwards."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.torch._collectives import reduce_in_place
from shardwright.torch._group import Group
from shardwright.torch._kernels import as_bytes
from shardwright.torch._parallel.grid import ALONE
from shardwright.torch._partials import Deal
from shardwright.torch._split import tree_sum


def swap(ranks: Group, rows: Tensor, outgoing: Sequence[int] = (), incoming: Sequence[int] = ()) -> Tensor:
    """Sends each rank its run of `rows`, by default one, and returns the runs that arrive."""
    if ranks.size == 1:
        return rows
    outgoing, incoming = outgoing or [1] * ranks.size, incoming or [1] * ranks.size
    sent = rows.to(ranks.wire(rows.device)).contiguous()
    received = sent.new_empty(sum(incoming), *rows.shape[1:])
    size = rows.shape[1:].numel() * rows.element_size()
    arriving, leaving = ([count * size for count in counts] for counts in (incoming, outgoing))
    work = dist.all_to_all_single(
        as_bytes(received), as_bytes(sent), arriving, leaving, group=ranks.process_group, async_op=True
    )
    ranks.wait(work, sent.device)
    return received.to(rows.device)


def gather(ranks: Group, own: Tensor) -> Tensor:
    """Every rank's tensor, a row each."""
    return swap(ranks, own.expand(ranks.size, *own.shape))


def tree(terms: Sequence[Tensor | None], like: Tensor) -> Tensor:
    """The canonical sum of terms that are all here. `None` counts as −0."""
    return tree_sum(Deal(len(terms), ALONE), terms, like.shape, like.dtype, like.device)


class Swap(torch.autograd.Function):
    """`swap`, whose gradients go back the same way."""

    @staticmethod
    def forward(context: Any, rows: Tensor, ranks: Group, outgoing: list[int], incoming: list[int]) -> Tensor:
        context.back = (ranks, incoming, outgoing)
        return swap(ranks, rows, outgoing, incoming).view(-1, *rows.shape[1:])

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ranks, outgoing, incoming = context.back
        return swap(ranks, gradient, outgoing, incoming), None, None, None


def _merged(ranks: Group, part: Tensor) -> Tensor:
    # Other ranks' zeros would turn −0 into +0, so one rank alone does that too.
    whole = (part + 0.0).contiguous()
    reduce_in_place(ranks, whole, "sum")
    return whole


class Merge(torch.autograd.Function):
    """Joins tensors of which each element is zero on all ranks but one. Such a sum is exact in any order."""

    @staticmethod
    def forward(context: Any, part: Tensor, ranks: Group) -> Tensor:
        return _merged(ranks, part)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class MergeGradients(torch.autograd.Function):
    """Passes on a tensor of which each element is used by one rank, and merges its gradients."""

    @staticmethod
    def forward(context: Any, whole: Tensor, ranks: Group) -> Tensor:
        context.ranks = ranks
        return whole.view_as(whole)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _merged(context.ranks, gradient), None
