"""Runs a row operator on views that suit it, and gives its results x's axes back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.declarations.row_norm import MAX_ROW_RANK
from normkit.ops import Operator, checks
from normkit.ops.operator import Outputs
from normkit.ops.rules import fits_into


def run_on_rows(
    operator: Operator, like_x: Sequence[Any], others: Sequence[Any], keep_order: bool, row_axes: int = 1
) -> Outputs:
    """The operator's results, for an x of any rank.

    Args:
        like_x: The leading arguments: x, then those that have its rank or are None.
        others: The remaining arguments.
        keep_order: Lay the results' leading axes out in memory as x's are, as element-wise operators do.
        row_axes: How many of the last axes are not leading ones.
    """
    x = like_x[0]
    # Asking if x is contiguous, or if shapes fit, would fail to compile where a size depends on data.
    compiling = torch.compiler.is_compiling()
    order = _memory_order(x, row_axes) if keep_order and (compiling or not x.is_contiguous()) else None
    if order is None and x.dim() <= MAX_ROW_RANK:
        return operator(*like_x, *others)
    names = operator.names[: len(like_x)]
    operands = {name: t for name, t in zip(names, like_x, strict=True) if t is not None}
    if not compiling:
        _check_before_viewing(operands)
    if order is not None:
        operands = {name: t.permute(order) for name, t in operands.items()}
    leading = operands["x"].shape[:-row_axes]
    while operands["x"].dim() > MAX_ROW_RANK:
        operands = _join_two_axes(operands, row_axes)

    def restored(output: Tensor) -> Tensor:
        if x.dim() > MAX_ROW_RANK:
            output = output.view(*leading, *output.shape[-row_axes:])
        return output if order is None else output.permute([order.index(axis) for axis in range(x.dim())])

    outputs = operator(*[operands.get(name) for name in names], *others)
    return tuple(output if output is None or output.dim() < 2 else restored(output) for output in outputs)


def _check_before_viewing(operands: dict[str, Tensor]) -> None:
    """The operator would refuse these in terms of the views, or miss a fault that joining two axes hides."""
    shape = operands["x"].shape
    checks.check_storage(**operands)
    checks.check_shape("y", operands.get("y"), shape, "x")
    for name, operand in operands.items():
        if not fits_into(operand.shape[:-1], shape[:-1]):
            raise ValueError(f"{name} must broadcast to x {list(shape)}, got {list(operand.shape)}")


def _memory_order(x: Tensor, row_axes: int) -> list[int] | None:
    """x's axes with the leading ones sorted by stride, or None if they are."""
    order, strides = list(range(x.dim())), x.stride()
    # A stride of 0 says nothing about the order. Dynamo cannot sort by symbolic keys.
    movable = [axis for axis in order[:-row_axes] if strides[axis] != 0]
    for index, first in enumerate(movable):
        for second in movable[index + 1 :]:
            if strides[order[first]] < strides[order[second]]:
                order[first], order[second] = order[second], order[first]
    return None if order == list(range(x.dim())) else order


def _join_two_axes(operands: dict[str, Tensor], row_axes: int) -> dict[str, Tensor]:
    """Joins two neighbouring leading axes, if possible two that no operand is shared along just one of."""
    shape = operands["x"].shape

    def is_half_shared(operand: Tensor, axis: int) -> bool:
        sizes = operand.shape[axis : axis + 2]
        return sizes != (1, 1) and sizes != shape[axis : axis + 2]

    clashes = [
        sum(is_half_shared(t, axis) for t in operands.values()) for axis in range(len(shape) - row_axes - 1)
    ]
    axis, joined = clashes.index(min(clashes)), {}
    for name, operand in operands.items():
        if is_half_shared(operand, axis):
            # Autograd sums the gradient over the repeats, so its terms must not be rounded yet.
            trains = torch.is_grad_enabled() and operand.requires_grad
            sizes = *operand.shape[:axis], *shape[axis : axis + 2], *operand.shape[axis + 2 :]
            operand = (checks.widened(operand) if trains else operand).expand(sizes)
        joined[name] = operand.flatten(axis, axis + 1)
    return joined
