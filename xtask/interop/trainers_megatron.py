"""Real Megatron loads what `reshard --to megatron` and `--to megatron-legacy` write, and resumes from it.

With words as arguments, only the cases whose names have one of them are run.
"""

import importlib
import math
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

TOLERANCE = 1e-5
FORMS = {"megatron": "--ckpt-format torch_dist", "megatron-legacy": "--ckpt-format torch"}
DEGREE_FLAGS = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "vpp": "--num-virtual-stages-per-pipeline-rank",
    "first": "--decoder-first-pipeline-num-layers",
    "ep": "--expert-model-parallel-size",
    "etp": "--expert-tensor-parallel-size",
}

# A rank holds several groups of heads, the heads are not as wide as the model, and flat buffers need padding.
SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 50}
SIZE_FLAGS = """--hidden-size 24 --ffn-hidden-size 20 --num-layers 4 --num-attention-heads 8 --vocab-size 50
    --norm-epsilon 1e-5 --make-vocab-size-divisible-by 8"""
GROUPED = {"num_key_value_heads": 4, "head_dim": 4}
GROUPED_FLAGS = "--group-query-attention --num-query-groups 4 --kv-channels 4"
UNTIED = "--untie-embeddings-and-output-weights"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
EXPERT_FLAGS = f"{UNTIED} --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 10"
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 4}

# Each family's config, and the flags that say the same to Megatron.
FAMILIES: dict[str, tuple[dict[str, Any], str]] = {
    "llama": (GROUPED | {"tie_word_embeddings": True}, GROUPED_FLAGS),
    "mistral": (GROUPED, f"{GROUPED_FLAGS} {UNTIED}"),
    # Megatron can save flat buffers with a tied embedding only at a multiple of 64.
    "qwen2": (
        GROUPED | {"tie_word_embeddings": True, "hidden_size": 64},
        f"{GROUPED_FLAGS} --add-qkv-bias --hidden-size 64",
    ),
    "qwen3": (GROUPED, f"{GROUPED_FLAGS} {UNTIED} --qk-layernorm"),
    "mixtral": (
        GROUPED | {"num_local_experts": 4, "intermediate_size": 10},
        f"{GROUPED_FLAGS} {EXPERT_FLAGS} --rotary-base 1000000",
    ),
    "qwen2_moe": (
        GROUPED | EXPERTS | {"shared_expert_intermediate_size": 6},
        f"""{GROUPED_FLAGS} {EXPERT_FLAGS} --add-qkv-bias --moe-router-pre-softmax
            --moe-shared-expert-intermediate-size 6 --moe-shared-expert-gate""",
    ),
    "qwen3_moe": (
        GROUPED | EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0, 1]},
        f"{GROUPED_FLAGS} {EXPERT_FLAGS} --qk-layernorm --moe-layer-freq [0,0,1,1]",
    ),
    "deepseek_v3": (
        LATENT
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10, "num_key_value_heads": 8}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-6},
        f"""{EXPERT_FLAGS} --multi-latent-attention --q-lora-rank 8 --kv-lora-rank 6 --qk-head-dim 4 --kv-channels 4
            --qk-pos-emb-head-dim 2 --v-head-dim 4 --qk-layernorm --rope-type rope --moe-layer-freq [0,1,1,1]
            --moe-shared-expert-intermediate-size 10 --moe-router-score-function sigmoid --norm-epsilon 1e-6
            --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5""",
    ),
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
]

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
]


def degrees_of(words: str) -> dict[str, int]:
    return dict(zip(words.split()[::2], map(int, words.split()[1::2]), strict=True))


def convert(source: Path, target: Path, form: str, words: str, *more: str) -> None:
    degrees = [f"--{name}={degree}" for name, degree in degrees_of(words).items() if name != "dp"]
    job = ["--transformer-impl=local", "--vocab-multiple=8", *degrees]
    shardwright("reshard", source, target, "--to", form, *job, *more)


def run(family: str, form: str, words: str, flags: str, steps: int = 0, save_after: int = 0) -> Any:
    degrees = {"tp": 1, "pp": 1, "ep": 1, "dp": 1} | degrees_of(words)
    stage = math.lcm(degrees["tp"] * degrees["dp"], degrees.get("etp", degrees["tp"]) * degrees["ep"])
    layout = " ".join(f"{DEGREE_FLAGS[name]} {degree}" for name, degree in degrees.items() if name != "dp")
    flags = f"{SIZE_FLAGS} {FAMILIES[family][1]} {FORMS[form]} {layout} {flags}"
    return on_ranks(stage * degrees["pp"], megatron.job, flags, steps, save_after)


