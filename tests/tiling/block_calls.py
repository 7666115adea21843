"""Drawn calls of the four strided row operators, which go straight to the Ascend C kernels."""

import math

import torch
from row_norm_calls import BF16, F16, F32, random_size

from normkit import aclnn
from normkit.ops.norm_rope import NORM_ROPE, NORM_ROPE_GRAD
from normkit.ops.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.tools.cases.case import judge, on_cpu_as
from normkit.tools.cases.terms import largest_terms
from support import assert_errors_pass

DTYPES = [BF16, F16, F32]


def run_kernel(operator, **arguments):
    call = operator.arguments(**arguments)
    outputs = tuple(output.fill_(math.nan) for output in operator.allocate(*call))
    aclnn.run_on_sim(operator.op_type, call[: operator.input_count], call[operator.input_count :], outputs)
    return outputs


def assert_matches_reference(operator, outputs, **arguments):
    """`outputs` has None for a result that is not to be judged."""
    call = operator.arguments(**arguments)
    kept = [index for index, output in enumerate(outputs) if output is not None]

    def reference(dtype):
        results = operator.reference(operator.arguments(*on_cpu_as(call, dtype)))
        return [None if results[i] is None else results[i].reshape(outputs[i].shape) for i in kept]

    errors = judge(
        [operator.results[i] for i in kept],
        [outputs[i] for i in kept],
        reference,
        lambda: largest_terms(call._asdict()),
    )
    assert_errors_pass(errors, {name: describe(value) for name, value in arguments.items()})


def describe(value):
    return (value.dtype, list(value.shape), value.stride()) if isinstance(value, torch.Tensor) else value


def check(operator, **arguments):
    outputs = run_kernel(operator, **arguments)
    assert_matches_reference(operator, outputs, **arguments)
    return outputs


class Draw:
    """Tensors in the layouts that the kernels read in place. NaN fills the gaps between their rows."""

    def __init__(self, rng, shape, dense_axes=1):
        self.rng, self.shape, self.dense_axes = rng, tuple(shape), dense_axes
        self.generator = torch.Generator().manual_seed(0)

    def dtype(self):
        return self.rng.choice(DTYPES)

    def maybe(self, make, *args):
        return make(*args) if self.rng.random() < 0.6 else None

    def values(self, shape, dtype=None):
        return (torch.randn(shape, generator=self.generator) + 0.5).to(dtype or self.dtype())

    def strided(self, shape=None, dtype=None, last_stride=1):
        shape, rng = shape or self.shape, self.rng
        strides = [math.prod(shape[axis + 1 :]) * last_stride for axis in range(len(shape))]
        axes = list(range(len(shape) - self.dense_axes))
        if rng.random() < 0.3:
            rng.shuffle(axes)
        span = math.prod(shape[len(axes) :]) * last_stride
        repeated = rng.choice(axes) if axes and rng.random() < 0.1 else None
        for axis in reversed(axes):
            strides[axis] = 0 if axis == repeated else span + rng.choice([0, 0, 0, 1, 16, 100])
            span += strides[axis] * (shape[axis] - 1)
        stored = [1 if axis == repeated else size for axis, size in enumerate(shape)]
        values = self.values(stored, dtype)
        memory = values.new_full([span + 1], math.nan)[1:]
        memory.as_strided(stored, strides).copy_(values)
        return memory.as_strided(shape, strides)

    def shared_shape(self, last=None):
        rng, rows = self.rng, self.shape[:-1]
        leading = rng.randint(0, len(rows))
        anywhere = rng.random() < 0.3
        kept = [rng.random() < 0.5 if anywhere else axis < leading for axis in range(len(rows))]
        return (*(size if keep else 1 for size, keep in zip(rows, kept, strict=True)), last or self.shape[-1])

    def shared(self, last=None):
        return self.strided(self.shared_shape(last))

    def mask(self, count):
        return [self.rng.random() < 0.8 for _ in range(count)]


