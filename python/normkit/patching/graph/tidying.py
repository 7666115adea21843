"""Removes what only looks like a use of a tensor's values. It would keep the patterns from absorbing it."""

from typing import Any

from torch.fx import Node

from normkit._torch_internals import traced_tensor, traced_value
from normkit.patching.graph.nodes import cast_source, operation, same_memory
from normkit.patching.graph.rewrite import erase
from normkit.patching.graph.steps import is_step, norm_step, residual_step


def unread_output(node: Node) -> None:
    if operation(node) == "getitem" and not node.users and isinstance(traced_value(node.args[0]), tuple):
        node.graph.erase_node(node)


def plain_cast(node: Node) -> None:
    """``x.type_as(y)`` names a dtype instead of y, and a cast that does nothing goes."""
    if operation(node) != "to" or "memory_format" in node.kwargs:
        return
    source: Any = node.args[0]
    before, after = traced_tensor(source), traced_tensor(node)
    if before is not None and after is not None and same_memory(before, after):
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
    elif cast_source(node) is not None:
        node.target, node.args, node.kwargs = "to", (source, traced_value(node).dtype), {}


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
