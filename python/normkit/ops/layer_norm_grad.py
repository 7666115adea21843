"""NkLayerNormGrad (from the variance) and NkLayerNormGradV3 (from rstd)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.cpu import layer_norm as cpu
from normkit.ops import checks
from normkit.ops.operator import Gradients, Operator, Outputs
from normkit.ops.registration import register
from normkit.ops.row_norm import affine, normalise_grad


def check_axes(
    x: Tensor, begin_norm_axis: int, begin_params_axis: int, **parameters: Tensor | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check the axes and gamma or beta against x; return the shapes of statistics and of parameters."""
    checks.check_rank("x", x, 1)
    shape = tuple(x.shape)
    norm_axis = checks.wrap_axis("begin_norm_axis", begin_norm_axis, len(shape))
    parameter_shape = shape[checks.wrap_axis("begin_params_axis", begin_params_axis, len(shape)) :]
    for name, parameter in parameters.items():
        checks.check_shape(name, parameter, parameter_shape, "x from begin_params_axis on")
        checks.check_dtype(name, parameter, x.dtype, torch.float32)
    return shape[:norm_axis] + (1,) * (len(shape) - norm_axis), parameter_shape


def _allocate(spread_name: str, *args: Any) -> Outputs:
    dy, x, spread, mean, gamma, begin_norm_axis, begin_params_axis, output_mask = args
    statistics = {spread_name: spread, "mean": mean}
    checks.check_floats(x=x, dy=dy, gamma=gamma, **statistics)
    statistics_shape, parameter_shape = check_axes(x, begin_norm_axis, begin_params_axis, gamma=gamma)
    checks.check_shape("dy", dy, x.shape, "x")
    checks.check_dtype("dy", dy, x.dtype)
    for name, statistic in statistics.items():
        checks.check_shape(name, statistic, statistics_shape, "x and begin_norm_axis")
        checks.check_dtype(name, statistic, checks.compute_dtype(x))
    checks.check_mask(output_mask, 3)
    want_x, want_gamma, want_beta = output_mask
    dtype = checks.compute_dtype(x) if gamma is None else gamma.dtype
    return (
        checks.gradient_like(x, want_x, x),
        x.new_empty(parameter_shape if want_gamma and gamma is not None else 0, dtype=dtype),
        x.new_empty(parameter_shape if want_beta else 0, dtype=dtype),
    )


def _reference_v3(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    mean: Tensor,
    gamma: Tensor | None,
    begin_norm_axis: int,
    begin_params_axis: int,
    output_mask: Sequence[bool],
) -> Gradients:
    dy = dy.to(rstd.dtype)
    x_hat = (x.to(rstd.dtype) - mean) * rstd
    want_x, want_gamma, want_beta = output_mask
    rows = (t.flatten(begin_norm_axis) for t in (affine(dy, gamma, None), x_hat, rstd))
    return (
        normalise_grad(*rows) if want_x else None,
        (dy * x_hat).sum_to_size(gamma.shape) if want_gamma and gamma is not None else None,
        dy.sum_to_size(x.shape[begin_params_axis:]) if want_beta else None,
    )


def _allocate_from_variance(*args: Any) -> Outputs:
    *leading, epsilon, output_mask = args
    checks.check_epsilon("epsilon", epsilon)
    return _allocate("variance", *leading, output_mask)


def _as_v3(dy: Tensor, x: Tensor, variance: Tensor, *rest: Any) -> tuple[Any, ...]:
    """layer_norm_grad's arguments as those of layer_norm_grad_v3."""
    *middle, epsilon, output_mask = rest
    return dy, x, torch.rsqrt(variance + epsilon), *middle, output_mask


_GAMMA_AND_AXES = "Tensor? gamma=None, int begin_norm_axis=0, int begin_params_axis=0"
_MASK_AND_RETURNS = "bool[] output_mask=[True, True, True]) -> (Tensor pd_x, Tensor pd_gamma, Tensor pd_beta)"

LAYER_NORM_GRAD = register(
    Operator(
        name="layer_norm_grad",
        schema=f"(Tensor dy, Tensor x, Tensor variance, Tensor mean, {_GAMMA_AND_AXES}, float epsilon=1e-7, "
        + _MASK_AND_RETURNS,
        allocate=_allocate_from_variance,
        reference=lambda *args: _reference_v3(*_as_v3(*args)),
        cpu=lambda outputs, *args: cpu.backward(outputs, *_as_v3(*args)),
    )
)

LAYER_NORM_GRAD_V3 = register(
    Operator(
        name="layer_norm_grad_v3",
        schema=f"(Tensor dy, Tensor x, Tensor rstd, Tensor mean, {_GAMMA_AND_AXES}, {_MASK_AND_RETURNS}",
        allocate=lambda *args: _allocate("rstd", *args),
        reference=_reference_v3,
        cpu=cpu.backward,
    )
)
