"""normkit.ada_layer_norm against float64 autograd, on every backend."""

import itertools
import math
import random

import pytest
import torch

import normkit
from support import (
    DTYPES,
    ada_formula,
    ada_inputs,
    assert_ada_is_right,
    assert_differentiates_like,
    forward_backward,
    randn,
    same_bits,
)

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_each_set_of_optional_operands(dtype, norm):
    x, scale, *optional = ada_inputs(2, 9, 72, dtype=dtype)
    for present in itertools.product([False, True], repeat=3):
        assert_ada_is_right(
            x, scale, *(t if p else None for t, p in zip(optional, present, strict=True)), norm=norm
        )


@pytest.mark.parametrize("batch_axes", range(7))
@pytest.mark.parametrize("per_token", [False, True])
def test_batch_axes(batch_axes, per_token):
    assert_ada_is_right(*ada_inputs(*(2, 1, 3, 2, 1, 2)[:batch_axes], 3, 24, per_token=per_token))


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 255, 1152, 2049, 6144])
def test_widths(dtype, width):
    assert_ada_is_right(*ada_inputs(2, 21, width, dtype=dtype))


@pytest.mark.parametrize("width", [8193, 30000, 100003])
def test_wide_rows(dtype, width):
    assert_ada_is_right(*ada_inputs(2, 2, width, dtype=dtype))


@pytest.mark.parametrize("shape", [(1, 120001, 8), (20001, 2, 8)], ids=["tokens", "samples"])
def test_long_column_sums_stay_accurate(shape):
    # Equal terms are the worst case: a running float32 sum rounds them all the same way.
    x, scale, *rest = ada_inputs(*shape)
    x, scale = x[:1, :1].expand(shape), scale[:1].expand_as(scale)
    results = assert_ada_is_right(x, scale, *rest, dy=torch.full(shape, 0.1))
    exact_bias_grad = 0.1 * shape[0] * shape[1] * (1 + scale[0].double())
    torch.testing.assert_close(results[-1].double(), exact_bias_grad, rtol=1e-5, atol=0)


@pytest.mark.parametrize("mean", [0.9, 1.1, 30.0, 1e4])
def test_large_mean(mean):
    _, *rest = ada_inputs(2, 16, 1000)
    assert_ada_is_right(randn(2, 16, 1000, mean=mean), *rest)


def test_outlier_channels():
    x, *rest = ada_inputs(1, 8, 3072)
    x[..., 0] = 3e4
    assert_ada_is_right(x, *rest)


@pytest.mark.parametrize("value", [0.0, 0.1, -777.7])
def test_constant_rows_give_the_shift(value):
    _, scale, shift, _, _ = ada_inputs(2, 3, 100)
    out = normkit.ada_layer_norm(torch.full((2, 3, 100), value), scale, shift)
    torch.testing.assert_close(out, shift[:, None].expand_as(out), rtol=0, atol=1e-5)


def test_each_operand_has_its_own_dtype():
    tensors = ada_inputs(2, 5, 40)
    rng = random.Random(0)
    for x_dtype, out_dtype, scale_dtype in itertools.product(DTYPES, repeat=3):
        dtypes = (x_dtype, scale_dtype, *rng.choices(DTYPES, k=3))
        assert_ada_is_right(*(t.to(d) for t, d in zip(tensors, dtypes, strict=True)), out_dtype=out_dtype)


