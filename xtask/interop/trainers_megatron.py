"""Real Megatron loads what `reshard --to megatron` and `--to megatron-legacy` write, and resumes from it.

A job that loads has only the flags that `reshard` prints for it, and a key that it misses fails the check.
With words as arguments, only the cases whose names have one of them are run.
"""

import importlib
import multiprocessing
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
from _megatron_models import FAMILIES, SIZE_FLAGS, SIZES, convert, degrees_of, ranks_for, save_model

TOLERANCE = 1e-5
FORMS = {"megatron": "--ckpt-format torch_dist", "megatron-legacy": "--ckpt-format torch"}
LOCAL = "--transformer-impl local"
DEGREE_FLAGS = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "vpp": "--num-virtual-stages-per-pipeline-rank",
    "first": "--decoder-first-pipeline-num-layers",
    "ep": "--expert-model-parallel-size",
    "etp": "--expert-tensor-parallel-size",
}

LOADS = [
    ("llama", "tp 2 pp 2"),
    ("mistral", "tp 4"),
    ("qwen2", "tp 2"),
    ("qwen3", "pp 2 vpp 2"),
    ("mixtral", "tp 2 ep 2"),
    ("qwen2_moe", "pp 2 ep 2"),
    ("qwen3_moe", "tp 2 ep 2 etp 1"),
    ("deepseek_v3", "ep 2"),
    ("prediction", "pp 2 ep 2"),
    ("llama", "pp 3"),
]
# These differ in their arithmetic alone, so one form on one rank shows it.
SETTINGS = ["linear", "llama3", "yarn", "window", "some windows", "latent yarn in groups", "deepseek_v2"]

DISTRIBUTED = "--use-distributed-optimizer"
BUCKETS = f"{DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 700"
# The family, the flags of both jobs, and the form and degrees of each.
RESUMES = [
    ("qwen3", DISTRIBUTED, "megatron-legacy", "tp 2 pp 2", "megatron-legacy", "dp 2"),
    ("qwen3", DISTRIBUTED, "megatron-legacy", "tp 2 pp 2", "megatron", "dp 2"),
    ("qwen2", DISTRIBUTED, "megatron", "tp 2 pp 2", "megatron", "dp 2"),
    ("qwen2", f"{DISTRIBUTED} --dist-ckpt-optim-fully-reshardable", "megatron", "tp 2", "megatron-legacy", "pp 2"),
    ("mistral", BUCKETS, "megatron", "pp 2 vpp 2", "megatron-legacy", "tp 2 pp 2"),
    ("llama", BUCKETS, "megatron-legacy", "pp 2 dp 2", "megatron-legacy", "tp 2"),
    ("mistral", "", "megatron-legacy", "tp 2", "megatron-legacy", "pp 2"),
    ("mistral", "", "megatron-legacy", "pp 2", "megatron", "tp 2"),
    ("mistral", f"--bf16 {DISTRIBUTED}", "megatron-legacy", "pp 2", "megatron-legacy", "dp 1"),
    ("mistral", "--bf16", "megatron-legacy", "pp 2", "megatron-legacy", "dp 1"),
    ("mistral", "--bf16", "megatron-legacy", "pp 2", "megatron", "dp 1"),
    ("qwen2_moe", DISTRIBUTED, "megatron", "pp 2 ep 2", "megatron-legacy", "dp 1"),
    ("qwen3_moe", DISTRIBUTED, "megatron-legacy", "dp 1", "megatron-legacy", "ep 2"),
    ("qwen3_moe", DISTRIBUTED, "megatron-legacy", "ep 2", "megatron", "ep 4"),
    ("qwen3_moe", DISTRIBUTED, "megatron", "pp 2 first 1", "megatron-legacy", "pp 2"),
    ("mixtral", "", "megatron-legacy", "ep 2", "megatron-legacy", "ep 4"),
    ("deepseek_v3", DISTRIBUTED, "megatron", "ep 2", "megatron-legacy", "pp 2"),
    ("prediction", DISTRIBUTED, "megatron-legacy", "pp 2", "megatron", "ep 2"),
    ("prediction", DISTRIBUTED, "megatron", "ep 2", "megatron-legacy", "pp 2"),
]


def run(family: str, form: str, words: str, flags: str, steps: int = 0, save_after: int = 0) -> Any:
    """A job whose flags are written by hand."""
    layout = " ".join(f"{DEGREE_FLAGS[name]} {degree}" for name, degree in degrees_of(words).items() if name != "dp")
    flags = f"{SIZE_FLAGS} {FAMILIES[family][1]} {LOCAL} {FORMS[form]} {layout} {flags}"
    return on_ranks(ranks_for(words), megatron.job, flags, steps, save_after)


