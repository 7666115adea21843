"""NkLayerNorm (which returns the variance) and NkLayerNormV3 (which returns rstd)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from normkit.cpu import layer_norm as cpu
from normkit.ops import checks
from normkit.ops.layer_norm_grad import LAYER_NORM_GRAD, LAYER_NORM_GRAD_V3, check_axes
from normkit.ops.operator import Derivative, Gradients, Operator, Outputs
from normkit.ops.registration import register
from normkit.ops.row_norm import affine, centre, row_mean

IMPL_MODES = ("high_performance", "high_precision", "keep_fp16")


def _allocate(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
    impl_mode: str = IMPL_MODES[0],
) -> Outputs:
    checks.check_floats(x=x, gamma=gamma, beta=beta)
    statistics_shape, _ = check_axes(x, begin_norm_axis, begin_params_axis, gamma=gamma, beta=beta)
    checks.check_epsilon("epsilon", epsilon)
    checks.check_choice("impl_mode", impl_mode, IMPL_MODES)
    mean = x.new_empty(statistics_shape, dtype=checks.compute_dtype(x))
    return checks.dense_like(x), mean, torch.empty_like(mean)


def _reference(*args: Any, gives_rstd: bool) -> Outputs:
    x, gamma, beta, begin_norm_axis, _, epsilon = args[:6]
    deviation, mean = centre(x.to(checks.compute_dtype(x)).flatten(begin_norm_axis))
    variance = row_mean(deviation * deviation)
    rstd = torch.rsqrt(variance + epsilon)
    return affine((deviation * rstd).reshape(x.shape), gamma, beta), mean, rstd if gives_rstd else variance


def _save(ctx: Any, outputs: Outputs, *args: Any) -> None:
    x, gamma, beta = args[:3]
    _, mean, spread = outputs
    ctx.attrs = args[3:6]
    ctx.beta_dtype = None if beta is None else beta.dtype
    ctx.mark_non_differentiable(mean, spread)
    ctx.save_for_backward(x, spread, mean, gamma)


def _backward(ctx: Any, dy: Tensor, *statistic_grads: None, gives_rstd: bool) -> Gradients:
    x, spread, mean, gamma = ctx.saved_tensors
    if torch.is_grad_enabled():
        # A second derivative must see how the statistics depend on x; the saved ones are constants.
        statistics = _reference(x, None, None, *ctx.attrs, gives_rstd=gives_rstd)[1:]
        mean, spread = (statistic.reshape(mean.shape) for statistic in statistics)
    if gamma is not None and ctx.beta_dtype not in (None, gamma.dtype):
        # pd_beta comes in gamma's dtype, which must not be the narrower one. Autograd casts the other back.
        gamma = gamma.to(mean.dtype)
    needed = ctx.needs_input_grad[:3]
    if gives_rstd:
        grads = LAYER_NORM_GRAD_V3.overload(dy, x, spread, mean, gamma, *ctx.attrs[:2], needed)
    else:
        grads = LAYER_NORM_GRAD.overload(dy, x, spread, mean, gamma, *ctx.attrs, needed)
    return [grad if need else None for grad, need in zip(grads, needed, strict=True)]


def _register(name: str, schema_end: str, *, gives_rstd: bool) -> Operator:
    return register(
        Operator(
            name=name,
            schema="(Tensor x, Tensor? gamma=None, Tensor? beta=None, int begin_norm_axis=0, "
            f"int begin_params_axis=0, {schema_end}",
            allocate=_allocate,
            reference=partial(_reference, gives_rstd=gives_rstd),
            cpu=partial(cpu.forward, gives_rstd=gives_rstd),
            derivative=Derivative(_save, partial(_backward, gives_rstd=gives_rstd)),
        )
    )


LAYER_NORM = _register(
    "layer_norm",
    'float epsilon=1e-7, str impl_mode="high_performance") -> (Tensor y, Tensor mean, Tensor variance)',
    gives_rstd=False,
)
LAYER_NORM_V3 = _register(
    "layer_norm_v3", "float epsilon=1e-5) -> (Tensor y, Tensor mean, Tensor rstd)", gives_rstd=True
)