def random_rows(rng, most_rows, most_axes):
    sizes = []
    for _ in range(rng.randint(0, most_axes)):
        sizes.append(random_size(rng, most_rows // math.prod(sizes)))
    rng.shuffle(sizes)
    return sizes


def check_row_norm(draw, norm):
    """Forward, then backward from the forward's own statistics."""
    rng, width = draw.rng, draw.shape[-1:]
    x = draw.strided()
    y = draw.strided() if norm == "none" else draw.maybe(draw.strided)
    gate = None if y is None else draw.maybe(draw.shared, 1 if rng.random() < 0.25 else None)
    shift, around = None, {}
    if norm != "none":
        shift = draw.maybe(draw.shared)
        around = {name: draw.maybe(draw.values, width) for name in ("weight", "bias")}
        around |= {"scale": draw.maybe(draw.shared), "scale_offset": rng.choice([1.0, 0.0])}
    out_dtype = None if norm == "none" else draw.maybe(draw.dtype)
    options = {"shift": shift, "norm": norm, "out_dtype": out_dtype, **around}
    out, total, mean, rstd = run_kernel(ROW_NORM, x=x, y=y, gate=gate, **options)
    if y is not None:
        assert_matches_reference(ROW_NORM, (None, total, None, None), x=x, y=y, gate=gate, norm="none")
    if norm != "none":
        x = x if y is None else total
        assert_matches_reference(ROW_NORM, (out, None, mean, rstd), x=x, **options)
        around |= {"x": x, "rstd": rstd, "mean": mean if norm == "layer" else None}
        around["grad_total"] = draw.maybe(draw.strided, None, x.dtype)
    if shift is not None:
        around["shift_shared_axes"] = [axis for axis, size in enumerate(shift.shape[:-1]) if size == 1]
        around["shift_dtype"] = shift.dtype
    if y is not None:
        around |= {"y": None if gate is None else y, "gate": gate, "y_dtype": y.dtype}
    check(ROW_NORM_GRAD, grad=draw.strided(), output_mask=draw.mask(7), **around)


def check_random_row_norm(rng, most_elements, most_width):
    width = random_size(rng, most_width)
    shape = (*random_rows(rng, max(most_elements // width, 4), 4), width)
    check_row_norm(Draw(rng, shape), rng.choice(["layer", "layer", "rms", "rms", "none"]))


def check_norm_rope(draw, norm, across_heads):
    rng, head = draw.rng, draw.shape[-1]
    turned = 2 * (head // 2 if rng.random() < 0.6 else random_size(rng, head // 2))
    table_shape = draw.shared_shape(rng.choice([turned, turned // 2]))
    table_dtype, last_stride = draw.dtype(), rng.choice([1, 1, 2])
    tables = Draw(rng, table_shape)
    cos, sin = (tables.strided(table_shape, table_dtype, last_stride) for _ in range(2))
    width = (head * (draw.shape[-2] if across_heads else 1),)
    weight, bias = (None if norm == "none" else draw.maybe(draw.values, width) for _ in range(2))
    x = draw.strided()
    common = {"cos": cos, "sin": sin, "weight": weight, "rotary_dim": turned, "across_heads": across_heads}
    common["interleaved"] = rng.random() < 0.5
    _, mean, rstd = check(NORM_ROPE, x=x, bias=bias, norm=norm, **common)
    if norm != "none":
        common |= {"x": x, "rstd": rstd, "mean": mean if norm == "layer" else None}
    bias_dtype = None if bias is None else bias.dtype
    grad = draw.strided(None, x.dtype)
    check(NORM_ROPE_GRAD, grad=grad, bias_dtype=bias_dtype, output_mask=draw.mask(3), **common)


def check_random_norm_rope(rng, most_elements):
    head = max(random_size(rng, 1024), 2) if rng.random() < 0.5 else rng.choice([64, 72, 96, 128])
    norm = rng.choice(["rms", "rms", "layer", "none"])
    across_heads = norm != "none" and rng.random() < 0.4
    heads = random_size(rng, 300 if rng.random() < 0.3 else 40)
    shape = (*random_rows(rng, max(most_elements // (heads * head), 2), 3), heads, head)
    check_norm_rope(Draw(rng, shape, 1 + across_heads), norm, across_heads)