def save_model(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    settings = {"rms_norm_eps": 1e-5, "initializer_range": 0.2, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family, **(SIZES | settings | FAMILIES[family][0]))
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Norms start as ones and biases as zeros, which would hide a mix-up.
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn(tensor.shape)
    model.save_pretrained(folder)


def logits_of(folder: Path, tokens: list[list[int]]) -> Any:
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, found = load(folder, output_loading_info=True, experts_implementation="eager")
    require(not any(found.values()), f"transformers loads all of {folder.name}: {found}")
    return model(torch.tensor(tokens)).logits.tolist()


# transformers runs in a process that is forked before Megatron's stand-ins change PyTorch.
transformers.logging.disable_progress_bar()
UNCHANGED = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
UNCHANGED.submit(int).result()
megatron = importlib.import_module("_megatron")


def logits_gap(folder: Path, outcome: Any) -> float:
    """How far transformers' logits for a folder are from Megatron's."""
    tokens = megatron.batch(0, SIZES["vocab_size"])[-megatron.MICRO_BATCH :].tolist()
    return float((torch.tensor(UNCHANGED.submit(logits_of, folder, tokens).result()) - outcome.logits).abs().max())


def loads(family: str, words: str, form: str, root: Path) -> float:
    UNCHANGED.submit(save_model, family, root / "model").result()
    convert(root / "model", root / "converted", form, words)
    outcome = run(family, form, words, f"--load {root / 'converted'}")
    return logits_gap(root / "model", outcome)


def comes_back(family: str, form: str, root: Path) -> float:
    """A model that Megatron trained, with a config that is made from its arguments."""
    outcome = run(family, form, "pp 2", f"--save {root / 'trained'} --no-save-optim", 2, 2)
    shardwright("reshard", root / "trained", root / "model", "--to", "hf")
    return logits_gap(root / "model", outcome)


def resumes(family: str, flags: str, form: str, words: str, next_form: str, next_words: str, root: Path) -> float:
    unbroken = run(family, form, words, f"{flags} --save {root / 'saved'}", 6, 3).losses[3:]

    def gap(folder: str, more: str = "") -> float:
        resumed = run(family, next_form, next_words, f"{flags} --load {root / folder} {more}", 3).losses
        return max(abs(ours - theirs) for ours, theirs in zip(resumed, unbroken, strict=True))

    convert(root / "saved", root / "moved", next_form, next_words)
    if next_words == "dp 2":
        convert(root / "saved", root / "weights", next_form, next_words, "--optimizer=none")
        control = gap("weights", "--no-load-optim --no-load-rng")
        print(f"  without the optimizer's state, {control:.1e}")
        require(control > 100 * TOLERANCE, "a run without its optimizer's state goes another way")
    return gap("moved")


def resumes_through_fsdp(skip: str, more: str, root: Path) -> float:
    """Without the entry that keeps Megatron's own state, this is what a run that began under FSDP gets."""
    unbroken = run("qwen3", "megatron", "tp 2", f"{DISTRIBUTED} --save {root / 'saved'}", 6, 3).losses[3:]
    shardwright("reshard", root / "saved", root / "fsdp", "--to=dcp", "--fsdp=3", *skip.split())
    convert(root / "fsdp", root / "moved", "megatron", "pp 2")
    resumed = run("qwen3", "megatron", "pp 2", f"{DISTRIBUTED} --load {root / 'moved'} {more}", 3).losses
    return max(abs(ours - theirs) for ours, theirs in zip(resumed, unbroken, strict=True))


def cases() -> Iterator[tuple[str, Callable[[Path], float]]]:
    for number, (family, words) in enumerate(LOADS):
        for form in FORMS:
            yield f"{family} loads as {form} on {words}", partial(loads, family, words, form)
        form = list(FORMS)[number % 2]
        yield f"{family} comes back from {form}", partial(comes_back, family, form)
    for case in RESUMES:
        yield "{} [{}] resumes from {} on {} as {} on {}".format(*case), partial(resumes, *case)
    yield "a run resumes after a trip through dcp", partial(resumes_through_fsdp, "", "")
    adopted = partial(resumes_through_fsdp, "--skip=megatron", "--override-opt-param-scheduler")
    yield "a run resumes from the moments of a dcp", adopted


def main() -> None:
    gaps = {}
    for name, case in cases():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as root:
                gaps[name] = case(Path(root))
            print(f"{name}: {gaps[name]:.1e}", flush=True)
    require(all(gap <= TOLERANCE for gap in gaps.values()), f"every gap is within {TOLERANCE}")
    print(
        f"Megatron {megatron.VERSION}: logits and resumed losses of {len(gaps)} cases within {max(gaps.values()):.1e}"
    )


if __name__ == "__main__":
    main()
