"""Seeded calls of any operator: its shape, dtype, output mask, values and memory layouts all drawn."""

import math

import pytest
import torch
from hypothesis import strategies as st
from torch import Tensor

from normkit.ops import OPERATORS
from normkit.tools.cases import CASES
from normkit.tools.cases.case import Sampler

SOCS = {"Ascend910B1": 48, "Ascend910B3": 40, "Ascend910B4": 40, "Ascend910_9391": 48}
MAX_RANK = 8

each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def quick_and_wide(quick, wide):
    """The test's `count` of draws: a few in the ordinary suite, and many in the slow one."""
    return pytest.mark.parametrize("count", [quick, pytest.param(wide, marks=pytest.mark.slow)])


def cases_of(operator):
    return [case for case in CASES if case.operator is operator]


def random_size(rng, most):
    """From 1 to `most`, each magnitude as likely as any other, and often at or beside a power of two."""
    size = 2 ** rng.uniform(0, math.log2(max(most, 1)))
    if rng.random() < 0.4:
        size = 2 ** round(math.log2(size)) + rng.choice((-1, 0, 0, 1))
    return max(min(int(size), most), 1)


def random_shape(rng, most_elements, rank=None, longest=math.inf):
    shape = []
    for _ in range(rank or rng.choice((2, 2, 3, 3, 3, 4, 5, MAX_RANK))):
        shape.append(random_size(rng, min(most_elements // math.prod(shape), longest)))
    rng.shuffle(shape)
    return tuple(shape)


@st.composite
def shapes(draw, most_axes, most_elements, least_axes=2):
    """The same for hypothesis."""
    shape = []
    for _ in range(draw(st.integers(least_axes, most_axes))):
        room = max(most_elements // math.prod(shape), 1)
        power = 2 ** draw(st.integers(0, room.bit_length() - 1))
        near = st.sampled_from((power, max(power - 1, 1), power + 1))
        shape.append(min(draw(near | st.integers(power, 2 * power)), room))
    return tuple(draw(st.permutations(shape)))


def _permuted(rng, tensor):
    order = rng.sample(range(tensor.dim()), tensor.dim())
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])


def _cut_from_a_larger_tensor(rng, tensor):
    """An odd offset and gaps along one axis. What lies in the gaps would spoil any result that read it."""
    axis, start, step = rng.randrange(tensor.dim()), rng.randint(0, 3), rng.randint(1, 3)
    shape = list(tensor.shape)
    end = start + step * shape[axis]
    shape[axis] = end + rng.randint(0, 2)
    larger = tensor.new_full(shape, math.nan if tensor.is_floating_point() else -1)
    return larger[(slice(None),) * axis + (slice(start, end, step),)].copy_(tensor)


def _misaligned(rng, tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _odd_strides_on_unit_axes(rng, tensor):
    tensor = tensor.contiguous()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided(tensor.shape, [rng.choice((0, 977)) if n == 1 else step for n, step in axes])


LAYOUTS = (lambda rng, t: t, _permuted, _cut_from_a_larger_tensor, _misaligned, _odd_strides_on_unit_axes)


class RepeatingSampler(Sampler):
    """Some of its largest tensors repeat along their first axis, with a stride of 0."""

    def __init__(self, rng, shape, dtype):
        super().__init__(shape, dtype, rng.getrandbits(32))
        self.rng = rng

    def normal(self, shape=None, dtype=None, mean=0, std=1):
        values = super().normal(shape, dtype, mean, std)
        if values.shape == self.shape and values.dim() > 2 and self.rng.random() < 0.15:
            return values[:1].expand_as(values)
        return values


def random_arguments(rng, case, sampler):
    def vary(arg):
        if isinstance(arg, Tensor):
            return arg if 0 in arg.stride() else rng.choice(LAYOUTS)(rng, arg)
        if isinstance(arg, list) and arg and isinstance(arg[0], bool):
            return [wanted and rng.random() < 0.8 for wanted in arg]
        return arg

    return tuple(map(vary, case.sample(sampler)))


def describe(args):
    return [(arg.dtype, list(arg.shape), arg.stride()) if isinstance(arg, Tensor) else arg for arg in args]


def small_arguments(operator):
    return cases_of(operator)[0].arguments((3, 5, 24), torch.bfloat16)
