"""Any layout trains to the bits of one process, and one process to the stock model's gradients."""

import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist

import shardwright
import shardwright.torch as sw
from harness import assert_same_bits, needs_back_end, needs_pipelines, on_ranks
from layouts import CUTS, FAMILIES, assert_near, batch, everything, family, mixed, stock_step, train, without_miniatures
from shardwright.torch._parallel.layout import Layout, read_layout
from shardwright.torch._parallel.pipeline import works_on_hosts

AXES = ("dp", "fsdp", "tp", "pp", "ep", "cp")
# Enough to give two lanes a second pass, of which one is spare.
FEW_LEAVES = dataclasses.replace(CUTS, leaves=3)


@pytest.mark.parametrize("name", [*FAMILIES, "granite", "qwen2_moe"])
@pytest.mark.parametrize("cuts", [dataclasses.replace(CUTS, chunks=1), dataclasses.replace(CUTS, match_sampler=True)])
def test_the_first_gradients_are_the_stock_models(name, cuts):
    unlisted = {
        "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
        "qwen2_moe": FAMILIES["qwen3_moe"] | {"shared_expert_intermediate_size": 12},
    }
    loss, gradients = stock_step(family(name, **unlisted.get(name, {})), cuts.leaves)
    trainer = sw.parallelize(family(name, **unlisted.get(name, {})), cuts)
    torch.testing.assert_close(trainer.step(0, batch), loss, rtol=1e-6, atol=0)
    assert_near(sw.full_tensors(trainer, gradients=True), gradients)


def agree(ranks, layouts, build=everything, cuts=FEW_LEAVES, is_mixed=False, backend="gloo"):
    layouts = [one for one in layouts if works_on_hosts() or "pp" not in one]
    alone = train(sw.parallelize(build(), cuts), is_mixed=is_mixed)

    def work(_):
        for layout in layouts:
            assert_same_bits(train(sw.parallelize(build(), cuts, layout), is_mixed=is_mixed), alone, str(layout))

    on_ranks(ranks, work, backend, before=without_miniatures)


def test_each_axis_alone():
    agree(3, [{axis: 3} for axis in AXES], cuts=CUTS)


def test_each_pair_of_axes():
    # Experts are carved from the data-parallel ranks, so FSDP2 needs all four to shard them too.
    pairs = [dict.fromkeys(pair, 2) for pair in itertools.combinations(AXES[1:], 2)]
    agree(4, [*({axis: 2} for axis in AXES[1:]), *pairs, {"fsdp": 4, "ep": 2}])


def test_three_axes_at_once_on_eight_ranks():
    triples = [("fsdp", "tp", "pp"), ("tp", "ep", "cp")]
    agree(8, [*(dict.fromkeys(triple, 2) for triple in triples), {"pp": 2, "ep": 2, "recompute": True}, {}])


@needs_pipelines
def test_uneven_virtual_and_empty_stages():
    layouts = [{"stage_layers": [3, 1]}, {"vpp": 2}, {"stage_layers": [0, 2, 1, 1, 0, 0], "recompute": True}]
    agree(2, [{"pp": 2, **layout} for layout in layouts], cuts=CUTS)


@needs_pipelines
def test_a_pipeline_with_fewer_leaves_than_stages():
    agree(4, [{"pp": 4}, {"pp": 2, "vpp": 2}], cuts=dataclasses.replace(CUTS, leaves=1))


@pytest.mark.parametrize("name", ["gemma2", "mixtral"])
def test_other_families_with_the_samplers_kernels(name):
    random = {"attention_dropout": 0.1, "router_jitter_noise": 0.1} if name == "mixtral" else {}
    layouts = [{"tp": 2, "cp": 2}, {"pp": 2, "fsdp": 2, "recompute": True}]
    agree(4, layouts, lambda: family(name, **random), dataclasses.replace(FEW_LEAVES, match_sampler=True))


