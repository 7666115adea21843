"""Turns the steps into calls of the operators, which give the stock code's dtypes and strides.

Only torch's own functions and registered operators go into the graph: AOTAutograd caches no other.
"""

from functools import cmp_to_key
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normkit._torch_internals import set_traced_value, surely, traced_value
from normkit.patching.graph.effects import narrowest
from normkit.patching.graph.nodes import same_strides
from normkit.patching.graph.rewrite import Rewrite
from normkit.patching.graph.rotary import head_width
from normkit.patching.graph.steps import has_any, is_step, norm_step, residual_step, rotary_step, total_step


def is_lone_layer_norm(step: Node) -> bool:
    """Whether nothing was fused with an ``F.layer_norm``, which is one kernel as it is."""
    return has_any(step, "stock_shape") and narrowest(step.kwargs["x"], step) is step.kwargs["x"]


def lower(step: Node) -> None:
    if is_step(step, rotary_step):
        _lower_rotary(step)
    elif is_step(step, norm_step) and is_lone_layer_norm(step):
        operands = map(step.kwargs.get, ("x", "stock_shape", "weight", "bias", "eps"))
        step.target, step.args, step.kwargs = torch.nn.functional.layer_norm, tuple(operands), {}
    elif is_step(step, norm_step) or is_step(step, residual_step):
        _lower_rows(step)


class _Call(Rewrite):
    """An operator's results are dense. Its operands are permuted to make that the stock layout."""

    def __init__(self, step: Node, heads_axis: int | None = None) -> None:
        super().__init__(step)
        rank = traced_value(step).dim()
        last = [rank - 1] if heads_axis is None else [heads_axis, rank - 1]
        self._order = [axis for axis in _memory_order(traced_value(step)) if axis not in last] + last

    def vector(self, name: str) -> Any:
        return narrowest(self.result.kwargs.get(name), self.result)

    def operand(self, name: str, dtype: torch.dtype | None = None) -> Any:
        """With x's rank. Where a dtype is given, in that one."""
        node = self.vector(name)
        if node is None:
            return None
        node = node if dtype is None else self.cast(node, dtype)
        if missing := len(self._order) - traced_value(node).dim():
            node = self.call(getitem, node, (None,) * missing)
        return self._permuted(node, self._order)

    def as_stock(self, node: Node, stock: Tensor) -> Node:
        node = self._permuted(self.cast(node, stock.dtype), _inverse(self._order))
        if not same_strides(traced_value(node), stock):
            order = _memory_order(stock)
            node = self._permuted(self.call("contiguous", self._permuted(node, order)), _inverse(order))
        set_traced_value(node, stock)
        return node

    def _permuted(self, node: Node, order: list[int]) -> Node:
        return node if order == sorted(order) else self.call("permute", node, order)


def _lower_rows(step: Node) -> None:
    call, given, stock = _Call(step), step.kwargs, traced_value(step)
    total = next((user for user in step.users if is_step(user, total_step)), None)
    normalises = has_any(step, "norm")
    # The sum has x's dtype.
    sum_dtype = traced_value(total or step).dtype if has_any(step, "y") else None
    results = call.call(
        torch.ops.normkit.row_norm.default,
        call.operand("x", sum_dtype),
        *map(call.operand, ("y", "gate", "scale", "shift")),
        *map(call.vector, ("weight", "bias")),
        *(given.get("eps", 0.0), given.get("norm", "none"), given.get("offset", 0.0)),
        stock.dtype if normalises else None,
    )
    if total is not None:
        total.replace_all_uses_with(call.as_stock(call.call(getitem, results, 1), traced_value(total)))
        step.graph.erase_node(total)
    call.commit(call.as_stock(call.call(getitem, results, 0 if normalises else 1), stock))


def _lower_rotary(step: Node) -> None:
    given: Any = step.kwargs
    call, stock = _Call(step, given.get("heads_axis")), traced_value(step)
    # The operator's result has x's dtype, and its tables share one.
    x = call.operand("x", _common_dtype(call.vector("x"), step))
    cos, sin = (
        call.operand(name, _common_dtype(call.vector("cos"), call.vector("sin"))) for name in ("cos", "sin")
    )
    width = head_width(stock.shape[-1])
    is_split = not surely(width == stock.shape[-1])
    if is_split:
        x, cos, sin = (
            call.call("unflatten", node, -1, (int(stock.shape[-1]) // width, -1)) for node in (x, cos, sin)
        )
    results = call.call(
        torch.ops.normkit.norm_rope.default,
        *(x, cos, sin, call.vector("weight"), call.vector("bias")),
        *(given.get("eps", 0.0), given.get("norm", "none"), given["interleaved"], -1),
        has_any(step, "norm") and (is_split or has_any(step, "heads_axis")),
    )
    out = call.call(getitem, results, 0)
    call.commit(call.as_stock(call.call("flatten", out, -2) if is_split else out, stock))


def _common_dtype(one: Node, other: Node) -> torch.dtype:
    dtype: torch.dtype = traced_value(one).dtype
    return dtype if dtype == traced_value(other).dtype and dtype.itemsize == 2 else torch.float32


def _memory_order(tensor: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost. Those of one element keep their places."""
    axes = [axis for axis, size in enumerate(tensor.shape) if not surely(size == 1)]
    strides: Any = tensor.stride()
    outer_first = cmp_to_key(lambda one, other: -surely(strides[one] > strides[other]))
    moved = dict(zip(axes, sorted(axes, key=outer_first), strict=True))
    return [moved.get(axis, axis) for axis in range(tensor.dim())]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
