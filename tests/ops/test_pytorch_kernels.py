"""Where normkit calls a kernel of PyTorch's, the result is right for operands in any layout."""

import itertools
import random

import pytest
import torch

import normkit
from normkit.functional import sync_batch_norm
from support import ada_formula, forward_backward, randn

SHAPES = [(5, 6), (5, 6, 1), (5, 6, 7, 3), (5, 6, 7, 1), (5, 6, 1, 7), (1, 6, 7, 3), (3, 6, 1, 2, 1)]


def layouts(tensor):
    """Each order of the axes in memory, odd strides on axes of size 1, and gaps or repeats along each."""
    axes = range(tensor.dim())
    for order in itertools.permutations(axes):
        yield (
            tensor.permute(order)
            .clone(memory_format=torch.contiguous_format)
            .permute([order.index(a) for a in axes])
        )
    for dense, odd in itertools.product(
        (tensor, tensor.movedim(1, -1).contiguous().movedim(-1, 1)), (0, 977)
    ):
        yield dense.as_strided(dense.shape, [odd if dense.size(a) == 1 else dense.stride(a) for a in axes])
    for axis in axes:
        yield tensor.repeat_interleave(2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
        yield tensor.narrow(axis, 0, 1).expand_as(tensor)


def plain_batch_norm(x):
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


def through_ranks(x, dy):
    """What SyncBatchNorm asks PyTorch for on several ranks."""
    zeros = torch.zeros(6)
    return *sync_batch_norm._moments(x, zeros), *sync_batch_norm._gradient_sums(dy, x, zeros)


def sums(x, dy):
    axes = [0, *range(2, x.dim())]
    return x.mean(axes), x.var(axes, correction=0), (dy * x).sum(axes), dy.sum(axes)


def trained(function):
    return lambda x, dy: forward_backward(function, [x], dy)


def in_float64(function):
    """A cast would make the operands dense."""

    def widened(t):
        return torch.tensor([]).set_(t.untyped_storage()).double().as_strided(t.shape, t.stride())

    return lambda x, dy: trained(function)(widened(x), widened(dy))


CALLS = {
    "batch norm on ranks": (through_ranks, sums),
    "batch norm alone": (trained(normkit.nn.SyncBatchNorm(6)), trained(plain_batch_norm)),
    "batch norm in eval": (trained(normkit.nn.SyncBatchNorm(6, eps=1e-12).eval()), trained(lambda x: x * 1)),
    "softmax": (trained(lambda x: normkit.softmax(x, 1)), trained(lambda x: x.exp() / x.exp().sum(1, True))),
    **{
        op.__name__: (trained(op), trained(lambda x, last=last: last(x.exp() / x.exp().sum(-1, True))))
        for op, last in (
            (torch.ops.normkit.softmax_v2, torch.clone),
            (torch.ops.normkit.log_softmax_v2, torch.log),
        )
    },
    "layer_norm": (
        in_float64(lambda x: normkit.layer_norm(x, x.shape[1:])),
        trained(lambda x: ada_formula(x.flatten(1), None).view_as(x)),
    ),
    "rms_norm": (
        in_float64(lambda x: normkit.rms_norm(x, x.shape[1:], eps=1e-5)),
        trained(lambda x: ada_formula(x.flatten(1), None, norm="rms").view_as(x)),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_against_float64_on_dense_operands(name):
    (ours, formula), rng = CALLS[name], random.Random(0)
    for shape in SHAPES:
        pairs = list(itertools.product(layouts(randn(*shape)), layouts(randn(*shape))))
        for x, dy in rng.sample(pairs, 60):
            exact = formula(*(t.double().clone(memory_format=torch.contiguous_format) for t in (x, dy)))
            torch.testing.assert_close(
                list(ours(x, dy)),
                list(exact),
                rtol=1e-4,
                atol=1e-4,
                check_dtype=False,
                msg=f"{shape} with the strides {x.stride()} and {dy.stride()}",
            )
