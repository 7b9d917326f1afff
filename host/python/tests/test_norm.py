import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardwright.torch as sw
from harness import assert_same_bits, on_ranks, spread
from models import whole

SHAPES = [(301, 703), (5,), (1, 7), (3, 4, 5)]


def parameters(dtype=torch.float32, place=lambda tensor: tensor, scale=1.0):
    made = [nn.Parameter(place(torch.zeros(shape, dtype=dtype))) for shape in SHAPES]
    for seed, one in enumerate(made):
        one.grad = place(spread(seed, one.shape, dtype) * scale)
    return [*made, nn.Parameter(torch.zeros(2, dtype=dtype))]


def clipped(given, norm_type):
    return [sw.clip_grad_norm_(given, 1.0, norm_type), *(whole(one.grad) for one in given)]


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1.0, 1e12])
def test_it_agrees_with_pytorch_in_f64(norm_type, scale):
    exact = [nn.Parameter(one.double()) for one in parameters()[:-1]]
    for one, narrow in zip(exact, parameters(scale=scale), strict=False):
        one.grad = narrow.grad.double()
    wanted = [nn.utils.clip_grad_norm_(exact, 1.0, norm_type), *(one.grad for one in exact)]
    found = clipped(parameters(scale=scale), norm_type)[:-1]
    torch.testing.assert_close(found, [one.float() for one in wanted], rtol=1e-6, atol=0)


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_no_sharding_changes_a_bit(mesh_shape):
    def work(_):
        mesh = init_device_mesh("cpu", mesh_shape)
        for first, second in [(Shard(0), Shard(-1)), (Shard(-1), Replicate()), (Replicate(), Shard(0))]:
            for dtype, norm_type in [
                (torch.float32, 2),
                (torch.bfloat16, 2),
                (torch.float64, 1),
                (torch.float32, math.inf),
            ]:
                given = parameters(dtype, lambda one: distribute_tensor(one, mesh, [first, second][: mesh.ndim]))  # noqa: B023
                assert_same_bits(clipped(given, norm_type), clipped(parameters(dtype), norm_type))

    on_ranks(math.prod(mesh_shape), work)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_gradient_that_is_not_finite_shows_in_the_norm(value):
    given = parameters()
    given[1].grad[2] = value
    assert str(sw.clip_grad_norm_(given, math.inf).item()) == str(abs(value))
    with pytest.raises(RuntimeError, match="cannot be clipped"):
        sw.clip_grad_norm_(given, 1.0, error_if_nonfinite=True)


def test_zero_and_missing_gradients_have_norm_zero():
    assert sw.clip_grad_norm_(parameters(scale=0.0), 1.0) == 0
    assert sw.clip_grad_norm_(nn.Linear(2, 2), 1.0) == 0
    assert sw.clip_grad_norm_([], 1.0) == 0


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="norm_type must be 1, 2 or inf"):
        sw.clip_grad_norm_(parameters(), 1.0, 3)
    with pytest.raises(ValueError, match="max_norm must be at least 0"):
        sw.clip_grad_norm_(parameters(), -1.0)
