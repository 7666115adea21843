"""Turns the steps into calls of the operators, which give the stock code's dtypes and strides.

Only torch's own functions and registered operators go into the graph: AOTAutograd caches no other.
"""

from functools import cmp_to_key
from operator import getitem, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import set_traced_value, traced_tensor, traced_value
from normkit.patching.graph.effects import is_changed_from, is_exposed, narrowest
from normkit.patching.graph.nodes import same_memory, same_strides
from normkit.patching.graph.rewrite import Rewrite, erase
from normkit.patching.graph.rotary import head_width
from normkit.patching.graph.steps import (
    gate_step,
    has_any,
    is_step,
    norm_step,
    product_step,
    residual_step,
    rotary_step,
    total_step,
)
from normkit.patching.operands import is_kept_anyway

EXPOSED = "normkit_exposed"
"""In the meta of an operator's call: it keeps an x that code outside the graph could change."""


class Caution(NamedTuple):
    """The operators keep their operands for the backward, where the stock code may have kept only copies."""

    inference_tensors: list[Tensor]
    """The traced values of the inputs that autograd refuses to keep."""
    in_place: bool
    """Whether code around the graph is known to change tensors in place."""

    @classmethod
    def of(cls, graph_module: GraphModule, inputs: list[Any], in_place: bool) -> "Caution":
        pairs = zip(map(traced_tensor, graph_module.graph.find_nodes(op="placeholder")), inputs, strict=False)
        return cls(
            [traced for traced, given in pairs if traced is not None and given.is_inference()], in_place
        )


def is_lone_layer_norm(step: Node) -> bool:
    """Whether nothing was fused with an ``F.layer_norm``, which is one kernel as it is."""
    return has_any(step, "stock_shape") and narrowest(step.kwargs["x"], step) is step.kwargs["x"]


def trains_its_tables(step: Node) -> bool:
    """Whether this is a rotation whose cos or sin needs a gradient, which no kernel gives."""
    tables = (traced_value(step.kwargs[name]) for name in ("cos", "sin") if is_step(step, rotary_step))
    return traced_value(step).requires_grad and any(table.requires_grad for table in tables)


def lower(step: Node, caution: Caution) -> None:
    if is_step(step, rotary_step):
        _lower_rotary(step, caution)
    elif is_step(step, gate_step):
        _lower_gate(step, caution)
    elif is_step(step, product_step):
        _lower_product(step, caution)
    elif is_step(step, norm_step) and is_lone_layer_norm(step):
        operands = map(step.kwargs.get, ("x", "stock_shape", "weight", "bias", "eps"))
        step.target, step.args, step.kwargs = torch.nn.functional.layer_norm, tuple(operands), {}
    elif is_step(step, norm_step) or is_step(step, residual_step):
        _lower_rows(step, caution)


class _Call(Rewrite):
    """An operator's results are dense. Its operands are permuted to make that the stock layout."""

    def __init__(self, step: Node, caution: Caution, heads_axis: int | None = None) -> None:
        super().__init__(step)
        self._caution = caution
        rank = traced_value(step).dim()
        last = [rank - 1] if heads_axis is None else [heads_axis, rank - 1]
        self._order = [axis for axis in _memory_order(traced_value(step)) if axis not in last] + last

    def vector(self, name: str) -> Any:
        node = narrowest(self.result.kwargs.get(name), self.result)
        return self.call("clone", node) if node is not None and self._needs_a_copy(name, node) else node

    def dtype_of(self, name: str) -> torch.dtype:
        return traced_value(narrowest(self.result.kwargs[name], self.result)).dtype  # type: ignore[no-any-return]

    def launch(self, operator: Any, x: Node, *others: Any) -> Node:
        results = self.call(operator, x, *others)
        results.meta[EXPOSED] = self._keeps("x") and is_exposed(x) and not is_kept_anyway(traced_value(x))
        return results

    def _keeps(self, name: str) -> bool:
        step = self.result
        if name == "x":
            return has_any(step, "norm", "activation", "call") and not has_any(step, "y")
        return has_any(step, "gate") if name == "y" else name != "shift"

    def _needs_a_copy(self, name: str, node: Node) -> bool:
        """A refusal would do too, but then a pass without gradients would give other bits."""
        if not self._keeps(name) or not traced_value(self.result).requires_grad:
            return False
        is_wide = name == "x" or (name == "gate" and is_step(self.result, gate_step))
        return (
            any(same_memory(traced_value(node), tensor) for tensor in self._caution.inference_tensors)
            or is_changed_from(self.result, [node])
            or (is_wide and self._caution.in_place and is_exposed(node))
        )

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


