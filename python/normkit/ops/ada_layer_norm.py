"""The maths of NkAdaLayerNorm and NkAdaLayerNormGrad, which is that of the row norm."""

from typing import Any

from torch import Tensor

from normkit.declarations import ada_layer_norm as declared
from normkit.ops.operator import Operator, Results
from normkit.ops.row_norm import ROW_NORM, ROW_NORM_GRAD
from normkit.ops.rules import Operand, shared_axes


def _over_tokens(modulation: Any, x: Tensor) -> Any:
    """Scale or shift with x's rank, so that it broadcasts over the tokens."""
    return modulation.unsqueeze(-2) if modulation is not None and modulation.dim() < x.dim() else modulation


def _ada_layer_norm(call: Any) -> Results:
    call = call._replace(scale=_over_tokens(call.scale, call.x), shift=_over_tokens(call.shift, call.x))
    out, _, mean, rstd = ROW_NORM.reference(ROW_NORM.arguments(**call._asdict()))
    return out, mean, rstd


def _ada_layer_norm_grad(call: Any) -> Results:
    scale = _over_tokens(call.scale, call.x)
    as_rows = ROW_NORM_GRAD.arguments(
        call.dy,
        x=call.x,
        rstd=call.rstd,
        mean=call.mean,
        scale=scale,
        weight=call.gamma,
        bias=call.beta,
        scale_offset=call.scale_offset,
        shift_shared_axes=shared_axes(Operand("scale", scale.shape), Operand("x", call.x.shape)),
        shift_dtype=scale.dtype,
        output_mask=(call.output_mask[0], False, False, *call.output_mask[1:]),
    )
    pd_x, _, _, *others = ROW_NORM_GRAD.reference(as_rows)
    return pd_x, *others


ADA_LAYER_NORM = Operator(declared.ADA_LAYER_NORM, _ada_layer_norm)
ADA_LAYER_NORM_GRAD = Operator(declared.ADA_LAYER_NORM_GRAD, _ada_layer_norm_grad)
