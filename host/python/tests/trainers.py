"""Trainers on forked ranks, with tiny models and data."""

import os
import random

import accelerate
import torch
import transformers

import shardwright.torch as sw
from harness import on_ranks

# With 2 samples a leaf and 5 leaves a step, an epoch's third step has two leaves, and its last leaf one sample.
SAMPLES = [{"input_ids": torch.arange(3 + index % 5) * (index + 1) % 51 + 2} for index in range(23)]


def collate(samples, noise=0.2):
    tokens = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    ignored = (tokens == 0) | (noise > 0 and torch.rand(tokens.shape) < noise)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens.masked_fill(ignored, -100)}


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    settings = {
        "output_dir": folder,
        "per_device_train_batch_size": 2,
        "max_steps": 5,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": "none",
        "include_num_input_tokens_seen": "non_padding",
    }
    return kind(**settings | changes)


def words(seed):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(3, 54)}" for _ in range(draw.randint(3, 8)))


def outcome(trainer, resume=None):
    result = trainer.train(resume_from_checkpoint=resume)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    logs = [{key: one[key] for key in sorted(one) if "time" not in key and "second" not in key} for one in logs]
    return {
        "logs": logs,
        "weights": sw.full_tensors(trainer.model),
        "mean loss": None if resume else result.training_loss,
    }


def assert_like_stock(ours, stock):
    def shown(found):
        keys = ("loss", "grad_norm", "num_tokens", "mean_token_accuracy", "rewards/margins", "accuracy", "reward")
        return [[{key: entry[key] for key in keys if key in entry} for entry in found["logs"]], found["weights"]]

    torch.testing.assert_close(shown(ours), shown(stock), rtol=2e-4, atol=2e-6)


def launched(ranks, work):
    """As under torchrun."""

    def play(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": 0}
        os.environ |= {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
        return work()

    return on_ranks(ranks, play) if ranks > 1 else on_ranks(1, lambda _: work(), backend=None)


FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}


def shard_on_the_cpu():
    """accelerate turns to FSDP only on accelerators, although its code for that runs on CPUs."""
    stock = accelerate.state.AcceleratorState.__init__

    def as_on_a_device(state, *arguments, fsdp_plugin=None, **keywords):
        stock(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            accelerate.PartialState._shared_state["distributed_type"] = state.distributed_type

    accelerate.state.AcceleratorState.__init__ = as_on_a_device
