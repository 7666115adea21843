"""Adaptive layer norm: the row norm without a residual, with CANN's argument rules."""

from . import form
from .form import FLOAT32, Attribute, Backward, Declaration, Dtype, Input, Output, dtype_of

_KERNEL = form.RowKernel(keys=(2, 3), roles={"dy": ("grad",), "gamma": ("weight",), "beta": ("bias",)})

ADA_LAYER_NORM_GRAD = Declaration(
    "ada_layer_norm_grad",
    """The gradients of NkAdaLayerNorm. Without mean, those of its "rms" mode.

    Each gradient has its operand's shape and dtype; pd_shift has those of scale. One that output_mask turns
    off is [0], and that of an absent gamma or beta is float32 [0].""",
    inputs=(
        Input("dy", "like(x)"),
        Input("x", "has_axes(x, 2)"),
        Input("rstd", "statistics(x)", FLOAT32),
        Input("mean", "statistics(x)", FLOAT32, optional=True),
        Input("scale", "modulates(scale, x)"),
        Input("gamma", "width(x)", optional=True),
        Input("beta", "width(x)", optional=True),
    ),
    outputs=(
        form.gradient_of("x"),
        form.gradient_of("scale"),
        Output("pd_shift", "like(scale)", dtype_of("scale")),
        form.gradient_of("gamma", optional=True),
        form.gradient_of("beta", optional=True),
    ),
    attributes=(Attribute("scale_offset", 1.0), form.output_mask(5)),
    unsplit="[-1]",
    row_kernel=_KERNEL,
    cpu_kernel=True,
)

ADA_LAYER_NORM = Declaration(
    "ada_layer_norm",
    """out = (norm(x) * weight + bias) * (scale_offset + scale) + shift, over the last axis.

    x is [B..., S, H]. scale and shift share a dtype and a shape: [B..., H], [B..., 1, H] or that of x.
    weight and bias are [H]. norm is "layer" or "rms". out_dtype is a DataType, or -1 for that of x.
    mean and rstd are [B..., S, 1]; for "rms", mean is [0].""",
    inputs=(
        Input("x", "has_axes(x, 2)"),
        Input("scale", "modulates(scale, x)"),
        Input("shift", "like(scale)", dtype_of("scale"), optional=True),
        Input("weight", "width(x)", optional=True),
        Input("bias", "width(x)", optional=True),
    ),
    outputs=(
        Output("out", "like(x)", Dtype("out_dtype", like=("x",))),
        Output("mean", "statistics(x)", FLOAT32, "norm == 'layer'"),
        Output("rstd", "statistics(x)", FLOAT32),
    ),
    attributes=(
        form.epsilon(1e-5),
        form.choice("norm", "layer", "rms"),
        Attribute("scale_offset", 1.0),
        Attribute("out_dtype", None),
    ),
    backward=(
        Backward(
            ADA_LAYER_NORM_GRAD,
            keeps=("x", "rstd", "mean", "scale", "scale_offset"),
            passes={"dy": "grad_of(out)", "gamma": "weight", "beta": "bias"},
            gives={
                "x": "pd_x",
                "scale": "pd_scale",
                "shift": "pd_shift",
                "weight": "pd_gamma",
                "bias": "pd_beta",
            },
        ),
    ),
    unsplit="[-1]",
    row_kernel=_KERNEL,
    cpu_kernel=True,
)
