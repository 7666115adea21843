"""The maths of the softmax family, and the kernels of PyTorch's that serve it on the CPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from normkit._torch_internals import log_softmax_backward, softmax_backward
from normkit.declarations import softmax as declared
from normkit.ops.checks import widened
from normkit.ops.operator import Operator, Outputs, Results

_BLOCK_FOR_EACH_THREAD = 1 << 17
_LEAST_COLUMNS = 256


def _axis(axes: Sequence[int]) -> int:
    """As in CANN, an empty list means the last axis."""
    return axes[0] if axes else -1


def rounds_early(function: object, x: Tensor, axis: int) -> bool:
    """Whether this CPU kernel of PyTorch's rounds intermediate values to x's 16 bits.

    Two do, and miss the accuracy rule by up to 20 times: log_softmax on the last axis, softmax on any other.
    """
    return x.element_size() == 2 and (axis in (-1, x.dim() - 1)) == (function is torch.log_softmax)


def _on_cpu(function: Callable[..., Tensor], call: Any, outputs: Outputs) -> None:
    """Runs PyTorch's kernel; if need be in float32, on blocks that stay in the cache."""
    x, (out,) = call[0], outputs
    axis = _axis(call.axes) % x.dim()
    if x.dtype == out.dtype and not rounds_early(function, x, axis):
        function(x, axis, out=out)
        return
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    x, out = x.reshape(shape), out.view(shape)
    block = _BLOCK_FOR_EACH_THREAD * torch.get_num_threads()
    rows, columns = max(block // (shape[1] * shape[2]), 1), max(block // shape[1], _LEAST_COLUMNS)
    for row, column in product(range(0, shape[0], rows), range(0, shape[2], columns)):
        part = slice(row, row + rows), slice(None), slice(column, column + columns) if shape[2] > 1 else 0
        out[part] = function(x[part].float(), 1)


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


def _softmax_grad_on_cpu(call: Any, outputs: Outputs) -> None:
    y = call.softmax
    softmax_backward(call.grad_softmax, y, _axis(call.axes), y.dtype, grad_input=outputs[0])


def _log_softmax_grad_on_cpu(call: Any, outputs: Outputs) -> None:
    log_softmax_backward(call.grad, call.x, _axis(call.axis), call.x.dtype, out=outputs[0])


# Before 2.7, PyTorch's CPU gradients round their sums to 16 bits, and miss the accuracy rule.
_ACCURATE = torch.__version__ >= "2.7"

SOFTMAX_V2 = Operator(declared.SOFTMAX_V2, _softmax, partial(_on_cpu, torch.softmax))
SOFTMAX_GRAD = Operator(declared.SOFTMAX_GRAD, _softmax_grad, _softmax_grad_on_cpu if _ACCURATE else None)
LOG_SOFTMAX_V2 = Operator(declared.LOG_SOFTMAX_V2, _log_softmax, partial(_on_cpu, torch.log_softmax))
LOG_SOFTMAX_GRAD = Operator(
    declared.LOG_SOFTMAX_GRAD, _log_softmax_grad, _log_softmax_grad_on_cpu if _ACCURATE else None
)
CONFUSION_SOFTMAX_GRAD = Operator(declared.CONFUSION_SOFTMAX_GRAD, _confusion_softmax_grad)
