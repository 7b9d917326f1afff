"""Passes without gradients: scoring a batch, and cached decoding."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.torch._collectives import broadcast
from shardwright.torch._group import digest
from shardwright.torch._parallel.attention import Cache
from shardwright.torch._parallel.batches import Leaf
from shardwright.torch._parallel.frame import Tokens, unknown_embedding
from shardwright.torch._parallel.network import EMBEDDING, HEAD, Network, gathered
from shardwright.torch._parallel.stage import Carried, Setting, Visit, rounds
from shardwright.torch._parallel.step import new_leaf, whole_rows

# The longest prompt reaches into a second tile.
_TRIED_LENGTHS = (1, 5, 66)
_TRIED_TOKENS = 3


class Prompt(NamedTuple):
    tokens: Sequence[int]
    seed: int


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


@dataclasses.dataclass(frozen=True)
class Draws:
    """How tokens are drawn."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    stop_tokens: Collection[int] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be at least 0, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def draw(self, logits: Tensor, seed: str) -> int:
        """From one row on the host, so that neither the batch nor the device's order of additions matters."""
        top, best = logits.max(0)
        if not top.isfinite():
            raise RuntimeError(f"the model gave a logit of {top.item()}, so no token can be drawn")
        if self.temperature == 0:
            return int(best)
        weights = ((logits.double() - top) / self.temperature).exp()
        order = None
        if self.top_p < 1:
            weights, order = weights.sort(descending=True, stable=True)
        sums = weights.cumsum(0)
        if order is not None:
            sums = sums[: int(torch.searchsorted(sums, self.top_p * sums[-1])) + 1]
        uniform = ((digest(seed) >> 11) + 1) / (1 << 52)
        place = int(torch.searchsorted(sums, uniform * sums[-1]))
        return place if order is None else int(order[place])


def seeded(prompts: Sequence[Sequence[int]], seed: int) -> list[Prompt]:
    """A prompt's draws follow its tokens and the number of equal prompts before it, and not its place in the batch."""
    copies: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
    return [Prompt(tokens, digest(f"{seed} {tokens} {next(copies[str(tokens)])}")) for tokens in prompts]


def _through_stages(network: Network, run: Callable[[int, Tensor], Tensor], hidden: Tensor, result: Tensor) -> Tensor:
    """Runs the stages one after another, and gives all their ranks the last one's output, which is like `result`."""
    pp = network.grid.pp
    for stage in range(network.last_stage + 1):
        if stage in network.stages:
            hidden = run(stage, hidden)
        else:
            hidden = torch.empty_like(result if stage == network.last_stage else hidden)
        if pp.size > 1:
            broadcast(hidden, pp.global_rank(stage % pp.size), pp.process_group)
    return hidden


def score(network: Network, setting: Setting, leaf: Leaf) -> Tensor:
    """The log-probability of each next token, from the forward pass of training."""
    blank = setting.blank(leaf, network.width)

    def run(stage: int, hidden: Tensor) -> Tensor:
        carried = Visit(network, stage, leaf, 0, setting).forward([Carried(own.clone(), blank.tally) for own in hidden])
        return (
            whole_rows(network, carried)
            if stage == network.last_stage
            else torch.stack([one.hidden for one in carried])
        )

    hidden = torch.stack([blank.hidden] * rounds(network))
    return _through_stages(network, run, hidden, blank.tally.new_empty(leaf.tokens.shape))[:, : leaf.length - 1]


