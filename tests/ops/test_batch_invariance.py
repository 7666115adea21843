"""A row's results, and its inputs' gradients, have the same bits alone and in any batch."""

import math
import random
from functools import partial
from itertools import product

import pytest
import torch

import normkit
from normkit.backend import BACKENDS
from support import DTYPES, forward_backward, randn, same_bits

# Around each choice of a kernel: packed rows, scalars or broadcasts, the depth of a sum, and slices.
WIDTHS = (5, 72, 100, 128, 400, 1001, 1152, 2200, 3072, 5000, 7168, 9001, 16384, 40000)


class Batch:
    """Operands for x of [samples, tokens, ...]. All but the parameters have those two axes."""

    def __init__(self, rng, row, elements):
        rows = min(max(elements // math.prod(row), 53), 3000)
        samples = rng.choice([1, 2, 7, rows // 3, rows])
        self.rng, self.dtype, self.shape = rng, rng.choice(DTYPES), (samples, rows // samples, *row)

    def like_x(self):
        return randn(*self.shape, dtype=self.dtype, mean=0.3)

    def shared(self, *row):
        leading = [self.rng.choice([1, size]) for size in self.shape[:2]]
        return randn(*leading, *(row or self.shape[2:]), dtype=self.rng.choice([self.dtype, torch.float32]))

    def parameters(self, count, width=None):
        return [
            randn(width or self.shape[-1], dtype=self.dtype) if self.rng.random() < 0.7 else None
            for _ in range(count)
        ]

    def norm(self):
        return self.rng.choice(["layer", "rms"])


def rms_norm(b):
    return lambda x, w: normkit.rms_norm(x, x.shape[-1:], w), [b.like_x(), *b.parameters(1)]


def layer_norm(b):
    return lambda x, *p: normkit.layer_norm(x, x.shape[-1:], *p), [b.like_x(), *b.parameters(2)]


def ada_layer_norm(b):
    operands = [b.like_x(), b.shared(), b.shared(), *b.parameters(2)]
    return partial(normkit.ada_layer_norm, norm=b.norm()), operands


def residual_norm(b):
    operands = [b.like_x(), b.like_x(), b.shared(), b.shared(), b.shared(), *b.parameters(2)]
    return partial(normkit.residual_norm, norm=b.norm()), operands


def gated_residual(b):
    return normkit.gated_residual, [b.like_x(), b.like_x(), b.shared()]


def gated_activation(b):
    activation = b.rng.choice(["silu", "gelu_tanh", "sigmoid"])
    return partial(normkit.gated_activation, activation=activation), [b.like_x(), b.like_x()]


def gated_rms_norm(b):
    activation = b.rng.choice(["silu", "gelu_tanh", "sigmoid"])
    return partial(normkit.gated_rms_norm, activation=activation), [b.like_x(), b.like_x(), *b.parameters(1)]


def norm_rope(b, across_heads=False):
    heads, head = b.shape[2:]
    cos = b.shared(1, head // b.rng.choice([1, 2]))
    options = {"norm": b.norm(), "interleaved": b.rng.random() < 0.5, "across_heads": across_heads}

    def function(x, cos, sin, *parameters):
        return normkit.norm_rope(x, cos, sin, *parameters, **options)

    parameters = b.parameters(2, heads * head if across_heads else head)
    return function, [b.like_x(), cos, torch.randn_like(cos), *parameters]


def assert_rows_keep_their_bits(batch, function, operands, constants=()):
    def run(samples, tokens):
        def cut(t):
            if t is None or t.dim() == 1:
                return t
            return t[samples if t.shape[0] > 1 else slice(1), tokens if t.shape[1] > 1 else slice(1)]

        given = list(map(cut, operands))
        trained = [index for index, t in enumerate(operands) if index not in constants and t is not None]

        def call(*leaves):
            chosen = dict(zip(trained, leaves, strict=True))
            out = function(*(chosen.get(index, t) for index, t in enumerate(given)))
            return torch.stack(out) if isinstance(out, tuple) else out[None]

        leaves = [given[index] for index in trained]
        out, *gradients = forward_backward(call, leaves, cut(dy).expand(outputs, -1, *cut(dy).shape[1:]))
        own = [g for g, index in zip(gradients, trained, strict=True) if operands[index].shape == dy.shape]
        return [*out, *own]

    dy, outputs = batch.like_x(), 2 if getattr(function, "func", None) is normkit.residual_norm else 1
    whole = run(slice(None), slice(None))
    sample, token = (batch.rng.randrange(size) for size in batch.shape[:2])
    for count in (1, 7):
        part = slice(sample, sample + count), slice(token, token + count)
        described = [t if t is None else (t.dtype, *t.shape) for t in operands]
        assert same_bits([t[part] for t in whole], run(*part)), (function, described, part)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


CALLS = [*product(BACKENDS, [rms_norm, layer_norm, ada_layer_norm, residual_norm, gated_residual])]
# The reference uses PyTorch's own activations, which round the last few elements of a tensor another way.
CALLS += product(("cpu", "sim"), [gated_activation, gated_rms_norm])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("backend", "call"), CALLS, indirect=["backend"])
def test_rows(backend, call, seed):
    rng = random.Random(f"{call.__name__}{seed}")
    for width in (9001, *rng.sample(WIDTHS[:9], 3), rng.choice(WIDTHS[9:])):
        batch = Batch(rng, (width,), 150_000)
        assert_rows_keep_their_bits(batch, *call(batch))


def test_a_lone_row_needs_no_gradient_of_its_shift_and_is_sliced_alike(backend):
    batch = Batch(random.Random(0), (9001,), 0)
    batch.dtype, batch.shape = torch.float32, (2, 2, 9001)
    for _ in range(8):
        operands = [batch.like_x(), *randn(2, 1, 1, 9001), randn(9001)]
        assert_rows_keep_their_bits(batch, partial(normkit.ada_layer_norm, norm="rms"), operands)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("across_heads", [False, True])
def test_heads(backend, across_heads, seed):
    rng = random.Random(seed)
    for row in ((1, 128), (1, 34), (3, 72), (24, 128), (64, 128), (100, 96))[: 6 if across_heads else 3]:
        batch = Batch(rng, row, 100_000)
        assert_rows_keep_their_bits(batch, *norm_rope(batch, across_heads), constants=(1, 2))
