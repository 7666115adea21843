"""The maths of the LayerNorm operators. The plain ones pass on the variance, and V3 passes on rstd."""

from functools import partial
from typing import Any

from normkit.declarations import layer_norm as declared
from normkit.ops import checks
from normkit.ops.operator import Operator, Results
from normkit.ops.row_maths import affine, centre, normalise_grad, row_mean, rstd_of


def _layer_norm(call: Any, v3: bool = False) -> Results:
    deviation, mean = centre(checks.widened(call.x).flatten(call.begin_norm_axis))
    variance = row_mean(deviation * deviation)
    rstd = rstd_of(variance, call.epsilon)
    y = affine((deviation * rstd).reshape(call.x.shape), call.gamma, call.beta)
    return y, mean, rstd if v3 else variance


def _layer_norm_grad(call: Any, v3: bool = False) -> Results:
    dtype, gamma = checks.compute_dtype(call), call.gamma
    rstd = call.rstd.to(dtype) if v3 else rstd_of(call.variance.to(dtype), call.epsilon)
    dy, x_hat = call.dy.to(dtype), (call.x.to(dtype) - call.mean) * rstd
    want_x, want_gamma, want_beta = call.output_mask
    rows = (t.flatten(call.begin_norm_axis) for t in (affine(dy, gamma), x_hat, rstd))
    return (
        normalise_grad(*rows, centred=True) if want_x else None,
        (dy * x_hat).sum_to_size(gamma.shape) if want_gamma and gamma is not None else None,
        dy.sum_to_size(call.x.shape[call.begin_params_axis :]) if want_beta else None,
    )


LAYER_NORM = Operator(declared.LAYER_NORM, _layer_norm)
LAYER_NORM_V3 = Operator(declared.LAYER_NORM_V3, partial(_layer_norm, v3=True))
LAYER_NORM_GRAD = Operator(declared.LAYER_NORM_GRAD, _layer_norm_grad)
LAYER_NORM_GRAD_V3 = Operator(declared.LAYER_NORM_GRAD_V3, partial(_layer_norm_grad, v3=True))
