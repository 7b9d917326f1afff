"""One training step: reading its leaves, their losses, and their passes through the stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.torch._collectives import reduce_in_place
from shardwright.torch._data import seed_leaf
from shardwright.torch._group import digest
from shardwright.torch._memory import Pool
from shardwright.torch._outside import graph_of, trained_tensors
from shardwright.torch._parallel.batches import KEYS, Leaf
from shardwright.torch._parallel.exchange import gather, tree
from shardwright.torch._parallel.gradients import Gradients
from shardwright.torch._parallel.network import Network
from shardwright.torch._parallel.stage import Carried, Setting, Visit, rounds
from shardwright.torch._partials import Deal

Batch = Callable[[int, int], Mapping[str, Any]]
Loss = Callable[[Tensor, dict[str, Any]], Tensor]


class Balancing(NamedTuple):
    """The settings of the auxiliary loss that spreads tokens over the experts."""

    experts: int
    top_k: int
    coefficient: float

    def loss(self, tally: Tensor) -> Tensor:
        counts, probabilities = tally
        tokens = (counts.sum() / self.top_k).clamp(min=1)
        return self.coefficient * self.experts * (counts / tokens * (probabilities / tokens)).sum()


def new_leaf(network: Network, batch: Mapping[str, Any], device: torch.device) -> Leaf:
    if not isinstance(batch, Mapping):
        raise TypeError(f"a batch is a dict with input_ids and labels, not {type(batch).__name__}")
    return Leaf(batch, network.cuts, rounds(network) * network.grid.cp.size, network.vocabulary.size, device)


def whole_rows(network: Network, carried: Sequence[Carried]) -> Tensor:
    """The log-probabilities of all chunks side by side, from those of this rank's."""
    by_rank = gather(network.grid.cp, torch.stack([one.hidden for one in carried]))
    return by_rank.permute(2, 1, 0, 3).flatten(1)


