"""Each instruction set's kernels: the host's forced in turn, and on x86-64 others under emulation."""

import itertools
import math
import platform
from contextlib import ExitStack
from functools import cache

import emulated
import pytest
import torch

import normkit
from normkit.cpu import library
from support import DTYPES, ada_inputs, assert_ada_is_right, randn, same_bits

SERVERS = {"arm": emulated.arm_server, "nehalem": emulated.old_x86_server}
EXPECTED_SETS = {"arm": ("neon", "baseline"), "nehalem": ("baseline",)}
TARGETS = [f"host:{name}" for name in library.instruction_sets()]
if platform.machine() == "x86_64":
    TARGETS += [f"{machine}:{name}" for machine, names in EXPECTED_SETS.items() for name in names]


@pytest.fixture(scope="module")
def server_command(tmp_path_factory):
    return cache(lambda machine: SERVERS[machine](tmp_path_factory.mktemp(machine)))


@pytest.fixture(params=TARGETS, autouse=True)
def _target(request, server_command):
    machine, name = request.param.split(":")
    with ExitStack() as stack:
        if machine != "host":
            assert stack.enter_context(emulated.served_by(server_command(machine))) == EXPECTED_SETS[machine]
        stack.enter_context(normkit.use_backend("cpu"))
        stack.enter_context(library.use_instruction_set(name))
        yield


def test_every_tail_and_every_pair_of_dtypes():
    pairs = itertools.cycle(itertools.product(DTYPES, repeat=2))
    for width in (*range(3, 68), 127, 128, 129, 511, 512, 513, 1025, 2049, 4200):
        dtype, out_dtype = next(pairs)
        assert_ada_is_right(*ada_inputs(2, 5, width, dtype=dtype), out_dtype=out_dtype)


@pytest.mark.parametrize("tokens", [23, 24, 150])
def test_bfloat16_rows_in_paired_order(tokens):
    for width in (5, 8, 16, 31, 32, 33, 100, 2100):
        x, *rest = ada_inputs(2, tokens, width, dtype=torch.bfloat16)
        x[0, 1] += 100
        x[1, 2, -1] = math.nan if width == 33 else 0
        assert_ada_is_right(x, *rest)


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_threads_large_means_and_non_finite_rows(norm):
    x, *rest = ada_inputs(3, 150, 203)
    x[0] += 1000
    x[1, 7, 202], x[1, 9, 0] = math.nan, math.inf
    assert_ada_is_right(x, *rest, norm=norm)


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
    assert_converts_like_pytorch(
        torch.cat([ties - 1, ties, ties + 1, edges, nans]).view(torch.float32), narrow
    )
