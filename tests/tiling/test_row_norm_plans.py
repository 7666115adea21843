"""Tiling alone, up to the stated limits: each plan covers every element once and suits the chip."""

import math
from dataclasses import replace

import pytest
from row_norm_calls import F32, SOCS, AdaCall, both_directions

from normkit import aclnn
from normkit.aclnn import host
from normkit.ops.row_norm import ROW_NORM, ROW_NORM_GRAD
from tiling_structs import check_partition, partition_of

SYSTEM_WORKSPACE = 16 << 20
MAX_WIDTH = 1 << 26


@both_directions
@pytest.mark.parametrize("shape", [(6, 75600, 5120), (12, 75600, 5120), (1, 1 << 33, 3), (1, 1, MAX_WIDTH)])
def test_plans_past_32_bit_offsets(shape, backward):
    call = AdaCall(shape)
    check_partition(call.tile(backward), math.prod(shape[:-1]), shape[-1])


@pytest.mark.parametrize(("tokens", "laps"), [((1 << 30) - (1 << 20), 2), ((1 << 30) + (1 << 20), 1)])
def test_the_gap_between_two_laps_statistics_fits_32_bits(tokens, laps):
    call = ROW_NORM.arguments(x=((2, tokens, 1), F32), scale=((1, tokens, 1), F32))
    tiling = host.tile(ROW_NORM.op_type, call[: ROW_NORM.input_count], call[ROW_NORM.input_count :])
    assert partition_of(tiling).laps == laps


@both_directions
def test_a_row_past_the_limit_is_refused(backward):
    with pytest.raises(ValueError, match=r"at most 2\^26"):
        AdaCall((1, 1, MAX_WIDTH + 1)).tile(backward)


@both_directions
@pytest.mark.parametrize(("soc", "cores"), SOCS.items())
@pytest.mark.parametrize("shape", [(1, 4608, 3072), (32, 256, 1152), (64, 1024, 64), (1, 4096, 20000)])
def test_real_sizes_use_every_core(shape, soc, cores, backward):
    with aclnn.use_soc(soc):
        assert AdaCall(shape).tile(backward).block_dim >= cores - 1


@both_directions
def test_a_few_wide_rows_are_shared_among_cores(backward):
    tiling = AdaCall((1, 2, 1 << 20)).tile(backward)
    assert partition_of(tiling).teamCores >= 20
    assert tiling.block_dim >= 40


@pytest.mark.parametrize("shared", [(1, 1), (200, 1), (1, 200), (200, 200)], ids=str)
@pytest.mark.parametrize("rows", [(200, 2), (2, 200), (64, 200), (800, 200)], ids=str)
def test_every_operand_in_float32_fits_at_any_width(rows, shared):
    for width in (*range(1001, 7000, 250), 1536, 2047, 2048, 2049, 32768, 32769, 1 << 20):
        x, vector, rstd = ((*rows, width), F32), ((width,), F32), ((*rows, 1), F32)
        gate = (*(size if kept > 1 else 1 for size, kept in zip(rows, shared, strict=True)), width), F32
        common = {"x": x, "y": x, "gate": gate, "scale": gate, "weight": vector, "bias": vector}
        saved = {"grad": x, "grad_total": x, "rstd": rstd, "mean": rstd, "y_dtype": F32, "shift_dtype": F32}
        saved["shift_shared_axes"] = [axis for axis in range(2) if shared[axis] == 1]
        for operator, others in ((ROW_NORM, {"shift": gate}), (ROW_NORM_GRAD, saved)):
            call = operator.arguments(**common, **others)
            tiling = host.tile(operator.op_type, call[: operator.input_count], call[operator.input_count :])
            check_partition(tiling, math.prod(rows), width)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("width", [64, 3072, 65536])
@pytest.mark.parametrize("batches", [1, 32])
def test_the_workspace_does_not_grow_with_the_sequence(batches, width, per_token):
    call = AdaCall((batches, 1, width), weight=F32, bias=F32, per_token=per_token)
    two_float_rows_a_unit = 2 * 4 * width * (batches + 8 * 48)
    exchanged = 4 * 4 * 48 * 576  # the moments of one band from each core
    for tokens in (1 << 12, 1 << 17, 1 << 22):
        longer = replace(call, shape=(batches, tokens, width))
        assert longer.tile(backward=False).workspace_bytes - SYSTEM_WORKSPACE <= exchanged
        assert longer.tile(backward=True).workspace_bytes - SYSTEM_WORKSPACE <= two_float_rows_a_unit
