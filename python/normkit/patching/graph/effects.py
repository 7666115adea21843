"""Dynamo's graph is not functional: it holds in-place operations and switches of grad mode."""

import inspect
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import Any

from torch.fx import Node, map_arg

from normkit._torch_internals.graphs import (
    may_have_been_written,
    mutates_arguments,
    traced_tensor,
    traced_value,
)
from normkit.patching.graph.nodes import (
    cast_source,
    custom_operation,
    is_einops,
    operation,
    same_memory,
    widens,
)
from normkit.patching.graph.steps import STEPS

_ASSIGNING_OPERATORS = (
    *("setitem", "delitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
)
# The operators take their dtypes from the traced values, so they can be moved across a switch of autocast.
_HARMLESS_STATEMENTS = ("_enter_autocast", "_exit_autocast", "_assert", "_check", "_log_api_usage_once")


def written_by(node: Node) -> list[Node]:
    """The arguments that the node may change in place."""
    if not node.op.startswith("call") or node.target in STEPS or is_einops(node):
        return []
    name = operation(node)
    if name is None:
        if custom_operation(node) is not None:
            return node.all_input_nodes if mutates_arguments(node.target) else []
        return [given for given in node.all_input_nodes if may_have_been_written(traced_value(given))]
    in_place = name.endswith("_") or name in _ASSIGNING_OPERATORS
    # Not through wrappers: those of transfer_to_npu hold builtins, which have no signature.
    signature = inspect.isfunction(node.target) and inspect.signature(node.target, follow_wrapped=False)
    if signature and "inplace" in signature.parameters:
        in_place = bool(signature.bind(*node.args, **node.kwargs).arguments.get("inplace"))
    written: list[Any] = []
    first = node.args[:1] or tuple(node.kwargs.values())
    map_arg((first if in_place else (), node.kwargs.get("out")), lambda given: written.append(given) or given)  # type: ignore[func-returns-value]
    return written


def is_statement(node: Node) -> bool:
    """Whether the node is there for its effect on some global state, as those of a ``with`` block are."""
    return node.op == "call_function" and traced_value(node) is None and not written_by(node)


def statements_between(first: Node, last: Node) -> list[Node]:
    return list(filter(is_statement, takewhile(lambda node: node is not last, _from(first))))


def _switches_a_mode(node: Node) -> bool:
    return is_statement(node) and not getattr(node.target, "__name__", "").startswith(_HARMLESS_STATEMENTS)


def leaves_the_graph(node: Node) -> bool:
    """Then someone may hook it or ask for its gradient, and no gradient must go round it."""
    return any(user.op == "output" for user in node.users)


def is_exposed(node: Node) -> bool:
    """Whether code outside the graph can reach its memory."""
    outputs = node.graph.find_nodes(op="output")[0].all_input_nodes
    return _is_callers(node) or any(_share_memory(node, output) for output in outputs)


def _from(first: Node) -> Iterator[Node]:
    while first.op != "output":
        yield first
        first = first.next


def _share_memory(left: Node, right: Node) -> bool:
    one, other = traced_tensor(left), traced_tensor(right)
    return one is not None and other is not None and same_memory(one, other)


def _is_callers(node: Node) -> bool:
    """The next call may pass inputs that share memory, though those of the traced call did not."""
    return any(_share_memory(node, given) for given in node.graph.find_nodes(op="placeholder"))


def is_undisturbed(steps: Collection[Node], reads: Collection[Node], last: Node) -> bool:
    """Whether the steps, which read these other nodes, can as well all be taken where ``last`` is."""
    watched = [*steps, *reads]
    for node in _from(min([*steps, last])):
        if node is last:
            break
        if node in steps:
            continue
        if _switches_a_mode(node):
            return False
        for written in written_by(node):
            if any(_share_memory(written, other) for other in watched):
                return False
            if _is_callers(written) and any(map(_is_callers, reads)):
                return False
    return True


def can_read_behind(copy: Node, source: Node, reader: Node) -> bool:
    """Whether the reader can take the source in place of a copy that was made from it.

    The backward reads it again, so it must not change later either.
    """
    is_possible = not leaves_the_graph(copy) and is_undisturbed([copy], [source], reader)
    return is_possible and not is_changed_from(reader, [source])


def is_changed_from(first: Node, tensors: Collection[Node]) -> bool:
    """Whether this node or a later one changes any of the tensors in place."""
    changes = (written for node in _from(first) for written in written_by(node))
    return any(_share_memory(tensor, written) for written in changes for tensor in tensors)


def narrowest(node: Any, reader: Node) -> Any:
    """The node's values from before any casts that lose nothing, as far back as the reader can take them."""
    while (
        (source := cast_source(node)) is not None and widens(node) and can_read_behind(node, source, reader)
    ):
        node = source
    return node
