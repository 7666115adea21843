"""The softmax kernel on the simulator, along each of its paths, against PyTorch in float64."""

import math
import random

import pytest
import torch
from softmax_calls import (
    BF16,
    CONFUSION,
    F16,
    F32,
    FORWARDS,
    GRADIENTS,
    arguments,
    case_of,
    partition_of,
    path_of,
    random_shape,
    tile,
)

import normkit
from normkit import aclnn
from support import assert_errors_pass, randn, same_bits

PATHS = {
    ("rows", "whole"): (9, 2235, 1),
    ("rows", "sliced"): (7, 18502, 1),
    ("rows", "shared"): (7, 60141, 1),
    ("columns", "whole"): (8, 9, 25),
    ("columns", "sliced"): (3, 129, 64),
    ("columns", "shared"): (2, 1023, 128),
    ("slab lines", "whole"): (1191, 17, 1),
    ("slab lines", "sliced"): (21, 162, 3),
    ("slab lines", "shared"): (2, 62, 84),
    ("dense", "sliced"): (2, 2677, 4),
    ("dense", "shared"): (2, 18001, 7),
}
every_path = pytest.mark.parametrize("path", PATHS, ids="-".join)


@pytest.fixture(autouse=True)
def _on_the_simulator():
    with normkit.use_backend("sim"):
        yield


def check(op, args):
    case = case_of(op)
    outputs = case.run(args)
    assert_errors_pass(case.errors(args, outputs), (op, args[0].shape, args[0].dtype))
    return outputs[0]


