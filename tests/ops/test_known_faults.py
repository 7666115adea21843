"""Faults that users have reported against similar kernels, each with the right answer."""

import pytest
import torch

import normkit
from normkit.accuracy import measure_error
from support import ada_inputs, forward_backward, randn, same_bits

pytestmark = pytest.mark.usefixtures("backend")

X_HAT = [-1.3416, -0.4472, 0.4472, 1.3416]  # Of [1, 2, 3, 4].
GRAD_X = [-0.2683, 0.3578, 0.0894, -0.1789]  # For dy = [0, 1, 1, 1].


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def ramp():
    return leaf([[1, 2, 3, 4]])


def norm(x, scale=None, weight=None, **options):
    scale = torch.zeros(x.shape[-1]) if scale is None else scale
    return normkit.ada_layer_norm(x, scale, None, weight, eps=1e-6, **options)


def assert_near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual.flatten().float(), torch.tensor(expected).float(), rtol=0, atol=tolerance
    )


def test_large_rows_with_a_small_spread_are_not_nan():
    assert_near(norm(ramp() + 50000), X_HAT)
    assert_near(normkit.layer_norm(ramp() + 50000, 4), X_HAT)


@pytest.mark.parametrize("name", ["scale", "weight"])
def test_a_zero_multiplier_does_not_spoil_gradients(name):
    x, operand = ramp(), leaf([-1, 0, 0, 0] if name == "scale" else [0, 1, 1, 1])
    norm(x, **{name: operand}).sum().backward()
    assert_near(x.grad, GRAD_X)
    assert_near(operand.grad, X_HAT)


def test_sum_backward_sends_a_gradient_of_stride_zero():
    x = randn(2, 3, 64, dtype=torch.bfloat16).requires_grad_()
    scale, shift = (torch.zeros(2, 1, 64, dtype=x.dtype, requires_grad=True) for _ in range(2))
    normkit.ada_layer_norm(x, scale, shift).sum().backward()
    assert_near(shift.grad, [3] * 128, 0)
    assert_near(x.grad, [0] * 384, 1e-5)


def test_strided_input_and_gradient():
    x = leaf([[1, 9, 2, 9, 3, 9, 4, 9]])[:, ::2]
    out = norm(x)
    assert_near(out, X_HAT)
    assert_near(torch.autograd.grad(out, x, torch.tensor([[0.0, 9, 1, 9, 1, 9, 1, 9]])[:, ::2])[0], GRAD_X)


def test_rms_without_a_weight():
    assert_near(norm(leaf([[3, -3, 3, -3]]), norm="rms"), [1, -1, 1, -1])


