"""normkit.gated_residual and normkit.residual_norm, on every backend."""

import itertools

import pytest
import torch

import normkit
from support import (
    ada_inputs,
    assert_differentiates_like,
    assert_residual_is_right,
    forward_backward,
    gated_formula,
    randn,
    saved_by,
)

pytestmark = pytest.mark.usefixtures("backend")


def residual_inputs(*shape, dtype=torch.float32):
    """x, y, gate, scale, shift, weight and bias."""
    x, scale, *rest = ada_inputs(*shape, dtype=dtype)
    return x, randn(*shape, dtype=dtype), randn(*scale.shape, dtype=dtype), scale, *rest


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_every_operand(dtype, norm):
    assert_residual_is_right(*residual_inputs(2, 19, 200, dtype=dtype), norm=norm, scale_offset=0.5)


def test_every_operand_is_optional():
    x, y, *optional = residual_inputs(2, 5, 24, dtype=torch.bfloat16)
    for kept in itertools.product([False, True], repeat=5):
        assert_residual_is_right(x, y, *(t if keep else None for t, keep in zip(optional, kept, strict=True)))


@pytest.mark.parametrize(
    "gate", [None, (24,), (2, 24), (2, 1, 24), (1, 5, 24), (2, 5, 24), (2, 5, 1), (2, 1), (1,)], ids=str
)
def test_gate_shapes(gate):
    x, y = randn(2, 2, 5, 24, dtype=torch.bfloat16)
    tensors = x, y, gate and randn(*gate)
    assert_differentiates_like(normkit.gated_residual, gated_formula, tensors)
    assert_residual_is_right(*tensors)


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 2, 3, 2, 3, 2, 8)], ids=str)
def test_ranks(shape):
    gate, scale = (
        randn(*(size if i % 2 == odd else 1 for i, size in enumerate(shape[:-1])), shape[-1])
        for odd in (0, 1)
    )
    assert_residual_is_right(*randn(2, *shape, dtype=torch.bfloat16), gate.bfloat16(), scale.half())


@pytest.mark.parametrize("gated", [False, True])
def test_a_float32_stream_takes_a_16_bit_branch(gated):
    x, y, gate, *rest = residual_inputs(2, 7, 40)
    tensors = x, y.bfloat16(), gate if gated else None
    assert_residual_is_right(*tensors, *rest, out_dtype=torch.bfloat16)
    assert_differentiates_like(normkit.gated_residual, gated_formula, tensors)


def test_the_sum_is_not_rounded_to_the_branch_dtype():
    x, y = torch.tensor([256.0, 257, 258, 259]), torch.tensor([0.5, -0.25, 0.25, -0.5], dtype=torch.bfloat16)
    out, total = normkit.residual_norm(x, y, eps=0)
    assert (total.dtype, total.tolist()) == (torch.float32, [256.5, 256.75, 258.25, 258.5])
    assert out.tolist() == pytest.approx([-1.13137, -0.84853, 0.84853, 1.13137], abs=1e-5)


@pytest.mark.parametrize(
    ("used", "expected"),
    [((0, 1), [10.75, 19.75, 29.75, 39.75]), ((0,), [0.75, -0.25, -0.25, -0.25]), ((1,), [10, 20, 30, 40])],
    ids=["both", "out", "total"],
)
def test_either_result_may_have_a_gradient(used, expected):
    x, y = (torch.tensor(values, requires_grad=True) for values in ([1.0, 0, -1, 2], [0.0, 1, 2, -1]))
    results = normkit.residual_norm(x, y, eps=0, norm="rms")
    grads = torch.tensor([1.0, 0, 0, 0]), torch.tensor([10.0, 20, 30, 40])
    torch.autograd.backward([results[i] for i in used], [grads[i] for i in used])
    assert x.grad.tolist() == y.grad.tolist() == pytest.approx(expected, abs=1e-5)
    assert len({t.untyped_storage().data_ptr() for t in (x.grad, y.grad, *grads)}) == 4


def test_each_gradient_alone_equals_that_among_all():
    tensors, dy = residual_inputs(2, 5, 24), tuple(randn(2, 2, 5, 24))
    for present in (tensors, (*tensors[:2], None, tensors[3], randn(2, 5, 24))):
        _, _, *expected = forward_backward(normkit.residual_norm, present, dy)
        for chosen, grad in zip([t for t in present if t is not None], expected, strict=True):
            leaf = chosen.detach().requires_grad_()
            results = normkit.residual_norm(*(leaf if t is chosen else t for t in present))
            torch.testing.assert_close(torch.autograd.grad(results, leaf, dy)[0], grad)


@pytest.mark.parametrize("gate_trains", [False, True])
def test_the_backward_keeps_total_and_y_only_for_the_gate(gate_trains):
    x, y, gate = residual_inputs(2, 50, 64)[:3]
    x.requires_grad_(), y.requires_grad_(), gate.requires_grad_(gate_trains)
    (_, total), saved = saved_by(normkit.residual_norm, x, y, gate)
    assert {t.data_ptr() for t in saved if t.shape == x.shape} == {
        t.data_ptr() for t in [total, y][: 1 + gate_trains]
    }
    _, saved = saved_by(normkit.gated_residual, x, y, gate)
    assert [t.data_ptr() for t in saved if t.shape == x.shape] == [y.data_ptr()] * gate_trains


def test_a_transposed_stream_gets_pytorchs_strides():
    x, y, gate = randn(5, 2, 24).transpose(0, 1), randn(2, 9, 24)[:, 4:], randn(2, 48)[:, 24:]
    out, total, *_ = assert_residual_is_right(x, y, gate)
    assert out.is_contiguous()
    assert total.stride() == normkit.gated_residual(x, y, gate).stride() == gated_formula(x, y, gate).stride()


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)], ids=str)
def test_empty_tensors(shape):
    tensors = residual_inputs(*shape)
    out, total, *grads = forward_backward(normkit.residual_norm, tensors, tuple(randn(2, *shape)))
    assert out.shape == total.shape == shape
    assert all(torch.equal(grad, torch.zeros_like(t)) for grad, t in zip(grads, tensors, strict=True))
