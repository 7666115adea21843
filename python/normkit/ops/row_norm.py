"""NkRowNorm and NkRowNormGrad: a gated residual, a norm and a modulation, each of which may be left out.

total = x + gate * y
out = (norm(total) * weight + bias) * (scale_offset + scale) + shift
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._torch_internals import surely
from normkit.ops import checks
from normkit.ops.operator import Derivative, Operator, Outputs, Results
from normkit.ops.registration import register
from normkit.ops.row_maths import affine, normalise, normalise_grad, statistics_for_backward

NORMS = ("layer", "rms")
MAX_ROW_RANK = 5


def fits_rows(name: str, shape: Sequence[int], x_shape: Sequence[int]) -> bool:
    """The shape rule of gate, scale and shift: x's with 1 on any axis, but only a gate on the last."""
    return checks.broadcasts_to(shape, x_shape) and (
        name == "gate" or checks.same_sizes(shape[-1:], x_shape[-1:])
    )


def shared_shapes(name: str, x_shape: Sequence[int]) -> str:
    """That rule in words."""
    return f"{list(x_shape)} with 1 on any axis{' but the last' * (name != 'gate')}"


def _check_operands(source: str, rows: Tensor, call: "RowNorm | RowNormGrad", shift: Tensor | None) -> None:
    """What the two operators share. ``rows`` is the first argument, which is named ``source``."""
    checks.check_rank(source, rows, 1, MAX_ROW_RANK)
    checks.check_shape("y", call.y, rows.shape, source)
    for name, operand in (("gate", call.gate), ("scale", call.scale), ("shift", shift)):
        if operand is not None and not fits_rows(name, operand.shape, rows.shape):
            raise ValueError(
                f"{name} must be {shared_shapes(name, rows.shape)}, to match {source}, "
                f"got {list(operand.shape)}"
            )
    checks.check_shape("weight", call.weight, rows.shape[-1:], source)
    checks.check_shape("bias", call.bias, rows.shape[-1:], source)


class RowNorm(NamedTuple):
    x: Tensor
    y: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    epsilon: float = 1e-5
    norm: str = "layer"
    scale_offset: float = 1.0
    out_dtype: torch.dtype | None = None

    def allocate(self) -> Outputs:
        x, normalises = self.x, self.norm != "none"
        _check_operands("x", x, self, self.shift)
        checks.check_choice("norm", self.norm, (*NORMS, "none"))
        if self.y is None:
            checks.check_absent("without y", gate=self.gate)
        if not normalises:
            if self.y is None:
                raise ValueError("y must be given when norm is 'none', got None")
            unused = {"scale": self.scale, "shift": self.shift, "weight": self.weight, "bias": self.bias}
            checks.check_absent("when norm is 'none'", **unused)
        statistics, dtype = (*x.shape[:-1], 1), checks.compute_dtype(self)
        return (
            checks.dense_like(x, self.out_dtype, normalises),
            checks.dense_like(x, None, self.y is not None),
            x.new_empty(statistics if self.norm == "layer" else 0, dtype=dtype),
            x.new_empty(statistics if normalises else 0, dtype=dtype),
        )

    def reference(self) -> Results:
        dtype, total = checks.compute_dtype(self), None
        rows = self.x.to(dtype)
        if self.y is not None:
            total = (rows + affine(self.y.to(dtype), self.gate)).to(self.x.dtype)
            rows = total.to(dtype)
        if self.norm == "none":
            return None, total, None, None
        x_hat, mean, rstd = normalise(rows, self.epsilon, centred=self.norm == "layer")
        multiplier = None if self.scale is None else self.scale_offset + self.scale.to(dtype)
        return affine(affine(x_hat, self.weight, self.bias), multiplier, self.shift), total, mean, rstd


