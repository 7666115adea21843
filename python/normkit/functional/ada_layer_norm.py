"""normkit.ada_layer_norm."""

import torch
from torch import Tensor

from normkit.functional import plain
from normkit.functional.arguments import explain
from normkit.functional.layout import run_on_rows
from normkit.ops import checks
from normkit.ops.row_norm import ROW_NORM


@plain.scripted_as(plain.ada_layer_norm)
def ada_layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    norm: str = "layer",
    scale_offset: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``(norm(x) * weight + bias) * (scale_offset + scale) + shift``, fused, forward and backward.

    Each tensor may have its own dtype. The arithmetic is float32 and is rounded once.

    Args:
        x: ``[B..., S, H]``, of 2 to 8 axes. It is normalised over H.
        scale: ``[B..., H]`` (which means ``[B..., 1, H]``), ``[H]``, or of x's rank and broadcastable
            to it, such as the per-token ``[B..., S, H]``.
        shift: Any of the same shapes.
        weight: ``[H]``.
        bias: ``[H]``.
        eps: Added to the variance.
        norm: "layer", or "rms" to leave the mean in.
        scale_offset: 0.0 if the caller has already added the 1 to scale.
        out_dtype: The result's dtype. The default is x's, under autocast too.
    """
    if plain.needs_plain_pytorch(x, scale, shift, weight, bias):
        return plain.ada_layer_norm(x, scale, shift, weight, bias, eps, norm, scale_offset, out_dtype)
    try:
        checks.check_rank("x", x, 2)
        if scale is None:
            raise TypeError("scale must be a Tensor, got NoneType")
        others = weight, bias, eps, norm, scale_offset, out_dtype
        return run_on_rows(ROW_NORM, (x, None, None, scale, shift), others, keep_order=False)[0]
    except Exception:
        explain(ada_layer_norm, locals())
        raise
