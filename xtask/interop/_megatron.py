"""Megatron's own argument parser, model, optimizer and checkpoint code, on a CPU.

Megatron is unpacked rather than installed, as its requirements assume a GPU. Only its calls to CUDA are replaced.
With WITH_TRANSFORMER_ENGINE in the environment it finds that library, and its jobs can load but not compute.
"""

import contextlib
import importlib
import logging
import os
import subprocess
import sys
import types
import typing
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")

import _transformer_engine
import torch
import torch._dynamo  # It refuses to be imported once torch.cuda has been changed.
import torch.distributed as dist
import typing_extensions

VERSION = "0.21.0"
HAS_ENGINE = "WITH_TRANSFORMER_ENGINE" in os.environ
SEQUENCE, MICRO_BATCH, GLOBAL_BATCH = 8, 2, 8
# What a CPU needs, and what every run has. Nothing here describes the model or the checkpoint.
COMMON_FLAGS = f"""
    --distributed-backend gloo --use-cpu-initialization --no-rope-fusion --no-masked-softmax-fusion
    --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-persist-layer-norm --no-gradient-accumulation-fusion
    --seq-length {SEQUENCE} --micro-batch-size {MICRO_BATCH} --global-batch-size {GLOBAL_BATCH}
    --tokenizer-type NullTokenizer --lr 1e-2 --train-iters 10 --lr-decay-style cosine --clip-grad 0 --save-interval 100
    --eval-iters 0 --eval-interval 100 --init-method-std 0.2 --no-one-logger --rerun-mode disabled --mock-data
    --no-check-for-nan-in-loss-and-grad --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none
"""


def unpack(package: str, version: str) -> None:
    folder = Path("target", f"{package}-{version}").resolve()
    if not folder.exists():
        options = ["--no-deps", "--python-version", "3.12", "--ignore-requires-python", "--only-binary", ":all:"]
        install = [sys.executable, "-m", "pip", "install", "-q", "--target", str(folder), *options]
        subprocess.run([*install, f"{package}=={version}"], check=True)
    sys.path.insert(0, str(folder))


class Idle:
    """A stream or an event."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, _: str) -> Any:
        return lambda *_, **__: self


class TorchWithoutDevices:
    """PyTorch, for the modules that name a device of CUDA's by its number."""

    def device(self, *_: Any) -> torch.device:
        return torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def on_cpu(make: Any) -> Any:
    def made(*arguments: Any, **options: Any) -> Any:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return make(*arguments, **options)

    return made