class Step:
    def __init__(
        self,
        network: Network,
        setting: Setting,
        batch: Batch,
        loss: Loss | None,
        balancing: Balancing | None,
        pool: Pool,
    ) -> None:
        self.network = network
        self.setting = setting
        self._loss = loss
        self._balancing = balancing
        grid = network.grid
        deal = Deal(network.cuts.leaves, grid.replicas)
        self.passes = -(-len(deal.own) // grid.turns)
        self._numbers = deal.own[grid.turn :: grid.turns]
        self._leaves: list[Leaf] = []
        self._count = self._agree(grid.world.outcomes(lambda: self._read(batch), "read its batches"))
        tokens = torch.zeros(1, 2, dtype=torch.long)
        self._spare = new_leaf(network, {"input_ids": tokens}, setting.device)
        self._losses = torch.zeros(network.cuts.leaves, dtype=setting.wide_dtype, device=setting.device)
        self._visits: dict[tuple[int, int], Visit] = {}
        self._wanted: dict[int, Sequence[Carried]] = {}
        self._finished = dict.fromkeys(network.stages, 0)
        self.gradients = Gradients(network, deal, pool, setting.device)

    def _read(self, batch: Batch) -> tuple[str, dict[int, tuple[int, int]]]:
        """The call, and each leaf's number of labelled tokens with a digest of it."""
        found = {}
        for number in self._numbers:
            seed_leaf(self.setting.step, number, digest(f"{self.setting.seed} batch"))
            leaf = new_leaf(self.network, batch(self.setting.step, number), self.setting.device)
            if "labels" not in leaf.given:
                raise ValueError(f"leaf {number} has no labels")
            if self._loss is None and (unknown := [key for key in leaf.batch if key not in KEYS]):
                raise ValueError(f"leaf {number} has {unknown[0]}, and a step reads only {', '.join(KEYS)}")
            self._leaves.append(leaf)
            found[number] = (leaf.count, leaf.digest() if self.network.grid.world.size > 1 else 0)
        setting = self.setting
        return f"step {setting.step} with seed {setting.seed} and autocast {setting.precision}", found

    def _agree(self, by_rank: list[tuple[str, dict[int, tuple[int, int]]]]) -> int:
        """The number of labelled tokens in the step."""
        if len(calls := sorted({call for call, _ in by_rank})) > 1:
            raise RuntimeError(f"ranks disagree: some called {calls[0]}, and others {calls[1]}")
        leaves: dict[int, tuple[int, int]] = {}
        for _, found in by_rank:
            for number, own in found.items():
                if leaves.setdefault(number, own) != own:
                    raise ValueError(
                        f"batch({self.setting.step}, {number}) differs between ranks; it must follow only those two"
                    )
        return sum(count for count, _ in leaves.values())

    def leaf(self, index: int) -> Leaf:
        """That of a pass. A lane without one runs a spare pass, which only keeps it in step with the others."""
        return self._leaves[index] if index < len(self._leaves) else self._spare

    def blank(self, index: int) -> list[Carried]:
        return [self.setting.blank(self.leaf(index), self.network.width)] * rounds(self.network)

    def forward(self, stage: int, index: int, carried: Sequence[Carried]) -> Sequence[Carried]:
        number = self._numbers[index] if index < len(self._numbers) else -1
        visit = self._visits[stage, index] = Visit(self.network, stage, self.leaf(index), number, self.setting)
        with torch.enable_grad():
            carried = visit.forward(carried)
            if stage == self.network.last_stage and number >= 0:
                self._wanted[index] = self._differentiate_loss(self.leaf(index), number, carried)
            elif stage == self.network.last_stage:
                self._wanted[index] = [Carried(*map(torch.zeros_like, one)) for one in carried]
        return carried

    def backward(self, stage: int, index: int, given: Sequence[Carried]) -> Sequence[Carried]:
        """The last stage takes its gradients from the loss, and not from `given`."""
        if index != self._finished[stage]:
            raise RuntimeError(f"the pipeline's schedule ends pass {index} before pass {self._finished[stage]}")
        self._finished[stage] += 1
        given = self._wanted.pop(index) if stage == self.network.last_stage else given
        return self._visits.pop((stage, index)).backward(given, self.gradients)

    def _differentiate_loss(self, leaf: Leaf, number: int, carried: Sequence[Carried]) -> list[Carried]:
        """Every context-parallel rank forms the whole leaf's loss, and keeps the gradients of its own chunks."""
        cp = self.network.grid.cp
        log_probs = whole_rows(self.network, carried).requires_grad_()
        tally = carried[0].tally.clone()
        if self._balancing is not None:
            tallies = gather(cp, torch.stack([one.tally for one in carried])).transpose(0, 1).flatten(0, 1)
            tally = tree(tallies[: self.network.cuts.chunks].unbind(), tally)
        tally.requires_grad_()
        total = self._terms(leaf, number, log_probs).where(leaf.is_labelled, 0).sum()
        if self._balancing is not None:
            total = total + leaf.count * self._balancing.loss(tally)
        loss = total / max(1, self._count)
        self._losses[number] = loss.detach()
        for_rows, for_tally = torch.autograd.grad(loss, [log_probs, tally], materialize_grads=True)
        by_chunk = for_rows.split(leaf.chunk_length, 1)
        return [Carried(own.contiguous(), for_tally) for own in by_chunk[cp.rank :: cp.size]]

    def _terms(self, leaf: Leaf, number: int, padded: Tensor) -> Tensor:
        log_probs = padded[:, : leaf.length - 1].contiguous()
        if self._loss is None:
            return -log_probs
        seed_leaf(self.setting.step, number, digest(f"{self.setting.seed} loss"))
        terms = self._loss(log_probs, leaf.batch)
        if not isinstance(terms, Tensor) or terms.shape != log_probs.shape:
            found = list(terms.shape) if isinstance(terms, Tensor) else type(terms).__name__
            raise ValueError(f"loss must return a term for each next token, {list(log_probs.shape)}, and not {found}")
        reached = trained_tensors(graph_of(terms)) if terms.requires_grad else []
        if any(one is not padded for one in reached):
            raise ValueError("loss uses a tensor that requires a gradient, which it would not get; detach it")
        if not reached:
            raise ValueError("the terms that loss returns do not depend on the log-probabilities")
        return terms

    def run_alone(self) -> None:
        """All passes, where this rank has every stage."""
        for index in range(self.passes):
            carried: Sequence[Carried] = self.blank(index)
            for stage in self.network.stages:
                carried = self.forward(stage, index, carried)
            for stage in reversed(self.network.stages):
                carried = self.backward(stage, index, carried)

    def finish(self) -> Tensor:
        """Sets the gradients, and returns the loss."""
        self.gradients.finish()
        grid = self.network.grid
        losses = self._losses if grid.tp.rank == grid.cp.rank == 0 else torch.zeros_like(self._losses)
        reduce_in_place(grid.world, losses, "sum")
        loss = tree((losses + 0.0).unbind(), losses[0]).clone()
        return loss if self._count else loss.fill_(torch.nan)
