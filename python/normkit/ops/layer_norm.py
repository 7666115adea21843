"""NkLayerNorm and NkLayerNormGrad, which pass on the variance, and their V3 forms, which pass on rstd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.ops import checks
from normkit.ops.operator import Derivative, Operator, Outputs, Results
from normkit.ops.registration import register
from normkit.ops.row_maths import affine, centre, normalise_grad, row_mean, rstd_of

IMPL_MODES = ("high_performance", "high_precision", "keep_fp16")


def _check_axes(call: Any, **parameters: Tensor | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check the axes and gamma or beta against x; return the shapes of statistics and of parameters."""
    checks.check_rank("x", call.x, 1)
    shape = tuple(call.x.shape)
    norm_axis = checks.wrap_axis("begin_norm_axis", call.begin_norm_axis, len(shape))
    parameter_shape = shape[checks.wrap_axis("begin_params_axis", call.begin_params_axis, len(shape)) :]
    for name, parameter in parameters.items():
        checks.check_shape(name, parameter, parameter_shape, "x from begin_params_axis on")
        checks.check_dtype(name, parameter, call.x.dtype, torch.float32)
    return shape[:norm_axis] + (1,) * (len(shape) - norm_axis), parameter_shape


def _allocate(call: "LayerNorm | LayerNormV3") -> Outputs:
    statistics_shape, _ = _check_axes(call, gamma=call.gamma, beta=call.beta)
    mean = call.x.new_empty(statistics_shape, dtype=checks.compute_dtype(call))
    return checks.dense_like(call.x), mean, checks.dense_like(mean)


def _reference(call: "LayerNorm | LayerNormV3") -> Outputs:
    deviation, mean = centre(checks.widened(call.x).flatten(call.begin_norm_axis))
    variance = row_mean(deviation * deviation)
    rstd = rstd_of(variance, call.epsilon)
    y = affine((deviation * rstd).reshape(call.x.shape), call.gamma, call.beta)
    return y, mean, variance if isinstance(call, LayerNorm) else rstd


def _allocate_gradients(call: "LayerNormGrad | LayerNormGradV3", **statistics: Tensor) -> Outputs:
    x, gamma = call.x, call.gamma
    statistics_shape, parameter_shape = _check_axes(call, gamma=gamma)
    checks.check_alike(x=x, dy=call.dy)
    for name, statistic in statistics.items():
        checks.check_shape(name, statistic, statistics_shape, "x and begin_norm_axis")
        checks.check_dtype(name, statistic, checks.compute_dtype([x]))
    want_x, want_gamma, want_beta = call.output_mask
    dtype = checks.compute_dtype([x]) if gamma is None else gamma.dtype
    return (
        checks.gradient_like(x, want_x, x),
        x.new_empty(parameter_shape if want_gamma and gamma is not None else 0, dtype=dtype),
        x.new_empty(parameter_shape if want_beta else 0, dtype=dtype),
    )


def _gradients(call: "LayerNormGrad | LayerNormGradV3", rstd: Tensor) -> Results:
    dy, gamma = call.dy.to(rstd.dtype), call.gamma
    x_hat = (call.x.to(rstd.dtype) - call.mean) * rstd
    want_x, want_gamma, want_beta = call.output_mask
    rows = (t.flatten(call.begin_norm_axis) for t in (affine(dy, gamma), x_hat, rstd))
    return (
        normalise_grad(*rows, centred=True) if want_x else None,
        (dy * x_hat).sum_to_size(gamma.shape) if want_gamma and gamma is not None else None,
        dy.sum_to_size(call.x.shape[call.begin_params_axis :]) if want_beta else None,
    )


class LayerNorm(NamedTuple):
    x: Tensor
    gamma: Tensor | None = None
    beta: Tensor | None = None
    begin_norm_axis: int = 0
    begin_params_axis: int = 0
    epsilon: float = 1e-7
    impl_mode: str = IMPL_MODES[0]

    def allocate(self) -> Outputs:
        checks.check_choice("impl_mode", self.impl_mode, IMPL_MODES)
        return _allocate(self)

    def reference(self) -> Results:
        return _reference(self)


class LayerNormV3(NamedTuple):
    x: Tensor
    gamma: Tensor | None = None
    beta: Tensor | None = None
    begin_norm_axis: int = 0
    begin_params_axis: int = 0
    epsilon: float = 1e-5

    def allocate(self) -> Outputs:
        return _allocate(self)

    def reference(self) -> Results:
        return _reference(self)


class LayerNormGrad(NamedTuple):
    dy: Tensor
    x: Tensor
    variance: Tensor
    mean: Tensor
    gamma: Tensor | None = None
    begin_norm_axis: int = 0
    begin_params_axis: int = 0
    epsilon: float = 1e-7
    output_mask: Sequence[bool] = (True,) * 3

    def allocate(self) -> Outputs:
        return _allocate_gradients(self, variance=self.variance, mean=self.mean)

    def reference(self) -> Results:
        return _gradients(self, rstd_of(self.variance, self.epsilon))


class LayerNormGradV3(NamedTuple):
    dy: Tensor
    x: Tensor
    rstd: Tensor
    mean: Tensor
    gamma: Tensor | None = None
    begin_norm_axis: int = 0
    begin_params_axis: int = 0
    output_mask: Sequence[bool] = (True,) * 3

    def allocate(self) -> Outputs:
        return _allocate_gradients(self, rstd=self.rstd, mean=self.mean)

    def reference(self) -> Results:
        return _gradients(self, self.rstd)


def _save(ctx: Any, call: LayerNorm | LayerNormV3, outputs: Outputs) -> None:
    _, mean, spread = outputs
    ctx.call = call._replace(x=None, gamma=None, beta=None)  # type: ignore[arg-type]
    ctx.beta_dtype = None if call.beta is None else call.beta.dtype
    ctx.mark_non_differentiable(mean, spread)
    ctx.save_for_backward(call.x, spread, mean, call.gamma)


def _backward(ctx: Any, dy: Tensor, *statistic_grads: None) -> Results:
    (x, spread, mean, gamma), call = ctx.saved_tensors, ctx.call
    checks.check_storage(x=x, gamma=gamma)
    if torch.is_grad_enabled():
        # A second derivative must see how the statistics depend on x; the saved ones are constants.
        mean, spread = (statistic.reshape(mean.shape) for statistic in _reference(call._replace(x=x))[1:])
    if gamma is not None and ctx.beta_dtype not in (None, gamma.dtype):
        # pd_beta comes in gamma's dtype, which must not be the narrower one. Autograd casts the other back.
        gamma = gamma.to(mean.dtype)
    shared = dy, x, spread, mean, gamma, call.begin_norm_axis, call.begin_params_axis
    if isinstance(call, LayerNorm):
        return LAYER_NORM_GRAD(*shared, call.epsilon, ctx.needs_input_grad[:3])
    return LAYER_NORM_GRAD_V3(*shared, ctx.needs_input_grad[:3])


_DERIVATIVE, _GRADIENTS = Derivative(_save, _backward), ("pd_x", "pd_gamma", "pd_beta")

LAYER_NORM = register(Operator("layer_norm", LayerNorm, ("y", "mean", "variance"), _DERIVATIVE))
LAYER_NORM_V3 = register(Operator("layer_norm_v3", LayerNormV3, ("y", "mean", "rstd"), _DERIVATIVE))
LAYER_NORM_GRAD = register(Operator("layer_norm_grad", LayerNormGrad, _GRADIENTS))
LAYER_NORM_GRAD_V3 = register(Operator("layer_norm_grad_v3", LayerNormGradV3, _GRADIENTS))
