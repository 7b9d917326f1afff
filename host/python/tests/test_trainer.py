import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

import shardwright.torch as sw
from harness import assert_same_bits, on_ranks
from models import IS_EARLY_FSDP, causal_lm

transformers = pytest.importorskip("transformers")
from shardwright.transformers import Trainer  # noqa: E402

# With 2 samples a leaf and 5 leaves a step, an epoch's third step has two leaves, and its last leaf one sample.
SAMPLES = [{"input_ids": torch.arange(3 + index % 5) * (index + 1) % 51 + 2} for index in range(23)]


def collate(samples, noise=0.2):
    tokens = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    ignored = (tokens == 0) | (torch.rand(tokens.shape) < noise)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens.masked_fill(ignored, -100)}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def arguments(folder, **changes):
    settings = {
        "output_dir": folder,
        "per_device_train_batch_size": 2,
        "max_steps": 5,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        "include_num_input_tokens_seen": "non_padding",
    }
    return transformers.TrainingArguments(**settings | changes)


def outcome(trainer, resume=None):
    result = trainer.train(resume_from_checkpoint=resume)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "logs": [[entry[key] for key in ("loss", "grad_norm", "epoch", "num_input_tokens_seen")] for entry in logs],
        "weights": sw.full_tensors(trainer.model),
        "mean loss": None if resume else result.training_loss,
    }


def launched(ranks, work):
    """As under torchrun."""

    def play(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": 0}
        os.environ |= {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
        return work()

    return on_ranks(ranks, play) if ranks > 1 else on_ranks(1, lambda _: work(), backend=None)


def train(folder, how="ddp", dataset=SAMPLES, resume=None, counts_tokens=True, **changes):
    model = causal_lm(vocab_size=54, attention_dropout=0.1, tie_word_embeddings=True)
    if how == "transformers":
        model.save_pretrained(folder / "model")
        dist.barrier()
        config = transformers.distributed.DistributedConfig(fsdp_size=dist.get_world_size())
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)
    if how == "accelerate":
        changes |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    trainer = Trainer(model, arguments(folder, **changes), collate, dataset, leaves=5)
    if how == "accelerate":
        shard_on_the_cpu(trainer)
    trainer.model_accepts_loss_kwargs = counts_tokens
    found = outcome(trainer, resume)
    assert any(hasattr(one, "device_mesh") for one in trainer.model.parameters()) == (how != "ddp")
    return found


def shard_on_the_cpu(trainer):
    """accelerate turns to FSDP only on accelerators, although its code for that runs on CPUs."""
    import accelerate

    state = trainer.accelerator.state
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    trainer.is_fsdp_enabled = True


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return launched(1, lambda: train(folder))[0]


@pytest.mark.parametrize(("how", "ranks"), [("ddp", 2), ("ddp", 3), ("transformers", 3), ("accelerate", 2)])
def test_weights_and_logs_do_not_depend_on_the_ranks(how, ranks, alone, tmp_path):
    if how == "transformers" and IS_EARLY_FSDP:
        pytest.skip("transformers shards only on a later PyTorch")
    assert len(alone["logs"]) == 5
    assert_same_bits(launched(ranks, lambda: train(tmp_path, how)), [alone] * ranks)


def test_a_run_resumes_on_other_ranks(alone, tmp_path):
    launched(3, lambda: train(tmp_path, save_strategy="steps", save_steps=2))
    for step in [2, 4]:
        resumed = launched(2, lambda step=step: train(tmp_path, resume=str(tmp_path / f"checkpoint-{step}")))
        assert_same_bits(resumed, [alone | {"mean loss": None}] * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": Stream(), "counts_tokens": False},
        {"bf16": True, "logging_steps": 2, "dataloader_num_workers": 1, "label_smoothing_factor": 0.1},
    ],
)
def test_other_settings_keep_the_bits(options, tmp_path):
    assert_same_bits(
        launched(3, lambda: train(tmp_path, **options)), launched(1, lambda: train(tmp_path, **options)) * 3
    )


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_it_trains_as_the_stock_trainer_does(counts_tokens, tmp_path):
    def run(kind):
        args = arguments(tmp_path, gradient_accumulation_steps=5, optim="sgd")
        trainer = kind(causal_lm(), args, lambda samples: collate(samples, noise=0), SAMPLES)
        trainer.model_accepts_loss_kwargs = counts_tokens
        found = outcome(trainer)
        return [[entry[:2] for entry in found["logs"]], found["weights"]]

    ours, stock = (launched(1, lambda kind=kind: run(kind)) for kind in (Trainer, transformers.Trainer))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-6)


def test_settings_that_would_change_the_leaves_are_refused(tmp_path):
    def work():
        with pytest.raises(ValueError, match="auto_find_batch_size"):
            Trainer(causal_lm(), arguments(tmp_path, auto_find_batch_size=True))
        with pytest.raises(ValueError, match="at least one leaf"):
            Trainer(causal_lm(), arguments(tmp_path), leaves=0)

    launched(1, work)
