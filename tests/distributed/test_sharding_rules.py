"""The sharding rules. The first three tables are the cases of Paddle's tests of its LayerNorm SPMD rules."""

import itertools

import pytest
import torch

from normkit import sharding
from normkit.sharding import TensorSpec
from support import ada_formula, forward_backward, randn, run_python


def spec(shape, mapping=None, partial=()):
    return TensorSpec(tuple(shape), tuple(mapping or [-1] * len(shape)), frozenset(partial))


def mappings(specs):
    return [None if spec is None else list(spec.mapping) for spec in specs]


X = (64, 32, 1024)


@pytest.mark.parametrize(
    ("k", "x", "scale", "bias", "data", "statistics"),
    [
        (2, [1, -1, -1], ([1024], [-1]), ([1024], [-1]), [1, -1, -1], [1, -1]),
        (2, [1, 0, -1], ([1024], [0]), ([1024], [0]), [1, 0, -1], [1, 0]),
        (1, [0, -1, -1], ([32768], [-1]), ([32768], [1]), [0, -1, -1], [0]),
        (2, [1, -1, -1], ([1024], [-1]), ([0], [-1]), [1, -1, -1], [1, -1]),
        (2, [1, 0, -1], ([0], [-1]), ([0], [0]), [1, 0, -1], [1, 0]),
    ],
)
def test_paddle_forward(k, x, scale, bias, data, statistics):
    inputs, outputs = sharding.layer_norm(spec(X, x), spec(*scale), spec(*bias), k)
    assert mappings(inputs) == [data, [-1], [-1]]
    # Paddle's statistics drop the normalised axes, and ours keep them with size 1.
    assert outputs == (spec(X, data), *[spec(X[:k] + (1,) * (3 - k), statistics + [-1] * (3 - k))] * 2)


def paddle_reverse(out, mean, variance):
    inputs = spec(X), spec([1024], [0]), spec([1024])
    return sharding.layer_norm_reverse(inputs, (spec(X, out), spec(X[:2], mean), spec(X[:2], variance)), 2)


@pytest.mark.parametrize(
    ("out", "mean", "variance", "data", "statistics"),
    [
        ([1, -1, -1], [1, -1], [1, -1], [1, -1, -1], [1, -1]),
        ([0, -1, -1], [0, -1], [0, -1], [0, -1, -1], [0, -1]),
        ([-1, -1, -1], [0, -1], [-1, 1], [0, 1, -1], [0, 1]),
        ([-1, 1, -1], [-1, -1], [-1, -1], [-1, 1, -1], [-1, 1]),
        ([-1, 1, -1], [0, -1], [-1, -1], [0, 1, -1], [0, 1]),
        ([0, 1, -1], [-1, -1], [-1, -1], [0, 1, -1], [0, 1]),
        ([0, -1, -1], [-1, 1], [-1, -1], [0, 1, -1], [0, 1]),
    ],
)
def test_paddle_reverse(out, mean, variance, data, statistics):
    inputs, outputs = paddle_reverse(out, mean, variance)
    assert mappings(inputs) == [data, [-1], [-1]]
    assert mappings(outputs) == [data, statistics, statistics]


def test_paddle_reverse_conflict():
    with pytest.raises(ValueError, match="axis 0 must be split over one mesh dimension, got 1 and 0"):
        paddle_reverse([1, -1, -1], [0, -1], [-1, -1])


@pytest.mark.parametrize(
    ("k", "given_statistics", "given_parameters", "data", "statistics", "partial"),
    [
        (2, [0, 1], [0], [0, 1, -1], [0, 1], {0, 1}),
        (1, [0], [0, 1], [0, -1, -1], [0], {0}),
    ],
)
def test_paddle_gradient(k, given_statistics, given_parameters, data, statistics, partial):
    shape = (16, 32, 32)
    x, mean, gamma = (
        spec(shape, [0, 1, -1]),
        spec(shape[:k], given_statistics),
        spec(shape[k:], given_parameters),
    )
    inputs, outputs = sharding.layer_norm_grad(x, x, mean, mean, gamma, gamma, k)
    assert inputs == (*[spec(shape, data)] * 2, *[spec(shape[:k], statistics)] * 2, *[spec(shape[k:])] * 2)
    assert outputs == (spec(shape, data), *[spec(shape[k:], partial=partial)] * 2)


def test_the_default_is_the_last_axis():
    x, mean, gamma = spec(X, [0, -1, 1]), spec((64, 32, 1)), spec([1024], [1])
    assert mappings(sharding.layer_norm(x, gamma).inputs) == [[0, -1, -1], [-1], None]
    outputs = sharding.layer_norm_grad(x, x, mean, mean, gamma).outputs
    assert outputs == (spec(X, [0, -1, -1]), spec([1024], partial={0}), None)


def test_normalising_every_axis_replicates_everything():
    x, mean = spec(X, [0, 1, -1]), spec([])
    assert sharding.layer_norm_grad(x, x, mean, mean, x, x, 0).outputs == (spec(X),) * 3


