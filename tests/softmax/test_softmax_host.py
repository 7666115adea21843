"""Shape inference, dtype inference and tiling of the softmax family, as CANN calls them."""

import itertools
import math
import random

import pytest
import torch
from softmax_calls import BF16, CONFUSION, F16, F32, FORWARDS, GRADIENTS, partition_of, random_shape, tile

from normkit import aclnn
from normkit.aclnn import host

SOFTMAX, LOG_SOFTMAX, GRAD, LOG_GRAD, BROADCASTING = OP_TYPES = (
    "NkSoftmaxV2",
    "NkLogSoftmaxV2",
    "NkSoftmaxGrad",
    "NkLogSoftmaxGrad",
    "NkConfusionSoftmaxGrad",
)
SYSTEM_WORKSPACE = 16 << 20
LONGEST = 1 << 29


def specs(*shapes):
    return [(shape, F32) for shape in shapes]


@pytest.mark.parametrize("op", OP_TYPES)
def test_dtype_rule_takes_one_float_dtype_and_nothing_else(op):
    count = len(host.op_def(op)["inputs"])
    for dtypes in itertools.product((F32, F16, BF16, torch.float64, torch.int32), repeat=count):
        inputs = [([2, 3], dtype) for dtype in dtypes]
        if len(set(dtypes)) == 1 and dtypes[0] in (F32, F16, BF16):
            assert host.infer_dtypes(op, inputs) == [dtypes[0]]
            continue
        with pytest.raises(ValueError, match=r"must be b?float"):
            host.infer_dtypes(op, inputs)
        with pytest.raises(ValueError, match=r"must be b?float"):
            host.tile(op, inputs, outputs=specs([2, 3]))


@pytest.mark.parametrize(("x", "y"), [(F16, F32), (BF16, BF16), (F32, F32)])
def test_half_to_float_widens_only_float16(x, y):
    assert host.infer_dtypes(SOFTMAX, [([2], x)], [[-1], True]) == [y]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "output"),
    [
        (SOFTMAX, [[2, -1, 4]], [[1]], [2, -1, 4]),
        (SOFTMAX, [[-2]], [[5]], [-2]),
        (LOG_SOFTMAX, [[7]], [[]], [7]),
        (GRAD, [[2, -1], [-1, 3]], [], [2, 3]),
        (LOG_GRAD, [[-2], [4, -1]], [[-2]], [4, -1]),
        (LOG_GRAD, [[4, 5], [-2]], [], [4, 5]),
        (BROADCASTING, [[5, 1, 3], [4, 1]], [], [5, 4, 3]),
        (BROADCASTING, [[-1, -1, 1, -1], [1, 6, -1, -1]], [], [-1, 6, -1, -1]),
        (BROADCASTING, [[1, 1], [0, 0]], [], [0, 0]),
        (BROADCASTING, [[3], [-2]], [], [-2]),
    ],
)
def test_inferred_shapes(op, inputs, attrs, output):
    assert host.infer_shapes(op, specs(*inputs), attrs) == [output]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        (SOFTMAX, [[2, 3]], [[2]], "axes must be from -2 to 1 for 2 axes, got 2"),
        (SOFTMAX, [[2, 3]], [[0, 1]], r"axes must hold one axis, got \[0, 1\]"),
        (LOG_SOFTMAX, [[]], [], "logits must have 1 to 8 axes"),
        (LOG_SOFTMAX, [[1] * 9], [], "logits must have 1 to 8 axes"),
        (GRAD, [[2, 3], [2, 1]], [], r"grad_softmax must be \[2, 3\] to match softmax, got \[2, 1\]"),
        (LOG_GRAD, [[2, 3], [2, 3]], [[-3]], "axis must be from -2 to 1"),
        (BROADCASTING, [[2, 3], [4, 3]], [], r"x must broadcast with grad \[2, 3\], got \[4, 3\]"),
        (BROADCASTING, [[2, 3], []], [], "x must have 1 to 8 axes"),
    ],
)
def test_inference_and_tiling_refuse_alike(op, inputs, attrs, message):
    with pytest.raises(ValueError, match=message):
        host.infer_shapes(op, specs(*inputs), attrs)
    with pytest.raises(ValueError, match=message):
        host.tile(op, specs(*inputs), attrs, specs(inputs[0]))


def test_tiling_checks_the_output():
    with pytest.raises(ValueError, match=r"y must be \[4, 3\], got \[1, 3\]"):
        host.tile(BROADCASTING, specs([1, 3], [4, 3]), outputs=specs([1, 3]))
    with pytest.raises(ValueError, match="y must be float16, got float32"):
        host.tile(SOFTMAX, [([4], F16)], outputs=specs([4]))


@pytest.mark.parametrize("shape", [(1, LONGEST + 1, 1), (1, 2, LONGEST + 1)])
def test_past_the_limits_the_refusal_is_immediate(shape):
    with pytest.raises(ValueError, match=r"at most 2\^29 elements"):
        tile("softmax_v2", shape, BF16)


def check_plan(op, shape, dtype, cores):
    tiling = tile(op, shape, dtype)
    plan = partition_of(tiling)
    cuts = plan.slabs, plan.axis, plan.columns
    assert (plan.runs, *(cut.length for cut in cuts)) == (1, *shape)
    for cut in cuts:
        body, left_over = divmod(cut.length, cut.lines)
        assert cut.step % cut.lines == 0
        assert cut.pieces == -(-body * cut.lines // cut.step) + (left_over > 0)
    assert plan.shares == plan.slabs.pieces * plan.columns.pieces * plan.groups
    # Every core must have a share, and every share a slice, for all to reach the SyncAll.
    assert (
        tiling.block_dim == plan.cores <= min(cores, plan.shares // (1 if plan.sharesUnits else plan.groups))
    )
    assert plan.groups <= plan.axis.pieces
    assert tiling.key == (plan.axis.pieces > 1)
    assert tiling.schedule_mode == 1 or not plan.sharesUnits
    assert tiling.workspace_bytes - SYSTEM_WORKSPACE <= 8 << 20
    assert tiling.workspace_bytes % 512 == 0  # CANN's copies of strided inputs start here
    if math.prod(shape) >= 1 << 23:
        assert plan.cores >= cores // 2, (op, shape)


@pytest.mark.parametrize(("soc", "cores"), [("Ascend910B1", 48), ("Ascend910B3", 40)])
def test_random_plans_cover_the_tensor_and_use_the_cores(soc, cores):
    rng = random.Random(cores)
    with aclnn.use_soc(soc):
        for _ in range(500):
            op, shape = rng.choice(FORWARDS + GRADIENTS), random_shape(rng, 1 << rng.choice((24, 40)))
            check_plan(op, shape, rng.choice((F32, BF16)), cores)


def test_the_slices_and_groups_of_an_axis_do_not_depend_on_the_batch():
    rng = random.Random(0)
    for _ in range(200):
        op, (_, *sizes) = rng.choice(FORWARDS + GRADIENTS), random_shape(rng, 1 << 26)
        plans = (partition_of(tile(op, (slabs, *sizes), BF16)) for slabs in (1, 7, 100, 30001))
        assert len({(plan.axis.step, plan.groups, plan.abreast) for plan in plans}) == 1, (op, sizes)


@pytest.mark.parametrize("shape", [(1 << 33, 3, 1), (20000, 262144, 1), (1, LONGEST, 1), (1, 512, LONGEST)])
def test_plans_past_32_bit_offsets(shape):
    for op in ("softmax_v2", "softmax_grad", *[CONFUSION] * (shape[2] == 1)):
        check_plan(op, shape, F32, 48)
