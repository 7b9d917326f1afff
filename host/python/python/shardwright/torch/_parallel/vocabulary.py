"""The embedding and the head, cut into the same slices. No logits travel between ranks in training."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright import _native
from shardwright.torch._group import Group
from shardwright.torch._parallel.exchange import Merge
from shardwright.torch._partials import Deal
from shardwright.torch._split import narrow_copy


class Vocabulary:
    def __init__(self, stock: nn.Embedding, slices: int, ranks: Group) -> None:
        self.size = len(stock.weight)
        self.runs = _native.Pieces.slices(self.size, slices).columns()
        self.deal = Deal(len(self.runs), ranks)
        self.own = [range(*self.runs[number]) for number in self.deal.own]
        self._padding = -1 if stock.padding_idx is None else stock.padding_idx
        self._stock: Any = narrow_copy(stock, {})
        self._stock.padding_idx = None

    def embed(self, weights: Sequence[Tensor], tokens: Tensor) -> Tensor:
        rows = weights[0].new_zeros(())
        for run, weight in zip(self.own, weights, strict=True):
            within, is_own = _within(tokens, run)
            found = F.embedding(within, weight, run.index(self._padding) if self._padding in run else None)
            rows = found.where(is_own[..., None], rows)
        # The stock module may scale its rows, so it looks them up once more, in a table of only these.
        vars(self._stock)["weight"] = Merge.apply(rows, self.deal.group).flatten(0, 1)
        try:
            embedded: Tensor = self._stock(torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape))
        finally:
            del vars(self._stock)["weight"]
        return embedded

    def summary(self, place: int, logits: Tensor, targets: Tensor) -> Tensor:
        """For one of this rank's slices: the log-sum-exp of its logits, and the target's logit if it has that."""
        within, is_own = _within(targets, self.own[place])
        picked = logits.gather(-1, within[..., None])[..., 0]
        return torch.stack([_log_sum_exp(logits), picked.where(is_own, 0)], -1)

    def log_probs(self, summaries: Sequence[Tensor]) -> Tensor:
        own = self.deal.own
        placed = F.pad(torch.stack(list(summaries), -1), (own.start, self.deal.count - own.stop))
        totals, picked = Merge.apply(placed, self.deal.group).unbind(-2)
        log_probs: Tensor = picked.sum(-1) - _log_sum_exp(totals)
        return log_probs

    def whole(self, logits: Sequence[Tensor]) -> Tensor:
        """All slices' logits, from this rank's."""
        placed = F.pad(torch.cat(list(logits), -1), (self.own[0].start, self.size - self.own[-1].stop))
        whole: Tensor = Merge.apply(placed, self.deal.group)
        return whole


def _within(tokens: Tensor, run: range) -> tuple[Tensor, Tensor]:
    shifted = tokens - run.start
    within = shifted.clamp(0, len(run) - 1)
    return within, within == shifted


def _log_sum_exp(values: Tensor) -> Tensor:
    """From operations that the sampler's kernels can replace."""
    top = values.detach().amax(-1, keepdim=True)
    return (values - top).exp().sum(-1).log() + top[..., 0]