def test_half_input_with_float32_weight_under_autocast():
    x, weight = leaf([[1, 2, 3, 4]], torch.bfloat16), leaf([1, 1, 1, 1])
    with torch.autocast("cpu"):
        outs = norm(x, weight=weight), normkit.layer_norm(x, 4, weight)
    for out in outs:
        grad_x, grad_weight = torch.autograd.grad(out.sum(), (x, weight))
        assert (out.dtype, grad_x.dtype, grad_weight.dtype) == (x.dtype, x.dtype, torch.float32)
        assert_near(out, X_HAT, 2**-8)
        assert_near(grad_weight, X_HAT)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: norm(x, leaf([-1, 0, 0, 0])),
        lambda x: normkit.layer_norm(x, 4, leaf([0, 1, 1, 1]), eps=1e-6),
        lambda x: torch.ops.normkit.layer_norm(x, leaf([0, 1, 1, 1]), None, 1, 1)[0],
    ],
    ids=["ada_layer_norm", "layer_norm_v3", "layer_norm"],
)
def test_second_derivative(function):
    x = ramp()
    (grad_x,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    assert_near(grad_x, GRAD_X)
    assert_near(torch.autograd.grad(grad_x.square().sum(), x)[0], [0.288, -0.144, -0.096, -0.048])


def with_dual_tensors(function, x, tangent):
    with torch.autograd.forward_ad.dual_level():
        out = function(torch.autograd.forward_ad.make_dual(x, tangent))
        return torch.autograd.forward_ad.unpack_dual(out).tangent


def with_jvp(function, x, tangent):
    return torch.func.jvp(function, (x,), (tangent,))[1]


@pytest.mark.parametrize("differentiate", [with_jvp, with_dual_tensors])
@pytest.mark.parametrize("route", ["function", "op", "compiled"])
def test_forward_mode_tangents_are_not_lost(differentiate, route):
    def op(x):
        return torch.ops.normkit.ada_layer_norm(x, torch.zeros(4))[0]

    def tangent_of(x, tangent):
        return differentiate(op if route == "op" else norm, x, tangent)

    if route == "compiled":
        tangent_of = torch.compile(tangent_of, backend="aot_eager", fullgraph=True)
    assert_near(tangent_of(ramp().detach(), torch.tensor([[1.0, 0, 0, 0]])), [-value for value in GRAD_X])


@pytest.mark.parametrize("width", [4, 1152, 20001])
@pytest.mark.parametrize(
    "function",
    [
        norm,
        lambda x: normkit.layer_norm(x, x.shape[-1]),
        lambda x: normkit.rms_norm(x, x.shape[-1]),
        lambda x: normkit.residual_norm(x, x)[0],
        lambda x: normkit.norm_rope(x[..., :1024], torch.ones(2), torch.zeros(2), rotary_dim=2),
        lambda x: torch.ops.normkit.ada_layer_norm(x, torch.zeros_like(x), norm="rms")[0],
        lambda x: torch.ops.normkit.layer_norm(x, None, None, 1, 1)[0],
    ],
    ids=["ada", "layer_norm", "rms_norm", "residual", "rope", "ada-operator", "from-variance"],
)
def test_a_row_whose_statistics_overflow_is_not_finite_and_wrong(function, width):
    x = randn(3, width)
    x[1, 0] = 1e30
    dy = torch.randn_like(function(x))
    for actual, exact in zip(
        *(forward_backward(function, [t], dy.to(t)) for t in (x, x.double())), strict=True
    ):
        assert measure_error(actual[::2], exact[::2]).passed
        assert not actual[1, :4].isfinite().any() or measure_error(actual[1], exact[1]).passed


@pytest.mark.parametrize("function", [normkit.layer_norm, normkit.rms_norm])
@pytest.mark.parametrize(("size", "loss_scale"), [(1e37, 1), (1e18, 1e18)])
def test_on_the_cpu_huge_rows_have_their_gradients(function, size, loss_scale):
    tensors = [randn(5, 4096) * size, randn(4096)]
    dy = (randn(5, 4096) + tensors[0] / size * tensors[1]) * loss_scale  # The row's sum does not cancel.
    with normkit.use_backend("cpu"):
        actual = forward_backward(lambda x, weight: function(x, [4096], weight), tensors, dy)
    plain = getattr(torch.nn.functional, function.__name__)
    exact = forward_backward(
        lambda x, weight: plain(x, [4096], weight), [t.double() for t in tensors], dy.double()
    )
    assert all(measure_error(*pair).passed for pair in zip(actual, exact, strict=True))


def test_a_residual_branch_keeps_its_own_gradient():
    x = ramp()
    torch.autograd.backward([norm(x), x * 1], [torch.zeros(1, 4), torch.ones(1, 4)])
    assert_near(x.grad, [1, 1, 1, 1], 0)


@pytest.mark.parametrize(
    ("shape", "runs"),
    [((1, 700, 192), 4), pytest.param((1, 32760, 1536), 20, marks=pytest.mark.slow)],
    ids=str,
)
def test_every_run_gives_the_same_bits(shape, runs):
    tensors, dy = ada_inputs(*shape, dtype=torch.bfloat16), randn(*shape, dtype=torch.bfloat16)
    tensors = [tensors[0], *(t.float() for t in tensors[1:])]  # Rounding to bfloat16 would hide a change.
    first = forward_backward(normkit.ada_layer_norm, tensors, dy)
    assert all(
        same_bits(first, forward_backward(normkit.ada_layer_norm, tensors, dy)) for _ in range(runs - 1)
    )
