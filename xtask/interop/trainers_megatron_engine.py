"""Megatron's default job, with Transformer Engine's layers and Adam, loads what `reshard` writes.

The kernels are absent, so nothing is computed. A key that the job misses fails the check, and what it then saves must
be the model. With words as arguments, only the cases whose names have one of them are run.
"""

import importlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from _checkpoints import require, shardwright
from _forked import on_ranks
from _megatron_models import FAMILIES, SIZE_FLAGS, convert, ranks_for, save_model

FORMS = ["megatron", "megatron-legacy"]
DEFAULTS = ["qwen3", "qwen2_moe", "prediction"]
LOADS = [("llama", "tp 2 pp 2"), ("qwen3_moe", "tp 2 ep 2 etp 1"), ("prediction", "tp 2 pp 2")]
WHOLE, HALVES = "--use-distributed-optimizer", "--use-distributed-optimizer --use-precision-aware-optimizer"
# The family, the flags of the job that saves on two ranks, and the devices and choices of the plan that resumes.
PLANS = [
    ("qwen3", WHOLE, 4, "--tp 2 --pp 1 --reuse-fp32-param"),
    ("qwen2", WHOLE, 4, "--tp 1 --pp 2 --vpp 2 --reuse-fp32-param"),
    ("qwen3", HALVES, 3, "--tp 1 --pp 3 --vpp 1 --reuse-fp32-param false"),
    ("qwen3", f"{HALVES} --dist-ckpt-optim-fully-reshardable", 2, "--tp 2 --reuse-fp32-param --gradient-bytes 2"),
    ("qwen3_moe", f"{HALVES} --ckpt-format torch", 4, "--tp 1 --pp 2 --vpp 1 --ep 2 --reuse-fp32-param"),
    ("prediction", HALVES, 4, "--tp 1 --pp 2 --vpp 1 --ep 2 --mtp-layers 1 --reuse-fp32-param"),
    ("mixtral", WHOLE, 4, "--tp 2 --pp 1 --ep 2 --etp 1 --reuse-fp32-param"),
]

# transformers runs in a process that is forked before Megatron's stand-ins change PyTorch.
transformers.logging.disable_progress_bar()
UNCHANGED = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
UNCHANGED.submit(int).result()
os.environ["WITH_TRANSFORMER_ENGINE"] = "1"
megatron = importlib.import_module("_megatron")


def load_and_save(flags: str) -> None:
    chunks, _, _ = megatron.start(f"{flags} --no-save-optim --ckpt-format torch_dist")
    megatron.training.checkpointing.save_checkpoint(1, chunks, None, None, 0)


def loads(family: str, words: str, form: str, root: Path) -> None:
    """Without degrees, the job has the model's flags and none that `reshard` prints."""
    UNCHANGED.submit(save_model, family, root / "model").result()
    flags = convert(root / "model", root / "converted", form, words)
    if not words:
        flags = f"{SIZE_FLAGS} {FAMILIES[family][1]} --make-vocab-size-divisible-by 128 --load {root / 'converted'}"
    on_ranks(ranks_for(words), load_and_save, f"{flags} --save {root / 'saved'}")
    shardwright("reshard", root / "saved", root / "back", "--to=hf", "--config", root / "model")
    shardwright("diff", root / "model", root / "back")


def misses_keys(option: str, root: Path) -> None:
    """The control: files for another job, which Megatron by itself would load with a printed remark."""
    UNCHANGED.submit(save_model, "qwen2_moe", root / "model").result()
    flags = convert(root / "model", root / "right", "megatron-legacy", "")
    convert(root / "model", root / "wrong", "megatron-legacy", "", option)
    try:
        on_ranks(1, load_and_save, f"{flags} --load {root / 'wrong'} --save {root / 'saved'}")
    except torch.multiprocessing.ProcessRaisedException as error:
        require("Missing key(s)" in str(error), f"the job misses keys: {error}")
    else:
        require(False, f"a default job refuses what was written with {option}")


def take_step(optimizer: Any) -> list[tuple[Any, Any]]:
    """Runs Adam's own code up to its kernel, and returns each of its parameters with its state."""
    found = []
    for own in optimizer.chained_optimizers:
        if not own.is_stub_optimizer:
            parameters = [parameter for group in own.optimizer.param_groups for parameter in group["params"]]
            for parameter in parameters:
                parameter.grad, parameter.decoupled_grad = torch.zeros_like(parameter), torch.zeros(parameter.shape)
            own.optimizer.step()
            found += [(parameter, own.optimizer.state[parameter]) for parameter in parameters]
    return found