def decode(network: Network, setting: Setting, prompts: Sequence[Prompt], draws: Draws) -> list[Completion]:
    completions = [Completion([], []) for _ in prompts]
    if not prompts or draws.max_new_tokens == 0:
        return completions
    active = sorted(zip(prompts, completions, strict=True), key=lambda pair: len(pair[0].tokens))
    cache = Cache(len(active), len(active[-1][0].tokens) + draws.max_new_tokens)

    def extend(rows: slice, ids: list[Sequence[int]]) -> None:
        """Reads the last tokens of some sequences, and draws one more for each."""
        ends = [len(prompt.tokens) + len(completion.tokens) for prompt, completion in active[rows]]
        positions = torch.tensor([range(end - len(ids[0]), end) for end in ends], device=setting.device)
        cache.point_at(rows, positions)
        network.scope.keys = cache
        seeds = [f"{prompt.seed} {end}" for (prompt, _), end in zip(active[rows], ends, strict=True)]
        drawn = _next_tokens(
            network, setting, Tokens(torch.tensor(ids, device=setting.device), positions), draws, seeds
        )
        for (_, completion), (token, log_prob) in zip(active[rows], drawn.tolist(), strict=True):
            completion.tokens.append(int(token))
            completion.log_probs.append(log_prob)

    # Prompts of one length are read together, so none is padded.
    start = 0
    for _, equally_long in itertools.groupby([prompt.tokens for prompt, _ in active], key=len):
        ids = list(equally_long)
        extend(slice(start, start + len(ids)), ids)
        start += len(ids)
    for _ in range(1, draws.max_new_tokens):
        going = [row for row, (_, completion) in enumerate(active) if completion.tokens[-1] not in draws.stop_tokens]
        if not going:
            break
        if len(going) < len(active):
            cache.keep(going)
            active = [active[row] for row in going]
        extend(slice(None), [completion.tokens[-1:] for _, completion in active])
    return completions


def _next_tokens(network: Network, setting: Setting, tokens: Tokens, draws: Draws, seeds: Sequence[str]) -> Tensor:
    """For each row, the token that is drawn and its log-probability."""

    computing = functools.partial(network.computing, setting.precision, True, setting.device)

    def head(hidden: Tensor) -> Tensor:
        with computing():
            logits = list(network.logits(Tokens(*(one[:, -1:] for one in tokens)), hidden[:, -1:].contiguous()))
        rows = network.vocabulary.whole(logits)[:, 0].cpu()
        drawn = torch.tensor([[draws.draw(*pair)] for pair in zip(rows, seeds, strict=True)], device=setting.device)
        with computing():
            log_probs = network.log_probs(logits, drawn)
        return torch.cat([drawn.to(log_probs.dtype), log_probs], 1)

    def run(stage: int, hidden: Tensor) -> Tensor:
        calls = None
        for part in gathered(network.stages[stage]):
            if part.name == HEAD:
                hidden = head(hidden)
                continue
            with computing():
                if part.name == EMBEDDING:
                    hidden, calls = network.embed(tokens)
                    continue
                calls = calls or network.frame.enter(tokens, unknown_embedding(hidden))[1]
                hidden = network.layer(part, hidden, calls)
        return hidden

    hidden = tokens.ids.new_empty(*tokens.ids.shape, network.width, dtype=setting.dtype)
    return _through_stages(network, run, hidden, hidden.new_empty(len(seeds), 2, dtype=setting.wide_dtype))


def dependence_on_batch(network: Network, setting: Setting) -> str | None:
    """Tries, with the model's own shapes, what no library promises: that a row's company does not change its bits."""
    size = network.vocabulary.size
    prompts = seeded([[digest(f"{length} {at}") % size for at in range(length)] for length in _TRIED_LENGTHS], 0)
    draws = Draws(_TRIED_TOKENS)
    together = decode(network, setting, prompts, draws)
    if decode(network, setting, prompts[1:2], draws) != together[1:2]:
        return "a prompt is decoded differently alone and in a batch"
    rows = [[*prompt.tokens, *completion.tokens] for prompt, completion in zip(prompts, together, strict=True)]
    length = max(map(len, rows))
    batch = {
        "input_ids": torch.tensor([[0] * (length - len(row)) + row for row in rows]),
        "attention_mask": torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows]),
        "position_ids": torch.tensor([[0] * (length - len(row)) + [*range(len(row))] for row in rows]),
    }
    scored = score(network, setting, new_leaf(network, batch, setting.device))[:, -_TRIED_TOKENS:]
    if scored.tolist() != [completion.log_probs for completion in together]:
        return "a token's log-probability differs between decoding and a padded batch"
    return None
