"""`Trainer` with a user's own data, loss and overrides."""

import json

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from harness import assert_same_bits
from models import IS_EARLY_FSDP, causal_lm

transformers = pytest.importorskip("transformers")
from shardwright.transformers import LeavesMixin, Trainer  # noqa: E402
from trainers import FSDP, SAMPLES, arguments, assert_like_stock, collate, launched, outcome, shard_on_the_cpu  # noqa: E402


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def train(folder, dataset=SAMPLES, resume=None, counts_tokens=True, leaves=5, sharded=False, **changes):
    model = causal_lm(vocab_size=54, attention_dropout=0.1, tie_word_embeddings=True)
    if sharded:
        model.save_pretrained(folder / "model")
        dist.barrier()
        config = transformers.distributed.DistributedConfig(fsdp_size=dist.get_world_size())
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=config)
    trainer = Trainer(model, arguments(folder, **changes), collate, dataset, leaves=leaves)
    trainer.model_accepts_loss_kwargs = counts_tokens
    return outcome(trainer, resume and str(folder / f"checkpoint-{resume}"))


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": Stream(), "counts_tokens": False},
        {"bf16": True, "logging_steps": 2, "dataloader_num_workers": 1, "label_smoothing_factor": 0.1},
        {"gradient_accumulation_steps": 2, "sharded": True},
    ],
)
def test_other_settings_keep_the_bits(options, tmp_path):
    if options.get("sharded") and IS_EARLY_FSDP:
        pytest.skip("transformers shards only on a later PyTorch")
    alone = launched(1, lambda: train(tmp_path, **options | {"sharded": False}))
    assert_same_bits(launched(3, lambda: train(tmp_path, **options)), alone * 3)


@pytest.mark.parametrize("dataset", [SAMPLES, Stream()], ids=["sized", "stream"])
def test_a_resume_adopts_the_leaves_and_the_place_in_the_data(dataset, tmp_path):
    options = {"dataset": dataset, "leaves": None, "gradient_accumulation_steps": 2, "max_steps": 6}
    whole, _ = launched(2, lambda: train(tmp_path, save_strategy="steps", save_steps=1, **options))
    # An epoch has three steps.
    for step in (3, 4):
        resumed = launched(1, lambda step=step: train(tmp_path, resume=step, **options))
        assert_same_bits(resumed, [whole | {"mean loss": None}])


def test_a_resume_with_other_steps_is_refused(tmp_path):
    launched(2, lambda: train(tmp_path, save_strategy="steps", save_steps=2, max_steps=2))

    def work():
        for words, changes in [
            ("leaves = 5", {"leaves": 4}),
            ("batch_size = 2", {"per_device_train_batch_size": 3}),
            ("steps_per_epoch = 3", {"dataset": SAMPLES * 2}),
            ("data_seed", {"data_seed": 7}),
        ]:
            with pytest.raises(ValueError, match=words):
                train(tmp_path, resume=2, **changes)
        # An earlier release, like the stock Trainer, recorded nothing.
        path = tmp_path / "checkpoint-2/trainer_state.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"stateful_callbacks": {"TrainerControl": {}}}))
        with pytest.raises(ValueError, match="Pass leaves="):
            train(tmp_path, resume=2, leaves=None)
        assert len(train(tmp_path, resume=2)["logs"]) == 5

    launched(1, work)


class EditsLabels:
    def training_step(self, model, inputs, count=None):
        inputs["labels"] = inputs["labels"].masked_fill(inputs["input_ids"] < 9, -100)
        return super().training_step(model, inputs, count)


class OwnStep:
    def training_step(self, model, inputs, count=None):
        loss = 2 * model(**inputs).loss / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach() / 2


class ScalesItself:
    loss_is_scaled_for_ga = True

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / self.args.gradient_accumulation_steps


class Filters:
    def get_train_dataloader(self):
        return DataLoader([one for one in SAMPLES if len(one["input_ids"]) > 3], 3, collate_fn=self.data_collator)


class ListsBatches:
    def get_train_dataloader(self):
        return [self.data_collator(SAMPLES[start : start + 3]) for start in range(0, 21, 3)]


class HasEpochs:
    def _get_train_sampler(self, dataset=None):
        return DistributedSampler(dataset, self.args.world_size, self.args.process_index)


class DrawsMore:
    def _get_train_sampler(self, dataset=None):
        return RandomSampler(dataset, replacement=True, num_samples=60)


class CountsHalf:
    def get_batch_samples(self, batches, count, device):
        samples, items = super().get_batch_samples(batches, count, device)
        return samples, items and items / 2


