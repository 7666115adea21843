"""normkit.norm_rope."""

from typing import Any

import torch
from torch import Tensor

from normkit.declarations.norm_rope import MAX_HEAD
from normkit.functional import arguments, plain
from normkit.functional.layout import run_on_rows
from normkit.ops import checks
from normkit.ops.norm_rope import NORM_ROPE, rotate
from normkit.ops.row_norm import ROW_NORM
from normkit.ops.rules import Operand, rotates


@plain.scripted_as(plain.norm_rope)
def norm_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    norm: str | None = "rms",
    interleaved: bool = True,
    rotary_dim: int | None = None,
    across_heads: bool = False,
) -> Tensor:
    """A query or key norm and the rotary embedding after it, fused, forward and backward.

    With ``z = norm(x) * weight + bias`` the result is ``z * cos + turned(z) * sin`` in x's dtype, where a
    pair of channels (a, b) turns into (-b, a). The arithmetic is float32 and is rounded once.

    Args:
        x: Its last axis is a head of D channels, as in ``[B, S, N, D]`` or ``[B, N, S, D]``.
        cos: Broadcasts against x's other axes. Its last axis has an entry for each turned channel, or for
            each pair. It may be a view, such as a complex table's ``.real``.
        sin: The same.
        weight: ``[D]``, or ``[N * D]`` across heads.
        bias: The same.
        eps: Added to the variance.
        norm: "rms", "layer", or None to rotate only.
        interleaved: Whether a pair is two neighbours. If not, channel i pairs with i + rotary_dim / 2.
        rotary_dim: How many of the leading channels turn. The default is all.
        across_heads: Normalise over the last two axes.
    """
    if plain.needs_plain_pytorch(x, cos, sin, weight, bias):
        return plain.norm_rope(x, cos, sin, weight, bias, eps, norm, interleaved, rotary_dim, across_heads)
    try:
        checks.check_choice("norm", norm, ("layer", "rms", None))
        if rotary_dim is not None and rotary_dim < 0:
            raise ValueError(f"rotary_dim must not be negative, got {rotary_dim}")
        across = norm is not None and across_heads
        tables, width = arguments.tables_for(x, cos, sin), -1 if rotary_dim is None else rotary_dim
        others = weight, bias, eps, "none" if norm is None else norm, interleaved, width, across
        if x.dim() > 0 and x.shape[-1] > MAX_HEAD:
            return _wide_head(x, *tables, *others)
        return run_on_rows(NORM_ROPE, (x, *tables), others, keep_order=True, row_axes=2 if across else 1)[0]
    except Exception:
        arguments.explain(norm_rope, locals())
        raise


def _wide_head(x: Tensor, cos: Tensor, sin: Tensor, *others: Any) -> Tensor:
    """The operator's first result for a head of more channels than it takes."""
    weight, bias, eps, norm, interleaved, rotary_dim, across_heads = others
    width = x.shape[-1] if rotary_dim == -1 else rotary_dim
    cos, sin = arguments.padded(cos, x.dim(), 0), arguments.padded(sin, x.dim(), 0)
    checks.check_floats(x=x, cos=cos, sin=sin)
    checks.check_storage(x=x, cos=cos, sin=sin)
    rotates(Operand("cos", cos.shape), Operand("x", x.shape), width)
    checks.check_shape("sin", sin, cos.shape, "cos")
    if interleaved and width == x.shape[-1] and width % 16 == 0 and not across_heads:
        # No pair crosses a cut, so this is a row of narrower heads, each with tables of its own.
        head = next(size for size in (128, 64, 32, 16) if width % size == 0)
        like_x = [torch.unflatten(t, -1, (width // head, -1)) for t in (x, cos, sin)]
        others = weight, bias, eps, norm, True, -1, norm != "none"
        return run_on_rows(NORM_ROPE, like_x, others, keep_order=True, row_axes=2)[0].flatten(-2)
    if norm == "none":
        checks.check_absent("without a norm", weight=weight, bias=bias)
        heads = checks.widened(x)
    else:
        rows = x.flatten(-2) if across_heads else x
        others = weight, bias, eps, norm, 1.0, checks.compute_dtype([x])
        heads = run_on_rows(ROW_NORM, (rows, None, None, None, None), others, keep_order=False)[0]
    return rotate(heads.view(x.shape), cos, sin, interleaved, width).to(x.dtype)
