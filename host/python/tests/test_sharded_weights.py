"""Meshes from layouts, loading a rank's shards, and weight sync."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import shardwright
import shardwright.torch as sw
from harness import BACK_ENDS, assert_same_bits, on_ranks

ROOT = Path(__file__).parents[3]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 37}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
TOKENS = torch.arange(1, 9)[None]


def build(seed, family="llama", **sizes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **sizes)).eval()


def with_fsdp(model, mesh):
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def with_tp(model, mesh):
    styles = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    styles |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles)
    return model


def gathered(model):
    """By PyTorch's own means."""
    state = model.state_dict()
    return {
        name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone() for name, tensor in state.items()
    }


def test_a_mesh_has_the_groups_of_its_layout(tmp_path):
    plan = shardwright.plan(ROOT / "examples/tiny-llama", "ascend-a2", 4, tp=2, pp=1, cp=1, output=tmp_path / "saved")
    planned = shardwright.groups(layout=plan)
    chosen = shardwright.groups(4, pp=2, ep=2, shard_group=2, axis_order="pp-tp-cp-ep-dp")
    cases = [(layout, planned, {}) for layout in (plan, tmp_path / "saved")]
    cases += [
        (chosen, chosen, {"experts": experts, "fsdp": fsdp}) for experts in (False, True) for fsdp in (False, True)
    ]

    def work(rank):
        for layout, listed, kind in cases:
            mesh = sw.device_mesh(layout, "cpu", **kind)
            for name in mesh.mesh_dim_names:
                own = [group for group in listed.groups[name] if rank in group]
                assert [dist.get_process_group_ranks(mesh.get_group(name))] == own, (kind, name)
        with pytest.raises(ValueError, match="8 ranks, and the job has 4"):
            sw.device_mesh(shardwright.groups(8))

    on_ranks(4, work)


