"""Tiling alone, up to the stated limits: each plan covers every element once and suits the chip."""

import math
import random
from dataclasses import replace

import pytest
from row_norm_calls import F32, SOCS, AdaCall, both_directions, partition_of, random_ada_call

from normkit import aclnn

SYSTEM_WORKSPACE = 16 << 20
MAX_WIDTH = 1 << 26


def check_plan(call, tiling, cores):
    plan = partition_of(tiling)
    assert plan.batches * plan.rowsPerBatch == math.prod(call.shape[:-1])
    assert plan.width == plan.period == call.shape[-1]
    assert tiling.block_dim == plan.rowGroups * plan.columnGroups <= cores
    assert 1 <= plan.parts <= plan.rowsPerBatch
    assert plan.rowGroups <= plan.batches * plan.parts <= plan.batches + 8 * cores
    assert (plan.slices - 1) * plan.sliceWidth < plan.width <= plan.slices * plan.sliceWidth
    assert plan.columnGroups == math.ceil(plan.slices / plan.slicesPerGroup)
    assert 1 <= plan.tileRows <= plan.slotsPerTile <= 255
    assert plan.blockRows // plan.tileRows * plan.slotsPerTile == plan.blockSlots > 0
    assert tiling.key == 1 or plan.slices == 1
    if plan.columnGroups > 1:
        # Every core must reach the SyncAll exactly once.
        assert plan.rowGroups == plan.batches * plan.parts
        assert plan.blockRows >= math.ceil(plan.rowsPerBatch / plan.parts)
        assert tiling.schedule_mode == 1


@both_directions
@pytest.mark.parametrize(("soc", "cores"), SOCS.items())
def test_random_plans_cover_x_once(soc, cores, backward):
    rng = random.Random(cores)
    with aclnn.use_soc(soc):
        for _ in range(400):
            call = random_ada_call(rng, 1 << 36, MAX_WIDTH)
            check_plan(call, call.tile(backward), cores)


@both_directions
@pytest.mark.parametrize("shape", [(6, 75600, 5120), (12, 75600, 5120), (1, 1 << 33, 3), (1, 1, MAX_WIDTH)])
def test_plans_past_32_bit_offsets(shape, backward):
    call = AdaCall(shape)
    check_plan(call, call.tile(backward), 48)


@both_directions
def test_a_row_past_the_limit_is_refused(backward):
    with pytest.raises(ValueError, match=r"at most 2\^26"):
        AdaCall((1, 1, MAX_WIDTH + 1)).tile(backward)


@both_directions
@pytest.mark.parametrize(("soc", "cores"), SOCS.items())
@pytest.mark.parametrize("shape", [(1, 4608, 3072), (32, 256, 1152), (64, 1024, 64), (1, 4096, 20000)])
def test_real_sizes_use_every_core(shape, soc, cores, backward):
    with aclnn.use_soc(soc):
        assert AdaCall(shape).tile(backward).block_dim == cores


@both_directions
def test_a_few_wide_rows_are_shared_among_cores(backward):
    tiling = AdaCall((1, 2, 1 << 20)).tile(backward)
    assert partition_of(tiling).columnGroups >= 20
    assert tiling.block_dim >= 40


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("width", [64, 3072, 65536])
@pytest.mark.parametrize("batches", [1, 32])
def test_the_workspace_does_not_grow_with_the_sequence(batches, width, per_token):
    call = AdaCall((batches, 1, width), weight=F32, bias=F32, per_token=per_token)
    two_float_rows_a_unit = 2 * 4 * width * (batches + 8 * 48)
    for tokens in (1 << 12, 1 << 17, 1 << 22):
        longer = replace(call, shape=(batches, tokens, width))
        assert longer.tile(backward=False).workspace_bytes == SYSTEM_WORKSPACE
        assert longer.tile(backward=True).workspace_bytes - SYSTEM_WORKSPACE <= two_float_rows_a_unit
