"""What gives away a site that no pattern has taken, so that the report can name it."""

from typing import Any

from torch.fx import Node

from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.graph.effects import written_by
from normkit.patching.graph.gates import activation_of
from normkit.patching.graph.nodes import either_order, in_order, operation, same_memory, same_shape, unwidened
from normkit.patching.graph.rewrite import REFUSAL
from normkit.patching.graph.steps import has_any, is_step, norm_step

UNKNOWN = "it is written in a way that no pattern knows"
CUT_THROUGH = "a hook, a wrapper or another cut lies within it"
_PARTED = "a hook, a wrapper or another cut parts it from its norm"


def unfused_site(node: Node) -> tuple[str, str] | None:
    """Its kind, and why it is left."""
    name = operation(node)
    if name is None or _leads_to_refusal(node):
        return None
    if name in ("rsqrt", "rms_norm"):
        return "norm", UNKNOWN
    if name == "view_as_complex" or _turns_pairs(node):
        return "rotary", UNKNOWN
    if name in ("mul_", "imul", "addcmul", "addcmul_") and any(map(_is_plain_norm, node.all_input_nodes)):
        return "modulation", UNKNOWN
    if name in ("mul_", "imul") and any(activation_of(given)[0] for given in node.all_input_nodes):
        return "gate", UNKNOWN
    if name == "silu" and written_by(node) and any(operation(user) == "mul" for user in node.users):
        return "gate", UNKNOWN
    for rows, factor in either_order(node, "mul"):
        if _is_input(rows) and any(one == 1 for one, _ in either_order(_unviewed(factor), "add")):
            return "modulation", _PARTED
        # The activation is not in this graph, so the report asks the module whether it has one.
        is_from_outside = _is_input(rows) and (_is_input(factor) or operation(factor) == "linear")
        if is_from_outside and same_shape(traced_value(rows).shape, traced_value(factor).shape):
            return "gate", CUT_THROUGH
    return None


def _turns_pairs(node: Node) -> bool:
    """A rotation negates half of the channels to join them again, or subtracts one half from the other."""
    if operation(node) == "neg":
        readers = [*node.users, *(later for user in node.users for later in user.users)]
        return any(operation(user) in ("cat", "stack") for user in node.users) or any(
            operation(reader) == "addcmul_" for reader in readers
        )
    return any(
        _are_parts_of_one(a, b)
        for plus, minus in in_order(node, "sub")
        for a, _ in either_order(plus, "mul")
        for b, _ in either_order(minus, "mul")
    )


def _are_parts_of_one(one: Any, other: Any) -> bool:
    left, right = traced_tensor(unwidened(one)), traced_tensor(unwidened(other))
    return one is not other and left is not None and right is not None and same_memory(left, right)


def _is_plain_norm(node: Node) -> bool:
    return is_step(norm := unwidened(node), norm_step) and not has_any(norm, "scale", "shift")


def _is_input(node: Any) -> bool:
    return traced_tensor(node) is not None and _unviewed(node).op == "placeholder"


def _unviewed(node: Any) -> Any:
    while operation(node) in ("getitem", "unsqueeze", "to") and traced_tensor(node.args[0]) is not None:
        node = node.args[0]
    return node


def _leads_to_refusal(node: Node, depth: int = 4) -> bool:
    return depth > 0 and any(
        REFUSAL in user.meta or _leads_to_refusal(user, depth - 1) for user in node.users
    )
