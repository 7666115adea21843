"""NkAdaLayerNorm and NkAdaLayerNormGrad: the row norm without a residual, with CANN's argument rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._torch_internals import surely
from normkit.ops import checks
from normkit.ops.operator import Derivative, Operator, Outputs, Results
from normkit.ops.registration import register
from normkit.ops.row_maths import statistics_for_backward
from normkit.ops.row_norm import NORMS, RowNorm, RowNormGrad, shared_axes


def _over_tokens(modulation: Tensor, x: Tensor) -> Tensor:
    """Scale or shift with x's rank, so that it broadcasts over the tokens."""
    return modulation.unsqueeze(-2) if modulation.dim() < x.dim() else modulation


def _check_operands(x: Tensor, scale: Tensor, **parameters: Tensor | None) -> None:
    checks.check_rank("x", x, 2)
    *batch, _, width = x.shape
    per_sample, with_token_axis = [*batch, width], [*batch, 1, width]
    if scale.dim() != x.dim():
        expected = per_sample
    else:
        expected = with_token_axis if surely(scale.shape[-2] == 1) else list(x.shape)
    if not checks.same_sizes(scale.shape, expected):
        raise ValueError(
            f"scale must be {per_sample}, {with_token_axis} or {list(x.shape)} to match x, "
            f"got {list(scale.shape)}"
        )
    for name, parameter in parameters.items():
        checks.check_shape(name, parameter, (width,), "x")


class AdaLayerNorm(NamedTuple):
    x: Tensor
    scale: Tensor
    shift: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    epsilon: float = 1e-5
    norm: str = "layer"
    scale_offset: float = 1.0
    out_dtype: torch.dtype | None = None

    def allocate(self) -> Outputs:
        x = self.x
        _check_operands(x, self.scale, weight=self.weight, bias=self.bias)
        checks.check_shape("shift", self.shift, self.scale.shape, "scale")
        checks.check_dtype("shift", self.shift, self.scale.dtype)
        checks.check_choice("norm", self.norm, NORMS)
        rstd = x.new_empty((*x.shape[:-1], 1), dtype=checks.compute_dtype(self))
        return checks.dense_like(x, self.out_dtype), checks.dense_like(rstd, None, self.norm == "layer"), rstd

    def reference(self) -> Results:
        call = RowNorm(**self._asdict())
        shift = None if self.shift is None else _over_tokens(self.shift, self.x)
        out, _, mean, rstd = call._replace(scale=_over_tokens(self.scale, self.x), shift=shift).reference()
        return out, mean, rstd


class AdaLayerNormGrad(NamedTuple):
    dy: Tensor
    x: Tensor
    rstd: Tensor
    mean: Tensor | None
    scale: Tensor
    gamma: Tensor | None = None
    beta: Tensor | None = None
    scale_offset: float = 1.0
    output_mask: Sequence[bool] = (True,) * 5

    def allocate(self) -> Outputs:
        x = self.x
        _check_operands(x, self.scale, gamma=self.gamma, beta=self.beta)
        checks.check_shape("dy", self.dy, x.shape, "x")
        checks.check_statistics((*x.shape[:-1], 1), self.rstd, self.mean)
        operands = zip((x, self.scale, self.scale, self.gamma, self.beta), self.output_mask, strict=True)
        return tuple(checks.gradient_like(operand, wanted, x) for operand, wanted in operands)

    def reference(self) -> Results:
        scale = _over_tokens(self.scale, self.x)
        pd_x, _, _, *others = RowNormGrad(
            self.dy,
            x=self.x,
            rstd=self.rstd,
            mean=self.mean,
            scale=scale,
            weight=self.gamma,
            bias=self.beta,
            scale_offset=self.scale_offset,
            shift_shared_axes=shared_axes(scale),
            shift_dtype=scale.dtype,
            output_mask=(self.output_mask[0], False, False, *self.output_mask[1:]),
        ).reference()
        return pd_x, *others


def _save(ctx: Any, call: AdaLayerNorm, outputs: Outputs) -> None:
    _, mean, rstd = outputs
    ctx.epsilon, ctx.scale_offset = call.epsilon, call.scale_offset
    ctx.mark_non_differentiable(mean, rstd)
    ctx.save_for_backward(
        call.x, rstd, mean if call.norm == "layer" else None, call.scale, call.weight, call.bias
    )


def _backward(ctx: Any, dy: Tensor, *statistic_grads: None) -> Results:
    x, rstd, mean, *factors = ctx.saved_tensors
    rstd, mean = statistics_for_backward(x, rstd, mean, ctx.epsilon)
    return ADA_LAYER_NORM_GRAD(dy, x, rstd, mean, *factors, ctx.scale_offset, ctx.needs_input_grad[:5])


ADA_LAYER_NORM = register(
    Operator("ada_layer_norm", AdaLayerNorm, ("out", "mean", "rstd"), Derivative(_save, _backward))
)
ADA_LAYER_NORM_GRAD = register(
    Operator("ada_layer_norm_grad", AdaLayerNormGrad, ("pd_x", "pd_scale", "pd_shift", "pd_gamma", "pd_beta"))
)
