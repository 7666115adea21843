"""Tiling alone, for every operator up to its limits: a plan covers each element once and fits the chip."""

import itertools
import math
import random
from collections import namedtuple

import torch
from random_calls import MAX_RANK, SOCS, each_operator, quick_and_wide, random_shape

from normkit import aclnn
from normkit.aclnn import host
from support import DTYPES
from tiling_structs import read_struct, stagings_in

F32 = torch.float32
UNIFIED_BUFFER_BYTES = 192 * 1024 - 256  # as CANN reports it
MAX_ROW_WIDTH, MAX_SOFTMAX_STRIDE = 1 << 26, 1 << 29

Call = namedtuple("Call", "inputs attrs struct check")


def ceil_div(total, step):
    return -(-total // step)


def any_shape(rng, least_rank=1):
    return random_shape(rng, 1 << rng.choice((16, 24, 32, 48)), rng.randint(least_rank, MAX_RANK))


def shape_where(rng, allowed, least_rank=1):
    """A shape and one of its axes."""
    while True:
        shape = any_shape(rng, least_rank)
        axis = rng.randrange(len(shape))
        if allowed(shape, axis):
            return shape, axis


def maybe(rng, value):
    return value if rng.random() < 0.7 else None


def random_mask(rng, count):
    return [rng.random() < 0.7 for _ in range(count)]


def check_rows(plan, cores, rows, width):
    cut = plan.partition
    assert (cut.batches * cut.rowsPerBatch, cut.width) == (rows, width)
    runs, interleaved = (cut.rowsPerBatch, 1), (1, cut.batches)
    assert cut.batches == 1 == cut.rowStep or (cut.batchStep, cut.rowStep) in (runs, interleaved)
    assert cut.rowStep == 1 or cut.tileRows == 1
    assert 1 <= cut.parts <= cut.rowsPerBatch
    assert 1 <= cut.rowGroups <= cut.batches * cut.parts
    assert cut.slicesPerPeriod == ceil_div(cut.period, cut.sliceWidth)
    assert cut.slices * cut.period == cut.slicesPerPeriod * width
    assert cut.columnGroups == ceil_div(cut.slices, cut.slicesPerGroup)
    assert cores == cut.rowGroups * cut.columnGroups
    assert 1 <= cut.tileRows <= cut.blockRows
    assert plan.layout.x.slotBytes >= 2 * cut.tileRows * cut.sliceWidth
    if hasattr(plan, "finish"):
        assert min(plan.finish.tileBatches, plan.finish.tileColumns) >= 1


def ada_call(rng, name):
    shape, _ = shape_where(rng, lambda shape, _: shape[-1] <= MAX_ROW_WIDTH, least_rank=2)
    *batch, tokens, width = shape
    scale = (rng.choice([(*batch, width), (*batch, 1, width), shape]), rng.choice(DTYPES))
    x, out = ((shape, rng.choice(DTYPES)) for _ in range(2))
    affine = [maybe(rng, ((width,), rng.choice(DTYPES))) for _ in range(2)]
    rstd = ((*batch, tokens, 1), F32)

    def check(plan, cores):
        check_rows(plan, cores, math.prod(shape[:-1]), width)

    if name.endswith("grad"):
        inputs = [out, x, rstd, maybe(rng, rstd), scale, *affine]
        return Call(inputs, [1.0, random_mask(rng, 5)], "RowNormGradTiling", check)
    attrs = [1e-5, rng.choice(["layer", "rms"]), 1.0, out[1]]
    return Call([x, scale, maybe(rng, scale), *affine], attrs, "RowNormTiling", check)


def layer_norm_call(rng, name):
    shape, axis = shape_where(rng, lambda shape, axis: math.prod(shape[axis:]) <= MAX_ROW_WIDTH)
    allowed = [first for first in range(len(shape)) if math.prod(shape[first:axis]) <= MAX_ROW_WIDTH]
    params_axis, dtype = rng.choice(allowed), rng.choice(DTYPES)
    x, parameter = (shape, dtype), (shape[params_axis:], rng.choice([dtype, F32]))
    statistic = (shape[:axis] + (1,) * (len(shape) - axis), F32)

    def check(plan, cores):
        check_rows(plan, cores, math.prod(shape[:axis]), math.prod(shape[axis:]))

    if "grad" not in name:
        inputs = [x, maybe(rng, parameter), maybe(rng, parameter)]
        return Call(inputs, [axis, params_axis], "RowNormTiling", check)
    attrs = [axis, params_axis, *[1e-5] * (not name.endswith("v3")), random_mask(rng, 3)]
    return Call([x, x, statistic, statistic, maybe(rng, parameter)], attrs, "RowNormGradTiling", check)


def softmax_call(rng, name):
    broadcasts = name.startswith("confusion")

    def within_limits(shape, axis):
        longest = max(shape[axis], math.prod(shape[axis + 1 :]))
        return longest <= MAX_SOFTMAX_STRIDE and (axis == len(shape) - 1 or not broadcasts)

    (shape, axis), dtype = shape_where(rng, within_limits), rng.choice(DTYPES)
    inputs = [(shape, dtype)] * (2 if "grad" in name else 1)
    if broadcasts:
        inputs[rng.randrange(2)] = ([rng.choice((size, size, 1)) for size in shape], dtype)

    def check(plan, cores):
        cut = plan.partition
        lengths = cut.runs * cut.slabs.length, cut.axis.length, cut.columns.length
        assert lengths == (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
        for side in (cut.slabs, cut.axis, cut.columns):
            left_over = side.length % side.lines
            assert side.pieces == ceil_div(side.length - left_over, side.step) + (left_over > 0)
        assert cut.shares == cut.runs * cut.slabs.pieces * cut.columns.pieces * cut.groups
        assert cores == cut.cores <= cut.shares
        assert 1 <= cut.groups <= cut.axis.pieces

    attrs = [] if broadcasts else [[axis], *[rng.random() < 0.5] * (name == "softmax_v2")]
    return Call(inputs, attrs, "SoftmaxTiling", check)


def gather_stats_call(rng):
    (ranks, channels), dtype = random_shape(rng, 1 << rng.choice((16, 48)), 2), rng.choice(DTYPES)

    def check(plan, cores):
        assert (plan.ranks, plan.channels) == (ranks, channels)
        assert 1 <= plan.tileRanks <= ranks
        assert cores <= ceil_div(channels, plan.tileChannels)

    sums, running = ((ranks, channels), dtype), ((channels,), dtype)
    return Call([sums, sums, ((ranks,), torch.int32), running, running], [], "GatherStatsTiling", check)


def backward_reduce_call(rng):
    shape = any_shape(rng)

    def check(plan, cores):
        assert plan.elements == math.prod(shape)
        assert cores <= ceil_div(plan.elements, plan.tileElements)

    return Call([(shape, rng.choice(DTYPES))] * 4, [], "BackwardReduceTiling", check)


def backward_elemt_call(rng):
    (shape, axis), dtype = shape_where(rng, lambda *_: True, least_rank=2), rng.choice(DTYPES)
    vector = [size if index == axis else 1 for index, size in enumerate(shape)]

    def check(plan, cores):
        cut = plan.partition
        assert (cut.elements, cut.channels) == (math.prod(shape), shape[axis])
        assert cut.rows == ceil_div(cut.elements, cut.rowElements)
        assert cut.sliceElements * cut.channels == cut.rowElements * cut.sliceChannels
        assert cut.pieces == ceil_div(cut.sliceElements, cut.tileElements)
        assert cores <= cut.tiles == cut.rows * ceil_div(cut.channels, cut.sliceChannels) * cut.pieces
        assert plan.x.slotBytes >= 2 * cut.tileElements

    inputs = [(shape, dtype)] * 2 + [(vector, rng.choice([dtype, F32]))] * 5
    return Call(inputs, [], "BackwardElemtTiling", check)


def random_call(rng, name):
    if name.startswith("sync_batch_norm"):
        calls = {"stats": gather_stats_call, "reduce": backward_reduce_call, "elemt": backward_elemt_call}
        return calls[name.rpartition("_")[2]](rng)
    return (softmax_call if "softmax" in name else ada_call if "ada" in name else layer_norm_call)(rng, name)


def check_unified_buffer(plan):
    total = (plan if hasattr(plan, "totalBytes") else plan.layout).totalBytes
    assert 0 < total <= UNIFIED_BUFFER_BYTES
    # The backward of a row norm has two phases, each with the whole buffer.
    for phase in (plan.layout, plan.finish) if hasattr(plan, "finish") else (plan,):
        spans = sorted((s.offset, s.offset + s.slots * s.slotBytes) for s in stagings_in(phase))
        edges = [*itertools.chain(*spans), total]
        assert edges == sorted(edges), "staging buffers overlap or pass the end"
        assert all(edge % 32 == 0 for edge in edges)


@each_operator
@quick_and_wide(150, 5000)
def test_a_plan_covers_its_tensor_and_fits_the_chip(operator, count):
    rng = random.Random(f"{operator.name} {count}")
    for _ in range(count):
        call, soc = random_call(rng, operator.name), rng.choice(list(SOCS))
        try:
            with aclnn.use_soc(soc):
                tiling = host.tile(operator.op_type, call.inputs, call.attrs)
            plan = read_struct(call.struct, tiling.data)
            assert 1 <= tiling.block_dim <= SOCS[soc]
            call.check(plan, tiling.block_dim)
            check_unified_buffer(plan)
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"{soc}: {call.inputs}, {call.attrs}") from error
