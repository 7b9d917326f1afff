"""The model that `parallelize` returns."""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwright import _native
from shardwright._commands import StrPath
from shardwright.torch import _hazards, _updates
from shardwright.torch._data import seed_leaf
from shardwright.torch._group import Group, digest
from shardwright.torch._memory import CPU, Pool
from shardwright.torch._parallel import sampling, saving, weights
from shardwright.torch._parallel.anatomy import dissect, skeleton
from shardwright.torch._parallel.batches import Leaf, check_tokens
from shardwright.torch._parallel.cuts import Cuts, check_count
from shardwright.torch._parallel.grid import Grid
from shardwright.torch._parallel.layout import Layout
from shardwright.torch._parallel.network import Network
from shardwright.torch._parallel.pipeline import Pipeline
from shardwright.torch._parallel.stage import Setting
from shardwright.torch._parallel.step import Balancing, Batch, Loss, Step, new_leaf
from shardwright.torch._pieces import CutModel
from shardwright.torch._risks import refuse


class ParallelModel(CutModel):
    """This rank's pieces of a model. `parallelize` makes one, and all its ranks call each method together."""

    def __init__(
        self, stock: Any, cuts: Cuts, layout: Layout, ranks: Group, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        anatomy = dissect(stock)
        self.cuts = cuts
        self.ranks = ranks
        self.dtype = dtype
        self.device = device
        self.config = copy.deepcopy(stock.config)
        self.config.dtype = dtype
        self.generation_config = copy.deepcopy(getattr(stock, "generation_config", None))
        self.shapes = {name: tuple(one.shape) for name, one in stock.named_parameters()}
        self.settings = {"cuts": str(cuts)}
        self.kind = type(stock).__name__
        self.config.architectures = [self.kind]
        copied = skeleton(stock, dtype, device)
        self.constants = dict(copied.named_buffers())
        self.network = Network(copied, anatomy, cuts, layout, Grid(ranks, layout), device)
        self.aliases = {self.network.embedding_name: f"{anatomy.head}.weight"} if anatomy.is_tied else {}
        self.places = self.network.places()
        for place in self.places:
            place.parameter._is_in_split_model = place.parameter._is_piece = True  # type: ignore[attr-defined]
        vars(self)["_blank"] = skeleton(stock, dtype, CPU)
        self._balancing = None
        if getattr(stock.config, "output_router_logits", False) and hasattr(stock, "router_aux_loss_coef"):
            self._balancing = Balancing(stock.num_experts, stock.num_experts_per_tok, stock.router_aux_loss_coef)
        self._pool = Pool()
        self._pipeline = Pipeline()
        self._has_weights = False
        self._tried: set[str] = set()
        self.train(stock.training)
        if not next(stock.parameters()).is_meta:
            weights.copy_from(stock, self)

    def forward(self, *_: Any, **__: Any) -> None:
        raise TypeError("a parallelized model is not called; use its step, log_probs or sample")

    def initialize(self, seed: int = 0) -> None:
        """Gives the model the random weights that its class starts from, with the same bits in any layout."""
        weights.initialize(vars(self)["_blank"], self, operator.index(seed))

    def step(self, step: int, batch: Batch, *, loss: Loss | None = None, seed: int = 0) -> Tensor:
        """Leaves in each `.grad` the gradient of the mean loss over all labelled tokens, and returns that loss.

        Earlier gradients are replaced. Call it under `torch.autocast` for bf16 mixed precision.

        Args:
            batch: `batch(step, leaf)` gives `input_ids` and `labels`, and may give `attention_mask` and `position_ids`.
            loss: `loss(log_probs, batch)` gets the `[rows, length − 1]` log-probabilities of each next token, and
                returns a term for each. The batch may then hold anything else that it needs.
            seed: Dropout follows this, the step and the leaf.
        """
        with self._running(self.cuts.match_sampler) as setting:
            experts = 0 if self._balancing is None else self._balancing.experts
            setting = dataclasses.replace(
                setting, experts=experts, step=operator.index(step), seed=operator.index(seed)
            )
            self.settings["autocast"] = str(setting.precision or "off")
            self.zero_grad()
            running = Step(self.network, setting, batch, loss, self._balancing, self._pool)
            try:
                with self._abandoning():
                    if self.network.grid.pp.size == 1:
                        running.run_alone()
                    else:
                        self._pipeline.run(running)
                    return running.finish()
            finally:
                running.gradients.discard()
                self._pool.trim()

    def log_probs(self, batch: Mapping[str, Any]) -> Tensor:
        """The `[rows, length − 1]` log-probabilities of each next token, as a step without dropout computes them.

        All ranks pass the same batch, and all get the result.
        """
        with self._running(self.cuts.match_sampler) as setting, self._evaluating():
            read = functools.partial(new_leaf, self.network, batch, self.device)
            leaf, digests = self.ranks.prepared(read, Leaf.digest, "read its batch")
            if len(set(digests)) > 1:
                raise ValueError("the ranks gave log_probs different batches")
            with self._abandoning():
                return sampling.score(self.network, setting, leaf)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        seed: int = 0,
        temperature: float = 1.0,
        top_p: float = 1.0,
        stop_tokens: Collection[int] | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Draws new tokens for each prompt. Every rank gets them, and their log-probabilities under the model.

        With `match_sampler`, those are a training step's bit for bit. Temperature and top-p change only the draws.
        Neither the layout nor the other prompts change a result, but equal prompts get different draws.

        Args:
            temperature: 0 takes the most likely token.
            stop_tokens: A prompt's tokens end with the first of these; by default the model's end-of-sequence tokens.
        """
        if stop_tokens is None:
            ends = getattr(self.generation_config or self.config, "eos_token_id", None)
            stop_tokens = [ends] if isinstance(ends, int) else ends or []

        def read() -> tuple[list[sampling.Prompt], sampling.Draws]:
            check_count("max_new_tokens", max_new_tokens, least=0)
            stops = sorted(map(operator.index, stop_tokens))
            seeded = sampling.seeded([self._prompt(one) for one in prompts], operator.index(seed))
            return seeded, sampling.Draws(max_new_tokens, float(temperature), float(top_p), stops)

        with self._running(True) as setting, self._evaluating():
            request, digests = self.ranks.prepared(read, lambda own: digest(f"{own} {setting.precision}"), "sample")
            if len(set(digests)) > 1:
                raise ValueError("the ranks gave sample different prompts or settings")
            seeded, draws = request
            replicas = self.network.grid.replicas
            start, end = _native.even_runs(len(seeded), replicas.size)[replicas.rank]
            with self._abandoning():
                own = sampling.decode(self.network, setting, seeded[start:end], draws)
        completions = [one for some in replicas.outcomes(lambda: own, "sample") for one in some]
        tensor = functools.partial(torch.tensor, device=self.device)
        tokens = [tensor(one.tokens, dtype=torch.long) for one in completions]
        return tokens, [tensor(one.log_probs, dtype=setting.wide_dtype) for one in completions]

    def _prompt(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str) or not hasattr(prompt, "__len__"):
            raise TypeError(f"each prompt is a list of token ids, not {type(prompt).__name__}")
        if not (tokens := [operator.index(token) for token in prompt]):
            raise ValueError("a prompt needs at least one token")
        check_tokens("a prompt", torch.tensor(tokens, device=CPU), self.network.vocabulary.size)
        return tokens

    def save(self, path: StrPath, optimizer: Optimizer | None = None, state: Any = None) -> None:
        """Writes a new folder that any layout can `load`, and that `shardwright reshard` reads.

        Args:
            state: Your own, such as the step and a scheduler's `state_dict()`. The first rank's is stored.
        """
        self._check_weights()
        configs = [self.config, *filter(None, [self.generation_config])]
        saving.save(self, configs, self.cuts, Path(path), optimizer, state)

    def load(self, path: StrPath, optimizer: Optimizer | None = None) -> Any:
        """Resumes from what `save` wrote in any layout, and returns its `state`. Other cuts are refused."""
        return self.ranks.prepared(lambda: saving.load(self, self.cuts, path, optimizer), lambda _: None, "load")[0]

    @contextlib.contextmanager
    def _running(self, is_invariant: bool) -> Iterator[Setting]:
        """Takes over the caller's autocast, and leaves the generators as they were."""
        kind = self.device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if precision not in (None, torch.bfloat16):
            raise ValueError(f"autocast to {precision} would need a scaled loss; use torch.bfloat16")
        setting = Setting(self.dtype, self.device, precision, is_invariant)
        with seed_leaf(0, 0), torch.autocast(kind, enabled=False):
            self._check(setting)
            try:
                yield setting
            finally:
                self.network.scope.clear()

    def _check(self, setting: Setting) -> None:
        _updates.end_failed_step()
        # The program may have changed a setting since the last call.
        _hazards.settle(self.device)
        for hazard in _hazards.of_process(self.device):
            refuse(*hazard)
        self._check_weights()
        kernels = f"{setting.precision} {_hazards.settings(self.device)}"
        if setting.is_invariant and kernels not in self._tried:
            with self._evaluating():
                found = sampling.dependence_on_batch(self.network, setting)
            if problem := next(filter(None, self.ranks.outcomes(lambda: found, "sample")), None):
                refuse("kernels", f"on this {self.device.type}, {problem}, so a sampler cannot match a trainer")
            self._tried.add(kernels)

    def _check_weights(self) -> None:
        if self._has_weights:
            return
        tensors = self.wholes(lambda one: one)
        empty = [one.name for one in tensors if any(own.values.isnan().any() for own in (*one.pieces, *one.copies))]
        if name := next((name for names in self.ranks.outcomes(lambda: empty, "start") for name in names), None):
            raise ValueError(
                f"{name} has no values. A model from the meta device needs sw.load_checkpoint(model, path), "
                "model.load(path), a WeightSync or model.initialize(seed)"
            )
        self._has_weights = True

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.training
        try:
            self.eval()
            with torch.no_grad():
                yield
        finally:
            self.train(was_training)

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.network.grid.abandon(self.device)
            raise