def test_the_one_is_added_in_float32():
    x = torch.tensor([[-1.0, 1.0]], dtype=torch.bfloat16)
    scale = torch.full((2,), 0.003, dtype=torch.bfloat16)
    out = normkit.ada_layer_norm(x, scale, eps=0, out_dtype=torch.float32)
    torch.testing.assert_close(out, x.float() * (1 + scale.float()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale_offset", [0.0, -2.5])
def test_scale_offset(scale_offset):
    assert_ada_is_right(*ada_inputs(2, 5, 40), scale_offset=scale_offset)


MODULATION_SHAPES = [
    (24,),
    (2, 3, 24),
    (1, 3, 24),
    (2, 3, 1, 24),
    (2, 1, 1, 24),
    (1, 1, 5, 24),
    (2, 3, 5, 24),
]


@pytest.mark.parametrize("scale_shape", MODULATION_SHAPES, ids=str)
def test_scale_and_shift_broadcast_independently(scale_shape):
    x = randn(2, 3, 5, 24, dtype=torch.bfloat16)
    for shift_shape in MODULATION_SHAPES:
        assert_ada_is_right(x, randn(*scale_shape, dtype=x.dtype), randn(*shift_shape, dtype=x.dtype))


def test_one_rank_less_means_per_sample_even_when_it_could_be_per_token():
    x, scale = randn(4, 4, 8), randn(4, 8)
    assert torch.equal(normkit.ada_layer_norm(x, scale), normkit.ada_layer_norm(x, scale[:, None]))


def scattered(tensor, rng):
    """The same shape in another layout: sliced, offset, strided, transposed or expanded."""
    if tensor is None:
        return None
    axis = rng.randrange(tensor.dim())
    size = tensor.shape[axis]
    match rng.randrange(5):
        case 0:
            return torch.cat([tensor, tensor], axis).narrow(axis, size // 2, size)
        case 1:
            return torch.stack([tensor, -tensor], axis + 1).select(axis + 1, 0)
        case 2:
            return tensor.transpose(axis, 0).contiguous().transpose(axis, 0)
        case 3 if axis < tensor.dim() - 1:
            return tensor.narrow(axis, 0, 1).expand_as(tensor)
    return tensor


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
    shape = (*batch, rng.randint(1, 70), round(2 ** rng.uniform(2, 10)))
    x, scale, *optional = ada_inputs(*shape, per_token=rng.random() < 0.3)
    tensors = [x, scale, *(t if rng.random() < 0.6 else None for t in optional)]
    tensors = [None if t is None else scattered(t.to(rng.choice(DTYPES)), rng) for t in tensors]
    out_dtype = rng.choice(DTYPES)
    dy = scattered(randn(*shape, dtype=out_dtype), rng)
    options = {"norm": rng.choice(["layer", "rms"]), "eps": rng.choice([1e-6, 1e-2]), "out_dtype": out_dtype}
    assert_ada_is_right(*tensors, dy=dy, **options)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("width", [5, 100])
def test_a_non_finite_value_stays_in_its_row(dtype, value, norm, width):
    tensors = ada_inputs(3, 50, width, dtype=dtype)
    dy = randn(3, 50, width, dtype=dtype)
    clean = forward_backward(lambda *t: normkit.ada_layer_norm(*t, norm=norm), tensors, dy)
    tensors[0][1, 20, 0] = value
    dy[1, 30, -1] = value
    results = forward_backward(lambda *t: normkit.ada_layer_norm(*t, norm=norm), tensors, dy)
    exact = forward_backward(
        lambda *t: ada_formula(*t, norm=norm), [t.double() for t in tensors], dy.double()
    )
    assert not any(
        (ours.isfinite() & ~theirs.isfinite()).any() for ours, theirs in zip(results, exact, strict=True)
    )
    out, grad_x, grad_scale, *_ = results
    others = torch.ones(3, 50, dtype=torch.bool)
    others[1, [20, 30]] = False
    assert same_bits(
        [out[others], grad_x[others], grad_scale[::2]], [clean[0][others], clean[1][others], clean[2][::2]]
    )


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("per_token", [False, True])
def test_the_operator_of_the_same_name_differentiates(norm, per_token):
    assert_differentiates_like(
        lambda *t: torch.ops.normkit.ada_layer_norm(*t, norm=norm)[0],
        lambda *t: ada_formula(*t, norm=norm),
        ada_inputs(2, 2, 1, 2, 3, 24, dtype=torch.bfloat16, per_token=per_token),
    )


def test_float16_overflows_to_infinity():
    x, scale = torch.tensor([[-1.0, 1.0]]).half(), torch.tensor([1e5, 6e4])
    assert normkit.ada_layer_norm(x, scale, eps=0).tolist() == [[-math.inf, 60000.0]]


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0), (0, 8)], ids=str)
def test_empty_tensors(shape):
    tensors = ada_inputs(*shape)
    out, *grads = forward_backward(normkit.ada_layer_norm, tensors, torch.ones(shape))
    assert out.shape == shape
    assert all(torch.equal(grad, torch.zeros_like(t)) for grad, t in zip(grads, tensors, strict=True))


@pytest.mark.parametrize("width", [40, 20000])
def test_each_output_mask_gives_the_same_gradients(width):
    x, scale, shift, weight, bias = ada_inputs(2, 3, width, dtype=torch.bfloat16)
    dy, mean, rstd = torch.ops.normkit.ada_layer_norm(x, scale, shift, weight, bias)
    args = (dy, x, rstd, mean, scale, weight, bias, 1.0)
    full = torch.ops.normkit.ada_layer_norm_grad(*args)
    masks = list(itertools.product([False, True], repeat=5))
    for mask in masks if width < 100 else [mask for mask in masks if sum(mask) == 1]:
        for got, whole, wanted in zip(
            torch.ops.normkit.ada_layer_norm_grad(*args, mask), full, mask, strict=True
        ):
            torch.testing.assert_close(got, whole if wanted else whole.new_empty(0))


def test_float64_keeps_its_precision():
    assert torch.autograd.gradcheck(
        normkit.ada_layer_norm, [t.requires_grad_() for t in ada_inputs(2, 2, 5, dtype=torch.float64)]
    )


def test_module():
    module = normkit.nn.AdaLayerNorm(16, 1e-3, elementwise_affine=True, norm="rms", scale_offset=0.0)
    assert module.state_dict().keys() == torch.nn.LayerNorm(16).state_dict().keys()
    assert not list(normkit.nn.AdaLayerNorm(16).parameters())
    x, scale, shift, weight, bias = ada_inputs(2, 3, 16)
    module.load_state_dict({"weight": weight, "bias": bias})
    expected = normkit.ada_layer_norm(x, scale, shift, weight, bias, 1e-3, norm="rms", scale_offset=0.0)
    assert torch.equal(module(x, scale, shift), expected)


@pytest.mark.slow
def test_widest_row():
    assert_ada_is_right(*ada_inputs(1, 2, 2**24))


@pytest.mark.slow
@pytest.mark.parametrize("batch", [6, 12], ids=["past 2^31", "past 2^32"])
def test_offsets_are_64_bit(backend, batch):
    if backend == "reference":
        pytest.skip("the reference's float32 copies of x need about 100 GB")
    row = torch.tensor([-1.0, 1.0], dtype=torch.bfloat16).repeat(2560)
    out = normkit.ada_layer_norm(row.expand(batch, 75600, 5120), torch.zeros(5120), eps=1e-6)
    assert all(torch.equal(rows, row.expand_as(rows)) for rows in out.view(-1, 5120).split(8192))
