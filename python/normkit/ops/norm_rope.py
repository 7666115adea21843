"""The maths of NkNormRope and NkNormRopeGrad."""

from typing import Any

import torch
from torch import Tensor

from normkit.declarations import norm_rope as declared
from normkit.ops import checks
from normkit.ops.operator import Operator, Results
from normkit.ops.row_maths import affine, normalise
from normkit.ops.row_norm import ROW_NORM_GRAD


def _pairs(values: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second channel of each pair."""
    if interleaved:
        return values[..., 0::2], values[..., 1::2]
    half = values.shape[-1] // 2
    return values[..., :half], values[..., half:]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, width: int, back: bool = False) -> Tensor:
    """Turns x's first ``width`` channels, in x's dtype. ``back`` gives the transpose, for the gradient."""
    first, second = _pairs(x[..., :width], interleaved)
    cos_first = cos_second = cos.to(x.dtype)
    sin_first = sin_second = sin.to(x.dtype)
    if cos.shape[-1] == width:
        cos_first, cos_second = _pairs(cos_first, interleaved)
        sin_first, sin_second = _pairs(sin_first, interleaved)
    if back:
        sin_first, sin_second = -sin_second, -sin_first
    turned = [first * cos_first - second * sin_first, second * cos_second + first * sin_second]
    return torch.cat([torch.stack(turned, -1 if interleaved else -2).flatten(-2), x[..., width:]], -1)


def _rotary_width(call: Any) -> int:
    width: int = call[0].shape[-1] if call.rotary_dim == -1 else call.rotary_dim
    return width


def _rows(heads: Tensor, across_heads: bool) -> Tensor:
    return heads.flatten(-2) if across_heads else heads


def _norm_rope(call: Any) -> Results:
    heads, mean, rstd = call.x.to(checks.compute_dtype(call)), None, None
    if call.norm != "none":
        rows = _rows(heads, call.across_heads)
        x_hat, mean, rstd = normalise(rows, call.epsilon, centred=call.norm == "layer")
        heads = affine(x_hat, call.weight, call.bias).reshape(heads.shape)
    return rotate(heads, call.cos, call.sin, call.interleaved, _rotary_width(call)), mean, rstd


def _norm_rope_grad(call: Any) -> Results:
    grad = call.grad.to(checks.compute_dtype(call))
    grad = rotate(grad, call.cos, call.sin, call.interleaved, _rotary_width(call), back=True)
    want_x, want_weight, want_bias = call.output_mask
    grad = _rows(grad, call.across_heads)
    x, rstd, mean = (
        None if t is None else _rows(t, call.across_heads) for t in (call.x, call.rstd, call.mean)
    )
    # After the rotation is undone this is a plain norm, and a bias is a shift that all rows share.
    as_rows = ROW_NORM_GRAD.arguments(
        grad,
        x=x,
        rstd=rstd,
        mean=mean,
        weight=call.weight,
        shift_shared_axes=range(grad.dim() - 1),
        shift_dtype=call.bias_dtype,
        output_mask=(want_x, False, False, False, want_bias, want_weight, False),
    )
    pd_x, _, _, _, pd_bias, pd_weight, _ = ROW_NORM_GRAD.reference(as_rows)
    return pd_x, pd_weight, pd_bias


NORM_ROPE = Operator(declared.NORM_ROPE, _norm_rope)
NORM_ROPE_GRAD = Operator(declared.NORM_ROPE_GRAD, _norm_rope_grad)
