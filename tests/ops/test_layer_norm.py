"""The four LayerNorm operators, normkit.layer_norm and normkit.nn.LayerNorm, on every backend."""

import itertools
import math

import pytest
import torch

import normkit
from support import assert_differentiates_like, forward_backward, randn

pytestmark = pytest.mark.usefixtures("backend")
ops = torch.ops.normkit


def assert_op_is_right(op, x, gamma, beta, norm_axis, params_axis, dy=None):
    def formula(x, gamma, beta):
        y = torch.nn.functional.layer_norm(x, x.shape[norm_axis:], eps=1e-3)
        return y * (1 if gamma is None else gamma) + (0 if beta is None else beta)

    assert_differentiates_like(
        lambda *t: op(*t, norm_axis, params_axis, 1e-3)[0], formula, (x, gamma, beta), dy
    )


def assert_drop_in(x, shape, weight=None, bias=None):
    assert_differentiates_like(
        lambda x, *affine: normkit.layer_norm(x, shape, *affine),
        lambda x, *affine: torch.nn.functional.layer_norm(x, shape, *affine),
        (x, weight, bias),
    )


@pytest.mark.parametrize("op", [ops.layer_norm, ops.layer_norm_v3], ids=["variance", "rstd"])
@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (2, 1, 33, 16)], ids=str)
def test_every_pair_of_axes(op, shape, dtype):
    x = randn(*shape, dtype=dtype, mean=1.0)
    for norm_axis, params_axis in itertools.product(range(4), range(-4, 0)):
        gamma, beta = (randn(*shape[params_axis:], dtype=dtype) for _ in range(2))
        assert_op_is_right(op, x, gamma, beta, norm_axis, params_axis)


@pytest.mark.parametrize(("norm_axis", "params_axis"), [(-1, -1), (-2, -1), (-1, -2)])
def test_parameters_are_optional_and_have_their_own_dtypes(norm_axis, params_axis):
    x = randn(20, 7, 24, dtype=torch.bfloat16)
    for dtypes in itertools.product([None, torch.bfloat16, torch.float32], repeat=2):
        gamma, beta = (d and randn(*x.shape[params_axis:], dtype=d) for d in dtypes)
        assert_op_is_right(ops.layer_norm_v3, x, gamma, beta, norm_axis, params_axis)


@pytest.mark.parametrize(("norm_axis", "params_axis"), [(2, 2), (1, 1), (1, 2), (2, 1)])
def test_strided_operands(norm_axis, params_axis):
    x, dy = randn(6, 4, 40).transpose(0, 1)[..., 3:27], randn(4, 1, 48)[..., ::2].expand(4, 6, 24)
    gamma, beta = randn(*x.shape[params_axis:], 2).unbind(-1)
    assert_op_is_right(ops.layer_norm_v3, x, gamma, beta, norm_axis, params_axis, dy)


@pytest.mark.parametrize("width", [1, 7, 64, 1000, 100003])
def test_widths(dtype, width):
    assert_drop_in(
        randn(3, width, dtype=dtype), (width,), randn(width, dtype=dtype), randn(width, dtype=dtype)
    )


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((24,), 1), ((4, 6), 2), ((2, 3, 4, 5), 3), ((2, 1) * 4, 2), ((2, 1, 2) * 3, 3)],
    ids=str,
)
def test_normalized_shapes(shape, axes):
    assert_drop_in(randn(*shape), shape[-axes:], randn(*shape[-axes:]), randn(*shape[-axes:]))


def test_any_mix_of_dtypes():
    assert_drop_in(randn(9, 24), (24,), randn(24, dtype=torch.bfloat16), randn(24, dtype=torch.float16))


def test_large_mean_and_non_finite_rows():
    assert_drop_in(randn(16, 500, mean=1e4), (500,), randn(500), randn(500))
    x = randn(60, 20)
    x[3, 1], x[40, 19] = math.nan, math.inf
    assert_drop_in(x, (20,), randn(20), randn(20))


@pytest.mark.parametrize("mode", ["high_performance", "high_precision", "keep_fp16"])
def test_every_mode_computes_in_float32(mode):
    x = torch.tensor([[-300.0, 300.0]], dtype=torch.float16)  # The variance overflows float16.
    y, mean, variance = ops.layer_norm(x, None, None, 1, 1, 1e-7, mode)
    assert (y.tolist(), mean.tolist(), variance.tolist()) == ([[-1, 1]], [[0]], [[90000]])


def test_defaults_normalise_the_whole_tensor():
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * 1e-3
    for op, epsilon in ((ops.layer_norm, 1e-7), (ops.layer_norm_v3, 1e-5)):
        y, mean, _ = op(x)
        torch.testing.assert_close(y, torch.nn.functional.layer_norm(x, (2, 2), eps=epsilon))
        torch.testing.assert_close(mean, torch.tensor([[2.5e-3]]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("params_axis", [0, 1, 2])
def test_output_masks(params_axis):
    x, dy = randn(2, 3, 4, 24, dtype=torch.float16)
    gamma = randn(*x.shape[params_axis:], dtype=x.dtype)
    _, mean, rstd = ops.layer_norm_v3(x, gamma, None, 1, params_axis)
    full = ops.layer_norm_grad_v3(dy, x, rstd, mean, gamma, 1, params_axis)
    for mask in itertools.product([False, True], repeat=3):
        masked = ops.layer_norm_grad_v3(dy, x, rstd, mean, gamma, 1, params_axis, mask)
        for got, whole, wanted in zip(masked, full, mask, strict=True):
            torch.testing.assert_close(got, whole if wanted else whole.new_empty(0))
    _, pd_gamma, pd_beta = ops.layer_norm_grad_v3(dy, x, rstd, mean, None, 1, params_axis)
    torch.testing.assert_close(pd_gamma, torch.empty(0))
    torch.testing.assert_close(pd_beta, dy.float().sum_to_size(gamma.shape))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty_tensors(shape):
    tensors = randn(*shape), randn(shape[1]), randn(shape[1])
    out, *grads = forward_backward(lambda x, *t: normkit.layer_norm(x, shape[1], *t), tensors, randn(*shape))
    assert out.shape == shape
    assert all(torch.equal(grad, torch.zeros_like(t)) for grad, t in zip(grads, tensors, strict=True))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_module_is_a_drop_in(options):
    theirs, ours = (kind((3, 8), eps=1e-2, **options) for kind in (torch.nn.LayerNorm, normkit.nn.LayerNorm))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = randn(5, 3, 8).requires_grad_()
    torch.testing.assert_close(ours(x), theirs(x))
    out = ours(x)  # which keeps its nodes alive
    assert out.grad_fn.next_functions[0][0].name().endswith(("NkRowNormBackward", "NormkitBackward>"))
    assert repr(ours) == repr(theirs)