def _lower_rows(step: Node, caution: Caution) -> None:
    call, given, stock = _Call(step, caution), step.kwargs, traced_value(step)
    total = next((user for user in step.users if is_step(user, total_step)), None)
    normalises = has_any(step, "norm")
    # The sum has x's dtype.
    sum_dtype = traced_value(total or step).dtype if has_any(step, "y") else None
    results = call.launch(
        torch.ops.normkit.row_norm.default,
        call.operand("x", sum_dtype),
        *map(call.operand, ("y", "gate", "scale", "shift")),
        *map(call.vector, ("weight", "bias")),
        *(given.get("eps", 0.0), given.get("norm", "none"), given.get("offset", 0.0)),
        stock.dtype if normalises else None,
    )
    if total is not None:
        summed = call.call(getitem, results, 1)
        # The backward reads the sum, where the stock one may read only a float32 copy.
        if stock.requires_grad and (is_changed_from(step, [total]) or is_exposed(total)):
            summed = call.call("clone", summed)
        if stock.requires_grad and not traced_value(total).requires_grad:
            summed = call.call("detach", summed)
        total.replace_all_uses_with(call.as_stock(summed, traced_value(total)))
        step.graph.erase_node(total)
    call.commit(call.as_stock(call.call(getitem, results, 0 if normalises else 1), stock))


def _lower_rotary(step: Node, caution: Caution) -> None:
    given: Any = step.kwargs
    call, stock = _Call(step, caution, given.get("heads_axis")), traced_value(step)
    # The operator's result has x's dtype, and its tables share one.
    x = call.operand("x", _common_dtype(call.dtype_of("x"), stock.dtype))
    cos, sin = (
        call.operand(name, _common_dtype(call.dtype_of("cos"), call.dtype_of("sin")))
        for name in ("cos", "sin")
    )
    width = head_width(stock.shape[-1])
    is_split = not surely(width == stock.shape[-1])
    if is_split:
        x, cos, sin = (
            call.call("unflatten", node, -1, (int(stock.shape[-1]) // width, -1)) for node in (x, cos, sin)
        )
    operands = x, cos, sin, call.vector("weight"), call.vector("bias")
    options = (
        given.get("eps", 0.0),
        given.get("norm", "none"),
        given["interleaved"],
        given.get("rotary_dim", -1),
    )
    across_heads = has_any(step, "norm") and (is_split or has_any(step, "heads_axis"))

    def rotated(*tensors: Any) -> Node:
        return call.call(
            getitem, call.launch(torch.ops.normkit.norm_rope.default, *tensors, *options, across_heads), 0
        )

    out = rotated(*operands)
    if trains_its_tables(step):
        # That was the reference, which gives the gradients. A pass without them gets the kernel's bits.
        zero = call.call(torch.sub, out, call.call("detach", out))
        out = call.call(torch.add, rotated(*(node and call.call("detach", node) for node in operands)), zero)
    call.commit(call.as_stock(call.call("flatten", out, -2) if is_split else out, stock))


def _lower_gate(step: Node, caution: Caution) -> None:
    call, given, stock = _Call(step, caution), step.kwargs, traced_value(step)
    results = call.launch(
        torch.ops.normkit.gated_norm.default,
        call.operand("x", _common_dtype(call.dtype_of("x"), stock.dtype)),
        *(call.operand("gate"), call.vector("weight"), given.get("eps", 0.0), given.get("norm", "none")),
        *(given["activation"], given.get("gate_first", True)),
    )
    call.commit(call.as_stock(call.call(getitem, results, 0), stock))


def _lower_product(step: Node, caution: Caution) -> None:
    given: Any = step.kwargs
    call = _Call(step, caution)
    # A scaled x is a new tensor, so the product keeps nothing of the model's.
    is_scaled = given["factor"] is not None and given["factor"] != 1
    is_cast_back = call.dtype_of("x") == traced_value(step).dtype
    x = call.call(mul, given["x"], given["factor"]) if is_scaled else given["x"]
    x = call.vector("x") if is_cast_back and not is_scaled else x
    (step.op, step.target), step.args, step.kwargs = given["call"], (x, *given["others"]), {}
    if not given["x"].users:
        erase(given["x"])


def _common_dtype(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    return one if one == other and one.itemsize == 2 else torch.float32


def _memory_order(tensor: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost. Those of one element keep their places."""
    axes = [axis for axis, size in enumerate(tensor.shape) if not surely(size == 1)]
    strides: Any = tensor.stride()
    outer_first = cmp_to_key(lambda one, other: -surely(strides[one] > strides[other]))
    moved = dict(zip(axes, sorted(axes, key=outer_first), strict=True))
    return [moved.get(axis, axis) for axis in range(tensor.dim())]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
