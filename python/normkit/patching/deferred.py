"""The tensor that a patched norm returns in eager mode: it waits for the scale and the shift."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from normkit._torch_internals import map_instances, without_storage, without_subclass_overrides
from normkit.patching.expression import Expression
from normkit.patching.operands import KERNEL_DTYPES, is_ordinary, keeps_whole_rows, shape_fits_rows
from normkit.patching.sites import Ending

_MULTIPLY = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_ADD = {Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add}
_METADATA = {Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}


class Deferred(Tensor):
    """An expression that has not run yet. The site's last operation runs it fused.

    Any other use runs the stock code and goes on with its result.
    """

    expression: Expression
    _whole: "Deferred | None" = None
    _rows: tuple[slice, ...] = ()
    """For a slice: what it was cut from, and where. Its value must be a view of that one's."""
    _value: Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA and args[0]._value is None:
            with without_subclass_overrides():
                return func(*args, **(kwargs or {}))
        if len(args) == 2 and not kwargs:
            result = _next_step(func, *args)
            if result is not None:
                return result
        return _run_on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_on_values(func, args, kwargs)

    # The usual next steps, spared the way through __torch_function__.
    def __mul__(self, other: Any) -> Any:
        result = _next_step(Tensor.mul, self, other)
        return Tensor.__mul__(self, other) if result is None else result

    def __add__(self, other: Any) -> Any:
        result = _next_step(Tensor.add, self, other)
        return Tensor.__add__(self, other) if result is None else result

    def can_fuse(self) -> bool:
        # Once there is a value, it may have been changed in place.
        unread = self._value is None and (self._whole is None or self._whole.can_fuse())
        return (
            unread or self.expression.must_fuse
        ) and torch.is_grad_enabled() == self.expression.grad_enabled

    def value(self) -> Tensor:
        with without_subclass_overrides():
            node = self.grad_fn
        if node is not None and getattr(node, "expression", None) is not self.expression:
            raise RuntimeError(
                f"an autograd.Function changed the output of {self.expression.site.name} in place, which "
                "would lose its gradient; call normkit.unpatch on the module that does this"
            )
        if self._value is None:
            if not self.expression.must_fuse:
                self.expression.note_unfused()
            with torch.set_grad_enabled(self.expression.grad_enabled):
                if self._whole is None:
                    self._value = _tied_to_operands(self.expression, with_data=True)
                else:
                    self._value = self._whole.value()[self._rows]
        return self._value


class _StockGradient(torch.autograd.Function):
    """Ties a Deferred, or its value, to the operands. The backward runs the stock code again.

    ``autograd.Function.apply`` and reentrant checkpoints take the graph edge of an argument without
    calling ``__torch_function__``. If a Deferred had no edge, that gradient would silently be dropped.
    """

    @staticmethod
    def forward(ctx: Any, expression: Expression, with_data: bool, *operands: Tensor) -> Any:
        # No save_for_backward: checkpoints match saved tensors by their order, and a value may first be
        # asked for inside a checkpoint that does not hold the norm.
        ctx.expression = expression
        return (
            expression.run_stock() if with_data else without_storage(Deferred, expression.x, expression.dtype)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expression, needed = ctx.expression, ctx.needs_input_grad[2:]
        with torch.enable_grad():
            # Fresh views: one operand may be computed from another, and that path is not this node's.
            views = {name: operand.view_as(operand) for name, operand in expression.operands.items()}
            value = expression.run_stock(views)
        wanted = [view for view, need in zip(views.values(), needed, strict=True) if need]
        grads = iter(torch.autograd.grad(value, wanted, grad, create_graph=torch.is_grad_enabled()))
        return None, None, *(next(grads) if need else None for need in needed)


# Function.apply only adds support for torch.func, under which nothing is deferred.
_apply: Any = super(torch.autograd.Function, _StockGradient).apply


def _tied_to_operands(expression: Expression, *, with_data: bool) -> Any:
    return _apply(expression, with_data, *expression.operands.values())


def defer(expression: Expression) -> Deferred:
    deferred: Deferred = _tied_to_operands(expression, with_data=False)
    deferred.expression = expression
    return deferred


def _run_on_values(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_instances(Deferred, Deferred.value, (args, kwargs or {}))
    return func(*args, **kwargs)


def _next_step(func: Any, deferred: Any, other: Any) -> Tensor | None:
    """The result of an operation that belongs to the site's expression; None for any other."""
    if isinstance(other, Deferred) and (func in _MULTIPLY or func in _ADD):
        deferred, other = other, deferred
    if not isinstance(deferred, Deferred) or not deferred.can_fuse():
        return None
    so_far = deferred.expression
    x, scale = so_far.x, so_far.operands.get("scale")
    if func is Tensor.__getitem__ and scale is None and keeps_whole_rows(other, x):
        return _defer_slice(deferred, other)
    if not is_ordinary(other):
        return None
    if scale is None:
        if func in _MULTIPLY and _modulates(other, x):
            return _advance(so_far.with_operand("scale", other), Ending.SCALE)
    elif "shift" not in so_far.operands:
        if func in _ADD and _modulates(other, x):
            return _advance(so_far.with_operand("shift", other), Ending.SHIFT)
    elif func is Tensor.type_as and other.dtype in KERNEL_DTYPES and other.device == x.device:
        return so_far.cast_like(other).run_fused()
    return None


def _modulates(operand: Tensor, x: Tensor) -> bool:
    return (
        operand.dtype in KERNEL_DTYPES
        and operand.device == x.device
        and _is_laid_out_for(operand.shape, operand.stride(), x.shape)
    )


@lru_cache(maxsize=256)
def _is_laid_out_for(shape: torch.Size, strides: tuple[int, ...], x_shape: torch.Size) -> bool:
    """A transposed operand could pass its layout on to the stock result, and the operator's is contiguous."""
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]
    return shape_fits_rows(shape, x_shape) and steps == sorted(steps, reverse=True)


def _advance(expression: Expression, reached: Ending) -> Tensor:
    return expression.run_fused() if expression.site.ending is reached else defer(expression)


def _defer_slice(whole: Deferred, index: tuple[slice, ...]) -> Deferred:
    part = defer(whole.expression.of_rows(index))
    part._whole, part._rows = whole, index
    return part
