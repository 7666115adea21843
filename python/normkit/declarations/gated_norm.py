"""A gate's activation times x, or times its RMS norm."""

from . import form
from .form import FLOAT32, Attribute, Backward, Condition, Declaration, Input, Output, dtype_of
from .row_norm import MAX_ROW_RANK

ACTIVATIONS = "silu", "gelu_tanh", "sigmoid"

_X = Input("x", f"has_axes(x, 1, {MAX_ROW_RANK})", view="dense_rows(x)")
_GATE = Input("gate", "like(x)", optional=True, view="dense_rows(gate)")
_WEIGHT = Input("weight", "width(x)", optional=True, view="dense_rows(weight)")
_GATING = form.choice("activation", *ACTIVATIONS), Attribute("gate_first", True)

GATED_NORM_GRAD = Declaration(
    "gated_norm_grad",
    """The gradients of NkGatedNorm. Without rstd there was no norm. Without gate, pd_x has the gradients of
    both halves of x. A gradient that does not exist, or that output_mask turns off, is [0].""",
    inputs=(
        Input("grad", "gated(x, gate)", dtype_of("x"), view="dense_rows(grad)"),
        _X,
        _GATE,
        Input("rstd", "statistics(x)", FLOAT32, optional=True),
        _WEIGHT,
    ),
    outputs=(form.gradient_of("x"), *(form.gradient_of(name, optional=True) for name in ("gate", "weight"))),
    attributes=(*_GATING, form.output_mask(3)),
    conditions=(
        Condition("rstd is None", "without rstd", ("weight",)),
        Condition("rstd is not None", "with rstd", given=("gate",)),
    ),
    unsplit="[] if rstd is None and gate is not None else [-1]",
    row_kernel=form.RowKernel(keys=(32, 33, 49, 96)),
    cpu_kernel=True,
)

GATED_NORM = Declaration(
    "gated_norm",
    """out = norm(x) * weight * activation(gate), in the dtype of x. The norm is over the last axis.

    x has 1 to 5 axes, and gate has its shape. norm is "rms" or "none" (there is no weight, and rstd is [0]).
    weight is [H], and rstd [..., 1]. Without a norm, gate may be left out: x is then [..., 2H], and out is
    [..., H]. The gate is the first half of each row if gate_first, and else the second.""",
    inputs=(_X, _GATE, _WEIGHT),
    outputs=(
        Output("out", "gated(x, gate)", dtype_of("x")),
        Output("rstd", "statistics(x)", FLOAT32, "norm != 'none'"),
    ),
    attributes=(form.epsilon(1e-6), form.choice("norm", "rms", "none"), *_GATING),
    conditions=(
        Condition("norm == 'none'", "without a norm", ("weight",)),
        Condition("norm != 'none'", "with a norm", given=("gate",)),
    ),
    backward=(
        Backward(
            GATED_NORM_GRAD,
            keeps=("x", "gate", "rstd", "weight", "activation", "gate_first"),
            passes={"grad": "grad_of(out)"},
            gives={"x": "pd_x", "gate": "pd_gate", "weight": "pd_weight"},
        ),
    ),
    unsplit="[] if norm == 'none' and gate is not None else [-1]",
    row_kernel=form.RowKernel(keys=(32, 33, 49)),
    cpu_kernel=True,
)