def test_ranks_load_their_own_shards_under_fsdp_and_tensor_parallelism(tmp_path):
    original = build(0, tie_word_embeddings=True)
    original.save_pretrained(tmp_path / "whole")
    shardwright.reshard(tmp_path / "whole", tmp_path / "stored", tp=2, pp=2, fsdp=3)

    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = with_fsdp(with_tp(build(1, tie_word_embeddings=True), mesh["tp"]), mesh["dp"])
        with torch.no_grad():
            model(TOKENS)
        assert sw.load_checkpoint(model, tmp_path / "stored") == ([], [])
        assert_same_bits(gathered(model), dict(original.state_dict()))
        torch.testing.assert_close(model(TOKENS).logits, original(TOKENS).logits)

        name, whole = "model.layers.0.mlp.up_proj.weight", original.model.layers[0].mlp.up_proj.weight.detach()
        interleaved = distribute_tensor(torch.zeros_like(whole), mesh["tp"], [_StridedShard(0, split_factor=2)])
        sw.load_checkpoint({name: interleaved}, tmp_path / "stored")
        assert_same_bits(interleaved.to_local(), whole.view(2, 2, 6, 16)[:, rank % 2].reshape(12, 16))

    on_ranks(4, work)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_separate_experts_are_loaded_into_stacked_ones(tmp_path, family):
    original = build(0, family, num_local_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
    original.save_pretrained(tmp_path)

    def work(rank):
        model = with_fsdp(AutoModelForCausalLM.from_config(original.config), init_device_mesh("cpu", (2,)))
        assert sw.load_checkpoint(model, tmp_path) == ([], [])
        assert_same_bits(gathered(model), dict(original.state_dict()))

    on_ranks(2, work)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:torch.distributed is unavailable")
def test_a_training_checkpoint_is_loaded_under_the_names_of_the_model(tmp_path):
    import torch.distributed.checkpoint as dcp

    original, model = build(0), build(1).to(torch.bfloat16)
    dcp.save({"app": {"model": original.state_dict()}}, checkpoint_id=tmp_path)
    sw.load_checkpoint(model, tmp_path, config=original.config)
    assert_same_bits(model.state_dict(), original.to(torch.bfloat16).state_dict())


@pytest.mark.parametrize(("family", "sizes"), [("phimoe", {"num_local_experts": 3}), ("granitemoe", {})])
def test_a_family_that_is_saved_under_other_names_is_loaded(tmp_path, family, sizes):
    original, model = build(0, family, **sizes), build(1, family, **sizes)
    original.save_pretrained(tmp_path)
    assert original.state_dict().keys() != shardwright.open(tmp_path).tensors.keys()
    assert sw.load_checkpoint(model, tmp_path) == ([], [])
    assert_same_bits(model.state_dict(), original.state_dict())


def test_a_multimodal_model_is_loaded_from_the_names_that_it_saves(tmp_path):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("llava", text_config=dict(SIZES), vision_config=tower | {"image_size": 32})
    original, model = (AutoModelForImageTextToText.from_config(config) for _ in range(2))
    original.save_pretrained(tmp_path)
    assert not original.state_dict().keys() & shardwright.open(tmp_path).tensors.keys()
    assert sw.load_checkpoint(model, tmp_path) == ([], [])
    assert_same_bits(model.state_dict(), original.state_dict())


def test_a_load_that_is_refused_changes_nothing():
    path, name = ROOT / "examples/tiny-llama", "model.norm.weight"
    norm = torch.zeros(16)
    for kind, words, other in [
        (ValueError, "lacks 1 of the tensors: extra", {"extra": torch.zeros(1)}),
        (ValueError, r"\[100, 16\] in .*\[3\] here", {"lm_head.weight": torch.zeros(3)}),
        (TypeError, "int8", {"lm_head.weight": torch.zeros(100, 16, dtype=torch.int8)}),
        (ValueError, "meta device", {"lm_head.weight": torch.zeros(100, 16, device="meta")}),
    ]:
        with pytest.raises(kind, match=words):
            sw.load_checkpoint({name: norm} | other, path)
        assert not norm.any()
    assert sw.load_checkpoint({name: norm, "extra": torch.zeros(1)}, path, strict=False).missing_keys == ["extra"]
    assert norm.all()


@pytest.mark.parametrize("backend", BACK_ENDS)
@pytest.mark.parametrize("trainers, servers", [([0, 1, 2], [3, 4]), ([0, 1], [0, 1])])
def test_the_engine_computes_the_logits_of_the_trained_model(backend, trainers, servers):
    def work(rank):
        meshes = [DeviceMesh("cpu", ranks) for ranks in (trainers, servers)]
        trainer = with_fsdp(build(0), meshes[0]) if rank in trainers else None
        engine = with_tp(build(1), meshes[1]) if rank in servers else None
        sync = sw.WeightSync(trainer, engine, bucket_bytes=4000)
        seen = []
        for _ in range(2):
            if trainer is not None:
                trainer(TOKENS, labels=TOKENS).loss.backward()
                torch.optim.SGD(trainer.parameters(), lr=1.0).step()
            sync.run()
            with torch.no_grad():
                seen.append([model and (gathered(model), model(TOKENS).logits) for model in (trainer, engine)])
        return seen

    results = on_ranks(max(trainers + servers) + 1, work, backend)
    for step in range(2):
        weights, logits = results[0][step][0]
        for rank in servers:
            assert_same_bits(results[rank][step][1][0], weights)
            torch.testing.assert_close(results[rank][step][1][1], logits)
    assert not torch.allclose(results[0][0][0][1], results[0][1][0][1])


def test_an_engine_with_plain_shards_gets_those_of_the_rank_files(tmp_path):
    original = build(0)
    build(0).to(torch.bfloat16).save_pretrained(tmp_path / "whole")
    shardwright.reshard(tmp_path / "whole", tmp_path / "ranks", tp=4)

    def work(rank):
        expected = load_file(sorted((tmp_path / "ranks").glob("*.safetensors"))[rank])
        synced, loaded = ({name: torch.ones_like(shard) for name, shard in expected.items()} for _ in range(2))
        trainer = with_fsdp(build(0), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
        sw.WeightSync(trainer, sw.RankShards(synced, rank, original.config, tp=4)).run()
        sw.load_checkpoint(sw.RankShards(loaded, rank, tp=4), tmp_path / "whole")
        assert_same_bits(synced, expected)
        assert_same_bits(loaded, expected)

    on_ranks(4, work)


def test_our_own_tensor_parallelism_has_the_same_logits_to_the_bit():
    def work(rank):
        trainer = with_fsdp(build(0), init_device_mesh("cpu", (2,)))
        engine, expected = build(1), build(0)
        for model in (engine, expected):
            sw.tensor_parallel(model)
        sw.WeightSync(trainer, engine).run()
        assert_same_bits(engine(TOKENS).logits.detach(), expected(TOKENS).logits.detach())

    on_ranks(2, work)


def test_a_sync_allocates_no_more_than_the_part_of_a_shard_that_travels():
    def work(rank):
        mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(2.0**18).view(512, 512)
        source = distribute_tensor(whole, mesh, [Shard(0)])
        target = distribute_tensor(torch.zeros_like(whole), mesh, [Shard(1)])
        sync = sw.WeightSync({"w": source}, {"w": target})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            sync.run()
        assert_same_bits(target.to_local(), whole.chunk(2, 1)[rank])
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) / whole.nbytes

    assert all(0.25 <= share < 0.3 for share in on_ranks(2, work))


def test_one_rank_with_wrong_tensors_fails_all():
    def work(rank):
        source = {"w": distribute_tensor(torch.ones(4, 2), init_device_mesh("cpu", (2,)), [Shard(0)])}
        right = {"w": torch.zeros(4, 2)}
        for words, sources, targets in [
            ("no source has 1", [source, source], [right, {"v": torch.zeros(4, 2)}]),
            (r"\[4, 2\] in the source", [source, source], [right, {"w": torch.zeros(2, 2)}]),
            ("int32", [source, source], [right, {"w": torch.zeros(4, 2, dtype=torch.int32)}]),
            ("do not hold each element", [source, None], [None, right]),
        ]:
            with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
                sw.WeightSync(sources[rank], targets[rank])
        sync = sw.WeightSync(source, right)
        right["w"] = torch.zeros(4, 2 + rank)
        with pytest.raises((ValueError, RuntimeError), match="have changed"):
            sync.run()
        assert not right["w"].any()

    on_ranks(2, work)
