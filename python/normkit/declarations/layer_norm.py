"""Layer norm. The V3 operators differ from the plain ones only in keeping rstd in place of the variance."""

from typing import Any

from . import form
from .form import FLOAT32, Attribute, Backward, Declaration, Input, Output, dtype_of

_AXES = Attribute("begin_norm_axis", 0), Attribute("begin_params_axis", 0)
_STATISTICS, _PARAMETERS = "reduced_from(x, begin_norm_axis)", "sizes_from(x, begin_params_axis)"
# Parameters that start before the normalised axes differ from row to row, and act as a scale and a shift.
_ROLES = {
    "gamma": ("weight", "scale"),
    "beta": ("bias", "shift"),
    "dy": ("grad",),
    "y": ("out",),
    "variance": ("spread",),
}
_SHARED: dict[str, Any] = {
    "checks": tuple(f"an_axis('{axis.name}', {axis.name}, x)" for axis in _AXES),
    "unsplit": "axes_from(x, begin_norm_axis)",
    "row_kernel": form.RowKernel((2, 3), _ROLES, repeats_parameters=True),
    "cpu_kernel": True,
}


def _parameter(name: str) -> Input:
    return Input(name, _PARAMETERS, dtype_of("x", also="float32"), True, source="x from begin_params_axis on")


def _gradient(name: str, doc: str, spread: str, *attributes: Attribute) -> Declaration:
    return Declaration(
        name,
        doc,
        inputs=(
            Input("dy", "like(x)", dtype_of("x")),
            Input("x", "has_axes(x, 1)"),
            Input(spread, _STATISTICS, FLOAT32, source="x and begin_norm_axis"),
            Input("mean", _STATISTICS, FLOAT32, source="x and begin_norm_axis"),
            _parameter("gamma"),
        ),
        outputs=(
            form.gradient_of("x"),
            Output("pd_gamma", "like(gamma)", dtype_of("gamma"), "gamma is not None"),
            Output("pd_beta", f"{_PARAMETERS} if gamma is None else like(gamma)", dtype_of("gamma")),
        ),
        attributes=(*_AXES, *attributes, form.output_mask(3)),
        **_SHARED,
    )


def _forward(name: str, doc: str, gradient: Declaration, *attributes: Attribute) -> Declaration:
    spread = gradient.inputs[2].name
    # pd_beta comes in gamma's dtype, which must not be the narrower one. Autograd casts the other back.
    gamma = "gamma if beta is None or dtype(gamma) == dtype(beta) else widened(gamma)"
    return Declaration(
        name,
        doc,
        inputs=(Input("x", "has_axes(x, 1)"), _parameter("gamma"), _parameter("beta")),
        outputs=(
            Output("y", "like(x)", dtype_of("x")),
            Output("mean", _STATISTICS, FLOAT32),
            Output(spread, _STATISTICS, FLOAT32),
        ),
        attributes=(*_AXES, *attributes),
        backward=(
            Backward(
                gradient,
                keeps=("x", spread, "mean", *(attribute.name for attribute in gradient.attributes[:-1])),
                passes={"dy": "grad_of(y)", "gamma": gamma},
                gives={"x": "pd_x", "gamma": "pd_gamma", "beta": "pd_beta"},
            ),
        ),
        **_SHARED,
    )


LAYER_NORM_GRAD = _gradient(
    "layer_norm_grad",
    """The gradients of NkLayerNorm, given the same epsilon.

    pd_gamma and pd_beta have the dtype of gamma, or float32 without it. An output that output_mask turns off
    is [0], and so is the gradient of an absent gamma.""",
    "variance",
    form.epsilon(1e-7),
)
LAYER_NORM = _forward(
    "layer_norm",
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta, over the axes from begin_norm_axis on.

    gamma and beta have the shape of x from begin_params_axis on, and its dtype or float32. mean and variance
    keep the rank of x. implementation is the impl_mode of the torch op: "high_performance", "high_precision"
    or "keep_fp16". All three compute in float32.""",
    LAYER_NORM_GRAD,
    form.epsilon(1e-7),
    # The Python that CANN generates for each operator has an argument called impl_mode.
    form.choice("impl_mode", "high_performance", "high_precision", "keep_fp16")._replace(
        cann_name="implementation"
    ),
)
LAYER_NORM_GRAD_V3 = _gradient("layer_norm_grad_v3", "The gradients of NkLayerNormV3.", "rstd")
LAYER_NORM_V3 = _forward(
    "layer_norm_v3",
    "As NkLayerNorm, keeping rstd = 1 / sqrt(variance + epsilon).",
    LAYER_NORM_GRAD_V3,
    form.epsilon(1e-5),
)
