"""`parallelize`, and the model that it returns."""

import contextlib
import copy
import dataclasses
import operator
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwright import _native
from shardwright._commands import StrPath
from shardwright.torch import _hazards, _updates
from shardwright.torch._data import seed_leaf
from shardwright.torch._fingerprint import fingerprint
from shardwright.torch._group import Group, digest
from shardwright.torch._memory import CPU, Pool
from shardwright.torch._parallel import probe, sampling, saving, weights
from shardwright.torch._parallel.anatomy import dissect, from_path, skeleton
from shardwright.torch._parallel.batches import check_tokens
from shardwright.torch._parallel.cuts import Cuts, check_count
from shardwright.torch._parallel.grid import ALONE, Grid
from shardwright.torch._parallel.layout import Given, Layout, read_layout
from shardwright.torch._parallel.network import Network, check_degrees
from shardwright.torch._parallel.pipeline import Pipeline, works_on_hosts
from shardwright.torch._parallel.stage import Setting
from shardwright.torch._parallel.step import Balancing, Batch, Loss, Step, new_leaf
from shardwright.torch._pieces import CutModel
from shardwright.torch._risks import refuse

_DTYPES = (torch.float32, torch.bfloat16, torch.float64)


def parallelize(
    model: Any,
    cuts: Cuts,
    layout: Given = None,
    group: dist.ProcessGroup | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> "ParallelModel":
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
    is_path = isinstance(model, str | os.PathLike)
    prepared: list[Any] = []

    def prepare() -> tuple[str, dict[str, str]]:
        if not isinstance(cuts, Cuts):
            raise TypeError(f"cuts must be a sw.Cuts, not {type(cuts).__name__}")
        stock = from_path(model) if is_path else model
        anatomy = dissect(stock)
        like = next(stock.parameters())
        if (dtype or like.dtype) not in _DTYPES:
            raise TypeError(f"weights of {dtype or like.dtype} would need a scaled loss; pass dtype=torch.float32")
        usual = torch.device(ranks.accelerator or CPU) if like.is_meta else like.device
        own = torch.empty(0, device=device or usual).device
        _hazards.settle(own)
        chosen = read_layout(layout, ranks.size, anatomy.depth, stock.is_activation_checkpointing)
        if chosen.pp > 1 and ranks.wire(own) == CPU and not works_on_hosts():
            raise ValueError(f"the pipelines of PyTorch {torch.__version__} hang on a CPU's back end; use a later one")
        probe.check(stock, _alone)
        check_degrees(stock, cuts, chosen)
        prepared.extend((stock, chosen, dtype or like.dtype, own))
        frozen = digest(str([name for name, one in stock.named_parameters() if not one.requires_grad]))
        call = (
            f"{type(stock).__name__} in {prepared[2]}, training={stock.training}, frozen {frozen:x}, {cuts}, {chosen}"
        )
        return call, {} if like.is_meta or ranks.size == 1 else fingerprint(stock)

    calls, prints = zip(*ranks.outcomes(prepare, "parallelize its model"), strict=True)
    if len(different := sorted(set(calls))) > 1:
        raise RuntimeError(f"ranks disagree: some parallelize {different[0]}, and others {different[1]}")
    for other in prints:
        if differing := [name for name in prints[0] | other if prints[0].get(name) != other.get(name)]:
            raise ValueError(
                f"the ranks' models differ in {differing[0]}; seed them alike, or pass a checkpoint's path"
            )
    stock, chosen, own_dtype, own_device = prepared
    _hazards.meet([ranks], stock, own_device)
    result = ParallelModel(stock, cuts, chosen, ranks, own_dtype, own_device)
    if is_path:
        ranks.outcomes(lambda: weights.read(model, result, cuts), "read its weights")
    # The stock model will not be trained. Without its weights, it cannot be saved or stepped by mistake.
    stock.to("meta")
    _updates.watch(result)
    return result


def _alone(miniature: Any) -> "ParallelModel":
    """Two stages show whether anything but the hidden states passes from one layer to the next."""
    depth = dissect(miniature).depth
    stages = [end - start for start, end in _native.even_runs(depth, 2)]
    layout = read_layout({"stage_layers": stages}, 1, depth, False)
    return _Miniature(miniature, probe.CUTS, layout, ALONE, torch.float64, CPU)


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
        self.config.architectures = [type(stock).__name__]
        self.generation_config = copy.deepcopy(getattr(stock, "generation_config", None))
        self.shapes = {name: tuple(one.shape) for name, one in stock.named_parameters()}
        self.settings = {"cuts": str(cuts)}
        self.network = Network(skeleton(stock, dtype, device), anatomy, cuts, layout, Grid(ranks, layout), device)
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
                    running.run_alone() if self.network.grid.pp.size == 1 else self._pipeline.run(running)
                    return running.finish()
            finally:
                running.gradients.discard()
                self._pool.trim()

    def log_probs(self, batch: Mapping[str, Any]) -> Tensor:
        """The `[rows, length − 1]` log-probabilities of each next token, as a step without dropout computes them.

        All ranks pass the same batch, and all get the result.
        """
        with self._running(self.cuts.match_sampler) as setting, self._evaluating():
            leaves = []

            def read() -> int:
                leaves.append(new_leaf(self.network, batch, self.device))
                return leaves[0].digest()

            if len(set(self.ranks.outcomes(read, "read its batch"))) > 1:
                raise ValueError("the ranks gave log_probs different batches")
            with self._abandoning():
                return sampling.score(self.network, setting, leaves[0])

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
        with self._running(True) as setting, self._evaluating():
            request: list[Any] = []

            def read() -> int:
                check_count("max_new_tokens", max_new_tokens, least=0)
                stops = sorted(map(operator.index, stop_tokens))
                request.append(sampling.seeded([self._prompt(one) for one in prompts], operator.index(seed)))
                request.append(sampling.Draws(max_new_tokens, float(temperature), float(top_p), stops))
                return digest(f"{request} {setting.precision}")

            if len(set(self.ranks.outcomes(read, "sample"))) > 1:
                raise ValueError("the ranks gave sample different prompts or settings")
            replicas = self.network.grid.replicas
            own = request[0][slice(*_native.even_runs(len(request[0]), replicas.size)[replicas.rank])]
            with self._abandoning():
                completions = sampling.decode(self.network, setting, own, request[1])
            completions = [one for some in replicas.outcomes(lambda: completions, "sample") for one in some]
        tokens = [torch.tensor(one.tokens, dtype=torch.long, device=self.device) for one in completions]
        return tokens, [
            torch.tensor(one.log_probs, dtype=setting.wide_dtype, device=self.device) for one in completions
        ]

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
        found: list[Any] = []
        self.ranks.outcomes(lambda: found.append(saving.load(self, self.cuts, path, optimizer)), "load")
        return found[0]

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


class _Miniature(ParallelModel):
    """It is compared only to rounding, so neither the process's settings nor its kernels matter."""

    def _check(self, setting: Setting) -> None:
        pass
