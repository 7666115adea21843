"""The maths of the softmax family."""

from collections.abc import Sequence
from typing import Any

from normkit.declarations import softmax as declared
from normkit.ops.checks import widened
from normkit.ops.operator import Operator, Results


def _axis(axes: Sequence[int]) -> int:
    """As in CANN, an empty list means the last axis."""
    return axes[0] if axes else -1


def _softmax(call: Any) -> Results:
    return (widened(call.x).softmax(_axis(call.axes)),)


def _softmax_grad(call: Any) -> Results:
    softmax, grad = widened(call.softmax), widened(call.grad_softmax)
    return (softmax * (grad - (grad * softmax).sum(_axis(call.axes), keepdim=True)),)


def _log_softmax(call: Any) -> Results:
    return (widened(call.logits).log_softmax(_axis(call.axes)),)


def _log_softmax_grad(call: Any) -> Results:
    grad = widened(call.grad)
    return (grad - widened(call.x).exp() * grad.sum(_axis(call.axis), keepdim=True),)


def _confusion_softmax_grad(call: Any) -> Results:
    grad = widened(call.grad)
    weighted = grad * widened(call.x)
    return (grad.expand_as(weighted) - weighted.sum(-1, keepdim=True),)


SOFTMAX_V2 = Operator(declared.SOFTMAX_V2, _softmax)
SOFTMAX_GRAD = Operator(declared.SOFTMAX_GRAD, _softmax_grad)
LOG_SOFTMAX_V2 = Operator(declared.LOG_SOFTMAX_V2, _log_softmax)
LOG_SOFTMAX_GRAD = Operator(declared.LOG_SOFTMAX_GRAD, _log_softmax_grad)
CONFUSION_SOFTMAX_GRAD = Operator(declared.CONFUSION_SOFTMAX_GRAD, _confusion_softmax_grad)
