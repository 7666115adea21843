"""Gives each operation one spelling, before any pattern runs. The results keep their bits."""

import operator
from typing import Any

import torch
from torch.fx import Node

from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.graph.nodes import arguments, cast_source, in_order, operation, same_memory
from normkit.patching.graph.rewrite import Rewrite, erase
from normkit.patching.graph.steps import is_step, norm_step, residual_step
from normkit.patching.operands import KERNEL_DTYPES

_WAS_ADDCMUL = "normkit_was_addcmul"
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_FUNCTIONS: dict[str | None, Any] = {
    **dict.fromkeys(("concat", "concatenate"), torch.cat),
    **dict.fromkeys(("swapaxes", "swapdims"), torch.transpose),
    **dict.fromkeys(("true_divide", "divide"), torch.div),
    **{"multiply": torch.mul, "subtract": torch.sub, "negative": torch.neg},
}
_ROOTS = {0.5: torch.sqrt, -0.5: torch.rsqrt}


def unread_output(node: Node) -> None:
    """It only looks like a use, and would keep the patterns from absorbing the operation."""
    if operation(node) == "getitem" and not node.users and isinstance(traced_value(node.args[0]), tuple):
        node.graph.erase_node(node)


def synonym(node: Node) -> None:
    """``concat`` is ``cat``, and ``x / y`` is ``div(x, y)``."""
    name = operation(node)
    is_quotient = name == "truediv" and traced_tensor(node.args[0]) is not None
    # swapaxes has keywords of its own.
    if (name in _FUNCTIONS or is_quotient) and not (name == "swapaxes" and node.kwargs):
        node.op, node.target = "call_function", _FUNCTIONS.get(name, torch.div)


def power(node: Node) -> None:
    """A square is ``x ** 2``, and a root is ``sqrt`` or ``rsqrt``."""
    squared = [x for x, other in in_order(node, "mul") if x is other]
    squared += node.args[:1] if operation(node) == "square" and not node.kwargs else ()
    spellings: list[Any] = [(operator.pow, x, 2) for x in squared]
    spellings += [(_ROOTS[p], x) for x, p in in_order(node, "pow") if type(p) is float and p in _ROOTS]
    for function, x, *others in spellings:
        # Under autocast a power is computed in float32, and a product or a square root is not.
        dtypes = (torch.float32,) if squared else KERNEL_DTYPES
        if (tensor := traced_tensor(x)) is not None and traced_value(node).dtype == tensor.dtype in dtypes:
            node.op, node.target, node.args = "call_function", function, (x, *others)


def cast(node: Node) -> None:
    """``x.type_as(y)`` is ``x.to(dtype)``, and a cast that does nothing goes."""
    if operation(node) not in _CASTS or "memory_format" in node.kwargs:
        return
    source: Any = node.args[0]
    before, after = traced_tensor(source), traced_tensor(node)
    if before is None or after is None or before.device != after.device:
        return
    if same_memory(before, after):
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
    elif before.dtype != after.dtype:
        node.op, node.target, node.args, node.kwargs = "call_method", "to", (source, after.dtype), {}


def addcmul(node: Node) -> None:
    """``addcmul(a, b, c)`` is ``a + b * c``, while the patterns run."""
    if operation(node) == "addcmul" and node.kwargs.get("value", 1) == 1 and "out" not in node.kwargs:
        term, *factors = arguments(node, "input", "tensor1", "tensor2")
        if len(node.args) <= 3 and all(traced_tensor(given) is not None for given in (term, *factors)):
            product = Rewrite(node).call(operator.mul, *factors)
            node.op, node.target, node.args, node.kwargs = "call_function", operator.add, (term, product), {}
            node.meta[_WAS_ADDCMUL] = True


def addcmul_again(node: Node) -> None:
    """Where no pattern took it, it is one kernel and rounds once."""
    if node.meta.pop(_WAS_ADDCMUL, False):
        for factors in in_order(product := node.args[1], "mul"):
            node.target, node.args = torch.addcmul, (node.args[0], *factors)
            erase(product)  # type: ignore[arg-type]


def size_from_source(node: Node) -> None:
    """With dynamic shapes, a size is read from the tensor that a cast or a step was given."""
    while operation(node) == "size":
        tensor: Any = node.args[0]
        is_shaped_as_x = is_step(tensor, norm_step) or is_step(tensor, residual_step)
        source = tensor.kwargs["x"] if is_shaped_as_x else cast_source(tensor)
        if source is None:
            return
        node.update_arg(0, source)
        if not tensor.users:
            erase(tensor)