def replace_cuda() -> None:
    def patch(owner: Any, names: str, value: Any) -> None:
        for name in names.split():
            setattr(owner, name, value)

    patch(typing, "override", typing_extensions.override)
    patch(torch.jit, "script", lambda function=None, *_, **__: function)
    patch(torch.cuda, "current_device", lambda: "cpu")
    patch(torch.cuda, "synchronize set_device empty_cache manual_seed set_rng_state", lambda *_, **__: None)
    for owner in torch.cuda, torch.cuda.random:
        patch(owner, "get_rng_state", lambda *_, **__: torch.zeros(16, dtype=torch.uint8))
    patch(torch.cuda, "get_device_properties", lambda *_: types.SimpleNamespace(major=8, minor=0))
    patch(torch.cuda, "Stream Event current_stream default_stream", Idle)
    patch(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    patch(torch.cuda, "is_current_stream_capturing", lambda: False)
    for owner in torch.Tensor, torch.nn.Module:
        patch(owner, "cuda", lambda self, *_, **__: self)
    for name in ["tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like"]:
        patch(torch, name, on_cpu(getattr(torch, name)))

    # The optimizer compares type names with CUDA's, and the experts pass sizes as NumPy arrays.
    named_type, exchange = torch.Tensor.type, dist.all_to_all_single

    def cuda_type(self: Any, *arguments: Any, **options: Any) -> Any:
        found = named_type(self, *arguments, **options)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    def listed_exchange(
        out: Any, own: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, **options: Any
    ) -> Any:
        sizes = [None if split is None else list(map(int, split)) for split in (output_split_sizes, input_split_sizes)]
        return exchange(out, own, *sizes, **options)

    patch(torch.Tensor, "type", cuda_type)
    patch(dist, "all_to_all_single", listed_exchange)

    # After a strict load fails, Megatron tries a lax one and only prints what was missing.
    load = torch.nn.Module.load_state_dict
    patch(torch.nn.Module, "load_state_dict", lambda self, state, strict=True, **options: load(self, state, **options))


warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
unpack("megatron-core", VERSION)
if HAS_ENGINE:
    unpack("transformer-engine", _transformer_engine.VERSION)
    _transformer_engine.start()
replace_cuda()
core, training = (importlib.import_module(f"megatron.{name}") for name in ["core", "training"])
for module in ["training", "initialize", "checkpointing", "arguments", "argument_utils", "global_vars"]:
    importlib.import_module(f"megatron.training.{module}")
vars(core.tensor_parallel.random)["_set_cuda_rng_state"] = lambda *_, **__: None
for module in ["models.common.embeddings.rotary_pos_embedding", "pipeline_parallel.schedules"]:
    vars(importlib.import_module(f"megatron.core.{module}"))["torch"] = TorchWithoutDevices()
if not HAS_ENGINE:
    # Prediction layers and latent attention compare with classes that exist only with Transformer Engine.
    vars(core.transformer.multi_token_prediction)["is_inference_column_parallel_linear"] = lambda _: False
    vars(core.transformer.multi_latent_attention)["QuantizedTensor"] = Idle
# The local attention does not take the widths that latent attention passes, and does not need them.
attention = importlib.import_module("megatron.core.transformer.dot_product_attention").DotProductAttention
start_attention = attention.__init__
attention.__init__ = lambda *given, k_channels=None, v_channels=None, **options: start_attention(*given, **options)


def mend_adam() -> None:
    """The distributed optimizer cannot resume these forms with PyTorch's Adam, which replaces Apex's here."""
    kind = importlib.import_module("megatron.core.optimizer.distrib_optimizer").DistributedOptimizer
    save, load, put = kind.state_dict, kind.load_state_dict, kind._set_main_param_and_optimizer_states

    def state_dict(self: Any) -> Any:
        # It asks for the step of states that do not exist before the first one.
        if not self.optimizer.state:
            load(self, {"optimizer": {"param_groups": [group | {"step": 0} for group in self.optimizer.param_groups]}})
        return save(self)

    def load_state_dict(self: Any, saved: Any) -> None:
        # It gives all parameters one counter, which each of them would then advance.
        load(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    @torch.no_grad()
    def set_states(self: Any, parameter: Any, tensors: Any) -> None:
        # It looks for that counter among the moments, and writes to f32 weights while they record gradients.
        put(self, parameter, {"step": None} | tensors)

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict
    kind._set_main_param_and_optimizer_states = set_states


if not HAS_ENGINE:
    mend_adam()


def batch(step: int, words: int) -> torch.Tensor:
    return torch.randint(words, (GLOBAL_BATCH, SEQUENCE), generator=torch.Generator().manual_seed(step))


@dataclass
class Outcome:
    losses: list[float]
    """Of the whole batch, at each step."""
    logits: torch.Tensor | None
    """Of the last rows of batch 0, after the steps."""
    consumed: int
    """The samples that the run had consumed when it was loaded."""


def start(flags: str) -> tuple[Any, Any, Any]:
    """Builds the job's model, optimizer and schedule as Megatron does, and loads what `--load` names."""
    sys.argv = ["megatron", *COMMON_FLAGS.split(), *flags.split()]
    args, ranks = training.arguments.parse_and_validate_args(), core.parallel_state
    run = training.argument_utils.pretrain_cfg_container_from_args(args)
    training.global_vars.set_run_config(run)
    ranks.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    training.initialize.initialize_megatron(allow_no_cuda=True, skip_mpu_initialization=True, training=True)
    torch.manual_seed(ranks.get_pipeline_model_parallel_rank())
    core.tensor_parallel.model_parallel_cuda_manual_seed(1)
    groups = core.process_groups_config.ProcessGroupCollection.use_mpu_process_groups()
    kind = core.enums.ModelType.encoder_or_decoder
    chunks, optimizer, schedule = training.training.setup_model_and_optimizer(
        kind, cfg_container=run, pg_collection=groups
    )
    return chunks, optimizer, schedule


def job(flags: str, steps: int = 0, save_after: int = 0) -> Outcome:
    """One rank's part in a job that loads what `--load` names, trains, and saves to `--save`."""
    chunks, optimizer, schedule = start(flags)
    args, state, ranks = training.get_args(), training.global_vars.get_train_state(), core.parallel_state
    first = state.iteration + 1
    config = core.utils.get_model_config(chunks[0])
    config.finalize_model_grads_func, config.timers = core.distributed.finalize_model_grads, None
    if not schedule.num_steps:
        schedule.step(state.iteration * GLOBAL_BATCH)
    positions = torch.arange(SEQUENCE).expand(MICRO_BATCH, SEQUENCE)
    future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool).triu(1)
    outcome = Outcome([], None, state.consumed_train_samples)

    def forward(micro_batches: Any, model: Any) -> Any:
        tokens = next(micro_batches)

        def loss(logits: torch.Tensor) -> Any:
            outcome.logits = logits.detach()[..., : args.vocab_size].float()
            guesses = logits[:, :-1, : args.vocab_size].flatten(0, 1).float()
            value = torch.nn.functional.cross_entropy(guesses, tokens[:, 1:].flatten())
            return value, {"loss": value.item()}

        return model(tokens, positions, future, runtime_gather_output=True), loss

    def run(step: int, forward_only: bool) -> float:
        own = batch(step, args.vocab_size).chunk(args.data_parallel_size)[ranks.get_data_parallel_rank()]
        feeds = [iter(own.split(MICRO_BATCH)) for _ in chunks]
        results = core.pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=feeds if len(chunks) > 1 else feeds[0],
            model=chunks,
            num_microbatches=len(own) // MICRO_BATCH,
            seq_length=SEQUENCE,
            micro_batch_size=MICRO_BATCH,
            forward_only=forward_only,
        )
        total = torch.tensor(sum(result["loss"] for result in results), dtype=torch.float64)
        dist.all_reduce(total, group=ranks.get_data_parallel_group())
        return total.item() * MICRO_BATCH / GLOBAL_BATCH

    for step in range(first, first + steps):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        outcome.losses.append(run(step, forward_only=False))
        optimizer.step()
        schedule.step(GLOBAL_BATCH)
        state.iteration = step
        state.consumed_train_samples += GLOBAL_BATCH
        if step == save_after:
            training.checkpointing.save_checkpoint(step, chunks, optimizer, schedule, 0)
    for chunk in chunks:
        chunk.eval()
    with torch.no_grad():
        run(0, forward_only=True)
    return outcome
