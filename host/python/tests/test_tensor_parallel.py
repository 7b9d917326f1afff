import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright.torch as sw
from harness import BACK_ENDS, assert_same_bits, on_ranks
from models import causal_lm

pytest.importorskip("transformers")

TOKENS = torch.randint(2, 53, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "gemma2": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 4},
}


def with_biases(model):
    """They start at zero, where adding one twice would not show."""
    for name, one in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            one.data += torch.linspace(-0.3, 0.3, one.numel())
    return model


def outcome(model):
    torch.manual_seed(7)
    output = model(TOKENS, attention_mask=MASK, labels=TOKENS.masked_fill(MASK.roll(1, 1) * MASK == 0, -100))
    output.loss.backward()
    return {
        "logits": output.logits.detach()[MASK == 1],
        "gradients": sw.full_tensors(model, gradients=True),
        "norm": sw.clip_grad_norm_(model, 0.1),
        "fingerprints": sw.fingerprint(model, gradients=True),
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_do_not_depend_on_the_degree(family):
    def build():
        return with_biases(causal_lm(family, **FAMILIES[family]))

    stock, alone = outcome(build()), outcome(sw.tensor_parallel(build()))
    for key in ["logits", "gradients", "norm"]:
        torch.testing.assert_close(alone[key], stock[key], rtol=1e-3, atol=2e-5)
    for degree in [2, 3, 4] if family in ("llama", "qwen3") else [4]:
        assert_same_bits(on_ranks(degree, lambda _: outcome(sw.tensor_parallel(build()))), [alone] * degree)


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize("variant", ["bf16", "autocast", "dropout and checkpointing", "eager"])
def test_other_ways_to_run_keep_the_bits(variant, backend):
    def run(_=None):
        model = causal_lm("qwen3", attention_dropout=0.3 * ("dropout" in variant))
        if variant == "eager":
            model.set_attn_implementation("eager")
        sw.tensor_parallel(model.bfloat16() if variant == "bf16" else model, mlp_leaves=3)
        if "checkpointing" in variant:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable()
        with torch.autocast("cpu", torch.bfloat16, enabled=variant == "autocast"):
            return outcome(model)

    for degree in [2, 4]:
        assert_same_bits(on_ranks(degree, run, backend), [run()] * degree)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
def test_cached_decoding_does_not_depend_on_the_degree(options):
    def generate(model):
        flags = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.eval().generate(TOKENS, attention_mask=MASK, **flags, **options)
        return [output.sequences, *output.logits]

    alone = generate(sw.tensor_parallel(causal_lm("qwen2")))
    torch.testing.assert_close(alone, generate(causal_lm("qwen2")), rtol=1e-3, atol=2e-5)
    for degree in [2, 4]:
        assert_same_bits(on_ranks(degree, lambda _: generate(sw.tensor_parallel(causal_lm("qwen2")))), [alone] * degree)


def test_the_weights_come_back_under_their_own_names():
    def work(_):
        model = sw.tensor_parallel(with_biases(causal_lm("llama", **FAMILIES["llama"])))
        return sw.full_tensors(model), sw.fingerprint(model), sum(one.numel() for one in model.parameters())

    stock = with_biases(causal_lm("llama", **FAMILIES["llama"]))
    for weights, fingerprints, held in on_ranks(4, work):
        assert_same_bits(weights, {name: one.detach() for name, one in stock.named_parameters()})
        assert fingerprints == sw.fingerprint(stock)
        assert held < stock.num_parameters() / 2


def train(model, group=None, steps=(0, 1)):
    leaves, optimizer = sw.Leaves(model, 3, group), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        for leaf in leaves:
            batch = TOKENS.roll(3 * step + leaf)
            leaves.backward(model(batch, labels=batch).loss)
        sw.clip_grad_norm_(model, 0.5)
        optimizer.step()
    return sw.full_tensors(model)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_it_combines_with_data_parallelism(is_sharded):
    def work(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = sw.tensor_parallel(causal_lm("qwen3"), mesh.get_group("tp"))
        if not is_sharded:
            with pytest.raises(ValueError, match="pass the data-parallel ranks"):
                sw.Leaves(model, 3)
            return train(model, mesh.get_group("dp"))
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh["dp"])
        return train(model)

    assert_same_bits(on_ranks(4, work), [train(sw.tensor_parallel(causal_lm("qwen3")))] * 4)


def test_a_checkpoint_loads_at_another_degree(tmp_path):
    def first(_):
        model = sw.tensor_parallel(causal_lm())
        train(model, steps=[0])
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)

    def second(_):
        model = sw.tensor_parallel(causal_lm())
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        return train(model, steps=[1])

    on_ranks(4, first)
    assert_same_bits(on_ranks(2, second), [train(sw.tensor_parallel(causal_lm()))] * 2)


def test_what_cannot_be_cut_is_refused():
    with pytest.raises(TypeError, match="has no attention with q_proj"):
        sw.tensor_parallel(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(TypeError, match="q_norm.weight spans the heads"):
        sw.tensor_parallel(causal_lm("olmo2"))
    model = sw.tensor_parallel(causal_lm())
    with pytest.raises(ValueError, match="tensor parallel already"):
        sw.tensor_parallel(model)
    with pytest.raises(ValueError, match="pass the model itself"):
        sw.clip_grad_norm_(model.parameters(), 1.0)
