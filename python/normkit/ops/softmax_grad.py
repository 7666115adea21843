"""NkSoftmaxGrad, NkLogSoftmaxGrad and NkConfusionSoftmaxGrad. Each takes its forward's output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.ops import checks
from normkit.ops.checks import widened
from normkit.ops.operator import Operator, Outputs
from normkit.ops.registration import register


def listed_axis(axes: Sequence[int]) -> int:
    """As in CANN, an empty list means the last axis."""
    return axes[0] if axes else -1


def check_operands(axes_name: str, axes: Sequence[int], **tensors: Tensor) -> None:
    """The tensors have one shape and one dtype, and ``axes`` names one of their axes."""
    checks.check_floats(**tensors)
    first_name, first = next(iter(tensors.items()))
    checks.check_rank(first_name, first, 1)
    checks.check_alike(**tensors)
    if len(axes) > 1:
        raise ValueError(f"{axes_name} must hold one axis, got {list(axes)}")
    checks.wrap_axis(axes_name, listed_axis(axes), first.dim())


def _allocate_softmax_grad(softmax: Tensor, grad_softmax: Tensor, axes: Sequence[int]) -> Outputs:
    check_operands("axes", axes, softmax=softmax, grad_softmax=grad_softmax)
    return (softmax.new_empty(softmax.shape),)


def _softmax_grad(softmax: Tensor, grad_softmax: Tensor, axes: Sequence[int]) -> Outputs:
    softmax, grad = widened(softmax), widened(grad_softmax)
    return (softmax * (grad - (grad * softmax).sum(listed_axis(axes), keepdim=True)),)


def _allocate_log_softmax_grad(grad: Tensor, x: Tensor, axis: Sequence[int]) -> Outputs:
    check_operands("axis", axis, grad=grad, x=x)
    return (x.new_empty(x.shape),)


def _log_softmax_grad(grad: Tensor, x: Tensor, axis: Sequence[int]) -> Outputs:
    grad = widened(grad)
    return (grad - widened(x).exp() * grad.sum(listed_axis(axis), keepdim=True),)


def _allocate_confusion(grad: Tensor, x: Tensor) -> Outputs:
    checks.check_floats(grad=grad, x=x)
    checks.check_dtype("x", x, grad.dtype)
    checks.check_rank("grad", grad, 1)
    checks.check_rank("x", x, 1)
    try:
        shape = torch.broadcast_shapes(grad.shape, x.shape)  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise ValueError(f"x must broadcast with grad {list(grad.shape)}, got {list(x.shape)}") from None
    return (grad.new_empty(shape),)


def _confusion(grad: Tensor, x: Tensor) -> Outputs:
    grad = widened(grad)
    product = grad * widened(x)
    return (grad.expand_as(product) - product.sum(-1, keepdim=True),)


SOFTMAX_GRAD = register(
    Operator(
        name="softmax_grad",
        schema="(Tensor softmax, Tensor grad_softmax, int[] axes=[-1]) -> (Tensor grad_x)",
        allocate=_allocate_softmax_grad,
        reference=_softmax_grad,
    )
)

LOG_SOFTMAX_GRAD = register(
    Operator(
        name="log_softmax_grad",
        schema="(Tensor grad, Tensor x, int[] axis=[-1]) -> (Tensor y)",
        allocate=_allocate_log_softmax_grad,
        reference=_log_softmax_grad,
    )
)

CONFUSION_SOFTMAX_GRAD = register(
    Operator(
        name="confusion_softmax_grad",
        schema="(Tensor grad, Tensor x) -> (Tensor y)",
        allocate=_allocate_confusion,
        reference=_confusion,
    )
)
