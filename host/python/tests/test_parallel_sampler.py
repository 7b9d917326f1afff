"""The sampler's log-probabilities are the trainer's, and its kernels give a row the same bits in any company."""

import contextlib
import dataclasses
import functools
import io
import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import shardwright.torch as sw
from harness import assert_same_bits, needs_pipelines, on_ranks, spread
from layouts import CUTS, FAMILIES, VOCABULARY, everything, family, mixed, without_miniatures
from shardwright import _native
from shardwright.torch._parallel import invariant

MATCHED = dataclasses.replace(CUTS, leaves=1, match_sampler=True)
PROMPTS = [[5], [3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1], [2, 7, 1], [8, 2, 8]]


def trained_on(trainer, prompts, tokens, how):
    """The log-probabilities that a step's loss gets for the new tokens, where rows are padded or packed."""
    rows = [[*prompt, *new.tolist()] for prompt, new in zip(prompts, tokens, strict=True)]
    length = max(map(len, rows))
    if how == "packed":
        made = {"input_ids": [sum(rows, [])], "position_ids": [[at for row in rows for at in range(len(row))]]}
        ends = [(0, end) for end in torch.tensor(list(map(len, rows))).cumsum(0).tolist()]
    else:

        def padded(row):
            return [0] * (length - len(row)) + row if how == "left" else row + [0] * (length - len(row))

        made = {"input_ids": list(map(padded, rows)), "attention_mask": [padded([1] * len(row)) for row in rows]}
        ends = [(index, length if how == "left" else len(row)) for index, row in enumerate(rows)]
    made = {key: torch.tensor(one) for key, one in made.items()}
    seen = []
    trainer.step(0, lambda *_: made | {"labels": made["input_ids"]}, loss=lambda own, _: seen.append(own) or -own)
    for whole in seen:
        assert_same_bits(trainer.log_probs(made), whole.detach()) if trainer.ranks.size == 1 else None
    places = [(row, slice(end - 1 - len(new), end - 1)) for (row, end), new in zip(ends, tokens, strict=True)]
    return [[whole[place].detach() for place in places] for whole in seen]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_trainer_gets_the_samplers_bits_and_the_stock_model_its_values(name):
    model = sw.parallelize(family(name), MATCHED)
    tokens, log_probs = model.sample(PROMPTS, 7, seed=1, temperature=0.8, top_p=0.9)
    for how in ("left", "right", "packed"):
        assert_same_bits(trained_on(model, PROMPTS, tokens, how), [log_probs], how)
    stock = family(name, attn_implementation="eager", experts_implementation="eager")
    stock.set_attn_implementation("eager")
    for prompt, new, found in zip(PROMPTS, tokens, log_probs, strict=True):
        logits = stock(torch.tensor([[*prompt, *new]])).logits[0, -len(new) - 1 : -1]
        torch.testing.assert_close(found, logits.log_softmax(-1).gather(1, new[:, None])[:, 0], rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", ["autocast", "bf16 weights", "tiles", "two threads"])
def test_other_kernels_match_too(kind, monkeypatch):
    if kind == "tiles":
        monkeypatch.setattr(invariant, "_is_native", lambda _: False)
    wide = {"intermediate_size": 2501, "vocab_size": 9001} if kind == "two threads" else {}
    prompts = [*PROMPTS, [at % VOCABULARY for at in range(150)]]

    def work(_):
        torch.set_num_threads(2 if kind == "two threads" else 1)
        stock = family("gemma2", **wide) if kind != "autocast" else everything(attention_dropout=0.0)
        model = sw.parallelize(stock.bfloat16() if kind == "bf16 weights" else stock, MATCHED)
        with mixed(kind == "autocast"):
            tokens, log_probs = model.sample(prompts, 3)
            assert_same_bits(trained_on(model, prompts, tokens, "left"), [log_probs])

    on_ranks(1, work, backend=None)


def test_stock_kernels_would_not_match():
    model = sw.parallelize(family("llama"), dataclasses.replace(MATCHED, match_sampler=False))
    tokens, log_probs = model.sample(PROMPTS, 7)
    [found] = trained_on(model, PROMPTS, tokens, "right")
    assert not torch.equal(torch.cat(found), torch.cat(log_probs))
    torch.testing.assert_close(found, log_probs, rtol=0, atol=2e-5)


@needs_pipelines
def test_any_layout_samples_alike_and_trains_on_those_bits():
    def build():
        return everything(attention_dropout=0.0, num_attention_heads=8, num_key_value_heads=4)

    wanted = sw.parallelize(build(), MATCHED).sample(PROMPTS, 3, top_p=0.8)

    def work(_):
        found = []
        for layout in ({"tp": 4}, {"tp": 2}, {"pp": 2, "fsdp": 2}, {"ep": 2, "cp": 2}):
            model = sw.parallelize(build(), MATCHED, layout)
            assert_same_bits(model.sample(PROMPTS, 3, top_p=0.8), wanted, str(layout))
            found.append(trained_on(model, PROMPTS, wanted[0], "left"))
        return found

    for by_rank in zip(*on_ranks(4, work, before=without_miniatures), strict=True):
        seen = [one for own in by_rank for one in own]
        assert_same_bits(seen, [wanted[1]] * max(1, len(seen)))


def test_a_prompts_result_does_not_depend_on_its_batch():
    model = sw.parallelize(family("mixtral"), MATCHED)
    options = {"max_new_tokens": 12, "seed": 3, "stop_tokens": range(6)}
    tokens, log_probs = model.sample(PROMPTS, **options)
    for index in (0, 1, 2, 4):
        assert_same_bits(model.sample([PROMPTS[index]], **options), ([tokens[index]], [log_probs[index]]))
    assert len({len(one) for one in tokens}) > 1
    assert all((one[:-1] >= 6).all() and (one[-1] < 6 or len(one) == 12) for one in tokens)
    assert tokens[2].tolist() != tokens[3].tolist()
    assert model.sample(PROMPTS[1:2], **options | {"seed": 4})[0][0].tolist() != tokens[1].tolist()
    assert model.sample([], 3) == ([], []) and model.sample([[1]], 0)[0][0].tolist() == []


def test_greedy_decoding_is_transformers_own_and_stops_where_it_does():
    stock = family("mistral").eval()
    prompt = torch.tensor([PROMPTS[1]])
    stock.generation_config.eos_token_id = int(stock.generate(prompt, max_new_tokens=9, do_sample=False)[0, -2])
    wanted = stock.generate(prompt, max_new_tokens=9, do_sample=False)[0, prompt.shape[1] :]
    [found], _ = sw.parallelize(stock, MATCHED).sample([PROMPTS[1]], 9, temperature=0)
    assert found.tolist() == wanted.tolist() and len(found) < 9


def test_draws_follow_transformers_temperature_and_top_p():
    from transformers import TemperatureLogitsWarper, TopPLogitsWarper

    logits = family("llama")(torch.tensor([[5]])).logits[:, 0].detach()
    wanted = TopPLogitsWarper(0.7)(None, TemperatureLogitsWarper(0.6)(None, logits)).softmax(-1)[0]
    tokens, _ = sw.parallelize(family("llama"), MATCHED).sample([[5]] * 4000, 1, temperature=0.6, top_p=0.7)
    found = torch.cat(tokens).bincount(minlength=VOCABULARY) / 4000
    assert torch.equal(found > 0, wanted > 0) and 1 < (wanted > 0).sum() < VOCABULARY
    assert (found - wanted).abs().max() < 0.025


@pytest.mark.parametrize(
    ("dtype", "is_native"), [(torch.float32, True), (torch.bfloat16, True), (torch.float32, False)]
)
def test_an_element_of_a_product_follows_only_its_own_rows(dtype, is_native, monkeypatch):
    monkeypatch.setattr(invariant, "_is_native", lambda _: is_native)
    chooser = random.Random(0)
    for case in range(30):
        items, rows, columns, depth = (chooser.randint(1, most) for most in (3, 110, 70, 150))
        left, right = spread(case, (items, rows, depth), dtype), spread(-case, (items, columns, depth), dtype)
        whole = invariant.product(left, right)
        bound = left.double().abs() @ right.double().abs().mT
        assert ((whole - left.double() @ right.double().mT).abs() <= 2e-6 * bound).all()
        row, column, zeros = chooser.randrange(rows), chooser.randrange(columns), (0, chooser.randint(0, 70))
        own = [torch.nn.functional.pad(one, zeros) for one in (left[-1:, row : row + 1], right[-1:, column:])]
        assert_same_bits(invariant.product(*own), whole[-1:, row : row + 1, column:])
        sums = invariant.row_sum(left)
        assert_same_bits(invariant.row_sum(own[0]), sums[-1:, row : row + 1])
        assert ((sums - left.double().sum(-1, True)).abs() <= 2e-6 * left.double().abs().sum(-1, True)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_of_other_processors_has_the_same_bits(dtype, monkeypatch):
    left, right = spread(0, (2, 200, 77), dtype), spread(1, (2, 301, 77), dtype)
    wanted = invariant.product(left, right)
    monkeypatch.setattr(_native, "product", functools.partial(_native.product, is_portable=True))
    assert_same_bits(invariant.product(left, right), wanted)


@pytest.mark.parametrize("call", ["sample", "step"])
def test_kernels_that_follow_the_batch_are_refused_at_the_start(call, monkeypatch):
    model = sw.parallelize(family("llama"), MATCHED)
    project = invariant._project
    monkeypatch.setattr(invariant, "_project", lambda rows, weight: project(rows, weight) * (1 + 2**-22 * len(rows)))
    with pytest.raises(ValueError, match="decoded differently alone and in a batch"):
        model.sample([[1]], 1) if call == "sample" else model.step(0, None)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([[]], {}, "at least one token"),
        ([[VOCABULARY]], {}, "the vocabulary has 53"),
        ([1, 2], {}, "a list of token ids, not int"),
        (["hello"], {}, "a list of token ids, not str"),
        ([[1]], {"top_p": 0}, "top_p must be above 0"),
        ([[1]], {"temperature": -1}, "temperature must be at least 0"),
    ],
)
def test_bad_requests_name_their_cause(prompts, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sw.parallelize(family("llama"), MATCHED).sample(prompts, 2, **options)


@needs_pipelines
def test_the_example_learns_on_policy_and_repeats_in_other_layouts():
    example = Path(__file__).parents[3] / "examples/pytorch/reinforce.py"

    def printed(ranks, *arguments):
        def work(_):
            sys.argv = [str(example), "--steps", "8", *arguments]
            with contextlib.redirect_stdout(io.StringIO()) as output:
                runpy.run_path(str(example), run_name="__main__")
            return output.getvalue()

        return on_ranks(ranks, work)[0]

    output = printed(2, "--trainer", "pp=2", "--sampler", "tp=2")
    rewards = list(map(float, re.findall(r"reward ([\d.]+), ratio exactly 1", output)))
    assert len(rewards) == 8 and rewards[-1] > 2 * rewards[0]
    assert printed(2, "--trainer", "tp=2", "--sampler", "fsdp=2") == output
