"""NkAdaLayerNorm: ``(norm(x) * weight + bias) * (scale_offset + scale) + shift``."""

from typing import Any

import torch
from torch import Tensor

from normkit.cpu import ada_layer_norm as cpu
from normkit.ops import checks
from normkit.ops.ada_layer_norm_grad import ADA_LAYER_NORM_GRAD, check_modulation, over_tokens
from normkit.ops.operator import Derivative, Gradients, Operator, Outputs
from normkit.ops.registration import register
from normkit.ops.row_norm import affine, normalise

NORMS = ("layer", "rms")


def _allocate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    norm: str,
    scale_offset: float,
    out_dtype: torch.dtype | None,
) -> Outputs:
    checks.check_floats(x=x, scale=scale, shift=shift, weight=weight, bias=bias)
    check_modulation(x, scale)
    checks.check_shape("shift", shift, scale.shape, "scale")
    checks.check_dtype("shift", shift, scale.dtype)
    *rows, width = x.shape
    checks.check_shape("weight", weight, (width,), "x")
    checks.check_shape("bias", bias, (width,), "x")
    checks.check_epsilon("epsilon", epsilon)
    checks.check_choice("norm", norm, NORMS)
    if out_dtype is not None:
        checks.check_float_dtype("out_dtype", out_dtype)
    out = checks.dense_like(x, out_dtype)
    rstd = x.new_empty((*rows, 1), dtype=checks.compute_dtype(x, scale, weight, bias, out))
    return out, torch.empty_like(rstd) if norm == "layer" else rstd.new_empty(0), rstd


def _reference(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    norm: str,
    scale_offset: float,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    dtype = torch.float64 if out_dtype == torch.float64 else checks.compute_dtype(x, scale, weight, bias)
    x_hat, mean, rstd = normalise(x.to(dtype), epsilon, centred=norm == "layer")
    multiplier = scale_offset + over_tokens(scale.to(dtype), x)
    out = affine(affine(x_hat, weight, bias), multiplier, None if shift is None else over_tokens(shift, x))
    return out, mean, rstd


def _save(ctx: Any, outputs: Outputs, *args: Any) -> None:
    x, scale, _, weight, bias, ctx.epsilon, norm, ctx.scale_offset, _ = args
    _, mean, rstd = outputs
    ctx.mark_non_differentiable(mean, rstd)
    ctx.save_for_backward(x, rstd, mean if norm == "layer" else None, scale, weight, bias)


def _backward(ctx: Any, dy: Tensor, *statistic_grads: None) -> Gradients:
    x, rstd, mean, scale, weight, bias = ctx.saved_tensors
    if torch.is_grad_enabled():
        # A second derivative must see how the statistics depend on x; the saved ones are constants.
        _, mean, rstd = normalise(x.to(rstd.dtype), ctx.epsilon, centred=mean is not None)
    needed = ctx.needs_input_grad[:5]
    grads = ADA_LAYER_NORM_GRAD.overload(dy, x, rstd, mean, scale, weight, bias, ctx.scale_offset, needed)
    return [grad if need else None for grad, need in zip(grads, needed, strict=True)]


ADA_LAYER_NORM = register(
    Operator(
        name="ada_layer_norm",
        schema="(Tensor x, Tensor scale, Tensor? shift=None, Tensor? weight=None, Tensor? bias=None, "
        'float epsilon=1e-5, str norm="layer", float scale_offset=1.0, ScalarType? out_dtype=None) '
        "-> (Tensor out, Tensor mean, Tensor rstd)",
        allocate=_allocate,
        reference=_reference,
        cpu=cpu.forward,
        derivative=Derivative(_save, _backward),
    )
)
