"""NkAdaLayerNormGrad: every gradient of adaptive layer norm in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.cpu import ada_layer_norm as cpu
from normkit.ops import checks
from normkit.ops.operator import Gradients, Operator, Outputs
from normkit.ops.registration import register
from normkit.ops.row_norm import affine, normalise_grad


def is_modulation_shape(shape: torch.Size, x_shape: torch.Size) -> bool:
    """Whether the operators take a scale of this shape: [B..., H], [B..., 1, H] or x's own."""
    *batch, _, width = x_shape
    if len(shape) != len(x_shape):
        return len(shape) == len(x_shape) - 1 and shape == (*batch, width)
    return shape == (*batch, 1, width) or shape == x_shape


def check_modulation(x: Tensor, scale: Tensor) -> None:
    checks.check_rank("x", x, 2)
    if not is_modulation_shape(scale.shape, x.shape):
        *batch, _, width = x.shape
        raise ValueError(
            f"scale must be {[*batch, width]}, {[*batch, 1, width]} or {list(x.shape)} to match x, "
            f"got {list(scale.shape)}"
        )


def over_tokens(modulation: Tensor, x: Tensor) -> Tensor:
    """Scale or shift with x's rank, so that it broadcasts over the tokens."""
    return modulation.unsqueeze(-2) if modulation.dim() < x.dim() else modulation


def _allocate(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    scale_offset: float,
    output_mask: Sequence[bool],
) -> Outputs:
    checks.check_floats(x=x, dy=dy, rstd=rstd, mean=mean, scale=scale, gamma=gamma, beta=beta)
    check_modulation(x, scale)
    checks.check_shape("dy", dy, x.shape, "x")
    *rows, width = x.shape
    for name, statistic in (("rstd", rstd), ("mean", mean)):
        checks.check_shape(name, statistic, (*rows, 1), "x")
        checks.check_dtype(name, statistic, torch.float32, torch.float64)
    checks.check_shape("gamma", gamma, (width,), "x")
    checks.check_shape("beta", beta, (width,), "x")
    checks.check_mask(output_mask, 5)
    return tuple(map(checks.gradient_like, (x, scale, scale, gamma, beta), output_mask, (x,) * 5))


def _reference(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    scale_offset: float,
    output_mask: Sequence[bool],
) -> Gradients:
    dtype = checks.compute_dtype(dy, x, rstd, mean, scale, gamma, beta)
    dy, x, scale = dy.to(dtype), x.to(dtype), over_tokens(scale.to(dtype), x)
    x_hat = (x if mean is None else x - mean) * rstd
    grad_affine = dy * (scale_offset + scale)
    want_x, want_scale, want_shift, want_gamma, want_beta = output_mask
    centred = mean is not None
    return (
        normalise_grad(affine(grad_affine, gamma, None), x_hat, rstd, centred=centred) if want_x else None,
        (dy * affine(x_hat, gamma, beta)).sum_to_size(scale.shape) if want_scale else None,
        dy.sum_to_size(scale.shape) if want_shift else None,
        (grad_affine * x_hat).sum_to_size(gamma.shape) if want_gamma and gamma is not None else None,
        grad_affine.sum_to_size(beta.shape) if want_beta and beta is not None else None,
    )


ADA_LAYER_NORM_GRAD = register(
    Operator(
        name="ada_layer_norm_grad",
        schema="(Tensor dy, Tensor x, Tensor rstd, Tensor? mean, Tensor scale, Tensor? gamma=None, "
        "Tensor? beta=None, float scale_offset=1.0, bool[] output_mask=[True, True, True, True, True]) "
        "-> (Tensor pd_x, Tensor pd_scale, Tensor pd_shift, Tensor pd_gamma, Tensor pd_beta)",
        allocate=_allocate,
        reference=_reference,
        cpu=cpu.backward,
    )
)
