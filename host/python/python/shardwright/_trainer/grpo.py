"""TRL's `GRPOTrainer`, whose micro-batches are generated.

All ranks prepare a step's inputs together, as a single process would. The costly parts are dealt out by prompt: a
prompt's completions are generated in a batch of their own and under their own seed, wherever that runs.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor

from shardwright._trainer.alone import alone, from_all_ranks
from shardwright._trainer.steps import Step
from shardwright.torch import seed_leaf
from shardwright.torch._group import digest
from shardwright.torch._patching import replacing

_FILE = "shardwright-generated.pt"
# This stands for the leaf in the seed of the shuffle.
_SHUFFLING = -3


def is_grpo(trainer: Any) -> bool:
    return any(kind.__name__ == "GRPOTrainer" for kind in type(trainer).__mro__)


def refuse_unsupported(trainer: Any) -> None:
    doubts = {
        "vLLM, whose completions follow its batches": trainer.use_vllm,
        "continuous batching": trainer.use_transformers_continuous_batching,
        "a rollout_func": trainer.rollout_func is not None,
        "tools or environments": trainer.tools or trainer.environment_factories is not None,
        "use_adaptive_entropy, which counts from one micro-batch to the next": trainer.use_adaptive_entropy,
    }
    for what, is_used in doubts.items():
        if is_used:
            raise ValueError(f"the bits of GRPO cannot be kept with {what}")


def sizes(trainer: Any) -> dict[str, int]:
    """Its arguments in a single process. By default, a step generates its own completions."""
    args = trainer.args
    per_leaf = args.per_device_train_batch_size
    is_default = args.steps_per_generation == args.gradient_accumulation_steps
    completions = per_leaf * trainer.leaf_count if is_default else args.generation_batch_size
    if completions % args.num_generations:
        raise ValueError(
            f"{trainer.leaf_count} leaves of {per_leaf} do not hold whole groups of num_generations = "
            f"{args.num_generations}"
        )
    return {"generation_batch_size": completions, "steps_per_generation": completions // per_leaf}


def prepare(trainer: Any, step: Step) -> None:
    """Replaces each leaf's prompts by its scored completions."""
    hooks: dict[str, Callable[..., Any]] = {
        "_generate_single_turn": _generate,
        "_calculate_rewards": _score,
        "_get_per_token_logps_and_entropies": _log_probabilities,
    }
    trainer.model.train()
    with contextlib.ExitStack() as stack:
        stack.enter_context(alone(as_first=True))
        stack.enter_context(trainer._accumulating())
        for name, hook in hooks.items():
            stack.enter_context(replacing(trainer, name, partial(hook, trainer, getattr(trainer, name))))
        for leaf in range(step.count):
            with seed_leaf(trainer._step, _SHUFFLING, trainer.args.seed):
                step.batches[leaf] = trainer._prepare_inputs(step.batches[leaf])
            trainer._step += 1


@contextlib.contextmanager
def training(trainer: Any) -> Iterator[None]:
    """Around a step's passes, whose inputs are ready and already counted."""
    with replacing(trainer, "_prepare_inputs", lambda inputs: inputs), replacing(trainer, "_step", trainer._step):
        yield


def _dealt(trainer: Any, rows: int, size: int, work: Callable[[slice], Any]) -> list[Any]:
    """What `work` gives for each run of `size` rows. Every rank makes as many calls, which a sharded model needs."""
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    runs, own = -(-rows // size), []
    for turn in range(-(-runs // ranks)):
        run = turn * ranks + rank
        if run < runs or _is_sharded(trainer):
            start = min(run, runs - 1) * size
            own.append(send_to_device(work(slice(start, start + size)), "cpu"))
    found = from_all_ranks(own)
    return [send_to_device(found[run % ranks][run // ranks], trainer.args.device) for run in range(runs)]


def _is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled or trainer.is_distributed_loading_by_transformers)


def _generate(trainer: Any, stock: Any, prompts: list[list[int]], images: Any, generations: int) -> Any:
    def one_prompt(rows: slice) -> Any:
        # The same prompt may come twice in a batch, and should not get the same completions.
        with seed_leaf(trainer._step, rows.start, digest(f"prompt {trainer.args.seed} {prompts[rows.start]}")):
            return stock(prompts[rows], images and images[rows], generations)[0]

    groups = _dealt(trainer, len(prompts), generations, one_prompt)
    return [completion for group in groups for completion in group], None, None


def _score(trainer: Any, stock: Any, *columns: list[Any]) -> Tensor:
    """Reward functions may log values beside their rewards, which TRL holds until the batch is scored."""
    pending = [trainer._pending_extra_logs, trainer._pending_metrics]

    def one_prompt(rows: slice) -> Any:
        with seed_leaf(trainer._step, rows.start, digest(f"reward {trainer.args.seed}")):
            rewards = stock(*(column[rows] for column in columns))
        logged = [dict(values) for values in pending]
        for values in pending:
            values.clear()
        return rewards, logged

    groups = _dealt(trainer, len(columns[0]), trainer.num_generations, one_prompt)
    for _, logged in groups:
        for values, new in zip(pending, logged, strict=True):
            for name, items in new.items():
                values[name].extend(items)
    return torch.cat([rewards for rewards, _ in groups])


def _log_probabilities(
    trainer: Any, stock: Any, model: Any, tokens: Tensor, mask: Tensor, kept: int, **options: Any
) -> tuple[Tensor, None, None]:
    """Those of the old policy and of the reference, which TRL computes a micro-batch at a time."""

    def one_batch(rows: slice) -> Any:
        own = {name: value[rows] if isinstance(value, list | Tensor) else value for name, value in options.items()}
        with seed_leaf(trainer._step, rows.start, digest(f"policy {trainer.args.seed}")):
            return stock(model, tokens[rows], mask[rows], kept, **own)[0]

    return torch.cat(_dealt(trainer, len(tokens), options["batch_size"], one_batch)), None, None


def save(trainer: Any, checkpoint: Path) -> None:
    """Completions that later steps still train on came from earlier weights, and cannot be generated again."""
    is_used_up = trainer._step % (sizes(trainer)["steps_per_generation"] * trainer.num_iterations) == 0
    checkpoint.mkdir(parents=True, exist_ok=True)
    torch.save([trainer._step, [] if is_used_up else trainer._buffered_inputs], checkpoint / _FILE)


def load(trainer: Any, checkpoint: Path) -> None:
    if (checkpoint / _FILE).is_file() and not trainer.args.ignore_data_skip:
        saved = torch.load(checkpoint / _FILE, "cpu", weights_only=True)
        trainer._step, trainer._buffered_inputs = send_to_device(saved, trainer.args.device)
