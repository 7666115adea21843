"""Tiling alone, for every operator up to its limits: a plan covers each element once and fits the chip."""

import itertools
import math
from collections import namedtuple

import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from random_calls import MAX_RANK, SOCS, each_operator, random_shape, random_size

from normkit import aclnn
from normkit.aclnn import host
from support import DTYPES
from tiling_structs import check_partition, read_struct, stagings_in

F32 = torch.float32
UNIFIED_BUFFER_BYTES = 192 * 1024 - 256  # as CANN reports it
MAX_ROW_WIDTH, MAX_SOFTMAX_STRIDE, MAX_CLASSES = 1 << 26, 1 << 29, 1 << 24
ROW_BITS = 36  # more elements than this may need a workspace of over 2 TiB, which is refused

Call = namedtuple("Call", "inputs attrs struct check")


def ceil_div(total, step):
    return -(-total // step)


def any_shape(rng, least_rank=1, most_bits=48):
    return random_shape(rng, 1 << rng.choice((16, 24, 32, most_bits)), rng.randint(least_rank, MAX_RANK))


def shape_where(rng, allowed, least_rank=1, most_bits=48):
    """A shape and one of its axes."""
    while True:
        shape = any_shape(rng, least_rank, most_bits)
        axis = rng.randrange(len(shape))
        if allowed(shape, axis):
            return shape, axis


def maybe(rng, value):
    return value if rng.random() < 0.7 else None


def random_mask(rng, count):
    return [rng.random() < 0.7 for _ in range(count)]


def rows_of(shape, axis):
    return lambda plan, tiling: check_partition(tiling, math.prod(shape[:axis]), math.prod(shape[axis:]))


def shared_shape(rng, shape, last):
    return (*(rng.choice((size, 1)) for size in shape[:-1]), last)


def row_norm_call(rng, name):
    shape = random_shape(rng, 1 << rng.choice((16, 24, 36)), rng.randint(1, 5), MAX_ROW_WIDTH)
    x, y = ((shape, rng.choice(DTYPES)) for _ in range(2))
    gate, scale, shift = (
        maybe(rng, (shared_shape(rng, shape, last), rng.choice(DTYPES)))
        for last in (rng.choice((shape[-1], 1)), shape[-1], shape[-1])
    )
    affine = [maybe(rng, (shape[-1:], rng.choice(DTYPES))) for _ in range(2)]
    if name == "row_norm":
        residual = rng.choice([(y, gate), (None, None)])
        attrs = [1e-5, rng.choice(["layer", "rms"])]
        return Call([x, *residual, scale, shift, *affine], attrs, "RowTiling", rows_of(shape, -1))
    rstd = ((*shape[:-1], 1), F32)
    inputs = [y, maybe(rng, x), x, rstd, maybe(rng, rstd), gate and y, gate, scale, *affine]
    shared = [axis for axis in range(len(shape) - 1) if rng.random() < 0.5]
    attrs = [1.0, shared, shift and shift[1], y[1], random_mask(rng, 7)]
    return Call(inputs, attrs, "RowGradTiling", rows_of(shape, -1))


def norm_rope_call(rng, name):
    across, pairs = rng.random() < 0.5, random_size(rng, 512)
    head = min(2 * pairs + rng.choice((0, 0, 1, 30)), 1024)
    shape = (*random_shape(rng, 1 << rng.choice((16, 32)), rng.randint(1, 4), 1 << 16), head)
    axis = -2 if across else -1
    x, weight = (shape, rng.choice(DTYPES)), maybe(rng, ((math.prod(shape[axis:]),), F32))
    tables = [(shared_shape(rng, shape, rng.choice((pairs, 2 * pairs))), rng.choice(DTYPES))] * 2
    turning = [rng.random() < 0.5, 2 * pairs, across]
    if name == "norm_rope":
        attrs = [1e-6, rng.choice(["layer", "rms"]), *turning]
        return Call([x, *tables, weight, weight], attrs, "RowTiling", rows_of(shape, axis))
    rstd = ((*shape[:axis], *(1,) * -axis), F32)
    attrs = [*turning, maybe(rng, F32), random_mask(rng, 3)]
    return Call([x, *tables, x, rstd, maybe(rng, rstd), weight], attrs, "RowGradTiling", rows_of(shape, axis))


def gated_call(rng, name):
    shape = random_shape(rng, 1 << rng.choice((16, 24, 36)), rng.randint(1, 5), MAX_ROW_WIDTH)
    rows, gate = ((shape, rng.choice(DTYPES)) for _ in range(2))
    kind, activation = rng.choice(["apart", "halves", "rms"]), rng.choice(["silu", "gelu_tanh", "sigmoid"])
    operands = [((*shape[:-1], 2 * shape[-1]), rows[1]), None] if kind == "halves" else [rows, gate]
    rstd, weight = (((*shape[:-1], 1), F32), maybe(rng, (shape[-1:], F32))) if kind == "rms" else (None, None)

    def check(plan, tiling):
        joined = kind == "apart" and math.prod(shape) < 1 << 31
        rows_of(shape, 0 if joined else -1)(plan, tiling)

    if name == "gated_norm":
        return Call([*operands, weight], [1e-6, "rms" if rstd else "none", activation], "RowTiling", check)
    return Call(
        [rows, *operands, rstd, weight], [activation, True, random_mask(rng, 3)], "RowGradTiling", check
    )


def ada_call(rng, name):
    shape, _ = shape_where(rng, lambda shape, _: shape[-1] <= MAX_ROW_WIDTH, 2, ROW_BITS)
    *batch, tokens, width = shape
    scale = (rng.choice([(*batch, width), (*batch, 1, width), shape]), rng.choice(DTYPES))
    x, out = ((shape, rng.choice(DTYPES)) for _ in range(2))
    affine = [maybe(rng, ((width,), rng.choice(DTYPES))) for _ in range(2)]
    rstd = ((*batch, tokens, 1), F32)

    check = rows_of(shape, -1)

    if name.endswith("grad"):
        inputs = [out, x, rstd, maybe(rng, rstd), scale, *affine]
        return Call(inputs, [1.0, random_mask(rng, 5)], "RowGradTiling", check)
    attrs = [1e-5, rng.choice(["layer", "rms"]), 1.0, out[1]]
    return Call([x, scale, maybe(rng, scale), *affine], attrs, "RowTiling", check)


def layer_norm_call(rng, name):
    shape, axis = shape_where(rng, lambda shape, axis: math.prod(shape[axis:]) <= MAX_ROW_WIDTH, 1, ROW_BITS)
    allowed = [first for first in range(len(shape)) if math.prod(shape[first:axis]) <= MAX_ROW_WIDTH]
    params_axis, dtype = rng.choice(allowed), rng.choice(DTYPES)
    x, parameter = (shape, dtype), (shape[params_axis:], rng.choice([dtype, F32]))
    statistic = (shape[:axis] + (1,) * (len(shape) - axis), F32)

    check = rows_of(shape, axis)

    if "grad" not in name:
        inputs = [x, maybe(rng, parameter), maybe(rng, parameter)]
        return Call(inputs, [axis, params_axis], "RowTiling", check)
    attrs = [axis, params_axis, *[1e-5] * (not name.endswith("v3")), random_mask(rng, 3)]
    return Call([x, x, statistic, statistic, maybe(rng, parameter)], attrs, "RowGradTiling", check)


def softmax_call(rng, name):
    broadcasts = name.startswith("confusion")

    def within_limits(shape, axis):
        longest = max(shape[axis], math.prod(shape[axis + 1 :]))
        return longest <= MAX_SOFTMAX_STRIDE and (axis == len(shape) - 1 or not broadcasts)

    (shape, axis), dtype = shape_where(rng, within_limits), rng.choice(DTYPES)
    inputs = [(shape, dtype)] * (2 if "grad" in name else 1)
    if broadcasts:
        inputs[rng.randrange(2)] = ([rng.choice((size, size, 1)) for size in shape], dtype)

    def check(plan, tiling):
        cut = plan.partition
        lengths = cut.runs * cut.slabs.length, cut.axis.length, cut.columns.length
        assert lengths == (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
        for side in (cut.slabs, cut.axis, cut.columns):
            left_over = side.length % side.lines
            assert side.pieces == ceil_div(side.length - left_over, side.step) + (left_over > 0)
        assert cut.shares == cut.runs * cut.slabs.pieces * cut.columns.pieces * cut.groups
        assert tiling.block_dim == cut.cores <= cut.shares
        assert 1 <= cut.groups <= cut.axis.pieces

    attrs = [] if broadcasts else [[axis], *[rng.random() < 0.5] * (name == "softmax_v2")]
    return Call(inputs, attrs, "SoftmaxTiling", check)


def gather_stats_call(rng):
    (ranks, channels), dtype = random_shape(rng, 1 << rng.choice((16, 48)), 2), rng.choice(DTYPES)

    def check(plan, tiling):
        assert (plan.ranks, plan.channels) == (ranks, channels)
        assert 1 <= plan.tileRanks <= ranks
        assert tiling.block_dim <= ceil_div(channels, plan.tileChannels)

    sums, running = ((ranks, channels), dtype), ((channels,), dtype)
    return Call([sums, sums, ((ranks,), torch.int32), running, running], [], "GatherStatsTiling", check)


def backward_reduce_call(rng):
    shape = any_shape(rng)

    def check(plan, tiling):
        assert plan.elements == math.prod(shape)
        assert tiling.block_dim <= ceil_div(plan.elements, plan.tileElements)

    return Call([(shape, rng.choice(DTYPES))] * 4, [], "BackwardReduceTiling", check)


def backward_elemt_call(rng):
    (shape, axis), dtype = shape_where(rng, lambda *_: True, least_rank=2), rng.choice(DTYPES)
    vector = [size if index == axis else 1 for index, size in enumerate(shape)]

    def check(plan, tiling):
        cut = plan.partition
        assert (cut.elements, cut.channels) == (math.prod(shape), shape[axis])
        assert cut.rows == ceil_div(cut.elements, cut.rowElements)
        assert cut.sliceElements * cut.channels == cut.rowElements * cut.sliceChannels
        assert cut.pieces == ceil_div(cut.sliceElements, cut.tileElements)
        assert (
            tiling.block_dim <= cut.tiles == cut.rows * ceil_div(cut.channels, cut.sliceChannels) * cut.pieces
        )
        assert plan.x.slotBytes >= 2 * cut.tileElements

    inputs = [(shape, dtype)] * 2 + [(vector, rng.choice([dtype, F32]))] * 5
    return Call(inputs, [], "BackwardElemtTiling", check)


def loss_call(rng, name):
    shape, _ = shape_where(rng, lambda shape, _: shape[-1] <= MAX_CLASSES, 2, 32)
    inputs = [(shape, rng.choice(DTYPES)), (shape[:-1], rng.choice([torch.int64, torch.int32]))]
    number, with_entropy = (shape[:-1], F32), rng.random() < 0.5

    def check(plan, tiling):
        assert (
            math.prod(axis.size for axis in plan.axes[: plan.axisCount]) == plan.rows == math.prod(shape[:-1])
        )
        assert (plan.classes, plan.slices) == (shape[-1], ceil_div(shape[-1], plan.sliceWidth))
        assert tiling.block_dim <= ceil_div(plan.rows * plan.slices, plan.run)
        assert getattr(plan, "in").slotBytes >= plan.sliceWidth * inputs[0][1].itemsize
        assert name.endswith("grad") or (plan.merge.bandRows >= 1 and tiling.schedule_mode == 1)

    if name.endswith("grad"):
        return Call([*inputs, *[number] * 4, number if with_entropy else None], [], "LossTiling", check)
    return Call(inputs, [0.7, -100, with_entropy], "LossTiling", check)


def random_call(rng, name):
    if name.startswith("token_log_probs"):
        return loss_call(rng, name)
    if name.startswith("gated_norm"):
        return gated_call(rng, name)
    if name.startswith("sync_batch_norm"):
        calls = {"stats": gather_stats_call, "reduce": backward_reduce_call, "elemt": backward_elemt_call}
        return calls[name.rpartition("_")[2]](rng)
    kinds = {"softmax": softmax_call, "ada": ada_call, "layer": layer_norm_call, "rope": norm_rope_call}
    return next((call for word, call in kinds.items() if word in name), row_norm_call)(rng, name)


def check_unified_buffer(plan):
    plan = plan.rows if type(plan).__name__ == "RowGradTiling" else plan
    total = (plan if hasattr(plan, "totalBytes") else plan.layout).totalBytes
    assert 0 < total <= UNIFIED_BUFFER_BYTES
    spans = sorted((s.offset, s.offset + s.slots * s.slotBytes) for s in stagings_in(plan))
    edges = [*itertools.chain(*spans), total]
    assert edges == sorted(edges), "staging buffers overlap or pass the end"
    assert all(edge % 32 == 0 for edge in edges)


@each_operator
@settings(max_examples=4 * settings().max_examples)
@given(rng=st.randoms(), soc=st.sampled_from(list(SOCS)))
def test_a_plan_covers_its_tensor_and_fits_the_chip(operator, rng, soc):
    call = random_call(rng, operator.name)
    note(f"{call.inputs}, {call.attrs}")
    with aclnn.use_soc(soc):
        tiling = host.tile(operator.op_type, call.inputs, call.attrs)
    plan = read_struct(call.struct, tiling.data)
    assert 1 <= tiling.block_dim <= SOCS[soc]
    call.check(plan, tiling)
    check_unified_buffer(plan)
