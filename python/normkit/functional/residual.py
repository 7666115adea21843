"""normkit.gated_residual and normkit.residual_norm."""

import torch
from torch import Tensor

from normkit.functional import plain
from normkit.functional.arguments import explain
from normkit.functional.layout import run_on_rows
from normkit.ops.row_norm import ROW_NORM


@plain.scripted_as(plain.gated_residual)
def gated_residual(x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
    """``x + gate * y`` in x's dtype, fused, forward and backward.

    Args:
        x: ``[B..., S, H]``, the residual stream.
        y: The branch's output, of x's shape. It may have its own dtype.
        gate: Any shape that `ada_layer_norm` takes for scale. Its last axis may also be 1.
    """
    if plain.needs_plain_pytorch(x, y, gate):
        return plain.gated_residual(x, y, gate)
    try:
        return run_on_rows(ROW_NORM, (x, y, gate, None, None), (None, None, 0.0, "none", 1.0, None), True)[1]
    except Exception:
        explain(gated_residual, locals())
        raise


@plain.scripted_as(plain.residual_norm)
def residual_norm(
    x: Tensor,
    y: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    norm: str = "layer",
    scale_offset: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """A gated residual and the norm that follows it, in one pass. Returns ``out, total``.

    ``total`` is `gated_residual` of x, y and gate. ``out`` is `ada_layer_norm` of total as it was stored,
    with the other arguments; without scale it is the plain norm.
    """
    if plain.needs_plain_pytorch(x, y, gate, scale, shift, weight, bias):
        return plain.residual_norm(x, y, gate, scale, shift, weight, bias, eps, norm, scale_offset, out_dtype)
    try:
        if y is None or norm == "none":
            raise ValueError("residual_norm needs both y and a norm")
        others = weight, bias, eps, norm, scale_offset, out_dtype
        out, total, _, _ = run_on_rows(ROW_NORM, (x, y, gate, scale, shift), others, keep_order=True)
    except Exception:
        explain(residual_norm, locals())
        raise
    return out.contiguous(), total
