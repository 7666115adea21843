"""normkit.ada_layer_norm."""

import torch
from torch import Tensor

from normkit.functional import arguments, plain
from normkit.ops import checks
from normkit.ops.ada_layer_norm import ADA_LAYER_NORM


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
    if not torch.compiler.is_compiling():
        arguments.explain(ada_layer_norm, locals())
    checks.check_rank("x", x, 2)
    alike = shift is None or (shift.dtype == scale.dtype and shift.shape == scale.shape)
    if not (alike and _has_operator_shape(scale.shape, x.shape)):
        scale, shift = _to_one_form(x, scale, shift)
    return ADA_LAYER_NORM(x, scale, shift, weight, bias, eps, norm, scale_offset, out_dtype)[0]


def _has_operator_shape(shape: torch.Size, x_shape: torch.Size) -> bool:
    *batch, _, width = x_shape
    if len(shape) != len(x_shape):
        return len(shape) == len(x_shape) - 1 and shape == (*batch, width)
    return shape == (*batch, 1, width) or shape == x_shape


def _to_one_form(x: Tensor, scale: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Scale and shift with one dtype and one of the shapes that the operator takes."""
    checks.check_floats(x=x, scale=scale, shift=shift)
    operands = [_with_rank_of(x, "scale", scale)]
    if shift is not None:
        operands.append(_with_rank_of(x, "shift", shift))
    per_token = any(operand.shape[-2] != 1 for operand in operands)
    shape = x.shape if per_token else (*x.shape[:-2], 1, x.shape[-1])
    dtype = torch.promote_types(operands[0].dtype, operands[-1].dtype)
    if torch.is_grad_enabled() and any(t.requires_grad and t.shape != shape for t in operands):
        # Autograd sums the gradient over the expanded axes, so its terms must not be rounded yet.
        dtype = torch.promote_types(dtype, torch.float32)
    operands = [operand.to(dtype).expand(shape) for operand in operands]
    return operands[0], None if shift is None else operands[1]


def _with_rank_of(x: Tensor, name: str, modulation: Tensor) -> Tensor:
    view = modulation
    if modulation.dim() == 1:
        view = modulation[(None,) * (x.dim() - 1)]
    elif modulation.dim() == x.dim() - 1:
        view = modulation.unsqueeze(-2)
    if (
        view.dim() != x.dim()
        or view.shape[-1] != x.shape[-1]
        or any(size != 1 and size != full for size, full in zip(view.shape, x.shape, strict=True))
    ):
        *batch, _, width = x.shape
        per_sample = f"{[*batch, width]}, " if batch else ""
        raise ValueError(
            f"{name} must be {per_sample}[{width}], or {list(x.shape)} with 1 on any axis but the last, "
            f"to match x, got {list(modulation.shape)}"
        )
    return view
