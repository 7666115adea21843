"""NkSoftmaxV2 and NkLogSoftmaxV2, and three gradient operators, each of which takes its forward's output."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._torch_internals import log_softmax_backward, softmax_backward
from normkit.ops import checks
from normkit.ops.checks import widened
from normkit.ops.operator import Derivative, Operator, Outputs, Results
from normkit.ops.registration import register

_BLOCK_FOR_EACH_THREAD = 1 << 17
_LEAST_COLUMNS = 256


def _axis(axes: Sequence[int]) -> int:
    """As in CANN, an empty list means the last axis."""
    return axes[0] if axes else -1


def _allocate(axes_name: str, axes: Sequence[int], dtype: torch.dtype | None, **tensors: Tensor) -> Outputs:
    """The tensors have one shape and one dtype, and ``axes`` names one of their axes."""
    first_name, first = next(iter(tensors.items()))
    checks.check_rank(first_name, first, 1)
    checks.check_alike(**tensors)
    if len(axes) > 1:
        raise ValueError(f"{axes_name} must hold one axis, got {list(axes)}")
    checks.wrap_axis(axes_name, _axis(axes), first.dim())
    return (checks.dense_like(first, dtype),)


def rounds_early(function: object, x: Tensor, axis: int) -> bool:
    """Whether this CPU kernel of PyTorch's rounds intermediate values to x's 16 bits.

    Two do, and miss the accuracy rule by up to 20 times: log_softmax on the last axis, softmax on any other.
    """
    return x.element_size() == 2 and (axis in (-1, x.dim() - 1)) == (function is torch.log_softmax)


def _on_cpu(function: Callable[..., Tensor], x: Tensor, axis: int, out: Tensor) -> None:
    """Runs PyTorch's kernel; if need be in float32, on blocks that stay in the cache."""
    axis %= x.dim()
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


class SoftmaxV2(NamedTuple):
    x: Tensor
    axes: Sequence[int] = (-1,)
    half_to_float: bool = False

    def allocate(self) -> Outputs:
        widens = self.half_to_float and self.x.dtype == torch.float16
        return _allocate("axes", self.axes, torch.float32 if widens else None, x=self.x)

    def reference(self) -> Results:
        return (widened(self.x).softmax(_axis(self.axes)),)

    def on_cpu(self, outputs: Outputs) -> None:
        _on_cpu(torch.softmax, self.x, _axis(self.axes), outputs[0])


class SoftmaxGrad(NamedTuple):
    softmax: Tensor
    grad_softmax: Tensor
    axes: Sequence[int] = (-1,)

    def allocate(self) -> Outputs:
        return _allocate("axes", self.axes, None, softmax=self.softmax, grad_softmax=self.grad_softmax)

    def reference(self) -> Results:
        softmax, grad = widened(self.softmax), widened(self.grad_softmax)
        return (softmax * (grad - (grad * softmax).sum(_axis(self.axes), keepdim=True)),)

    def on_cpu(self, outputs: Outputs) -> None:
        y = self.softmax
        softmax_backward(self.grad_softmax, y, _axis(self.axes), y.dtype, grad_input=outputs[0])


class LogSoftmaxV2(NamedTuple):
    logits: Tensor
    axes: Sequence[int] = (-1,)

    def allocate(self) -> Outputs:
        return _allocate("axes", self.axes, None, logits=self.logits)

    def reference(self) -> Results:
        return (widened(self.logits).log_softmax(_axis(self.axes)),)

    def on_cpu(self, outputs: Outputs) -> None:
        _on_cpu(torch.log_softmax, self.logits, _axis(self.axes), outputs[0])


class LogSoftmaxGrad(NamedTuple):
    grad: Tensor
    x: Tensor
    axis: Sequence[int] = (-1,)

    def allocate(self) -> Outputs:
        return _allocate("axis", self.axis, None, grad=self.grad, x=self.x)

    def reference(self) -> Results:
        grad = widened(self.grad)
        return (grad - widened(self.x).exp() * grad.sum(_axis(self.axis), keepdim=True),)

    def on_cpu(self, outputs: Outputs) -> None:
        log_softmax_backward(self.grad, self.x, _axis(self.axis), self.x.dtype, out=outputs[0])


class ConfusionSoftmaxGrad(NamedTuple):
    grad: Tensor
    x: Tensor

    def allocate(self) -> Outputs:
        grad, x = self
        checks.check_dtype("x", x, grad.dtype)
        checks.check_rank("grad", grad, 1)
        checks.check_rank("x", x, 1)
        try:
            shape = torch.broadcast_shapes(grad.shape, x.shape)  # type: ignore[no-untyped-call]
        except RuntimeError:
            raise ValueError(f"x must broadcast with grad {list(grad.shape)}, got {list(x.shape)}") from None
        return (grad.new_empty(shape),)

    def reference(self) -> Results:
        grad = widened(self.grad)
        weighted = grad * widened(self.x)
        return (grad.expand_as(weighted) - weighted.sum(-1, keepdim=True),)


def _save(ctx: Any, call: SoftmaxV2 | LogSoftmaxV2, outputs: Outputs) -> None:
    ctx.axes = call.axes
    ctx.save_for_backward(*outputs)


def _softmax_backward(ctx: Any, dy: Tensor) -> Results:
    # After half_to_float this is float32, and autograd rounds it to x's dtype.
    return SOFTMAX_GRAD(*ctx.saved_tensors, dy, ctx.axes)


def _log_softmax_backward(ctx: Any, dy: Tensor) -> Results:
    return LOG_SOFTMAX_GRAD(dy, *ctx.saved_tensors, ctx.axes)


def _register(name: str, arguments: Any, result: str, backward: Any = None) -> Operator:
    derivative = backward and Derivative(_save, backward)
    is_gradient = backward is None
    # Before 2.7, PyTorch's CPU gradients round their sums to 16 bits, and miss the accuracy rule.
    cpu = None if is_gradient and torch.__version__ < "2.7" else getattr(arguments, "on_cpu", None)
    return register(Operator(name, arguments, (result,), derivative, cpu=cpu))


SOFTMAX_V2 = _register("softmax_v2", SoftmaxV2, "y", _softmax_backward)
SOFTMAX_GRAD = _register("softmax_grad", SoftmaxGrad, "grad_x")
LOG_SOFTMAX_V2 = _register("log_softmax_v2", LogSoftmaxV2, "logsoftmax", _log_softmax_backward)
LOG_SOFTMAX_GRAD = _register("log_softmax_grad", LogSoftmaxGrad, "y")
CONFUSION_SOFTMAX_GRAD = _register("confusion_softmax_grad", ConfusionSoftmaxGrad, "y")