def joined(weight: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    """As the kernel does: a negative remainder means that the weight was rounded up."""
    high = weight.detach().view(torch.int16).int() - (remainder < 0).int()
    return (high << 16 | remainder.int() & 0xFFFF).view(torch.float32)


def save_run(flags: str) -> None:
    """Saves moments that are functions of the f32 weights, some of which lie halfway between two bf16."""
    chunks, optimizer, schedule = megatron.start(flags)
    for parameter, state in take_step(optimizer):
        weight = parameter.detach().bfloat16()
        bits = weight.view(torch.int16).int()
        remainder = torch.where(bits == 0, 0, bits * 40503 % 65535 - 32767)
        if "master_param" in state:
            master = joined(weight, state["master_param"].copy_(torch.where(bits % 4 == 1, -32768, remainder)))
        else:
            ties = torch.where((bits % 4 == 2) & (bits != 0), 32768, remainder)
            master = parameter.detach().copy_(((bits << 16) + ties).view(torch.float32))
        state["exp_avg"].copy_(3 * master)
        state["exp_avg_sq"].copy_(master * master)
    progress = megatron.training.global_vars.get_train_state()
    progress.iteration, progress.consumed_train_samples = 1, megatron.GLOBAL_BATCH
    megatron.training.checkpointing.save_checkpoint(1, chunks, optimizer, schedule, 0)


def check_run(flags: str, has_halves: bool) -> None:
    _, optimizer, _ = megatron.start(flags)
    for parameter, state in take_step(optimizer):
        assert ("master_param" in state) == has_halves
        master = joined(parameter, state["master_param"]) if has_halves else parameter.detach()
        assert torch.equal(state["exp_avg"], 3 * master) and torch.equal(state["exp_avg_sq"], master * master)
    steps = {group["step"] for group in optimizer.param_groups if group["params"]}
    assert steps == {2}, steps


def start_run(family: str, flags: str, root: Path) -> None:
    UNCHANGED.submit(save_model, family, root / "model").result()
    form = FORMS["--ckpt-format torch" in flags]
    asked = convert(root / "model", root / "start", form, "tp 2", "--dtype=bf16", "--vocab-multiple=32")
    on_ranks(2, save_run, f"{asked} --bf16 {flags} --save {root / 'saved'}")


def resumes_as_planned(family: str, flags: str, devices: int, choices: str, root: Path) -> None:
    """The job has `plan`'s flags and the model's, and none that `reshard` prints."""
    start_run(family, flags, root)
    job = f"--devices {devices} --seq-len 8 --global-batch 8 --cp 1 --zero 1 --framework megatron-core {choices}"
    plan = shardwright("plan", root / "model", "--cluster=h100-sxm", *job.split(), "--output", root / "layout.json")
    # That overlap needs buffers on a GPU.
    planned = [word for word in plan["launch"]["megatron"]["arguments"] if word != "--tp-comm-overlap"]
    convert(root / "saved", root / "moved", "megatron", "", "--layout", root / "layout.json")
    model = f"{SIZE_FLAGS} {FAMILIES[family][1]} --make-vocab-size-divisible-by 128"
    flags = f"{model} {' '.join(planned)} --load {root / 'moved'}"
    on_ranks(devices, check_run, flags, "--use-precision-aware-optimizer" in planned)


def resumes_in_its_own_job(root: Path) -> None:
    start_run("qwen3", f"{HALVES} --overlap-grad-reduce --ddp-bucket-size 700", root)
    on_ranks(4, check_run, convert(root / "saved", root / "moved", "megatron", "pp 2 vpp 2"), True)


def resumes_from_pytorch(form: str, kind: str, root: Path) -> None:
    """A fused Adam takes a step with the groups of a run that has none of its keys."""
    start_run("qwen3", WHOLE, root)
    shardwright("reshard", root / "saved", root / "fsdp", "--to=dcp", "--skip=megatron")
    on_ranks(2, check_run, convert(root / "fsdp", root / "moved", form, "pp 2", f"--optimizer={kind}"), False)


def cases() -> Iterator[tuple[str, Callable[[Path], None]]]:
    for form in FORMS:
        for family in DEFAULTS:
            yield f"{family} loads as {form} in a default job", partial(loads, family, "", form)
        for family, words in LOADS:
            yield f"{family} loads as {form} on {words}", partial(loads, family, words, form)
    for option in ["--transformer-impl=local", "--moe-grouped-gemm=false"]:
        yield f"a default job misses keys after {option}", partial(misses_keys, option)
    for case in PLANS:
        yield "{} [{}] resumes as planned on {} with {}".format(*case), partial(resumes_as_planned, *case)
    yield "low halves resume in their own job", resumes_in_its_own_job
    for form, kind in [("megatron", "distributed"), ("megatron-legacy", "distributed"), ("megatron-legacy", "plain")]:
        yield f"PyTorch's groups resume as {form}, {kind}", partial(resumes_from_pytorch, form, kind)


def main() -> None:
    chosen = [(name, case) for name, case in cases() if not sys.argv[1:] or any(word in name for word in sys.argv[1:])]
    require(bool(chosen), "some case has these words")
    for name, case in chosen:
        with tempfile.TemporaryDirectory() as root:
            case(Path(root))
        print(name, flush=True)
    UNCHANGED.shutdown()
    print(f"Megatron {megatron.VERSION} with Transformer Engine: {len(chosen)} cases load whole")


if __name__ == "__main__":
    main()