def logits_of(folder: Path, tokens: list[list[int]]) -> Any:
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    model, found = load(folder, output_loading_info=True, experts_implementation="eager")
    # transformers has no prediction layers.
    past_the_last = f"model.layers.{SIZES['num_hidden_layers']}."
    found["unexpected_keys"] = [key for key in found["unexpected_keys"] if not key.startswith(past_the_last)]
    require(not any(found.values()), f"transformers loads all of {folder.name}: {found}")
    return model(torch.tensor(tokens)).logits.tolist()


# transformers runs in a process that is forked before Megatron's stand-ins change PyTorch.
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
UNCHANGED = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
UNCHANGED.submit(int).result()
megatron = importlib.import_module("_megatron")


def logits_gap(folder: Path, outcome: Any) -> float:
    """How far transformers' logits for a folder are from Megatron's."""
    tokens = megatron.batch(0, SIZES["vocab_size"])[-megatron.MICRO_BATCH :].tolist()
    return float((torch.tensor(UNCHANGED.submit(logits_of, folder, tokens).result()) - outcome.logits).abs().max())


def loads(family: str, words: str, form: str, root: Path) -> float:
    UNCHANGED.submit(save_model, family, root / "model").result()
    flags = convert(root / "model", root / "converted", form, words, "--transformer-impl=local")
    outcome = on_ranks(ranks_for(words), megatron.job, flags)
    return logits_gap(root / "model", outcome)


def comes_back(family: str, form: str, words: str, root: Path) -> float:
    """A model that Megatron trained, with a config that is made from its arguments."""
    outcome = run(family, form, words, f"--save {root / 'trained'} --no-save-optim", 2, 2)
    shardwright("reshard", root / "trained", root / "model", "--to", "hf")
    return logits_gap(root / "model", outcome)


def resumes(family: str, flags: str, form: str, words: str, next_form: str, next_words: str, root: Path) -> float:
    unbroken = run(family, form, words, f"{flags} --save {root / 'saved'}", 6, 3).losses[3:]

    def gap(folder: str, *more: str) -> float:
        asked = convert(root / "saved", root / folder, next_form, next_words, *more)
        resumed = on_ranks(ranks_for(next_words), megatron.job, asked, 3)
        require(resumed.consumed == 3 * megatron.GLOBAL_BATCH, "the run keeps its place in the data")
        return max(abs(ours - theirs) for ours, theirs in zip(resumed.losses, unbroken, strict=True))

    if next_words == "dp 2":
        control = gap("weights", "--optimizer=none")
        print(f"  without the optimizer's state, {control:.1e}")
        require(control > 100 * TOLERANCE, "a run without its optimizer's state goes another way")
    return gap("moved")


def resumes_through_fsdp(skip: str, root: Path) -> float:
    """Without the entry that keeps Megatron's own state, this is what a run that began under FSDP gets."""
    unbroken = run("qwen3", "megatron", "tp 2", f"{DISTRIBUTED} --save {root / 'saved'}", 6, 3).losses[3:]
    shardwright("reshard", root / "saved", root / "fsdp", "--to=dcp", "--fsdp=3", *skip.split())
    flags = convert(root / "fsdp", root / "moved", "megatron", "pp 2", "--transformer-impl=local")
    resumed = on_ranks(2, megatron.job, flags, 3).losses
    return max(abs(ours - theirs) for ours, theirs in zip(resumed, unbroken, strict=True))


def cases() -> Iterator[tuple[str, Callable[[Path], float]]]:
    for number, (family, words) in enumerate(LOADS):
        for form in FORMS:
            yield f"{family} loads as {form} on {words}", partial(loads, family, words, form)
        form = list(FORMS)[number % 2]
        yield f"{family} comes back from {form}", partial(comes_back, family, form, "pp 2")
    for family in SETTINGS:
        yield f"the setting {family} loads", partial(loads, family, "tp 1", "megatron")
        yield f"the setting {family} comes back", partial(comes_back, family, "megatron", "tp 1")
    for case in RESUMES:
        yield "{} [{}] resumes from {} on {} as {} on {}".format(*case), partial(resumes, *case)
    yield "a run resumes after a trip through dcp", partial(resumes_through_fsdp, "")
    adopted = partial(resumes_through_fsdp, "--skip=megatron")
    yield "a run resumes from the moments of a dcp", adopted


def main() -> None:
    gaps = {}
    for name, case in cases():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as root:
                gaps[name] = case(Path(root))
            print(f"{name}: {gaps[name]:.1e}", flush=True)
    UNCHANGED.shutdown()
    require(all(gap <= TOLERANCE for gap in gaps.values()), f"every gap is within {TOLERANCE}")
    print(
        f"Megatron {megatron.VERSION}: logits and resumed losses of {len(gaps)} cases within {max(gaps.values()):.1e}"
    )


if __name__ == "__main__":
    main()