class RowNormGrad(NamedTuple):
    """x is what was normalised, and grad is out's gradient. Without x there was no norm, and grad is total's.

    The gradients of y and shift do not depend on their values, so the attributes describe those two. y itself
    is passed only for the gate's gradient.
    """

    grad: Tensor
    grad_total: Tensor | None = None
    x: Tensor | None = None
    rstd: Tensor | None = None
    mean: Tensor | None = None
    y: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale_offset: float = 1.0
    shift_shared_axes: Sequence[int] = ()
    shift_dtype: torch.dtype | None = None
    y_dtype: torch.dtype | None = None
    output_mask: Sequence[bool] = (True,) * 7

    def shift_shape(self) -> list[int]:
        return [1 if axis in self.shift_shared_axes else size for axis, size in enumerate(self.grad.shape)]

    def allocate(self) -> Outputs:
        grad, x = self.grad, self.x
        _check_operands("grad", grad, self, None)
        if x is None:
            unused = ("grad_total", "rstd", "mean", "scale", "weight", "bias", "shift_dtype")
            checks.check_absent("without x", **{name: getattr(self, name) for name in unused})
        else:
            checks.check_shape("x", x, grad.shape, "grad")
            checks.check_shape("grad_total", self.grad_total, x.shape, "x")
            checks.check_dtype("grad_total", self.grad_total, x.dtype)
            checks.check_statistics((*x.shape[:-1], 1), self.rstd, self.mean)
        if self.gate is None or self.y_dtype is None:
            checks.check_absent("without both gate and y_dtype", y=self.y)
        else:
            checks.check_dtype("y", self.y, self.y_dtype)
        if not all(0 <= axis < grad.dim() - 1 for axis in self.shift_shared_axes):
            raise ValueError(
                f"shift_shared_axes must count from 0 and leave out the last axis of grad "
                f"{list(grad.shape)}, got {list(self.shift_shared_axes)}"
            )
        want_x, want_y, want_gate, want_scale, want_shift, want_weight, want_bias = self.output_mask
        return (
            checks.gradient_like(grad if x is None else x, want_x, grad),
            checks.gradient_of_unseen(grad.shape, self.y_dtype, want_y, grad),
            checks.gradient_like(self.gate, want_gate and self.y is not None, grad),
            checks.gradient_like(self.scale, want_scale, grad),
            checks.gradient_of_unseen(self.shift_shape(), self.shift_dtype, want_shift, grad),
            checks.gradient_like(self.weight, want_weight, grad),
            checks.gradient_like(self.bias, want_bias, grad),
        )

    def reference(self) -> Results:
        want_x, want_y, want_gate, want_scale, want_shift, want_weight, want_bias = self.output_mask
        dtype = checks.compute_dtype(self)
        pd_x = grad = self.grad.to(dtype)
        pd_y = pd_gate = pd_scale = pd_shift = pd_weight = pd_bias = None
        if self.x is not None and self.rstd is not None:
            x_hat = (self.x.to(dtype) if self.mean is None else self.x.to(dtype) - self.mean) * self.rstd
            grad_affine = grad if self.scale is None else grad * (self.scale_offset + self.scale.to(dtype))
            pd_x = normalise_grad(
                affine(grad_affine, self.weight), x_hat, self.rstd, centred=self.mean is not None
            )
            pd_x = affine(pd_x, None, self.grad_total)
            if want_scale and self.scale is not None:
                pd_scale = (grad * affine(x_hat, self.weight, self.bias)).sum_to_size(self.scale.shape)
            if want_shift and self.shift_dtype is not None:
                pd_shift = grad.sum_to_size(self.shift_shape())
            if want_weight and self.weight is not None:
                pd_weight = (grad_affine * x_hat).sum_to_size(self.weight.shape)
            if want_bias and self.bias is not None:
                pd_bias = grad_affine.sum_to_size(self.bias.shape)
        if want_y and self.y_dtype is not None:
            pd_y = affine(pd_x, self.gate)
        if want_gate and self.gate is not None and self.y is not None:
            pd_gate = affine(pd_x, self.y).sum_to_size(self.gate.shape)
        return pd_x if want_x else None, pd_y, pd_gate, pd_scale, pd_shift, pd_weight, pd_bias


def shared_axes(operand: Tensor) -> list[int]:
    """The axes along which x's rows share a row of the operand."""
    return [axis for axis, size in enumerate(operand.shape[:-1]) if surely(size == 1)]


