"""The steps of the row kernel in every combination, layout and mask, against float64."""

import math
import random

import pytest
import torch
from block_calls import (
    Draw,
    check,
    check_norm_rope,
    check_random_norm_rope,
    check_random_row_norm,
    check_row_norm,
    run_kernel,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from row_norm_calls import BF16, SOCS

import normkit
from normkit import aclnn
from normkit.ops.norm_rope import NORM_ROPE, NORM_ROPE_GRAD
from normkit.ops.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.tools.cases import select_cases
from support import assert_errors_pass, randn

KEPT_ROWS = 64  # of a tiling key

drawn = given(rng=st.randoms(), soc=st.sampled_from([*SOCS, "Ascend950PR_9599"]))
many = settings(max_examples=4 * settings().max_examples)


@many
@drawn
def test_random_row_norms(rng, soc):
    with aclnn.use_soc(soc):
        check_random_row_norm(rng, 60_000, 20_000)


@many
@drawn
def test_random_rotations(rng, soc):
    with aclnn.use_soc(soc):
        check_random_norm_rope(rng, 60_000)


# Drawn shapes are too small for these: several tiles and bands on a core, and tiles of several runs.
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(2, 30000, 5), (3, 700, 25, 8), (2, 900, 90, 4), (150, 7000)], ids=str)
def test_many_rows_on_each_core(shape, seed):
    rng = random.Random(seed)
    check_row_norm(Draw(rng, shape), ["layer", "rms", "none"][seed])
    if shape[-1] <= 1024:
        check_norm_rope(Draw(rng, shape), ["rms", "none", "layer"][seed], across_heads=False)


class SharedAlong(Draw):
    """Every scale, shift, gate and table is shared along one axis."""

    def __init__(self, rng, shape, axis):
        super().__init__(rng, shape)
        self.axis = axis

    def shared_shape(self, last=None):
        return (*self.shape[: self.axis], 1, *self.shape[self.axis + 1 : -1], last or self.shape[-1])


LAPS = [((3, 53, 1030), 0), ((2, 2, 450, 72), 1), ((34, 50, 1024), 0), ((2, 49, 9001), 0)]
RUNS = [((200, 3, 100), 1), ((2, 100, 30, 16), 2), ((193, 2, 2500), 1), ((193, 2, 9001), 1)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
@pytest.mark.parametrize(("shape", "axis"), LAPS + RUNS, ids=str)
def test_rows_that_share_their_operands(shape, axis, seed):
    rng = random.Random(f"{shape}{seed}")
    check_row_norm(SharedAlong(rng, shape, axis), ["layer", "rms", "none"][seed % 3])
    if shape[-1] <= 1024:
        check_norm_rope(SharedAlong(rng, shape, axis), ["rms", "none", "layer"][seed % 3], across_heads=False)


@pytest.mark.parametrize("shared", [(1, 200, 1024), (200, 1, 1024)], ids=str)
def test_a_gradient_that_few_rows_share_needs_no_workspace(shared):
    x = randn(*(2 if size == 1 else size for size in shared))
    with normkit.simulate() as run:
        check(ROW_NORM_GRAD, grad=x, y=x, gate=randn(*shared), y_dtype=x.dtype)
    assert run.launches[0].workspace_bytes == 0


@pytest.mark.parametrize("rows", [50, pytest.param(48 * 65 + 1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "row"),
    [("gated_norm_grad/rms-gelu", (5201,)), ("norm_rope_grad/across-heads", (61, 128))],
    ids=str,
)
def test_a_kept_row_is_read_once(name, row, rows):
    case = select_cases([name])[0]
    args = case.arguments((rows, *row), BF16)
    with normkit.simulate() as run:
        outputs = case.run(args)
    assert_errors_pass(case.errors(args, outputs))
    assert run.launches[0].tiling_key & KEPT_ROWS


@pytest.mark.parametrize("seed", range(2))
def test_kept_rows_of_heads(seed):
    check_norm_rope(Draw(random.Random(seed), (5, 75, 96), dense_axes=2), "layer", across_heads=True)


def test_slices_carry_their_sums_from_band_to_band():
    # Heads that do not start on a block are a slice each, which makes slices where many rows are cheap.
    check_norm_rope(Draw(random.Random(1), (48 * 1100, 2, 6), dense_axes=2), "layer", across_heads=True)


@pytest.mark.parametrize("shape", [(0, 4, 32), (3, 0, 32), (3, 4, 0)], ids=str)
def test_an_empty_backward_writes_zero_gradients(shape):
    x, rstd, weight = torch.empty(shape), torch.empty(*shape[:-1], 1), torch.ones(shape[-1])
    gate, scale = torch.ones(1, 1, 1), torch.ones(1, *shape[1:])
    residual = {"y": x, "gate": gate, "y_dtype": x.dtype}
    outputs = run_kernel(ROW_NORM_GRAD, grad=x, x=x, rstd=rstd, scale=scale, weight=weight, **residual)
    assert all((output == 0).all() for output in outputs)


def test_no_heads_give_zero_statistics_and_no_tokens_a_zero_gradient():
    table = torch.ones(1, 1, 8)
    _, _, rstd = run_kernel(NORM_ROPE, x=torch.empty(5, 0, 8), cos=table, sin=table, across_heads=True)
    x, weight = torch.empty(0, 3, 8), torch.ones(8)
    saved = {"x": x, "rstd": torch.empty(0, 3, 1), "weight": weight}
    _, pd_weight, _ = run_kernel(NORM_ROPE_GRAD, grad=x, cos=table, sin=table, **saved)
    assert (rstd.tolist(), pd_weight.tolist()) == ([[[0.0]]] * 5, [0.0] * 8)


@pytest.mark.parametrize("interleaved", [True, False])
def test_a_channel_that_does_not_turn_meets_no_other(interleaved):
    x, table = randn(3, 2, 64, dtype=BF16), randn(3, 1, 32)
    x[..., 40] = math.inf
    out, _, _ = check(
        NORM_ROPE, x=x, cos=table, sin=table, norm="none", rotary_dim=32, interleaved=interleaved
    )
    assert torch.equal(out[..., 32:], x[..., 32:])


def test_rows_more_than_4_gib_apart_are_copied_singly():
    # Only the pages that hold the rows are ever touched.
    memory = torch.empty(2**30 + 200)
    memory[:200], memory[-200:] = randn(200), randn(200)
    check(ROW_NORM, x=memory.as_strided((48, 2, 16), (1, 2**30 + 100, 1)), norm="rms")


@pytest.mark.parametrize("width", [64, 3072, 20000])
def test_each_call_is_one_launch_whatever_its_operands_share(width):
    x, y, gate, scale = (randn(2, 3, 3 * width, dtype=BF16)[..., :width] for _ in range(4))
    with normkit.simulate() as run:
        run_kernel(ROW_NORM, x=x, y=y, gate=gate[:, :1], scale=scale[:1], shift=x)
    assert [launch.op for launch in run.launches] == ["NkRowNorm"]
