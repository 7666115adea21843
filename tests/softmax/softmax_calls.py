"""Calls of the softmax family on [slabs, axis, inner], and the plans that tiling makes for them."""

import math

import torch

from normkit.aclnn import host
from normkit.tools.cases import select_cases
from tiling_structs import read_leading_struct

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
FORWARDS = ("softmax_v2", "log_softmax_v2")
GRADIENTS = ("softmax_grad", "log_softmax_grad")
CONFUSION = "confusion_softmax_grad"
LAYOUTS = ("rows", "columns", "slab lines", "dense")


def case_of(op):
    return select_cases([op if op == CONFUSION else f"{op}/other-axis"])[0]


def arguments(op, shape, dtype):
    """ConfusionSoftmaxGrad has only the last axis, so it needs an inner size of 1."""
    return case_of(op).arguments(shape[:2] if op == CONFUSION else shape, dtype)


def tile(op, shape, dtype):
    operator = case_of(op).operator
    shape, attrs = (shape[:2], []) if op == CONFUSION else (shape, [[1]])
    return host.tile(operator.op_type, [(shape, dtype)] * operator.input_count, attrs)


def partition_of(tiling):
    """SoftmaxPartition, with which the tiling data starts."""
    return read_leading_struct("SoftmaxPartition", tiling.data)


def path_of(op, shape, dtype):
    """The layout, and whether the axis is whole, sliced, or in groups that one core or several take."""
    plan = partition_of(tile(op, shape, dtype))
    if plan.groups > 1:
        return LAYOUTS[plan.layout], "shared" if plan.sharesUnits else "grouped"
    return LAYOUTS[plan.layout], "sliced" if plan.axis.pieces > 1 else "whole"


def random_shape(rng, most_elements, longest=1 << 29):
    """Sizes of every magnitude, often at or beside a power of two, and often the last axis."""
    sizes = [1, 1, 1]
    for index in rng.sample(range(3), 3) if rng.random() < 0.6 else rng.sample(range(2), 2):
        most = min(most_elements // math.prod(sizes), longest)
        size = 2 ** rng.uniform(0, math.log2(most))
        if rng.random() < 0.4:
            size = 2 ** round(math.log2(size)) + rng.choice((-1, 0, 0, 1))
        sizes[index] = min(max(int(size), 1), most)
    return tuple(sizes)
