"""Replacing one node by others, if that is safe. Every pattern ends here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from normkit._torch_internals.graphs import (
    run_on_traced_values,
    set_traced_value,
    traced_tensor,
    traced_value,
)
from normkit.patching.graph.effects import is_undisturbed, leaves_the_graph, written_by
from normkit.patching.graph.nodes import custom_operation, is_einops, operation
from normkit.patching.graph.steps import STEPS

REFUSAL = "normkit_refusal"
"""In the meta of a node that was recognised but not fused: what it is, and why."""
FUSED = "normkit_fused"
"""In the meta of a call that a pattern has put in at once, with no step: what it is, and its expression."""
MODULES = "nn_module_stack"
"""In the meta of a node: the modules that were running, the innermost last."""


def modules_of(node: Node) -> tuple[str, ...]:
    """The ``id`` of each module that was running, the innermost last."""
    return tuple(key.partition("@")[0] for key in node.meta.get(MODULES, ()))


def refuse(node: Node, what: str, reason: str) -> None:
    node.meta[REFUSAL] = what, reason


class Rewrite:
    """Adds nodes in front of ``result``. Then ``finish`` puts one in its place, or takes them back."""

    def __init__(self, result: Node) -> None:
        self.result = result
        self._added: list[Node] = []

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """A call of a function, or of the tensor method of that name."""
        node = self._add(target, args, kwargs)
        values, options = map_arg((args, kwargs), traced_value)
        function = getattr(Tensor, target) if isinstance(target, str) else target
        set_traced_value(node, run_on_traced_values(function, values, options))
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if traced_value(node).dtype == dtype else self.call("to", node, dtype)

    def repeat(self, view: Node, tensor: Node) -> Node:
        """The same view of another tensor, whose strides may not allow Tensor.view."""
        return self.call(
            "reshape" if view.target == "view" else view.target, tensor, *view.args[1:], **view.kwargs
        )

    def step(self, step: Callable[..., None], value: Tensor | None = None, /, **operands: Any) -> Node:
        node = self._add(step, (), operands)
        set_traced_value(node, traced_value(self.result) if value is None else value)
        return node

    def extend(self, step: Node, **operands: Any) -> Node:
        """The step again with more operands, now standing for the result."""
        node = self.step(step.target, **{**step.kwargs, "stock_shape": None, **operands})  # type: ignore[arg-type]
        node.meta[MODULES] = step.meta.get(MODULES, {})
        return node

    def finish(
        self, new: Node, what: str, absorbed: Sequence[Node] = (), writes: Sequence[Node] = ()
    ) -> bool:
        """Replace the result, unless it or its operands would differ. Returns whether it was replaced.

        Args:
            what: A name for the report, should the answer be no.
            absorbed: Nodes that nothing else may read, since they would then be computed twice.
            writes: In-place operations that are part of the result.
        """
        reads = {given for node in self._added for given in node.all_input_nodes} - {*self._added}
        old = _ancestors([self.result, *writes], reads)
        if not is_undisturbed(old - {self.result}, reads, self.result):
            reason = "an in-place operation or a change of grad mode lies within it"
        elif not _unread_without([self.result, *writes], reads).issuperset(absorbed):
            reason = "other code reads one of its intermediate results"
        elif any(map(leaves_the_graph, old - {self.result})):
            reason = "one of its intermediate results is returned, or is used after a cut"
        else:
            self.commit(new, writes)
            return True
        refuse(self.result, what, reason)
        self.abandon()
        return False

    def commit(self, new: Node, writes: Sequence[Node] = ()) -> None:
        self.result.replace_all_uses_with(new)
        unused = [node for node in self._added if not node.users]
        erase(*writes, self.result, *unused)

    def abandon(self) -> None:
        for node in reversed(self._added):
            node.graph.erase_node(node)

    def _add(self, target: Any, args: Any, kwargs: Any) -> Node:
        graph = self.result.graph
        with graph.inserting_before(self.result):
            node = graph.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
            )
        node.meta.update(
            {key: self.result.meta[key] for key in (MODULES, "stack_trace") if key in self.result.meta}
        )
        self._added.append(node)
        return node


def erase(*nodes: Node) -> None:
    """Remove the nodes, and whatever was computed only for them."""
    for node in sorted(_unread_without(nodes, set()), reverse=True):
        node.graph.erase_node(node)


def _ancestors(nodes: Iterable[Node], boundary: set[Node]) -> set[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        for given in pending.pop().all_input_nodes:
            holds_tensors = traced_tensor(given) is not None or type(traced_value(given)) in (tuple, list)
            if holds_tensors and given not in found and given not in boundary and given.op != "placeholder":
                found.add(given)
                pending.append(given)
    return found


def _unread_without(nodes: Iterable[Node], kept: set[Node]) -> set[Node]:
    gone, pending = set(nodes), list(nodes)
    while pending:
        for given in pending.pop().all_input_nodes:
            if (
                given not in gone
                and given not in kept
                and gone.issuperset(given.users)
                and _only_computes(given)
            ):
                gone.add(given)
                pending.append(given)
    return gone


def _only_computes(node: Node) -> bool:
    known = operation(node) or custom_operation(node) or node.target in STEPS or is_einops(node)
    return bool(known) and not written_by(node)
