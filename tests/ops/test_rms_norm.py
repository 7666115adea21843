"""normkit.rms_norm and normkit.nn.RMSNorm, on every backend."""

import pytest
import torch
from torch.nn import functional

import normkit
from support import assert_differentiates_like, randn, saved_by

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore:Mismatch dtype")]


def assert_drop_in(x, shape, weight=None):
    return assert_differentiates_like(
        lambda x, weight: normkit.rms_norm(x, shape, weight, 1e-2),
        lambda x, weight: functional.rms_norm(x, shape, weight, 1e-2),
        (x, weight),
        out_dtype=functional.rms_norm(x, shape, weight).dtype,
    )


@pytest.mark.parametrize("width", [1, 7, 64, 96, 1000, 100003])
def test_widths(dtype, width):
    assert_drop_in(randn(3, width, dtype=dtype), (width,), randn(width, dtype=dtype))


@pytest.mark.parametrize(("shape", "axes"), [((24,), 1), ((2, 3, 4, 5), 3), ((2, 1, 2) * 3, 2)], ids=str)
def test_normalized_shapes(shape, axes):
    assert_drop_in(randn(*shape), shape[-axes:])
    assert_drop_in(randn(*shape, dtype=torch.float16), shape[-axes:], randn(*shape[-axes:]))


def test_the_default_eps_is_pytorchs(dtype):
    x = torch.full((1, 4), 1e-3, dtype=dtype)
    torch.testing.assert_close(normkit.rms_norm(x, [4]), functional.rms_norm(x, [4]))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2),
        lambda x: x.permute(2, 0, 1, 3),
        lambda x: x[:, 1:, 1],
        lambda x: x[:, :1].expand(x.shape),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ],
    ids=["heads-first", "permuted", "cut", "expanded", "channels-last"],
)
def test_the_result_has_pytorchs_strides(view):
    x = view(randn(2, 5, 3, 16))
    out, *_ = assert_drop_in(x, (16,), randn(16))
    assert out.stride() == functional.rms_norm(x, (16,)).stride()


def test_the_backward_keeps_only_x_and_rstd():
    x = randn(50, 64, dtype=torch.bfloat16).requires_grad_()
    _, saved = saved_by(normkit.rms_norm, x, 64)
    assert sum(t.nbytes for t in saved) == x.nbytes + 50 * 4


@pytest.mark.parametrize("options", [{}, {"eps": 1e-2}, {"elementwise_affine": False}], ids=str)
def test_module_is_a_drop_in(options):
    theirs, ours = (kind((3, 8), **options) for kind in (torch.nn.RMSNorm, normkit.nn.RMSNorm))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = randn(5, 3, 8)
    torch.testing.assert_close(ours(x), theirs(x))
    assert repr(ours) == repr(theirs)
