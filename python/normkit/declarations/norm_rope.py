"""The norm with a rotary embedding."""

from . import form
from .form import FLOAT32, Attribute, Backward, Condition, Declaration, Dtype, Input, Output, dtype_of
from .row_norm import MAX_ROW_RANK

MAX_HEAD = 1024

_AXES = "2 if across_heads else 1"
_ROTATION = Attribute("interleaved", True), Attribute("rotary_dim", -1), Attribute("across_heads", False)
_UNSPLIT = "[-2, -1] if across_heads else [-1]"


def _heads_and_tables(data: str) -> tuple[Input, ...]:
    view = "dense_rows({}) or complex_parts(cos, sin)".format
    return (
        Input(data, f"has_axes({data}, {_AXES}, {MAX_ROW_RANK})", view=f"dense_heads({data}, across_heads)"),
        Input("cos", f"rotates(cos, {data}, rotary_dim)", view=view("cos"), padded_at=0),
        Input("sin", "like(cos)", dtype_of("cos"), view=view("sin"), padded_at=0),
    )


NORM_ROPE_GRAD = Declaration(
    "norm_rope_grad",
    """The gradients of NkNormRope. x comes with rstd, and with mean if the norm was "layer". Without x there
    was no norm. pd_bias exists if bias_dtype is given. A gradient that does not exist, or that output_mask
    turns off, is [0].""",
    inputs=(
        *_heads_and_tables("grad"),
        Input("x", "like(grad)", dtype_of("grad"), optional=True, view="dense_heads(x, across_heads)"),
        Input("rstd", f"statistics(grad, {_AXES})", FLOAT32, optional=True, source="x"),
        Input("mean", f"statistics(grad, {_AXES})", FLOAT32, optional=True, source="x"),
        Input("weight", f"width(grad, {_AXES})", optional=True, view="dense_rows(weight)"),
    ),
    outputs=(
        Output("pd_x", "like(grad)", dtype_of("grad")),
        form.gradient_of("weight", optional=True),
        Output("pd_bias", f"width(grad, {_AXES})", Dtype("bias_dtype"), "bias_dtype is not None", True),
    ),
    attributes=(*_ROTATION, Attribute("bias_dtype", None), form.output_mask(3)),
    checks=(f"narrow_heads(grad, {MAX_HEAD})",),
    conditions=(
        Condition("x is None", "without x", ("rstd", "mean", "weight", "bias_dtype", "across_heads")),
        Condition("x is not None", "with x", given=("rstd",)),
    ),
    unsplit=_UNSPLIT,
    row_kernel=form.RowKernel(keys=(8, 9, 24, 72)),
    cpu_kernel=True,
)

NORM_ROPE = Declaration(
    "norm_rope",
    """out = z * cos + turned(z) * sin, where z = norm(x) * weight + bias. A pair (a, b) turns into (-b, a).

    x has 1 to 5 axes, and its last is a head of D channels, at most 1024. The first R = rotary_dim of them
    turn (-1 means D). A pair is two neighbours if interleaved, and else channels i and i + R / 2. cos and sin
    have the shape of x with 1 on any leading axis, and R or R / 2 on the last. norm is "rms" (mean is [0]),
    "layer" or "none" (mean and rstd are [0]). weight and bias are [D], and mean and rstd [..., 1]. With
    across_heads the norm spans the last two axes, and they are [N * D] and [..., 1, 1].""",
    inputs=(
        *_heads_and_tables("x"),
        Input("weight", f"width(x, {_AXES})", optional=True, view="dense_rows(weight)"),
        Input("bias", f"width(x, {_AXES})", optional=True, view="dense_rows(bias)"),
    ),
    outputs=(
        Output("out", "like(x)", dtype_of("x")),
        Output("mean", f"statistics(x, {_AXES})", FLOAT32, "norm == 'layer'"),
        Output("rstd", f"statistics(x, {_AXES})", FLOAT32, "norm != 'none'"),
    ),
    attributes=(form.epsilon(1e-6), form.choice("norm", "rms", "layer", "none"), *_ROTATION),
    checks=(f"narrow_heads(x, {MAX_HEAD})",),
    conditions=(Condition("norm == 'none'", "without a norm", ("weight", "bias", "across_heads")),),
    backward=(
        Backward(
            NORM_ROPE_GRAD,
            keeps=("cos", "sin", "rstd", "mean", "weight", "interleaved", "rotary_dim", "across_heads"),
            passes={
                "grad": "grad_of(out)",
                "x": "None if norm == 'none' else x",
                "bias_dtype": "dtype(bias)",
            },
            gives={"x": "pd_x", "weight": "pd_weight", "bias": "pd_bias"},
        ),
    ),
    unsplit=_UNSPLIT,
    row_kernel=form.RowKernel(keys=(8, 9, 24)),
    cpu_kernel=True,
)
