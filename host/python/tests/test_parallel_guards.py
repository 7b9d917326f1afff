"""What `parallelize` cannot reproduce is refused, and the comparison of layouts notices each known shortcut."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import pipelining

import shardwright.torch as sw
from harness import GONE, assert_same_bits, needs_pipelines, on_ranks
from layouts import CUTS, assert_near, batch, everything, family, stock_step, train
from shardwright.torch import _norm
from shardwright.torch._parallel import blocks, gradients, stage

transformers = pytest.importorskip("transformers")
Llama = transformers.LlamaForCausalLM
llama = transformers.models.llama.modeling_llama


def subclassed(change):
    """A model that no list of families knows, whose forward pass changes the stock output."""

    class Unknown(Llama):
        def forward(self, input_ids=None, labels=None, **others):
            output = super().forward(input_ids=input_ids, **others)
            output.logits, extra = change(self, output.logits)
            if labels is not None:
                output["loss"] = self.loss_function(output.logits, labels, self.config.vocab_size) + extra
            return output

    torch.manual_seed(0)
    return Unknown(family("llama").config)


def test_what_an_unknown_forward_does_to_each_logit_is_reproduced():
    def build():
        return subclassed(lambda _, logits: (3 * logits.tanh(), 0))

    trainer = sw.parallelize(build(), CUTS)
    trainer.step(0, batch)
    assert_near(sw.full_tensors(trainer, gradients=True), stock_step(build(), CUTS.leaves)[1])


def with_setting():
    model = subclassed(lambda own, logits: (logits, getattr(own, "z", 0) * logits.logsumexp(-1).square().mean()))
    model.z = 1e-5
    return model


def changed(change, name="llama"):
    def build():
        model = family(name)
        change(model)
        return model

    return build


REFUSED = {
    "a small z-loss": (with_setting, "differs in its loss"),
    "centred logits": (lambda: subclassed(lambda _, logits: (logits / logits.std(-1, keepdim=True), 0)), "log-prob"),
    "a hook": (
        changed(lambda one: one.model.norm.register_forward_hook(lambda *given: given[2] * 2)),
        "norm has a hook",
    ),
    "a patched forward": (changed(lambda one: setattr(one.model, "forward", one.model.forward)), "replaced forward"),
    "another loss": (changed(lambda one: setattr(one, "loss_function", F.cross_entropy)), "loss_function"),
    "another module": (changed(lambda one: setattr(one.model, "norm", torch.nn.LayerNorm(24))), "model.norm is not"),
    "a shared layer": (changed(lambda one: one.model.layers.__setitem__(1, one.model.layers[0])), "is shared"),
    "two types": (changed(lambda one: one.model.norm.bfloat16()), "one type"),
    "f16": (lambda: family("llama").half(), "scaled loss"),
    "dynamic rotary scaling": (
        lambda: family("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
        "depends on later positions",
    ),
    "attention in both directions": (lambda: family("gemma3_text", use_bidirectional_attention=True), "miniature"),
    "fused projections": (lambda: family("phi3"), "no attention with q_proj"),
    "norms over all heads": (lambda: family("olmo2"), "spans the heads"),
    "attention sinks": (lambda: family("gpt_oss", num_local_experts=4), "sinks"),
    "no head": (lambda: family("llama").model, "not a language model"),
    "no transformers model": (lambda: torch.nn.Linear(2, 2), "not Linear"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_reproduced_is_refused_and_the_model_kept(name):
    build, cause = REFUSED[name]
    model = build()
    before = sw.fingerprint(model)
    with pytest.raises(TypeError, match=cause):
        sw.parallelize(model, CUTS)
    assert sw.fingerprint(model) == before


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("LlamaMLP", lambda output: output.tanh(), "changes its last projection's output"),
        ("LlamaDecoderLayer", lambda output: output + 0.01 * output.cumsum(1), "miniature"),
        ("LlamaModel", None, "changes the hidden states between its layers"),
    ],
)
def test_stock_code_that_does_not_cut_is_refused(kind, change, cause, monkeypatch):
    forward = getattr(llama, kind).forward
    if change is None:
        call = llama.LlamaDecoderLayer.__call__
        monkeypatch.setattr(llama.LlamaDecoderLayer, "__call__", lambda *given, **others: call(*given, **others) * 1.5)
    else:
        monkeypatch.setattr(getattr(llama, kind), "forward", lambda *given, **others: change(forward(*given, **others)))
    with pytest.raises(TypeError, match=cause):
        sw.parallelize(family("llama"), CUTS)


def test_the_models_own_checkpointing_and_recorded_outputs_change_no_bit():
    used = everything()
    used.config._experts_implementation = "eager"
    used(**batch(0, 0), output_hidden_states=True)
    used.activation_checkpointing_enable()
    trainer = sw.parallelize(used, CUTS)
    assert trainer.network.layout.recompute
    assert_same_bits(train(trainer, [0]), train(sw.parallelize(everything(), CUTS), [0]))


def test_a_step_leaves_the_generators_alone_and_follows_its_seed():
    trainer = sw.parallelize(everything(), CUTS)
    before = torch.get_rng_state()
    losses = [float(trainer.step(0, batch, seed=seed)) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2] and torch.equal(before, torch.get_rng_state())


def test_a_loss_of_ones_own_is_the_mean_of_its_labelled_terms():
    def weighted(step, leaf):
        return batch(step, leaf) | {"weight": leaf + 1.0}

    stock, total, count = family("llama"), 0, 0
    for made in (weighted(0, leaf) for leaf in range(CUTS.leaves)):
        logits = stock(**{key: one for key, one in made.items() if key != "weight"}, use_cache=False).logits
        terms = F.cross_entropy(logits[:, :-1].mT, made["labels"][:, 1:], reduction="none")
        total, count = total + (made["weight"] * terms.square()).sum(), count + (made["labels"][:, 1:] != -100).sum()
    (total / count).backward()
    trainer = sw.parallelize(family("llama"), CUTS)
    loss = trainer.step(0, weighted, loss=lambda log_probs, own: own["weight"] * log_probs.square())
    torch.testing.assert_close(loss, total.detach() / count)
    assert_near(sw.full_tensors(trainer, gradients=True), {name: one.grad for name, one in stock.named_parameters()})


def test_bad_input_names_its_cause():
    trainer = sw.parallelize(family("llama"), CUTS)
    tokens, scale = torch.tensor([[1, 2, 3]]), torch.nn.Parameter(torch.ones(()))

    def step(loss=None, **changes):
        return lambda: trainer.step(0, lambda *_: {"input_ids": tokens, "labels": tokens} | changes, loss=loss)

    def layout(**degrees):
        return lambda: sw.parallelize(family("llama"), CUTS, degrees)

    trainer.step(0, batch)
    refused = [
        ("call sw.clip_grad_norm_", lambda: torch.nn.utils.clip_grad_norm_(trainer.parameters(), 1.0)),
        ("pass the model itself", lambda: sw.clip_grad_norm_(trainer.parameters(), 1.0)),
        ("take each piece", torch.optim.Adafactor(trainer.parameters()).step),
        ("has no labels", step(labels=None)),
        ("has pixel_values", step(pixel_values=tokens)),
        ("input_ids has the token 53", step(input_ids=tokens + 50)),
        ("labels has the token -1", step(labels=-tokens)),
        (r"labels is \[1, 2\]", step(labels=tokens[:, 1:])),
        ("only 0 and 1", step(attention_mask=tokens)),
        ("a term for each", step(lambda own, _: own.sum())),
        ("would not get", step(lambda own, _: own * scale)),
        ("do not depend", step(lambda own, _: own.detach())),
        ("has no 'tensor'", layout(tensor=2)),
        ("tp must be a whole number", layout(tp="2")),
        ("needs a multiple of 2 ranks", layout(fsdp=2)),
        ("only 2 layers", layout(pp=3)),
        ("have 3 layers in all", layout(stage_layers=[1, 2])),
        ("leaves must be at least 1", lambda: sw.Cuts(leaves=0)),
        ("not a folder with a config.json", lambda: sw.parallelize("nowhere", CUTS)),
    ]
    for cause, call in refused:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    assert step(labels=torch.full_like(tokens, -100))().isnan()
    assert not any(one.grad.any() for one in trainer.parameters())


@needs_pipelines
def test_what_one_rank_gets_wrong_raises_on_all():
    def work(rank):
        refused = [
            ("above the number of key-value groups", family("llama", num_key_value_heads=1), CUTS, {"tp": 2}),
            ("above the number of chunks", family("llama"), sw.Cuts(), {"cp": 2}),
            ("needs experts", family("llama"), CUTS, {"ep": 2}),
            ("ranks disagree", family("llama"), sw.Cuts(leaves=1 + rank), None),
            ("models differ in model.embed_tokens", family("llama", initializer_range=0.1 + rank / 10), CUTS, None),
        ]
        for cause, *arguments in refused:
            with pytest.raises((ValueError, RuntimeError), match=cause):
                sw.parallelize(*arguments)
        trainer = sw.parallelize(family("llama"), CUTS, {"pp": 2})
        with pytest.raises(ValueError, match="differs between ranks"):
            trainer.step(0, lambda step, leaf: batch(step + rank, leaf))
        with pytest.raises((ValueError, RuntimeError), match="no input_ids"):
            trainer.step(0, batch if rank else lambda *_: {})
        assert trainer.step(0, batch).isfinite()
        with pytest.raises(RuntimeError, match="failed to run forward" if rank else GONE):
            trainer.step(0, batch, loss=lambda *_: 1 / 0)

    on_ranks(2, work)


def one_seed_for_a_leaf():
    def seed(visit, _, chunk):
        if not hasattr(visit, "is_seeded"):
            visit.is_seeded = sw.seed_leaf(visit._setting.step, visit._number)

    stage.Visit._seed = seed


def tied_uses_added_within_a_leaf():
    add, waiting = gradients.Total.add, {}

    def early(total, given):
        key = id(total.parameters[0]) if total.parameters else None
        if dist.is_initialized() or key is None or total.parameters[0].shape != (8, 24):
            return add(total, given)
        if key not in waiting:
            waiting[key] = given
            return add(total, [[[None] * len(values) for values in given[0]]])
        return add(total, [[list(map(torch.add, *pair)) for pair in zip(given[0], waiting.pop(key)[0], strict=True)]])

    gradients.Total.add = early


def the_norm_of_the_stages_norms():
    def norm(tensors, _):
        own = torch.nn.utils.get_total_norm([piece.values for whole in tensors for piece in whole.pieces])
        norms = torch.empty(dist.get_world_size() if dist.is_initialized() else 1)
        sw.all_gather(norms, own[None])
        return norms.norm()

    _norm._norm = norm


def one_product_for_all_tokens_of_an_expert():
    def compute(experts, received, sizes):
        owners = torch.cat([torch.repeat_interleave(torch.tensor(source)) for source in sizes])
        weights, output = experts._scope.expert_weights[0], received * 0
        for place in range(len(experts.own)):
            rows = (owners == place).nonzero()[:, 0]
            output = output.index_copy(0, rows, experts._expert(received[rows], *weights[place :: len(experts.own)]))
        return output

    blocks.Experts._compute = compute


@pytest.mark.parametrize(
    ("plant", "axis"),
    [
        (one_seed_for_a_leaf, "pp"),
        (tied_uses_added_within_a_leaf, "pp"),
        (the_norm_of_the_stages_norms, "pp"),
        (one_product_for_all_tokens_of_an_expert, "ep"),
    ],
)
@needs_pipelines
def test_a_shortcut_changes_the_bits_between_layouts(plant, axis):
    def run(layout):
        trainer = sw.parallelize(everything(), dataclasses.replace(CUTS, leaves=4, chunks=1), layout)
        plant()
        return train(trainer, range(3))

    [alone] = on_ranks(1, lambda _: run(None), backend=None)
    spread = on_ranks(2, lambda _: run({axis: 2}))[0]
    with pytest.raises(AssertionError, match="bytes differ"):
        assert_same_bits(spread, alone)
    if plant is not one_seed_for_a_leaf:
        assert_near(spread[1], alone[1], 1e-2)


@needs_pipelines
def test_a_schedule_that_ends_the_leaves_backwards_is_refused():
    def work(_):
        pipelining.ScheduleInterleaved1F1B = pipelining.ScheduleLoopedBFS
        with pytest.raises(RuntimeError) as caught:
            sw.parallelize(everything(), CUTS, {"pp": 2, "vpp": 2}).step(0, batch)
        return str(caught.value.__cause__)

    assert "ends pass 5 before pass 0" in on_ranks(2, work)[1]


@pytest.mark.parametrize("change", [{"chunks": 2}, {"vocabulary": 6}])
def test_other_cuts_are_another_run(change):
    one, other = (
        train(sw.parallelize(family("llama"), cuts), [0])[1] for cuts in (CUTS, dataclasses.replace(CUTS, **change))
    )
    assert sw.fingerprint(one) != sw.fingerprint(other)
