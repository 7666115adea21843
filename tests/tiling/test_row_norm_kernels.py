"""The Ascend C row kernels against float64, on both sides of every choice that tiling makes."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from row_norm_calls import (
    BF16,
    F16,
    F32,
    SOCS,
    AdaCall,
    LayerNormCall,
    both_directions,
    random_ada_call,
    random_layer_norm_call,
)

from normkit import aclnn
from normkit.aclnn import host
from normkit.tools.cases import select_cases
from tiling_structs import fields_of, partition_of

both_chips = pytest.mark.parametrize("soc", SOCS)
AFFINE = {"weight": F32, "bias": F16}


def unit_rows(plan):
    return -(-plan.groupRows // plan.parts)


def tile_rows(plan):
    return plan.tileInner * plan.tileOuter


# The call, the axis that grows, its range, and the choice that must differ between the two ends.
SWITCHES = {
    "slices": (AdaCall((1, 3, 0)), 2, 64, 20000, lambda plan: plan.slices > 1),
    "slices-fp32": (AdaCall((2, 2, 0), F32, F32, F32, **AFFINE), 2, 64, 20000, lambda plan: plan.slices > 1),
    "slices-per-token": (AdaCall((1, 3, 0), per_token=True, **AFFINE), 2, 64, 20000, lambda p: p.slices > 1),
    "shared-rows": (AdaCall((0, 2, 12001), **AFFINE), 0, 1, 30, lambda plan: plan.teamCores > 1),
    "slices-per-core": (AdaCall((12, 2, 0)), 2, 12000, 60000, lambda plan: plan.slicesPerCore > 1),
    "parts": (AdaCall((0, 50, 200), **AFFINE), 0, 1, 48, lambda plan: plan.parts > 4),
    "shared-runs": (AdaCall((0, 3, 200), **AFFINE), 0, 2, 300, lambda plan: plan.sharesRuns),
    "units-per-core": (AdaCall((0, 3, 3000)), 0, 1, 100, lambda p: p.groups * p.parts > p.teams),
    "tiles-per-unit": (AdaCall((1, 0, 200)), 1, 2, 4000, lambda plan: unit_rows(plan) > tile_rows(plan)),
    "block-sums": (AdaCall((48, 0, 520)), 1, 2, 40, lambda plan: tile_rows(plan) >= 6),
    "scalar-rows": (AdaCall((48, 0, 100)), 1, 1, 20, lambda plan: tile_rows(plan) * 32 > plan.width),
    "bands-per-unit": (AdaCall((1, 0, 5)), 1, 100, 100000, lambda plan: unit_rows(plan) > plan.bandRows),
}


def with_size(call, axis, size):
    return replace(call, shape=(*call.shape[:axis], size, *call.shape[axis + 1 :]))


@both_directions
@both_chips
@pytest.mark.parametrize("switch", SWITCHES)
def test_both_sides_of_a_tiling_switch(switch, soc, backward):
    call, axis, low, high, choice = SWITCHES[switch]

    def chosen(size):
        return choice(partition_of(with_size(call, axis, size).tile(backward)))

    with aclnn.use_soc(soc):
        assert chosen(low) != chosen(high), "the range no longer spans this switch"
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if chosen(middle) == chosen(low) else (low, middle)
        with_size(call, axis, low).check(backward)
        with_size(call, axis, high).check(backward)


# Around a block, a repeat, and each depth of the row reduction: folded, shrunk at once, or row by row.
WIDTHS = [1, 7, 8, 9, 16, 17, 63, 64, 65, 128, 511, 512, 513, 1023, 1152, 2239, 2240, 4095, 4096, 4097, 6144]


@both_directions
@pytest.mark.parametrize("width", WIDTHS)
def test_both_sides_of_a_reduction_step(width, backward):
    AdaCall((1, 48 * (32 if width < 200 else 3) + 1, width), **AFFINE).check(backward)


@both_directions
@pytest.mark.parametrize("shape", [(100, 2, 3), (3, 2, 9000), (2, 3000, 5)], ids=str)
def test_parameters_that_repeat_along_the_row(shape, backward):
    LayerNormCall(shape, norm_axis=1, params_axis=2).check(backward)


@both_directions
@settings(max_examples=2 * settings().max_examples)
@given(rng=st.randoms(), soc=st.sampled_from(list(SOCS)))
def test_random_calls(backward, rng, soc):
    with aclnn.use_soc(soc):
        random_ada_call(rng, 200_000, 120_000).check(backward)
        random_layer_norm_call(rng, 8000).check(backward)


@pytest.mark.parametrize("shape", [(0, 4, 32), (3, 0, 32), (3, 0, 20000), (0, 4, 20000), (3, 4, 0)])
@pytest.mark.parametrize("per_token", [False, True])
def test_an_empty_backward_writes_zero_gradients(shape, per_token):
    batches, tokens, width = shape
    x, rstd, gamma = torch.empty(shape, dtype=BF16), torch.empty(batches, tokens, 1), torch.ones(width)
    scale = torch.ones(batches, tokens if per_token else 1, width)
    outputs = [torch.full_like(operand, torch.nan) for operand in (x, scale, scale, gamma, gamma)]
    aclnn.run_on_sim(
        "NkAdaLayerNormGrad", [x, x, rstd, rstd, scale, gamma, gamma], [1.0, [True] * 5], outputs
    )
    assert all((output == 0).all() for output in outputs)


def test_rows_of_no_width_have_zero_statistics():
    x, scale = torch.empty(3, 70, 0), torch.empty(3, 0)
    outputs = [torch.empty_like(x), torch.full((3, 70, 1), torch.nan), torch.full((3, 70, 1), torch.nan)]
    aclnn.run_on_sim("NkAdaLayerNorm", [x, scale, None, None, None], [1e-5, "layer", 1.0, None], outputs)
    assert all((output == 0).all() for output in outputs)


@pytest.mark.parametrize("unread", [("pd_gamma",), ("pd_beta",), ("pd_gamma", "pd_beta")], ids="+".join)
@pytest.mark.parametrize("per_token", [False, True], ids=["per-batch", "per-token"])
def test_a_wanted_gradient_that_has_no_memory_is_not_written(unread, per_token):
    """GE passes a null address for an optional output that no node reads, whatever output_mask says."""
    call = AdaCall((2, 5, 72), per_token=per_token, **AFFINE)
    case = select_cases(["ada_layer_norm_grad"])[0]
    args = call.backward_arguments()
    inputs, attrs = args[: case.operator.input_count], args[case.operator.input_count :]
    expected, outputs = case.operator.allocate(*args), case.operator.allocate(*args)
    aclnn.run_on_sim("NkAdaLayerNormGrad", inputs, attrs, expected)

    names = ("pd_x", "pd_scale", "pd_shift", "pd_gamma", "pd_beta")
    given = [None if name in unread else output for name, output in zip(names, outputs, strict=True)]
    aclnn.run_on_sim("NkAdaLayerNormGrad", inputs, attrs, given)
    assert all(torch.equal(got, want) for got, want in zip(given, expected, strict=True) if got is not None)


@pytest.mark.parametrize("gamma_wanted", [False, True])
def test_a_static_graph_may_leave_out_pd_gamma_and_keep_pd_beta(gamma_wanted):
    """Tiling then finds pd_beta at the index of pd_gamma."""
    x, scale, rstd = ((2, 5, 72), BF16), ((2, 1, 72), BF16), ((2, 5, 1), F32)
    gamma, beta = ((72,), F32), ((72,), F16)
    call = (
        "NkAdaLayerNormGrad",
        [x, x, rstd, rstd, scale, gamma, beta],
        [1.0, [True] * 3 + [gamma_wanted, True]],
    )
    plan = host.tile(*call, [x, scale, scale, None, beta], in_graph=True)
    assert fields_of(partition_of(plan)) == fields_of(partition_of(host.tile(*call)))