def test_dy_loses_its_partial_status_and_yields_to_x():
    x, dy, mean = spec(X, [0, -1, -1]), spec(X, [-1, 0, -1], {1}), spec(X[:2])
    assert sharding.layer_norm_grad(dy, x, mean, mean).inputs[:2] == (x, x)


def test_parameters_that_start_early_are_split_with_x():
    x, mean, gamma = spec(X, [0, 1, -1]), spec(X[:2]), spec(X[1:])
    assert sharding.layer_norm_grad(x, x, mean, mean, gamma).outputs[1] == spec(X[1:], [1, -1], {0})


@pytest.mark.parametrize(
    ("shape", "mapping", "partial"),
    [((64, 1024), [0, -1], {1}), ((64, 1, 1024), [0, -1, -1], {1}), (X, [0, 1, -1], ())],
)
def test_ada_layer_norm_under_batch_and_sequence_splits(shape, mapping, partial):
    x, scale, gamma, rstd = spec(X, [0, 1, -1]), spec(shape), spec([1024]), spec((64, 32, 1), [0, 1, -1])
    expected = sharding.Sharding((x, *[spec(shape, mapping)] * 2, gamma, None), (x, rstd, rstd))
    assert sharding.ada_layer_norm(x, scale, scale, gamma) == expected
    wanted = spec(X, [0, -1, -1]), spec(rstd.shape), spec(rstd.shape, [-1, 1, -1])
    assert sharding.ada_layer_norm_reverse((spec(X), scale, scale, gamma, None), wanted) == expected
    gradients = sharding.ada_layer_norm_grad(spec(X), x, rstd, None, scale, gamma).outputs
    assert gradients == (x, *[spec(shape, mapping, partial)] * 2, spec([1024], partial={0, 1}), None)


def test_softmax_keeps_every_other_axis():
    x, kept = spec(X, [0, 1, 2]), spec(X, [0, -1, 2])
    assert sharding.softmax(x, 1) == sharding.softmax_reverse(x, -2) == ((kept,), (kept,))
    assert sharding.softmax_grad(spec(X, [0, 1, -1]), spec(X, [-1, -1, 2]), 1) == ((kept, kept), (kept,))


def test_softmax_grad_does_not_split_an_axis_that_broadcasts():
    inputs, outputs = sharding.softmax_grad(spec((64, 1, 1024), [0, 1, -1]), spec((32, 1024), [1, -1]))
    assert mappings(inputs + outputs) == [[0, -1, -1], [1, -1], [0, 1, -1]]


def test_bad_specs_are_refused():
    with pytest.raises(ValueError, match=r"each axis of \[2, 3\], got \[0\]"):
        spec((2, 3), [0])
    with pytest.raises(ValueError, match="begin_norm_axis must be from -3 to 2"):
        sharding.layer_norm(spec(X), begin_norm_axis=3)
    with pytest.raises(ValueError, match="no more axes than x"):
        sharding.layer_norm(spec([4]), spec([4, 4]))


def shard_at(tensor, spec, coordinates):
    for axis, dim in enumerate(spec.mapping):
        if dim != -1:
            tensor = tensor.tensor_split(2, axis)[coordinates[dim]]
    return tensor


@pytest.mark.parametrize("scale_shape", [(4, 4), (4, 1, 4), (4, 4, 4)])
def test_ranks_that_follow_the_rule_get_the_whole_result(scale_shape):
    """For every mapping of x on a 2x2 mesh. All sizes are equal, so that a wrong tie cannot hide."""
    dy, x, scale, gamma = (randn(*s).double() for s in ((4, 4, 4), (4, 4, 4), scale_shape, (4,)))
    tensors = x, scale, scale + 1, gamma, gamma + 1
    _, *gradients = forward_backward(ada_formula, tensors, dy)
    ranks = list(itertools.product(range(2), repeat=2))
    for mapping in itertools.product((-1, 0, 1), repeat=3):
        data, rstd, affine = spec(x.shape, mapping), spec((4, 4, 1)), spec([4])
        inputs, outputs = sharding.ada_layer_norm_grad(
            data, data, rstd, rstd, spec(scale_shape), affine, affine
        )
        specs = inputs[1], inputs[4], *inputs[4:]
        local = {}
        for rank in ranks:
            shards = [shard_at(*pair, rank) for pair in zip(tensors, specs, strict=True)]
            local[rank] = forward_backward(ada_formula, shards, shard_at(dy, inputs[0], rank))[1:]
        for rank, (index, out) in itertools.product(ranks, enumerate(outputs)):
            peers = [p for p in ranks if all(p[dim] == rank[dim] or dim in out.partial for dim in range(2))]
            total = sum(local[peer][index] for peer in peers)
            torch.testing.assert_close(total, shard_at(gradients[index], out, rank))


def test_importing_normkit_leaves_dtensor_for_later():
    """The multi-rank scenarios import DTensor first."""
    code = """
import sys, torch, normkit
print("torch.distributed.tensor" in sys.modules)
from torch.distributed.tensor import DTensor
strategies = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
print(torch.ops.normkit.ada_layer_norm.default in strategies)
"""
    assert run_python(code).split() == ["False", "True"]
