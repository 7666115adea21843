"""NkSoftmaxV2 and NkLogSoftmaxV2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.ops.checks import widened
from normkit.ops.operator import Derivative, Gradients, Operator, Outputs
from normkit.ops.registration import register
from normkit.ops.softmax_grad import LOG_SOFTMAX_GRAD, SOFTMAX_GRAD, check_operands, listed_axis


def _allocate_softmax(x: Tensor, axes: Sequence[int], half_to_float: bool) -> Outputs:
    check_operands("axes", axes, x=x)
    widens = half_to_float and x.dtype == torch.float16
    return (x.new_empty(x.shape, dtype=torch.float32 if widens else x.dtype),)


def _allocate_log_softmax(logits: Tensor, axes: Sequence[int]) -> Outputs:
    check_operands("axes", axes, logits=logits)
    return (logits.new_empty(logits.shape),)


def _save(ctx: Any, outputs: Outputs, x: Tensor, axes: Sequence[int], *_: bool) -> None:
    ctx.axes = axes
    ctx.save_for_backward(*outputs)


def _softmax_backward(ctx: Any, dy: Tensor) -> Gradients:
    # After half_to_float this is float32, and autograd rounds it to x's dtype.
    return [SOFTMAX_GRAD.overload(*ctx.saved_tensors, dy, ctx.axes)]


def _log_softmax_backward(ctx: Any, dy: Tensor) -> Gradients:
    return [LOG_SOFTMAX_GRAD.overload(dy, *ctx.saved_tensors, ctx.axes)]


SOFTMAX_V2 = register(
    Operator(
        name="softmax_v2",
        schema="(Tensor x, int[] axes=[-1], bool half_to_float=False) -> (Tensor y)",
        allocate=_allocate_softmax,
        reference=lambda x, axes, _: (widened(x).softmax(listed_axis(axes)),),
        derivative=Derivative(_save, _softmax_backward),
    )
)

LOG_SOFTMAX_V2 = register(
    Operator(
        name="log_softmax_v2",
        schema="(Tensor logits, int[] axes=[-1]) -> (Tensor logsoftmax)",
        allocate=_allocate_log_softmax,
        reference=lambda logits, axes: (widened(logits).log_softmax(listed_axis(axes)),),
        derivative=Derivative(_save, _log_softmax_backward),
    )
)