def first_rows(tensor, count):
    """Views of the first few rows along axis 1."""
    return [tensor[row // tensor.shape[2], :, row % tensor.shape[2]] for row in range(count)]


@every_path
@pytest.mark.parametrize("op", FORWARDS + GRADIENTS)
def test_each_path_is_accurate_and_repeats(op, path):
    for dtype in (F32, BF16):
        assert path_of(op, PATHS[path], dtype) == path, "planning has changed: find a shape for this path"
        args = arguments(op, PATHS[path], dtype)
        out = check(op, args)
    assert same_bits([out], case_of(op).run(args))


@pytest.mark.parametrize(
    ("op", "shape", "path"),
    [
        ("softmax_v2", (32, 59212, 1), ("rows", "grouped")),
        ("log_softmax_v2", (48, 18001, 7), ("dense", "grouped")),
    ],
)
def test_paths_that_only_large_tensors_take(op, shape, path):
    assert path_of(op, shape, BF16) == path
    check(op, arguments(op, shape, BF16))


@every_path
@pytest.mark.parametrize("op", FORWARDS)
def test_infinities_and_nan_are_those_of_pytorch(op, path):
    x, *attrs = arguments(op, PATHS[path], F32)
    masked, causal, late, single, infinite, invalid, extreme = first_rows(x, 7)
    masked[:] = causal[3:] = late[:-3] = single[:] = -math.inf
    single[len(single) // 2] = torch.finfo(F32).min
    infinite[-1], invalid[1] = math.inf, math.nan
    extreme[0], extreme[-1] = 3e38, -3e38
    actual = case_of(op).run((x, *attrs))[0]
    expected = case_of(op).peer(x.double(), *attrs)()[0].float()
    assert expected.isnan().any(1).sum() == 3
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True)


@every_path
@pytest.mark.parametrize("op", GRADIENTS)
def test_a_bad_gradient_spoils_only_its_own_row(op, path):
    args = arguments(op, PATHS[path], F32)
    infinite, _, invalid = first_rows(args[op == "softmax_grad"], 3)
    infinite[0], invalid[-1] = math.inf, math.nan
    assert (~check(op, args).isfinite()).any(1).sum() == 2


@every_path
def test_half_to_float_rounds_only_to_float32(path):
    assert check("softmax_v2", (randn(*PATHS[path], dtype=F16, std=3), [1], True)).dtype == F32


@pytest.mark.parametrize("soc", ["Ascend910B1", "Ascend910B3"])
@pytest.mark.parametrize("op", [*FORWARDS, *GRADIENTS, CONFUSION])
def test_random_shapes(op, soc):
    rng = random.Random(op + soc)
    with aclnn.use_soc(soc):
        for _ in range(25):
            slabs, axis, inner = random_shape(rng, 1 << rng.choice((10, 15, 18)))
            check(op, arguments(op, (slabs, axis, inner), rng.choice((F32, F16, BF16))))


@pytest.mark.parametrize(
    "op",
    [
        "softmax_v2",
        *(pytest.param(op, marks=pytest.mark.slow) for op in ("log_softmax_v2", *GRADIENTS, CONFUSION)),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch(op):
    rng = random.Random(op)
    drawn = (random_shape(rng, 1 << rng.choice((8, 12, 15)))[1:] for _ in range(8))
    for axis, inner in ((16384, 1), (2235, 1), (18001, 7), *drawn):
        slabs = min(max(1_000_000 // (axis * inner), 48), 5000)
        args = arguments(op, (slabs, axis, inner), rng.choice((F32, F32, BF16)))
        (whole,) = case_of(op).run(args)
        for part in (slice(0, 1), slice(3, 10), slice(slabs - 19, slabs)):
            alone = case_of(op).run(tuple(arg[part] if torch.is_tensor(arg) else arg for arg in args))
            assert same_bits(alone, [whole[part]]), (slabs, axis, inner, part)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5000, 1, 1), (3, 1, 5), (2, 1, 5000)])
def test_an_axis_of_one_is_exact(shape):
    x, grad = randn(*shape, std=100), randn(*shape)
    ones, zeros = torch.ones(shape), torch.zeros(shape)
    assert torch.equal(torch.ops.normkit.softmax_v2(x, [1]), ones)
    assert torch.equal(torch.ops.normkit.log_softmax_v2(x, [1]), zeros)
    assert torch.equal(torch.ops.normkit.softmax_grad(ones, grad, [1]), zeros)
    assert torch.equal(torch.ops.normkit.log_softmax_grad(grad, zeros, [1]), zeros)


@pytest.mark.parametrize("shape", [(1, 262144, 1), (1, 1 << 24, 1), (1, 400000, 64)])
def test_long_sums_of_equal_terms_do_not_drift(shape):
    """Equal terms round the same way each time. The answer has a closed form, so no peer excuses an error."""
    x = torch.full(shape, -0.3)
    x[:, -1] = 0
    term = math.exp(x[0, 0, 0].item())
    total = term * (shape[1] - 1) + 1
    y = torch.ops.normkit.softmax_v2(x, [1])
    assert [value.item() for value in y[:, :-1].aminmax()] == pytest.approx(
        [term / total] * 2, rel=3e-6, abs=0
    )
    assert y[:, -1].flatten().tolist() == pytest.approx([1 / total] * shape[2], rel=3e-6, abs=0)


def test_the_longest_sums_above_pass_through_both_levels_of_totals():
    plan = partition_of(tile("softmax_v2", (1, 400000, 64), F32))
    assert plan.axis.pieces > 2 * 16 * plan.groups


@pytest.mark.parametrize("path", [("rows", "whole"), ("rows", "shared"), ("dense", "shared")], ids="-".join)
def test_a_large_maximum_does_not_swallow_the_logarithm(path):
    x = torch.full(PATHS[path], 1e30)
    expected = torch.full_like(x, -math.log(x.shape[1]))
    torch.testing.assert_close(torch.ops.normkit.log_softmax_v2(x, [1]), expected, rtol=1e-6, atol=0)


def test_random_broadcasts():
    rng = random.Random(0)
    for _ in range(120):
        shape = [rng.choice((1, 2, 3)) for _ in range(rng.randrange(7))]
        shape = [*shape, rng.choice((1, 2, 19, 300)), rng.choice((1, 5, 64, 77, 600))][rng.randrange(2) :]
        while math.prod(shape) > 200000:
            shape.pop(0)
        shapes = (
            [rng.choice((1, size, size)) for size in shape[rng.choice((0, 0, len(shape) // 2)) :]]
            for _ in "ab"
        )
        dtype = rng.choice((F32, F16, BF16))
        check(CONFUSION, tuple(randn(*sizes, dtype=dtype) for sizes in shapes))


@pytest.mark.parametrize(
    ("grad", "x"),
    [
        ((2, 1, 2, 1, 2, 1, 2, 5), (1, 3, 1, 3, 1, 3, 1, 5)),
        ((40000,), (3, 40000)),
        ((3, 40000), (3, 1)),
        ((2, 1, 1), (1, 3, 40000)),
        ((20000, 1), (1, 7)),
    ],
)
def test_broadcasts_over_eight_axes_long_rows_and_tall_tiles(grad, x):
    check(CONFUSION, (randn(*grad), randn(*x)))


@pytest.mark.parametrize("shape", [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
@pytest.mark.parametrize("op", [*FORWARDS, *GRADIENTS, CONFUSION])
def test_c_callers_may_pass_empty_tensors(op, shape):
    operator = case_of(op).operator
    empty = [torch.empty(shape) for _ in range(operator.input_count + 1)]
    with normkit.simulate() as run:
        aclnn.run_on_sim(operator.op_type, empty[1:], operator.defaults[operator.input_count :], empty[:1])
    assert sum(launch.gm_bytes for launch in run.launches) == 0


def test_softmax_grad_subtracts_before_it_multiplies():
    """The other order loses digits on peaked rows. A sum of two terms is the same in any order."""
    softmax, grad, axes = arguments("softmax_grad", (200, 2, 1), F32)
    expected = softmax * (grad - (grad * softmax).sum(1, keepdim=True))
    assert torch.equal(torch.ops.normkit.softmax_grad(softmax, grad, axes), expected)
