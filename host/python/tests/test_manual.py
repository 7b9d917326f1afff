"""Runs every Python block of the READMEs and the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwright.torch as sw
from harness import needs_back_end, needs_pipelines, on_ranks

ROOT = Path(__file__).parents[3]
TINY_MODEL = str(ROOT / "examples/tiny-llama")
PAGES = ["README.md", "host/python/README.md", "docs/python.md", "docs/pytorch.md", "docs/any-layout.md"]


def blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def blocks_of(page):
    return blocks((ROOT / page).read_text())


def recipe(heading):
    return blocks((ROOT / "docs/pytorch.md").read_text().split(f"\n## {heading}\n")[1])[0]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def run_alone(script, folder):
    subprocess.run([sys.executable, "-W", "error", "-c", script], cwd=folder, check=True)


def readers_own_names():
    """What a reader's training script has already, and the fragments of the manual refer to."""
    model = transformers.AutoModelForCausalLM.from_pretrained(TINY_MODEL, dtype=torch.float32)
    tokens = torch.randint(100, (400, 4), generator=torch.Generator().manual_seed(0))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    return {
        "sw": sw,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "name": TINY_MODEL,
        "group": None,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "dataset": dataset,
        "batch": lambda step, leaf: {key: row[None] for key, row in dataset[24 * step + leaf].items()},
        "first_step": 1,
        "steps": 2,
    }


def test_no_other_page_has_python():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("*/*.md"), *ROOT.glob("host/*/*.md")]
    assert {str(page.relative_to(ROOT)) for page in pages if blocks(page.read_text())} == set(PAGES)


def test_the_page_on_python(folder):
    alone, in_a_job = ("".join(blocks(part)) for part in (ROOT / "docs/python.md").read_text().split("## With PyTorch"))
    assert alone and in_a_job
    run_alone(alone, folder)
    on_ranks(4, lambda _: exec(in_a_job, {}), before=lambda _: os.chdir(folder))


@pytest.mark.parametrize("page", ["README.md", "host/python/README.md"])
def test_a_readme_trains_to_the_same_bits_on_one_rank_and_two(page, folder):
    training, *others = blocks_of(page)

    def train(_):
        names = readers_own_names()
        before = sw.fingerprint(names["model"], gradients=False)
        exec(training, names)
        return before, sw.fingerprint(names["model"], gradients=False)

    [(before, alone)], [(_, first), (_, second)] = on_ranks(1, train), on_ranks(2, train)
    assert before != alone == first == second
    run_alone("".join(others), folder)


@needs_back_end
def test_the_page_on_pytorch(folder):
    # The recipes have tests of their own.
    others = [block for block in blocks_of("docs/pytorch.md") if block not in map(recipe, ["accelerate", "Lightning"])]
    loop, sampler, trainer, tensor_parallel, drift, back_end = others

    def work(rank):
        os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        exec(back_end, {"dist": dist})
        exec(loop + sampler + drift + tensor_parallel, readers_own_names())
        dist.destroy_process_group()
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        args = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, report_to="none")
        exec(trainer, readers_own_names() | {"args": args})

    on_ranks(1, work, backend=None, before=lambda _: os.chdir(folder))
    assert (folder / "run/fingerprints.jsonl").read_text().count("\n") == 1
    assert (folder / "out/checkpoint-1").is_dir()


@needs_pipelines
def test_the_page_on_any_layout(folder):
    def work(_):
        names = readers_own_names() | {"path": TINY_MODEL, "steps": 1}
        exec("".join(blocks_of("docs/any-layout.md")), names)
        assert sw.fingerprint(names["sampler"]) == sw.fingerprint(names["trainer"]) != sw.fingerprint(names["model"])
        return names["first_step"], len(names["tokens"])

    assert on_ranks(4, work, before=lambda _: os.chdir(folder)) == [(1, 2)] * 4
