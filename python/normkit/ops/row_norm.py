"""The maths of NkRowNorm and NkRowNormGrad."""

from typing import Any

from normkit.declarations import row_norm as declared
from normkit.ops import checks
from normkit.ops.operator import Operator, Results
from normkit.ops.row_maths import affine, normalise, normalise_grad
from normkit.ops.rules import Operand, shared_along


def _row_norm(call: Any) -> Results:
    dtype, total = checks.compute_dtype(call), None
    rows = call.x.to(dtype)
    if call.y is not None:
        total = (rows + affine(call.y.to(dtype), call.gate)).to(call.x.dtype)
        rows = total.to(dtype)
    if call.norm == "none":
        return None, total, None, None
    x_hat, mean, rstd = normalise(rows, call.epsilon, centred=call.norm == "layer")
    multiplier = None if call.scale is None else call.scale_offset + call.scale.to(dtype)
    return affine(affine(x_hat, call.weight, call.bias), multiplier, call.shift), total, mean, rstd


def _row_norm_grad(call: Any) -> Results:
    want_x, want_y, want_gate, want_scale, want_shift, want_weight, want_bias = call.output_mask
    dtype = checks.compute_dtype(call)
    pd_x = grad = call.grad.to(dtype)
    pd_y = pd_gate = pd_scale = pd_shift = pd_weight = pd_bias = None
    if call.x is not None and call.rstd is not None:
        x_hat = (call.x.to(dtype) if call.mean is None else call.x.to(dtype) - call.mean) * call.rstd
        grad_affine = grad if call.scale is None else grad * (call.scale_offset + call.scale.to(dtype))
        pd_x = normalise_grad(
            affine(grad_affine, call.weight), x_hat, call.rstd, centred=call.mean is not None
        )
        pd_x = affine(pd_x, None, call.grad_total)
        if want_scale and call.scale is not None:
            pd_scale = (grad * affine(x_hat, call.weight, call.bias)).sum_to_size(call.scale.shape)
        if want_shift and call.shift_dtype is not None:
            pd_shift = grad.sum_to_size(*shared_along(Operand("grad", grad.shape), call.shift_shared_axes))
        if want_weight and call.weight is not None:
            pd_weight = (grad_affine * x_hat).sum_to_size(call.weight.shape)
        if want_bias and call.bias is not None:
            pd_bias = grad_affine.sum_to_size(call.bias.shape)
    if want_y and call.y_dtype is not None:
        pd_y = affine(pd_x, call.gate)
    if want_gate and call.gate is not None and call.y is not None:
        pd_gate = affine(pd_x, call.y).sum_to_size(call.gate.shape)
    return pd_x if want_x else None, pd_y, pd_gate, pd_scale, pd_shift, pd_weight, pd_bias


ROW_NORM = Operator(declared.ROW_NORM, _row_norm)
ROW_NORM_GRAD = Operator(declared.ROW_NORM_GRAD, _row_norm_grad)
