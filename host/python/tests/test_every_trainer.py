"""The trainers of transformers and TRL keep their bits on any ranks, and train as they do without us."""

import pytest
import torch

from harness import assert_same_bits
from models import causal_lm

trl = pytest.importorskip("trl")
import datasets  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer  # noqa: E402

from shardwright.transformers import LeavesMixin  # noqa: E402
from trainers import FSDP, SAMPLES, arguments, assert_like_stock, collate, launched, outcome, shard_on_the_cpu, words  # noqa: E402


def tokenizer():
    vocabulary = {"<pad>": 0, "<eos>": 1, "<unk>": 2} | {f"w{index}": index for index in range(3, 54)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def model_of(has_experts, dropout, auto=transformers.AutoModelForCausalLM, **more):
    family = {"family": "mixtral", "num_local_experts": 4, "output_router_logits": True} if has_experts else {}
    sizes = {"vocab_size": 54, "pad_token_id": 0, "eos_token_id": 1, "attention_dropout": dropout}
    config = causal_lm(**family | sizes | more).config
    torch.manual_seed(0)
    return auto.from_config(config)


def rows(make, count=23):
    return {"train_dataset": datasets.Dataset.from_list([*map(make, range(count))]), "processing_class": tokenizer()}


def pair(index):
    return {"prompt": words(index) + " ", "chosen": words(100 + index), "rejected": words(200 + index)}


def plain(has_experts, dropout):
    data = {"train_dataset": SAMPLES, "data_collator": lambda samples: collate(samples, noise=dropout)}
    return {"model": model_of(has_experts, dropout)} | data


def translating(has_experts, dropout):
    """accelerate cannot shard embeddings that an encoder and a decoder share."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 54, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    sizes |= {"dropout_rate": dropout, "decoder_start_token_id": 0, "tie_word_embeddings": False}
    sizes |= {"num_experts": 4, "num_decoder_layers": 2, "router_jitter_noise": 0.0} if has_experts else {}
    config = transformers.AutoConfig.for_model("switch_transformers" if has_experts else "t5", **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    for module in (model.encoder.embed_tokens, model.decoder.embed_tokens, model.lm_head):
        module.weight = torch.nn.Parameter(module.weight.detach().clone())
    model.shared.requires_grad_(False)
    return plain(has_experts, dropout) | {"model": model}


def supervised(*kind):
    return {"model": model_of(*kind)} | rows(lambda index: {"text": words(index)})


def preferring(*kind):
    return {"model": model_of(*kind), "ref_model": model_of(*kind)} | rows(pair)


def judging(*kind):
    labelled = rows(
        lambda index: {"prompt": words(index) + " ", "completion": words(-index), "label": index % 2 == 0}, 24
    )
    return preferring(*kind) | labelled


def rewarding(*kind):
    return {"model": model_of(*kind, transformers.AutoModelForSequenceClassification, num_labels=1)} | rows(pair)


def letters(completions, log_metric, **_):
    log_metric("letters", len(completions[0]))
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def generating(*kind):
    return {"model": model_of(*kind), "reward_funcs": letters} | rows(lambda index: {"prompt": words(index)}, 11)


GENERATION = {"num_generations": 2, "max_completion_length": 5, "include_num_input_tokens_seen": "no"}
TRAINERS = {
    "Trainer": (transformers.Trainer, transformers.TrainingArguments, plain, {}),
    "Seq2Seq": (transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments, translating, {}),
    "SFT": (SFTTrainer, trl.SFTConfig, supervised, {}),
    "DPO": (DPOTrainer, trl.DPOConfig, preferring, {}),
    "KTO": (KTOTrainer, trl.KTOConfig, judging, {}),
    "Reward": (RewardTrainer, trl.RewardConfig, rewarding, {}),
    "GRPO": (GRPOTrainer, trl.GRPOConfig, generating, GENERATION),
}


def build(name, folder, has_experts=False, dropout=0.1, bases=(LeavesMixin,), **changes):
    kind, config, make, settings = TRAINERS[name]
    if changes.get("fsdp"):
        shard_on_the_cpu()
    args = arguments(folder, config, **{"max_steps": 4} | settings | changes)
    options = {"leaves": 5} if LeavesMixin in bases else {}
    return type("Mine", (*bases, kind), {})(args=args, **make(has_experts, dropout), **options)


def resumed_part(found):
    """TRL starts its count of tokens afresh when it resumes."""
    return [
        [{key: value for key, value in entry.items() if key != "num_tokens"} for entry in found["logs"]],
        found["weights"],
    ]


def assert_bits_are_kept(name, folder, wrapper, ranks, **options):
    """A run on the first `ranks`, and its resume on the second, against a single process."""
    [alone] = launched(1, lambda: outcome(build(name, folder, **options)))
    options |= FSDP if wrapper == "fsdp" else {}
    saving = {"save_strategy": "steps", "save_steps": 1}
    assert_same_bits(launched(ranks[0], lambda: outcome(build(name, folder, **options | saving))), [alone] * ranks[0])
    resumed = launched(ranks[1], lambda: outcome(build(name, folder, **options), str(folder / "checkpoint-1")))
    assert_same_bits(resumed_part(resumed[0]), resumed_part(alone))


# Each pair of wrapper, type and kind of model comes up. An epoch's third step is short.
@pytest.mark.parametrize(
    ("wrapper", "ranks", "bf16", "has_experts"),
    [
        ("ddp", (3, 2), False, False),
        ("ddp", (2, 1), True, True),
        ("fsdp", (2, 3), True, False),
        ("fsdp", (3, 2), False, True),
    ],
)
@pytest.mark.parametrize("name", TRAINERS)
def test_the_bits_do_not_depend_on_the_ranks(name, wrapper, ranks, bf16, has_experts, tmp_path):
    assert_bits_are_kept(name, tmp_path, wrapper, ranks, bf16=bf16, has_experts=has_experts)


@pytest.mark.parametrize(("before", "after"), [({}, FSDP), (FSDP, {})], ids=["to FSDP2", "to DDP"])
def test_a_run_resumes_under_the_other_wrapper(before, after, tmp_path):
    options = {"has_experts": True, "weight_decay": 0.1}
    saving = {"save_strategy": "steps", "save_steps": 2}
    whole = launched(2, lambda: outcome(build("Trainer", tmp_path, **options | before | saving)))
    resumed = launched(
        3, lambda: outcome(build("Trainer", tmp_path, **options | after), str(tmp_path / "checkpoint-2"))
    )
    assert_same_bits(resumed_part(resumed[0]), resumed_part(whole[0]))


def test_completions_that_serve_several_steps_survive_a_resume(tmp_path):
    assert_bits_are_kept("GRPO", tmp_path, "ddp", (3, 2), num_iterations=2)


def test_precomputed_references_keep_the_bits(tmp_path):
    assert_bits_are_kept("DPO", tmp_path, "ddp", (3, 2), precompute_ref_log_probs=True)


class Scripted:
    """Completions that follow from the prompt, and that need no shuffle, so that stock GRPO has ours."""

    def _generate_single_turn(self, prompts, images, generations):
        trl.trainer.grpo_trainer.shuffle_sequence_dict = lambda batch: batch
        return [[*prompt[index % generations :][:4], 1] for index, prompt in enumerate(prompts)], None, None


@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize("name", TRAINERS)
def test_it_trains_as_the_stock_trainer_does(name, has_experts, tmp_path):
    options = {"has_experts": has_experts, "dropout": 0.0, "optim": "sgd", "gradient_accumulation_steps": 5}

    def both():
        return [outcome(build(name, tmp_path, bases=(*ours, Scripted), **options)) for ours in ([LeavesMixin], [])]

    assert_like_stock(*launched(1, both)[0])


def test_other_trainers_of_trl_are_refused(tmp_path):
    def work():
        with pytest.raises(ValueError, match="RLOOTrainer"):
            args = arguments(tmp_path, trl.RLOOConfig, beta=0.0, **GENERATION)
            type("Mine", (LeavesMixin, RLOOTrainer), {})(args=args, **generating(False, 0.0))
        with pytest.raises(ValueError, match="adaptive_entropy"):
            build("GRPO", tmp_path, use_adaptive_entropy=True)

    launched(1, work)
