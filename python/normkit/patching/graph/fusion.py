"""The patterns in their order, and the record of what they found."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from normkit._torch_internals import is_erased
from normkit.patching.graph import modulation, norm_and_rotary, norms, residual, rotary, tidying
from normkit.patching.graph.lowering import is_lone_layer_norm, lower
from normkit.patching.graph.nodes import operation
from normkit.patching.graph.rewrite import MODULES, REFUSAL
from normkit.patching.graph.steps import STEPS, expression, has_any, total_step

Pattern = Callable[[Node], None]
"""Looks at one node, and rewrites the graph if that node is the one that the pattern starts from."""

TIDYING: list[list[Pattern]] = [[tidying.unread_output, tidying.plain_cast]]
NORMS: list[list[Pattern]] = [
    [norms.norm_call, norms.norm_operator, norms.written_out_norm],
    [norms.after_norm],
]
# A rotation is made of products and sums, so it must be found before they are taken for anything else.
_SWEEPS: list[list[Pattern]] = [
    *TIDYING,
    *NORMS,
    [rotary.turned_copy, rotary.joined_halves, rotary.assigned_halves],
    [rotary.complex_product, rotary.matrix_product, rotary.npu_rotary_mul],
    [norm_and_rotary.across_cat],
    [norm_and_rotary.after_norm],
    [modulation.scale, modulation.shift, norms.after_norm],
    [modulation.offset, residual.gated],
    [residual.before_norm],
]
_SIGNS_OF = {"rsqrt": "norm", "rms_norm": "norm", "view_as_complex": "rotary"}


class Finding(NamedTuple):
    """A site that was fused, or left, or (with neither of the last two) is one kernel as it is."""

    modules: tuple[str, ...]
    """The ``id`` of each module that was running, the innermost last."""
    what: str
    fused_as: str | None = None
    obstacle: str | None = None


def sweep(graph: Graph, sweeps: list[list[Pattern]]) -> None:
    """Each sweep goes through the graph once, and shows each node to its patterns until one replaces it."""
    for patterns in sweeps:
        for node in list(graph.nodes):
            for pattern in (tidying.size_from_source, *patterns):
                if not is_erased(node):
                    pattern(node)


def fuse(graph: Graph) -> list[Finding]:
    sweep(graph, _SWEEPS)
    findings = list(_findings(graph))
    sweep(graph, [[lower]])
    return findings


def _findings(graph: Graph) -> Iterator[Finding]:
    for node in graph.nodes:
        modules = tuple(key.partition("@")[0] for key in node.meta.get(MODULES, ()))
        if node.target in STEPS and node.target is not total_step:
            what = "norm" if has_any(node, "norm") else "residual" if has_any(node, "y") else "rotary"
            yield Finding(modules, what, None if is_lone_layer_norm(node) else expression(node))
        if REFUSAL in node.meta:
            what, obstacle = node.meta.pop(REFUSAL)
            yield Finding(modules, what, obstacle=obstacle)
        elif (sign := _SIGNS_OF.get(operation(node) or "")) and not _leads_to_refusal(node):
            yield Finding(modules, sign, obstacle="it is written in a way that no pattern knows")


def _leads_to_refusal(node: Node, depth: int = 4) -> bool:
    return depth > 0 and any(
        REFUSAL in user.meta or _leads_to_refusal(user, depth - 1) for user in node.users
    )
