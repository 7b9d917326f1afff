"""A parallelized model's weights under the stock names: loading, saving, fingerprints and syncs."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardwright
import shardwright.torch as sw
from harness import assert_same_bits, needs_pipelines, on_ranks
from layouts import CUTS, adamw, batch, everything, family, train, without_miniatures
from shardwright.torch import _loading


def weights_of(stock):
    return {name: one.detach() for name, one in stock.named_parameters()}


@needs_pipelines
def test_a_run_resumes_in_other_layouts_and_converts_to_a_model_that_transformers_loads(tmp_path):
    from transformers import AutoModelForCausalLM

    figures, weights = train(sw.parallelize(everything(), CUTS), range(3))
    everything().save_pretrained(tmp_path / "0")

    def work(_):
        found = []
        for step, layout in enumerate([{"fsdp": 2, "pp": 2}, {"tp": 2, "ep": 2}]):
            trainer = sw.parallelize(tmp_path / str(step), CUTS, layout)
            optimizer = adamw(trainer)
            if step > 0:
                optimizer.param_groups[0]["lr"] = 1.0
                assert trainer.load(tmp_path / str(step), optimizer) == {"step": step}
            found += train(trainer, [step], optimizer)[0]
            trainer.save(tmp_path / str(step + 1), optimizer, {"step": step + 1})
        return found

    found = on_ranks(4, work, before=without_miniatures)[0]
    with torch.device("meta"):
        blank = everything().eval()
    trainer = sw.parallelize(blank, CUTS)
    trainer.load(tmp_path / "2", optimizer := adamw(trainer))
    before = sw.full_tensors(trainer)
    last, found_weights = train(trainer, [2], optimizer)
    assert_same_bits((found + last, found_weights), (figures, weights))
    assert sorted(one.name for one in tmp_path.iterdir()) == ["0", "1", "2"]

    shardwright.reshard(tmp_path / "2", tmp_path / "hf", to="hf")
    assert_same_bits(weights_of(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")), before)
    assert_same_bits(sw.full_tensors(sw.parallelize(tmp_path / "hf", sw.Cuts(mlp=2))), before)


def test_a_stored_checkpoint_still_resumes():
    path = Path(__file__).parent / "stored/parallel-v1"
    trainer = sw.parallelize(path, sw.Cuts(leaves=2, mlp=2, vocabulary=2))
    state = trainer.load(path, optimizer := adamw(trainer))
    assert sw.fingerprint(trainer) == state["weights"]
    for parameter in trainer.parameters():
        parameter.grad = optimizer.state[parameter]["exp_avg_sq"]
        assert optimizer.state[parameter]["step"] == 1
    assert sw.fingerprint(trainer, gradients=True) == state["exp_avg_sq"]


def test_what_would_not_resume_the_run_is_refused(tmp_path):
    trainer = sw.parallelize(family("llama"), CUTS)
    train(trainer, [0], optimizer := adamw(trainer))
    trainer.save(tmp_path / "run", optimizer)
    trainer.save(tmp_path / "bare")
    family("llama").save_pretrained(tmp_path / "hf")
    for change in ({"leaves": 4}, {"chunks": 1}, {"mlp": 2}, {"vocabulary": 2}, {"match_sampler": True}):
        with pytest.raises(ValueError, match="was trained with Cuts.*other bits"):
            sw.parallelize(family("llama"), dataclasses.replace(CUTS, **change)).load(tmp_path / "run")
    *others, last = trainer.network.embed_tokens.parameters()
    refused = {
        "was trained with Cuts": lambda: sw.parallelize(tmp_path / "run", sw.Cuts()),
        "trained in torch.float32": lambda: sw.parallelize(tmp_path / "run", CUTS, dtype=torch.bfloat16),
        "was trained as a LlamaForCausalLM": lambda: sw.parallelize(family("mistral"), CUTS).load(tmp_path / "run"),
        "has model.layers.1.": lambda: sw.parallelize(family("llama", num_hidden_layers=1), CUTS).load(
            tmp_path / "run"
        ),
        "exists already": lambda: trainer.save(tmp_path / "run"),
        "state may hold only": lambda: trainer.save(tmp_path / "new", state=CUTS),
        "without an optimizer": lambda: trainer.load(tmp_path / "bare", optimizer),
        "not written by save": lambda: trainer.load(tmp_path / "hf"),
        "the optimizer is SGD": lambda: trainer.load(tmp_path / "run", torch.optim.SGD(trainer.parameters())),
        "only some pieces": lambda: trainer.save(tmp_path / "new", torch.optim.AdamW(others)),
        "different groups": lambda: trainer.save(
            tmp_path / "new", torch.optim.AdamW([{"params": [last]}, {"params": others}])
        ),
    }
    for cause, call in refused.items():
        with pytest.raises((ValueError, TypeError, FileExistsError), match=cause):
            call()
    assert sorted(one.name for one in tmp_path.iterdir()) == ["bare", "hf", "run"]


@pytest.mark.parametrize("name", ["mixtral", "gemma3_text"])
@needs_pipelines
def test_a_rank_reads_only_its_own_pieces_of_a_checkpoint(name, tmp_path):
    family(name).save_pretrained(tmp_path)
    wanted = sw.parallelize(family(name), CUTS).log_probs(batch(0, 0))

    def work(_):
        read, elements = _loading._read, []
        _loading._read = lambda *given: elements.append(given[-1].values.numel()) or read(*given)
        trainer = sw.parallelize(tmp_path, CUTS, {"tp": 2, "pp": 2})
        assert sum(elements) == sum(one.numel() for one in trainer.parameters())
        assert_same_bits(sw.full_tensors(trainer), weights_of(family(name)))
        assert_same_bits(trainer.log_probs(batch(0, 0)), wanted)

    on_ranks(4, work, before=without_miniatures)


def test_a_path_brings_back_what_was_frozen_and_how_the_buffers_were_rounded(tmp_path):
    stock = family("gemma2").bfloat16()
    stock.model.layers[0].requires_grad_(False)
    first = sw.parallelize(stock, CUTS)
    first.save(tmp_path)
    assert_same_bits(train(sw.parallelize(tmp_path, CUTS), [0]), train(first, [0]))


def test_a_path_in_another_type_gives_the_model_that_transformers_loads(tmp_path):
    from transformers import AutoModelForCausalLM

    family("gemma2").bfloat16().save_pretrained(tmp_path)
    for options in ({}, {"dtype": torch.float32}):
        loaded = sw.parallelize(AutoModelForCausalLM.from_pretrained(tmp_path, **options), CUTS)
        assert_same_bits(sw.parallelize(tmp_path, CUTS, **options).step(0, batch), loaded.step(0, batch))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"tie_word_embeddings": False}, "the config ties .* they differ"), ({"num_hidden_layers": 3}, "has no place")],
)
def test_a_checkpoint_that_its_config_does_not_describe_is_refused(change, cause, tmp_path):
    family("llama", **change).save_pretrained(tmp_path)
    family("llama").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        sw.parallelize(tmp_path, CUTS)


def test_a_folder_that_lacks_a_ranks_file_is_not_published(tmp_path, monkeypatch):
    def save(*given, checkpoint_id, stock=dcp.save, **options):
        stock(*given, checkpoint_id=checkpoint_id, **options)
        (checkpoint_id / "__0_0.distcp").unlink()

    monkeypatch.setattr(dcp, "save", save)
    with pytest.raises((ValueError, OSError), match="distcp"):
        sw.parallelize(family("llama"), CUTS).save(tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_model_on_the_meta_device_has_no_weights_until_it_is_given_some(tmp_path):
    def blank(layout=None):
        with torch.device("meta"):
            stock = everything()
        return sw.parallelize(stock, CUTS, layout)

    trainer = blank()
    with pytest.raises(ValueError, match="has no values"):
        trainer.step(0, batch)
    trainer.initialize(7)
    initial = sw.full_tensors(trainer)
    for name, one in weights_of(everything()).items():
        assert abs(initial[name].std() - one.std()) < 0.05 and abs(initial[name].mean() - one.mean()) < 0.1, name
    everything().save_pretrained(tmp_path)
    loss = sw.parallelize(everything(), CUTS).step(0, batch)

    def work(_):
        trainer = blank({"fsdp": 2})
        trainer.initialize(7)
        assert_same_bits(sw.full_tensors(trainer), initial)
        sw.load_checkpoint(trainer, tmp_path)
        assert_same_bits(trainer.step(0, batch), loss)

    on_ranks(2, work)


@needs_pipelines
def test_fingerprints_and_syncs_use_the_stock_names(tmp_path):
    def logged(name, layout=None, cuts=CUTS):
        trainer = sw.parallelize(everything(), cuts, layout)
        sw.FingerprintLog(tmp_path / name, trainer).record(0, trainer.step(0, batch))
        return trainer

    assert sw.fingerprint(logged("alone")) == sw.fingerprint(everything())
    logged("other", cuts=dataclasses.replace(CUTS, mlp=2))

    def work(_):
        trainer = logged("spread", {"pp": 2, "ep": 2})
        sampler = sw.parallelize(everything(initializer_range=0.01), CUTS, {"tp": 2, "fsdp": 2})
        stock = everything(initializer_range=0.01)
        sw.WeightSync(trainer, sampler).run()
        sw.WeightSync(sampler, stock).run()
        assert_same_bits(weights_of(stock), weights_of(everything()))
        assert_same_bits(sampler.log_probs(batch(0, 1)), trainer.log_probs(batch(0, 1)))

    on_ranks(4, work, before=without_miniatures)
    assert shardwright.find_drift(tmp_path / "alone", tmp_path / "spread") is None
    [setting] = shardwright.find_drift(tmp_path / "alone", tmp_path / "other").settings
    assert "mlp=5" in setting and "mlp=2" in setting
    assert list(json.loads((tmp_path / "alone").read_text())["gradient"]) == list(weights_of(everything()))
