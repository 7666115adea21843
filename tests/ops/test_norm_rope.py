"""normkit.norm_rope, on every backend."""

import math

import pytest
import torch

import normkit
from support import (
    assert_differentiates_like,
    assert_rope_is_right,
    forward_backward,
    randn,
    rope_formula,
    saved_by,
)

pytestmark = pytest.mark.usefixtures("backend")
both_pairings = pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "half-split"])


def tables(*shape):
    """The two entries of a pair differ, so that a mix-up of them shows."""
    angles = randn(*shape, std=3)
    return angles.cos(), angles.sin()


@both_pairings
@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("across_heads", [False, True], ids=["per-head", "across-heads"])
def test_every_form(dtype, interleaved, norm, across_heads):
    x, affine = randn(2, 9, 3, 32, dtype=dtype, mean=0.5), randn(2, 96 if across_heads else 32, dtype=dtype)
    options = {"norm": norm, "interleaved": interleaved, "across_heads": across_heads}
    assert_rope_is_right(x, *tables(9, 1, 32), *affine, **options)
    assert_rope_is_right(x, *tables(2, 9, 1, 6), rotary_dim=12, **options)


@both_pairings
@pytest.mark.parametrize("shape", [(16,), (8,), (5, 1, 16), (3, 16), (2, 1, 1, 8), (2, 5, 3, 16)], ids=str)
def test_table_shapes(interleaved, shape):
    assert_rope_is_right(randn(2, 5, 3, 16), *tables(*shape), norm=None, interleaved=interleaved)


def test_tables_may_be_views_and_differ_in_shape_and_dtype():
    x, weight, (cos, sin) = randn(2, 5, 3, 16, dtype=torch.bfloat16), randn(16), tables(5, 1, 16)
    turns = torch.polar(torch.ones(2, 5, 1, 8), randn(2, 5, 1, 8))
    assert_rope_is_right(x, turns.real, turns.imag, weight)
    assert_rope_is_right(x, turns.conj().real, turns.conj().imag, weight)
    assert_rope_is_right(x, cos[..., 0::2], sin[..., 1::2], weight)
    assert_rope_is_right(x, cos.bfloat16(), sin.bfloat16(), weight)
    assert_rope_is_right(x, cos.half(), sin[:1], weight)


def test_heads_first_and_cut_from_a_projection_get_pytorchs_strides():
    q = randn(2, 5, 3, 4, 16)[:, :, 1]
    for x, (cos, sin) in ((q, tables(5, 1, 16)), (q.transpose(1, 2), tables(5, 16))):
        out, *_ = assert_rope_is_right(x, cos, sin, randn(16))
        assert out.stride() == (x * cos).stride()


@pytest.mark.parametrize("shape", [(8,), (2, 3, 2, 3, 2, 3, 8)], ids=str)
def test_ranks(shape):
    table = [size if axis % 2 else 1 for axis, size in enumerate(shape[:-1])]
    assert_rope_is_right(randn(*shape), *tables(*table, 8), across_heads=len(shape) > 1)


@both_pairings
@pytest.mark.parametrize("norm", ["layer", None])
@pytest.mark.parametrize(("head", "rotary_dim"), [(1024, None), (2048, None), (1030, None), (1031, 64)])
def test_wide_heads(interleaved, norm, head, rotary_dim):
    x, affine = randn(2, 3, head, dtype=torch.bfloat16), randn(2, head) if norm else ()
    options = {"norm": norm, "interleaved": interleaved, "rotary_dim": rotary_dim}
    assert_rope_is_right(x, *tables(3, rotary_dim or head), *affine, **options)


@pytest.mark.parametrize(("interleaved", "turned"), [(False, [-3, 2, 1, 4]), (True, [-2, 1, 3, 4])])
def test_a_partial_rotation_normalises_the_whole_head(interleaved, turned):
    cos, sin = torch.eye(2).flip(0)
    out = normkit.norm_rope(torch.arange(1.0, 9), cos, sin, eps=0, interleaved=interleaved, rotary_dim=4)
    assert out.tolist() == pytest.approx([0.19803 * value for value in (*turned, 5, 6, 7, 8)], rel=1e-4)


def test_float64_tables_are_not_rounded_to_the_dtype_of_x():
    angle = torch.tensor([100001 * 10000 ** (-2 / 128)], dtype=torch.float64)
    out = normkit.norm_rope(torch.tensor([1.0, 0]), angle.cos(), angle.sin(), norm=None)
    assert out.tolist() == pytest.approx([-0.76278, 0.64666], abs=1e-5)
    # The two products nearly cancel, so a table of 8 bits would leave nothing of their difference.
    angle = torch.tensor([math.pi / 4 - 1e-3], dtype=torch.float64)
    out = normkit.norm_rope(torch.ones(2, dtype=torch.bfloat16), angle.cos(), angle.sin(), norm=None)
    assert out[0].item() == pytest.approx(math.sqrt(2) * 1e-3, rel=2**-8)


def test_tables_that_train_get_their_gradients():
    assert_differentiates_like(
        normkit.norm_rope, rope_formula, (randn(2, 5, 3, 8), *tables(5, 1, 4), randn(8))
    )


def test_the_backward_keeps_x_the_statistics_and_the_tables():
    x, (cos, sin) = randn(1, 50, 4, 64, dtype=torch.bfloat16).requires_grad_(), tables(50, 1, 64)
    _, saved = saved_by(normkit.norm_rope, x, cos, sin)
    assert sum(t.nbytes for t in saved) == x.nbytes + 200 * 4 + 2 * cos.nbytes
    assert {t.data_ptr() for t in saved} >= {x.data_ptr(), cos.data_ptr(), sin.data_ptr()}
    _, saved = saved_by(lambda: normkit.norm_rope(x, cos, sin, norm=None))
    assert [t.data_ptr() for t in saved] == [cos.data_ptr(), sin.data_ptr()]


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)], ids=str)
def test_empty_tensors(shape):
    (cos, sin), tensors = tables(shape[0], 1, shape[2]), (randn(*shape), *randn(2, shape[2]))
    out, *grads = forward_backward(lambda x, *t: normkit.norm_rope(x, cos, sin, *t), tensors, randn(*shape))
    assert out.shape == shape
    assert all(torch.equal(grad, torch.zeros_like(t)) for grad, t in zip(grads, tensors, strict=True))
