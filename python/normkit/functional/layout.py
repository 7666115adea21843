"""Runs a row operator on views that suit it, and gives its results x's axes back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.declarations.row_norm import MAX_ROW_RANK
from normkit.functional.arguments import padded
from normkit.native import SHORTCUTS
from normkit.ops import Operator, checks
from normkit.ops.inference import remembered
from normkit.ops.operator import Outputs
from normkit.ops.rules import fits_into


def run_on_rows(
    operator: Operator, like_x: Sequence[Any], others: Sequence[Any], keep_order: bool, row_axes: int = 1
) -> Outputs:
    """The operator's results, for an x of any rank. Its statistics may be None.

    Args:
        like_x: The leading arguments: x, then those that have its rank once padded, or are None.
        others: All the remaining arguments.
        keep_order: Lay the results' leading axes out in memory as x's are, as element-wise operators do.
        row_axes: How many of the last axes are not leading ones.
    """
    x = like_x[0]
    # Asking if x is contiguous, or if shapes fit, would fail to compile where a size depends on data.
    compiling = torch.compiler.is_compiling()
    order = None
    if keep_order and (compiling or not x.is_contiguous()):
        order = (_memory_order if compiling else _remembered_order)(x.stride(), row_axes)
    shortcut = None if compiling else SHORTCUTS.operators[operator.name]
    results: Outputs | None = shortcut and shortcut(order or True, *like_x, *others)
    if results is not None:
        return results
    rank = x.dim()
    like_x = [padded(operand, rank, operator.paddings[index]) for index, operand in enumerate(like_x)]
    if order is not None:
        try:
            views = [None if operand is None else operand.permute(order) for operand in like_x]
            results = run_on_rows(operator, views, others, False, row_axes)
        except Exception:
            _check_as_given(operator, like_x)
            raise
        back = [order.index(axis) for axis in range(rank)]
        return tuple([each if each is None or each.dim() < 2 else each.permute(back) for each in results])
    if rank <= MAX_ROW_RANK:
        return operator.dispatch(*like_x, *others)
    if not compiling:
        _check_as_given(operator, like_x)
    results = run_on_rows(operator, _join_two_axes(like_x, row_axes), others, False, row_axes)
    leading = x.shape[:-row_axes]
    return tuple(
        each if each is None or each.dim() < 2 else each.view(*leading, *each.shape[-row_axes:])
        for each in results
    )


def _check_as_given(operator: Operator, like_x: Sequence[Tensor | None]) -> None:
    """The operator would refuse these in terms of the views, or miss a fault that joining two axes hides."""
    operands = {operator.names[index]: t for index, t in enumerate(like_x) if t is not None}
    shape = operands["x"].shape
    checks.check_storage(**operands)
    checks.check_shape("y", operands.get("y"), shape, "x")
    for name, operand in operands.items():
        if not fits_into(operand.shape[:-1], shape[:-1]):
            raise ValueError(f"{name} must broadcast to x {list(shape)}, got {list(operand.shape)}")


def _memory_order(strides: Sequence[int], row_axes: int) -> list[int] | None:
    """x's axes with the leading ones sorted by stride, or None if they are."""
    order = list(range(len(strides)))
    # A stride of 0 says nothing about the order. Dynamo cannot sort by symbolic keys.
    movable = [axis for axis in order[:-row_axes] if strides[axis] != 0]
    for index, first in enumerate(movable):
        for second in movable[index + 1 :]:
            if strides[order[first]] < strides[order[second]]:
                order[first], order[second] = order[second], order[first]
    return None if order == list(range(len(strides))) else order


_remembered_order = remembered(_memory_order)


def _join_two_axes(operands: Sequence[Any], row_axes: int) -> list[Tensor | None]:
    """Joins two neighbouring leading axes, if possible two that no operand is shared along just one of."""
    shape = operands[0].shape

    def is_half_shared(operand: Tensor | None, axis: int) -> bool:
        sizes = (1, 1) if operand is None else operand.shape[axis : axis + 2]
        return sizes != (1, 1) and sizes != shape[axis : axis + 2]

    clashes = [sum(is_half_shared(t, axis) for t in operands) for axis in range(len(shape) - row_axes - 1)]
    axis, joined = clashes.index(min(clashes)), []
    for operand in operands:
        if is_half_shared(operand, axis):
            # Autograd sums the gradient over the repeats, so its terms must not be rounded yet.
            trains = torch.is_grad_enabled() and operand.requires_grad
            sizes = *operand.shape[:axis], *shape[axis : axis + 2], *operand.shape[axis + 2 :]
            operand = (checks.widened(operand) if trains else operand).expand(sizes)
        joined.append(None if operand is None else operand.flatten(axis, axis + 1))
    return joined