class Counts:
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.tokens, self.firsts = 0, {"ids": []}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.tokens += self.accelerator.gather(inputs["attention_mask"].sum()).sum().item()
        self.firsts["ids"].append(inputs["input_ids"][0, 1].item())
        return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


class Meets:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if dist.is_initialized():
            dist.all_reduce(inputs["attention_mask"].sum())
        return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


def run(folder, bases, leaves=None, **changes):
    model = causal_lm(vocab_size=54)
    args = arguments(folder, **{"optim": "sgd", "gradient_accumulation_steps": 5, "max_steps": 4} | changes)
    options = {"leaves": leaves} if LeavesMixin in bases else {}
    kind = type("Mine", (*bases, transformers.Trainer), {})
    trainer = kind(model, args, lambda samples: collate(samples, noise=0), SAMPLES, **options)
    return outcome(trainer) | {"records": [getattr(trainer, name, None) for name in ("tokens", "firsts")]}


OVERRIDES = [EditsLabels, OwnStep, ScalesItself, Filters, ListsBatches, HasEpochs, DrawsMore, CountsHalf, Counts, Meets]


@pytest.mark.parametrize(
    ("bases", "changes"),
    [((LeavesMixin, one), {}) for one in OVERRIDES]
    + [((EditsLabels, LeavesMixin), {}), ((LeavesMixin,), {"train_sampling_strategy": "group_by_length"})],
    ids=lambda value: "-".join(getattr(one, "__name__", one) for one in value),
)
def test_a_subclass_means_what_it_does_in_one_process(bases, changes, tmp_path):
    def alone():
        return [run(tmp_path, [one for one in bases if one is not left], 5, **changes) for left in (LeavesMixin, None)]

    [[stock, ours]] = launched(1, alone)
    assert_like_stock(ours, stock)
    assert ours["records"] == stock["records"]
    assert_same_bits(launched(3, lambda: run(tmp_path, bases, 5, **changes)), [ours] * 3)


class PlainMean:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def test_a_plain_mean_is_averaged_as_over_ranks_or_refused(tmp_path):
    options = {"gradient_accumulation_steps": 1}
    stock = launched(2, lambda: run(tmp_path, [PlainMean], **options))[0]
    assert_like_stock(launched(1, lambda: run(tmp_path, [LeavesMixin, PlainMean], 2, **options))[0], stock)

    def accumulating():
        with pytest.raises(ValueError, match="loss_is_scaled_for_ga"):
            run(tmp_path, [LeavesMixin, PlainMean])

    launched(1, accumulating)


class SharesLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        tokens = inputs["attention_mask"].sum()
        dist.all_reduce(tokens)
        return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch) / tokens.float()


class ShardsData:
    def _get_train_sampler(self, dataset=None):
        return range(dist.get_rank(), 22, 2)


def test_what_follows_the_ranks_is_refused_before_the_first_update(tmp_path):
    def work():
        for override, words in [(ShardsData, "draw other samples"), (SharesLoss, "collective")]:
            with pytest.raises(ValueError, match=words):
                run(tmp_path, [LeavesMixin, override])

    launched(2, work)


class OwnBackward:
    def training_step(self, model, inputs, count=None):
        model(**inputs).loss.backward()


class UsesGradients:
    def training_step(self, model, inputs, count=None):
        loss = super().training_step(model, inputs, count)
        model.lm_head.weight.grad.mul_(2)
        return loss


class WarmsUp:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.calls += 1
        return min(1, self.calls / 9) * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)


def test_what_cannot_be_kept_is_refused_when_it_is_built(tmp_path):
    def work():
        for override, words in [
            (OwnBackward, "backward itself"),
            (UsesGradients, "gradients"),
            (WarmsUp, "self.calls"),
        ]:
            with pytest.raises(ValueError, match=words):
                type("Mine", (override, Trainer), {})(causal_lm(), arguments(tmp_path))
        with pytest.raises(ValueError, match="auto_find_batch_size"):
            Trainer(causal_lm(), arguments(tmp_path, auto_find_batch_size=True))
        with pytest.raises(ValueError, match="at least one leaf"):
            Trainer(causal_lm(), arguments(tmp_path), leaves=0)

    launched(1, work)


def test_weights_that_only_fsdp_would_widen_are_refused(tmp_path):
    def work():
        shard_on_the_cpu()
        with pytest.raises(ValueError, match="load the model in float32"):
            Trainer(causal_lm().bfloat16(), arguments(tmp_path, bf16=True, **FSDP), collate, SAMPLES).train()

    launched(2, work)
