"""Every operator on every backend against float64, with drawn arguments and with awkward values."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_calls import (
    MAX_RANK,
    SOCS,
    RepeatingSampler,
    cases_of,
    describe,
    each_operator,
    quick_and_wide,
    random_arguments,
    shapes,
)

import normkit
from normkit import aclnn
from normkit.backend import BACKENDS
from normkit.tools.cases.case import Sampler
from support import DTYPES, assert_errors_pass


def check_on_every_backend(case, args, soc):
    for backend in BACKENDS:
        with normkit.use_backend(backend), aclnn.use_soc(soc):
            outputs = case.run(args)
        errors = case.errors(args, outputs)
        assert_errors_pass(errors, f"{case.name} on {backend}, {soc}: {describe(args)}")


@each_operator
@settings(max_examples=settings().max_examples * 2 // 3)
@given(data=st.data())
def test_shapes_strides_dtypes_options_and_chips(operator, data):
    case = data.draw(st.sampled_from(cases_of(operator)), label="case")
    shape = data.draw(shapes(MAX_RANK, 40_000), label="shape")
    # Hypothesis' own Random would give the layouts and masks their first choices far too often.
    rng = random.Random(data.draw(st.integers(0, 2**32), label="seed"))
    args = random_arguments(rng, case, RepeatingSampler(rng, shape, data.draw(st.sampled_from(DTYPES))))
    check_on_every_backend(case, args, data.draw(st.sampled_from(list(SOCS))))


@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_float32_output_does_not_show_the_rounding_of_the_mean(backend, x_dtype):
    x = torch.tensor([[3, 3, 3 + 2 * torch.finfo(x_dtype).eps]], dtype=x_dtype)
    out = normkit.ada_layer_norm(x, torch.zeros(3), eps=0.0, out_dtype=torch.float32)
    torch.testing.assert_close(out, torch.tensor([[-1.0, -1, 2]]) / math.sqrt(2), rtol=1e-6, atol=0)


def test_the_gradient_of_a_large_constant_row(backend):
    x = torch.full((1, 4), 1.2345e15, requires_grad=True)
    normkit.layer_norm(x, 4, eps=1e-6).backward(torch.tensor([[0.0, 1, 1, 2]]))
    torch.testing.assert_close(x.grad, torch.tensor([[-1000.0, 0, 0, 1000]]))


def with_one(value):
    return lambda values, rng, limits: values.put_(
        torch.tensor(rng.randrange(values.numel())), torch.tensor(value)
    )


# Each stays where float32 can hold a row's sum of squares.
AWKWARD_VALUES = {
    "a NaN": with_one(math.nan),
    "an infinity": with_one(math.inf),
    "a negative infinity": with_one(-math.inf),
    "an outlier": with_one(3e4),
    "zeros": lambda values, rng, limits: values.zero_(),
    "a constant": lambda values, rng, limits: values.fill_(1234.567),
    "a large constant": lambda values, rng, limits: values.fill_(min(limits.max / 4, 1.2345e15)),
    "a large mean": lambda values, rng, limits: values + 1e4,
    "large": lambda values, rng, limits: values * min(limits.max / 32, 1e15),
    "small": lambda values, rng, limits: values * limits.tiny * 100,
    "subnormal": lambda values, rng, limits: values * limits.tiny / 16,
}


def can_be_judged(operator_name, values_name):
    if operator_name == "sync_batch_norm_gather_stats":
        # It gets sums of squares, so by contract its variance is lost beside a large mean.
        return values_name in ("a NaN", "an infinity", "a negative infinity")
    # PyTorch's backward does not centre x first, so there it cancels to zero even in float64.
    return values_name != "a large constant" or "grad" not in operator_name


class AwkwardSampler(Sampler):
    """One of the first tensors that it draws has awkward values."""

    def __init__(self, rng, shape, dtype, spoil):
        super().__init__(shape, dtype, rng.getrandbits(32))
        self.rng, self.spoil, self.countdown = rng, spoil, rng.choice((1, 1, 2, 2, 3, 4))

    def normal(self, shape=None, dtype=None, mean=0, std=1):
        values, dtype = super().normal(shape, torch.float32, mean, std), dtype or self.dtype
        self.countdown -= 1
        return (self.spoil(values, self.rng, torch.finfo(dtype)) if self.countdown == 0 else values).to(dtype)


@each_operator
@quick_and_wide(1, 12)
def test_awkward_values(operator, count):
    rng = random.Random(f"{operator.name} {count}")
    for name in [*AWKWARD_VALUES] * count:
        if not can_be_judged(operator.name, name):
            continue
        shape = rng.choice([(2, 5, 37), (2, 3, 700), (1, 2, 13000)])
        case = rng.choice(cases_of(operator))
        if ("infinity" in name and case.variant.startswith(("rms", "sandwich", "residual-ungated"))) or (
            "infinity" in name and "rope" in operator.name
        ):
            continue  # PyTorch's RMS gives zeros beside an infinity, and ours NaN: the statistics overflow.
        args = case.sample(AwkwardSampler(rng, shape, rng.choice(DTYPES), AWKWARD_VALUES[name]))
        check_on_every_backend(case, args, "Ascend910B1")


@each_operator
@pytest.mark.filterwarnings("ignore:var_mean.*degrees of freedom")
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 0, 0)], ids=str)
def test_no_elements_give_finite_outputs_of_the_same_shapes_everywhere(operator, shape):
    for case in cases_of(operator):
        args = case.arguments(shape, torch.float16)
        expected = operator.run_reference(*args)
        for backend in BACKENDS:
            with normkit.use_backend(backend):
                outputs = case.run(args)
            assert [(t.shape, t.dtype) for t in outputs] == [(t.shape, t.dtype) for t in expected]
            assert all(output.isfinite().all() for output in outputs), f"{case.name} on {backend}"
