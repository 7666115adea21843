"""The row norm with its residual and modulation."""

from . import form
from .form import FLOAT32, Attribute, Backward, Condition, Declaration, Dtype, Input, Output, dtype_of

MAX_ROW_RANK = 5
_KERNEL = form.RowKernel(keys=(0, 2, 3, 6, 7, 21))

ROW_NORM_GRAD = Declaration(
    "row_norm_grad",
    """The gradients of NkRowNorm.

    x is what was normalised, and comes with rstd, and with mean unless the norm was "rms". grad is then the
    gradient of out, and grad_total that of total. Without x there was no norm, and grad is that of total.
    pd_y exists if y_dtype is given, and pd_gate if gate and y are. pd_shift exists if shift_dtype is given,
    and has the shape of x with 1 on shift_shared_axes. Every other gradient has its operand's shape and
    dtype. One that does not exist, or that output_mask turns off, is [0].""",
    inputs=(
        Input("grad", f"has_axes(grad, 1, {MAX_ROW_RANK})", view="dense_rows(grad)"),
        Input("grad_total", "like(grad)", dtype_of("x"), optional=True, view="dense_rows(grad_total)"),
        Input("x", "like(grad)", optional=True, view="dense_rows(x)"),
        Input("rstd", "statistics(grad)", FLOAT32, optional=True, source="x"),
        Input("mean", "statistics(grad)", FLOAT32, optional=True, source="x"),
        Input("y", "like(grad)", Dtype("y_dtype"), optional=True, view="dense_rows(y)"),
        Input("gate", "broadcasts_to(gate, grad)", optional=True, view="dense_rows(gate)"),
        Input("scale", "shares_rows(scale, grad)", optional=True, view="dense_rows(scale)"),
        Input("weight", "width(grad)", optional=True, view="dense_rows(weight)"),
        Input("bias", "width(grad)", optional=True, view="dense_rows(bias)"),
    ),
    outputs=(
        Output("pd_x", "like(grad)", dtype_of("x", "grad")),
        Output("pd_y", "like(grad)", Dtype("y_dtype"), "y_dtype is not None", optional=True),
        Output("pd_gate", "like(gate)", dtype_of("gate"), "y is not None", optional=True),
        form.gradient_of("scale", optional=True),
        Output(
            "pd_shift",
            "shared_along(grad, shift_shared_axes)",
            Dtype("shift_dtype"),
            "shift_dtype is not None",
            optional=True,
        ),
        form.gradient_of("weight", optional=True),
        form.gradient_of("bias", optional=True),
    ),
    attributes=(
        Attribute("scale_offset", 1.0),
        Attribute("shift_shared_axes", ()),
        Attribute("shift_dtype", None),
        Attribute("y_dtype", None),
        form.output_mask(7),
    ),
    checks=("leading_axes('shift_shared_axes', shift_shared_axes, grad)",),
    conditions=(
        Condition(
            "x is None", "without x", ("grad_total", "rstd", "mean", "scale", "weight", "bias", "shift_dtype")
        ),
        Condition("x is not None", "with x", given=("rstd",)),
        Condition("gate is None or y_dtype is None", "without both gate and y_dtype", ("y",)),
    ),
    unsplit="[] if x is None else [-1]",
    row_kernel=_KERNEL,
    cpu_kernel=True,
    listed_mixes=("grad", "x"),
)

_RESIDUAL = {"y": "y if needs(gate) else None", "y_dtype": "dtype(y)"}
# As torch.add does, the backward hands one tensor to several inputs, and asks the kernel for no mere copy.
_Y_AS_X = "gate is None and dtype(y) == dtype(x)"

ROW_NORM = Declaration(
    "row_norm",
    """total = x + gate * y, rounded to the dtype of x. Without y it is [0], and x is what is normalised.
    out = (norm(total) * weight + bias) * (scale_offset + scale) + shift, over the last axis, of H elements.

    x has 1 to 5 axes, and y has its shape. gate, scale and shift have that shape with 1 on any axis but the
    last, and gate may have 1 there too. weight and bias are [H]. Without scale there is no such factor.
    norm is "layer", "rms" (mean is [0]) or "none" (total is the only result). mean and rstd are [..., 1].
    out_dtype is a DataType, or -1 for that of x.""",
    inputs=(
        Input("x", f"has_axes(x, 1, {MAX_ROW_RANK})", view="dense_rows(x)"),
        Input("y", "like(x)", optional=True, view="dense_rows(y)"),
        Input("gate", "broadcasts_to(gate, x)", optional=True, view="dense_rows(gate)", padded_at=-2),
        Input("scale", "shares_rows(scale, x)", optional=True, view="dense_rows(scale)", padded_at=-2),
        Input("shift", "shares_rows(shift, x)", optional=True, view="dense_rows(shift)", padded_at=-2),
        Input("weight", "width(x)", optional=True, view="dense_rows(weight)"),
        Input("bias", "width(x)", optional=True, view="dense_rows(bias)"),
    ),
    outputs=(
        Output("out", "like(x)", Dtype("out_dtype", like=("x",)), "norm != 'none'"),
        Output("total", "like(x)", dtype_of("x"), "y is not None"),
        Output("mean", "statistics(x)", FLOAT32, "norm == 'layer'"),
        Output("rstd", "statistics(x)", FLOAT32, "norm != 'none'"),
    ),
    attributes=(
        form.epsilon(1e-5),
        form.choice("norm", "layer", "rms", "none"),
        Attribute("scale_offset", 1.0),
        Attribute("out_dtype", None),
    ),
    conditions=(
        Condition("y is None", "without y", ("gate",)),
        Condition(
            "norm == 'none'", "when norm is 'none'", ("scale", "shift", "weight", "bias"), given=("y",)
        ),
    ),
    backward=(
        Backward(
            ROW_NORM_GRAD,
            keeps=("rstd", "mean", "gate", "scale", "weight", "bias", "scale_offset"),
            passes={
                "grad": "grad_of(out)",
                "grad_total": "grad_of(total)",
                "x": "x if y is None else total",
                "shift_shared_axes": "shared_axes(shift, x)",
                "shift_dtype": "dtype(shift)",
                **_RESIDUAL,
            },
            gives={
                "x": "pd_x",
                "y": f"pd_x if {_Y_AS_X} else pd_y",
                "gate": "pd_gate",
                "scale": "pd_scale",
                "shift": "grad_of(out) if is_unshared(shift, x) and dtype(shift) == dtype(out) else pd_shift",
                "weight": "pd_weight",
                "bias": "pd_bias",
            },
            when="came(out)",
        ),
        Backward(
            ROW_NORM_GRAD,
            keeps=("gate",),
            passes={"grad": "grad_of(total)", **_RESIDUAL},
            gives={"x": "grad_of(total)", "y": f"grad_of(total) if {_Y_AS_X} else pd_y", "gate": "pd_gate"},
        ),
    ),
    unsplit="[] if norm == 'none' else [-1]",
    row_kernel=_KERNEL,
    cpu_kernel=True,
    listed_mixes=("x", "out_dtype"),
)
