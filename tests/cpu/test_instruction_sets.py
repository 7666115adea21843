"""Each instruction set's kernels: the host's forced in turn, and on x86-64 others under emulation."""

import itertools
import math
import platform
from contextlib import ExitStack
from functools import cache, partial

import emulated
import pytest
import torch

import normkit
from loss_formula import assert_loss_is_right, loss_inputs
from normkit import cpu
from normkit.accuracy import measure_error
from support import (
    DTYPES,
    ada_formula,
    ada_inputs,
    assert_ada_is_right,
    assert_differentiates_like,
    assert_gates_are_right,
    assert_residual_is_right,
    assert_rope_is_right,
    forward_backward,
    gated_formula,
    randn,
    same_bits,
    use_instruction_set,
)

SERVERS = {"arm": emulated.arm_server, "nehalem": emulated.old_x86_server}
EXPECTED_SETS = {"arm": ("neon", "baseline"), "nehalem": ("baseline",)}
TARGETS = [f"host:{name}" for name in cpu.instruction_sets()]
if platform.machine() == "x86_64":
    TARGETS += [f"{machine}:{name}" for machine, names in EXPECTED_SETS.items() for name in names]


@pytest.fixture(scope="module")
def server_command(tmp_path_factory):
    return cache(lambda machine: SERVERS[machine](tmp_path_factory.mktemp(machine)))


# The cross-build takes a minute.
@pytest.fixture(
    params=[pytest.param(t, marks=[pytest.mark.slow] * t.startswith("arm")) for t in TARGETS], autouse=True
)
def _target(request, server_command):
    machine, name = request.param.split(":")
    with ExitStack() as stack:
        if machine == "host":
            stack.enter_context(use_instruction_set(name))
        else:
            server = emulated.served_by(server_command(machine), name)
            assert stack.enter_context(server) == EXPECTED_SETS[machine]
        stack.enter_context(normkit.use_backend("cpu"))
        yield


def test_every_tail_and_every_pair_of_dtypes():
    pairs = itertools.cycle(itertools.product(DTYPES, repeat=2))
    for width in (*range(3, 68), 127, 128, 129, 511, 512, 513, 1025, 2049, 4200):
        dtype, out_dtype = next(pairs)
        assert_ada_is_right(*ada_inputs(2, 5, width, dtype=dtype), out_dtype=out_dtype)


def test_the_residual_at_every_tail_and_pair_of_dtypes():
    pairs = itertools.cycle(itertools.product(DTYPES, repeat=2))
    for width in (*range(3, 35), 64, 129):
        dtype, branch_dtype = next(pairs)
        x, *rest = ada_inputs(2, 5, width, dtype=dtype)
        y, gate = randn(2, 5, width, dtype=branch_dtype), randn(2, width)
        assert_residual_is_right(x, y, gate, *rest)
        assert_differentiates_like(normkit.gated_residual, gated_formula, (x, y, gate))


def test_the_gates_at_every_tail_and_pair_of_dtypes():
    forms = itertools.cycle(itertools.product(DTYPES, DTYPES, ["silu", "gelu_tanh", "sigmoid"]))
    for width in (*range(3, 35), 64, 129):
        dtype, gate_dtype, activation = next(forms)
        assert_gates_are_right(
            randn(7, width, dtype=dtype), randn(7, width, dtype=gate_dtype, std=40 / width), activation
        )


@pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "half-split"])
def test_the_rotation_at_every_tail_and_dtype(interleaved):
    forms = itertools.cycle(itertools.product(["rms", None, "layer", None], DTYPES))
    for turned in (*range(4, 68, 2), 128, 260):
        norm, dtype = next(forms)
        x = randn(3, 2, turned + turned % 5, dtype=dtype)
        tables = randn(2, 3, 1, turned if turned % 7 < 4 else turned // 2, dtype=DTYPES[turned % 11 % 3])
        assert_rope_is_right(x, *tables, norm=norm, interleaved=interleaved, rotary_dim=turned)


def test_the_loss_at_every_tail_and_dtype():
    forms = itertools.cycle(itertools.product([False, True], DTYPES))
    for classes in (*range(2, 36), 64, 4097, 9000):
        with_entropy, dtype = next(forms)
        logits, targets = loss_inputs(5, classes, dtype=dtype)
        logits[0, 0], logits[1, -1] = -math.inf, math.nan
        assert_loss_is_right(logits - 100, targets, temperature=0.7, with_entropy=with_entropy)


@pytest.mark.parametrize("operator", ["softmax", "log_softmax"])
def test_softmax_at_every_tail_and_dtype(operator):
    along_rows = [((5, width), 1) for width in (*range(1, 36), 64, 2100)]
    down_columns = [((2, 5, inner), 1) for inner in (*range(2, 36), 1100)] + [((200, 9), 0), ((70, 3), 0)]
    for (shape, axis), dtype in zip(along_rows + down_columns, itertools.cycle(DTYPES)):
        x, dy = randn(*shape, dtype=dtype, mean=-100, std=4), randn(*shape, dtype=dtype)
        x.view(-1)[0], x.view(-1)[-1] = -math.inf, math.nan
        y, dx = forward_backward(partial(getattr(torch.ops.normkit, f"{operator}_v2"), axes=[axis]), [x], dy)
        backward = getattr(torch, f"_{operator}_backward_data")
        assert measure_error(y, getattr(torch, operator)(x.double(), axis)).passed, shape
        assert measure_error(dx, backward(dy.double(), y.double(), axis, torch.float64)).passed, shape


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_bfloat16_rows_of_whole_steps_with_factors_of_any_dtype(other):
    """AVX2 takes their columns in an order of its own, which the factors and the tables must follow."""
    x, y = randn(2, 2, 7, 96, dtype=torch.bfloat16)
    _, *factors = ada_inputs(2, 7, 96, dtype=other)
    assert_ada_is_right(x, *factors)
    assert_residual_is_right(x, y, randn(2, 96, dtype=other), *factors)
    for interleaved, turned, entries in itertools.product([True, False], [96, 64, 48], [1, 2]):
        tables = randn(2, 2, 1, turned // entries, dtype=other)
        assert_rope_is_right(x, *tables, norm="layer", interleaved=interleaved, rotary_dim=turned)
    assert_gates_are_right(x, y.to(other), "silu")


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize(("size", "eps"), [(1e19, 1e-6), (1e30, 1e-6), (1e-22, 0.0), (1e-30, 0.0)])
def test_rows_whose_squares_leave_float32(norm, size, eps):
    spike = torch.zeros(1, 1, 1152).index_fill(2, torch.tensor(0), size)
    for x in (spike, randn(1, 3, 1152, mean=size, std=size / 4)):
        tensors, dy = (x, *randn(2, 1, 1152)), randn(*x.shape, std=1e-4)
        results = forward_backward(partial(normkit.ada_layer_norm, eps=eps, norm=norm), tensors, dy)
        exact = forward_backward(
            partial(ada_formula, eps=eps, norm=norm), [t.double() for t in tensors], dy.double()
        )
        for result, expected in zip(results, exact, strict=True):
            torch.testing.assert_close(
                result.double(), expected, rtol=0, atol=1e-5 * expected.abs().max().item()
            )


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_threads_large_means_and_non_finite_rows(norm):
    x, *rest = ada_inputs(3, 150, 203)
    x[0] += 1000
    x[1, 7, 202], x[1, 9, 0] = math.nan, math.inf
    assert_ada_is_right(x, *rest, norm=norm)


def test_a_constant_row_becomes_exactly_zero():
    for width in (3, 7, 41, 100, 1152):
        assert not normkit.layer_norm(randn(50, 1, std=1e4).repeat(1, width), width).any()


def test_gradients_alone():
    x, scale, *_ = ada_inputs(2, 5, 150)
    dy, mean, rstd = torch.ops.normkit.ada_layer_norm(x, scale)
    args = (randn(*dy.shape), x, rstd, mean, scale, None, None, 1.0)
    full = torch.ops.normkit.ada_layer_norm_grad(*args)
    for index in range(3):
        alone = torch.ops.normkit.ada_layer_norm_grad(*args, [i == index for i in range(5)])
        torch.testing.assert_close(alone[index], full[index])


def through_the_kernel(values, dtype):
    """The values converted by the kernels: as a shift, added to the zero that a zero row normalises to."""
    zeros = torch.zeros_like(values)
    return normkit.ada_layer_norm(zeros[None], zeros, values, out_dtype=dtype)[0]


def assert_converts_like_pytorch(values, dtype):
    actual, expected = through_the_kernel(values, dtype), (values + 0).to(dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert same_bits([actual[~expected.isnan()]], [expected[~expected.isnan()]])


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_conversions_round_to_nearest_even(narrow):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(narrow)
    assert_converts_like_pytorch(every_value, torch.float32)
    # On each side of every tie, and NaNs whose payload would carry into the sign.
    ordered = every_value.double()
    ties = ((ordered + ordered.roll(1)) / 2).float().view(torch.int32)
    edges = torch.tensor([65519.99, 65520, 3.39e38, 3.4e38, 1e-45, -1e-30]).view(torch.int32)
    nans = torch.tensor([-1, 0x7FFFFFFF, 0x7F800001, 0x7FFF8000], dtype=torch.int32)
    values = torch.cat([ties - 1, ties, ties + 1, edges, nans]).view(torch.float32)
    assert_converts_like_pytorch(values, narrow)
    # Beside a zero, AVX-512 rounds without its bfloat16 instruction.
    assert_converts_like_pytorch(torch.stack([values, torch.zeros_like(values)], 1).flatten(), narrow)