def _sharing_of_shift(shift: Tensor, x: Tensor) -> tuple[list[int], bool]:
    """The axes that shift's gradient is summed over, and whether that sum changes nothing."""
    axes = shared_axes(shift)
    single = [axis for axis in axes if surely(x.shape[axis] == 1)]
    if not hasattr(shift, "placements"):
        return axes, single == axes
    # A DTensor may split an axis of size 1, which leaves a rank no row. The gradient must lie as shift does.
    split = {getattr(placement, "dim", None) for placement in shift.placements}
    axes = [axis for axis in axes if axis not in single or axis not in split]
    return axes, not axes


def _save(ctx: Any, call: RowNorm, outputs: Outputs) -> None:
    out, total, mean, rstd = outputs
    x, y, shift, normalises = call.x, call.y, call.shift, call.norm != "none"
    ctx.mark_non_differentiable(mean, rstd, *[total] * (y is None), *[out] * (not normalises))
    ctx.epsilon, ctx.scale_offset = call.epsilon, call.scale_offset
    ctx.y_dtype = None if y is None else y.dtype
    ctx.shift_dtype = None if shift is None else shift.dtype
    ctx.shift_axes, ctx.shift_is_whole = ([], False) if shift is None else _sharing_of_shift(shift, x)
    # The native path saves the same in the same order, since a recomputation may take the other path.
    ctx.save_for_backward(
        (x if y is None else total) if normalises else None,
        rstd if normalises else None,
        mean if call.norm == "layer" else None,
        y if ctx.needs_input_grad[2] else None,
        call.gate,
        call.scale,
        call.weight,
        call.bias,
    )


def _backward(ctx: Any, grad_out: Tensor | None, grad_total: Tensor, *_: None) -> Results:
    x, rstd, mean, y, gate, scale, weight, bias = ctx.saved_tensors
    want_x, want_y, want_gate, want_scale, want_shift, want_weight, want_bias = ctx.needs_input_grad[:7]
    # As torch.add does, this hands one tensor to several inputs, and asks the kernel for no mere copy.
    y_as_x = want_y and gate is None and ctx.y_dtype == (grad_total if grad_out is None else x).dtype
    residual = {"y": y, "gate": gate, "y_dtype": ctx.y_dtype}
    if grad_out is None:
        mask = [False, want_y and not y_as_x, want_gate, False, False, False, False]
        grads = ROW_NORM_GRAD(grad_total, **residual, output_mask=mask) if any(mask) else [None] * 3
        return grad_total, grad_total if y_as_x else grads[1], grads[2]
    shift_as_out = ctx.shift_is_whole and ctx.shift_dtype == grad_out.dtype
    mask = [want_x or y_as_x, want_y and not y_as_x, want_gate, want_scale]
    mask += [want_shift and not shift_as_out, want_weight, want_bias]
    if not any(mask):
        return None, None, None, None, grad_out
    rstd, mean = statistics_for_backward(x, rstd, mean, ctx.epsilon)
    pd_x, pd_y, pd_gate, pd_scale, pd_shift, *pd_affine = ROW_NORM_GRAD(
        *(grad_out, grad_total, x, rstd, mean),
        **residual,
        scale=scale,
        weight=weight,
        bias=bias,
        scale_offset=ctx.scale_offset,
        shift_shared_axes=ctx.shift_axes,
        shift_dtype=ctx.shift_dtype,
        output_mask=mask,
    )
    return (
        pd_x,
        pd_x if y_as_x else pd_y,
        pd_gate,
        pd_scale,
        grad_out if shift_as_out else pd_shift,
        *pd_affine,
    )


ROW_NORM = register(
    Operator("row_norm", RowNorm, ("out", "total", "mean", "rstd"), Derivative(_save, _backward))
)
ROW_NORM_GRAD = register(
    Operator(
        "row_norm_grad",
        RowNormGrad,
        ("pd_x", "pd_y", "pd_gate", "pd_scale", "pd_shift", "pd_weight", "pd_bias"),
    )
)