@pytest.mark.parametrize("is_mixed", [True, False], ids=["autocast", "bf16 weights"])
def test_bf16(is_mixed):
    def build():
        return everything() if is_mixed else everything().bfloat16()

    agree(4, [{"tp": 2, "ep": 2}, {"pp": 2, "fsdp": 2}, {"cp": 2, "recompute": True}], build, is_mixed=is_mixed)


def test_mixed_precision_is_near_the_stock_models_and_not_f32():
    with mixed(True):
        _, gradients = stock_step(family("qwen3"), CUTS.leaves)
        trainer = sw.parallelize(family("qwen3"), CUTS)
        loss = trainer.step(0, batch)
    assert_near(sw.full_tensors(trainer, gradients=True), gradients, 0.05)
    assert loss != trainer.step(0, batch)


@needs_back_end
def test_on_our_own_back_end():
    agree(4, [{"pp": 2, "tp": 2}, {"fsdp": 4, "ep": 2}], backend="shardwright")


def test_frozen_weights_get_no_gradient_in_any_layout():
    def build(**settings):
        model = everything(**settings)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in ("embed", "layers.0.", "k_norm", "gate_up")))
        return model

    trainer = sw.parallelize(build(attention_dropout=0.0), CUTS)
    trainer.step(0, batch)
    assert_near(sw.full_tensors(trainer, gradients=True), stock_step(build(attention_dropout=0.0), CUTS.leaves)[1])
    agree(4, [{"pp": 2, "fsdp": 2}, {"tp": 2, "ep": 2}], build)


@needs_pipelines
def test_two_groups_train_side_by_side_in_different_layouts():
    alone = train(sw.parallelize(everything(), CUTS))

    def work(rank):
        groups = [dist.new_group([0, 1, 2, 3]), dist.new_group([4])]
        layout = {"tp": 2, "pp": 2} if rank < 4 else None
        assert_same_bits(train(sw.parallelize(everything(), CUTS, layout, groups[rank // 4])), alone)
        # The groups that only some ranks made do not disturb those that all make later.
        dist.barrier(dist.new_group())

    on_ranks(5, work, before=without_miniatures)


@needs_pipelines
def test_a_plan_or_a_saved_layout_drives_it(tmp_path):
    def build():
        return everything(num_attention_heads=4, num_key_value_heads=2, num_experts=4, vocab_size=64)

    build().config.save_pretrained(tmp_path)
    job = {"cluster": "h100-sxm", "devices": 4, "global_batch": 8, "seq_len": 16}
    estimate = shardwright.estimate(tmp_path, **job, pp=2, ep=2, stage_layers=[3, 1], zero=1, recompute="full")
    estimate.save(tmp_path / "layout.json")
    agree(4, [shardwright.plan(tmp_path, **job), tmp_path / "layout.json"], build)

    shardwright.estimate(tmp_path, **job, tp=2, zero=0).save(tmp_path / "plain.json")
    assert read_layout(tmp_path / "layout.json", 4, 4, False) == Layout(1, 1, 2, 2, 2, (range(3), range(3, 4)), True)
    assert read_layout(tmp_path / "plain.json", 4, 4, False) == Layout(2, 1, 1, 1, 1, (range(4),), False)
    with pytest.raises(ValueError, match="for 4 ranks, and the group has 1"):
        sw.parallelize(build(), CUTS, estimate)


@needs_pipelines
def test_a_rank_holds_only_its_share_and_the_stock_model_none():
    whole = sum(one.numel() for one in everything().parameters())

    def work(_):
        shares = []
        for layout in ({"tp": 2}, {"pp": 2}, {"fsdp": 2}):
            trainer = sw.parallelize(stock := everything(), CUTS, layout)
            trainer.step(0, batch)
            assert all(one.is_meta for one in stock.parameters())
            shares.append(sum(getattr(one, "_local_tensor", one).numel() for one in trainer.parameters()) / whole)
        return shares

    assert max(map(max, on_ranks(2, work))) < 0.7
