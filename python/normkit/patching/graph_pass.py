"""Fusing norm-and-modulate in the graph that Dynamo hands to a backend, whichever backend that is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from normkit.patching import torch_internals
from normkit.patching.graph_nodes import cast_source, either_order, exact_casts, is_undisturbed, operation
from normkit.patching.graph_norms import Norm, find_norm
from normkit.patching.modulation import fits_as_shift, fits_rows, norm_and_modulate
from normkit.patching.torch_internals import Backend, traced_tensor, traced_value


def compile_backend(backend: str | Backend = "inductor") -> Backend:
    """A backend for ``torch.compile`` that fuses norm-and-modulate, then hands over to ``backend``.

    A model that went through ``normkit.patch`` gets this with any backend. Use it for functions, and
    for models that write their norms out by hand.

    Args:
        backend: A backend's name, or a backend such as ``torchair.get_npu_backend()``.
    """
    return _fusing(torch_internals.find_backend(backend))


@torch_internals.run_while_tracing
def fuse_current_graph() -> None:
    """Called from code that Dynamo is tracing: the graph being traced will go through the pass."""
    torch_internals.wrap_backend_of_current_graph(_fusing)


class _FusingBackend:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __call__(self, graph_module: GraphModule, example_inputs: Any, **options: Any) -> Any:
        # A checkpointed region is a graph of its own, held as a submodule.
        for module in graph_module.modules():
            if isinstance(module, GraphModule) and _fuse(module.graph):
                module.recompile()
        return self._backend(graph_module, example_inputs, **options)

    def __getattr__(self, name: str) -> Any:
        # Dynamo looks for optional attributes of a backend, such as its name and reset().
        return getattr(vars(self).get("_backend"), name)


def _fusing(backend: Backend) -> Backend:
    return backend if isinstance(backend, _FusingBackend) else _FusingBackend(backend)


@dataclass
class _Match:
    norm: Norm
    scale: Node
    shift: Node | None
    nodes: list[Node]
    """All that the operator replaces. The last gives the result."""


def _fuse(graph: Graph) -> bool:
    """Rewrite the graph, and say whether anything changed."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    matches: list[_Match] = []
    claimed: set[Node] = set()
    for node in graph.nodes:
        match = _match_product(node, claimed)
        if match and is_undisturbed(
            min(match.nodes, key=position.__getitem__), match.nodes[-1], {*match.nodes}
        ):
            matches.append(match)
            claimed.update(match.nodes)
    matches = _without_shared_norms(matches)
    results = {match.nodes[-1] for match in matches}
    # Latest first: a match may read the result of an earlier one, which then redirects that reader.
    for match in sorted(matches, key=lambda match: position[match.nodes[-1]], reverse=True):
        _rewrite(graph, match, results)
    return bool(matches)


def _match_product(product: Node, claimed: set[Node]) -> _Match | None:
    for normed, scale in either_order(product, "mul"):
        multiplier = traced_tensor(scale)
        # A vector is the norm's own weight, not a modulation.
        if multiplier is None or multiplier.dim() < 2 or (norm := find_norm(normed)) is None:
            continue
        if fits_rows(multiplier, traced_value(normed)):
            match = _Match(norm, scale, None, [*norm.nodes, product])
            _take_shift(match, claimed)
            _take_narrowing_cast(match)
            return match
    return None


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _take_shift(match: _Match, claimed: set[Node]) -> None:
    product = match.nodes[-1]
    total = _only_user(product)
    if total is None or total in claimed:
        return
    for term, shift in either_order(total, "add"):
        addend = traced_tensor(shift)
        if term is not product or shift is product or addend is None:
            continue
        if fits_as_shift(addend, traced_value(match.scale), traced_value(product)):
            match.shift = shift
            match.nodes.append(total)


def _take_narrowing_cast(match: _Match) -> None:
    result = match.nodes[-1]
    cast = _only_user(result)
    if cast is not None and cast_source(cast) is result and not _widens(cast):
        match.nodes.append(cast)


def _widens(cast: Node) -> bool:
    return bool(traced_value(cast).dtype == torch.float32 != traced_value(cast.args[0]).dtype)


def _without_shared_norms(matches: list[_Match]) -> list[_Match]:
    """Leave alone a norm that anything else reads: that may be a hook, and it would be computed twice."""
    while True:
        replaced = {node for match in matches for node in match.nodes}
        kept = [m for m in matches if all(replaced.issuperset(node.users) for node in m.nodes[:-1])]
        if len(kept) == len(matches):
            return kept
        matches = kept


def _rewrite(graph: Graph, match: _Match, results: set[Node]) -> None:
    norm, result = match.norm, match.nodes[-1]
    # Read a 16-bit x itself, not its float32 copy; but never look behind another match's result.
    casts = exact_casts(norm.x)
    x = next(
        node
        for node in casts
        if node is casts[-1] or node in results or not is_undisturbed(node, result, {*match.nodes})
    )
    unread = {*casts[: casts.index(x)], *match.nodes}
    with graph.inserting_before(result):
        if norm.rows is not None:
            x = _repeat_on(graph, norm.rows, x)
        scale, offset, offset_nodes = _split_offset(graph, match)
        operands = (x, scale, match.shift, norm.weight, norm.bias)
        fused = graph.call_function(
            norm_and_modulate, (*operands, norm.eps, norm.kind, offset, traced_value(result).dtype)
        )
    fused.meta.update(result.meta)
    result.replace_all_uses_with(fused)
    unread.update(offset_nodes)
    while dead := [node for node in unread if not node.users]:
        for node in dead:
            unread.remove(node)
            graph.erase_node(node)


def _split_offset(graph: Graph, match: _Match) -> tuple[Node, float, list[Node]]:
    """Scale without its ``1 +``, which the kernel adds in float32; the 1; and the nodes passed over."""
    views: list[Node] = []
    total: Any = match.scale
    while operation(total) in ("getitem", "unsqueeze") and traced_tensor(total.args[0]) is not None:
        views.append(total)
        total = total.args[0]
    for scale, offset in either_order(total, "add"):
        tensor = traced_tensor(scale)
        if type(offset) not in (int, float) or tensor is None or tensor.dtype != traced_value(total).dtype:
            continue
        if is_undisturbed(total, match.nodes[-1], {*match.nodes}):
            for view in reversed(views):
                scale = _repeat_on(graph, view, scale)
            return scale, float(offset), [total, *views]
    return match.scale, 0.0, []


def _repeat_on(graph: Graph, view: Node, tensor: Node) -> Node:
    """The same view of another tensor."""
    return graph.node_copy(view, lambda argument: tensor if argument is view.args[0] else argument)
