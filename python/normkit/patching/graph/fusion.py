"""The patterns in their order, and the record of what they found.

Each pattern's docstring has an example, which the tests run: ``fused`` checks a function's values and
gradients against the stock ones, and lists what became one operator.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch.fx import Graph, Node

from normkit._torch_internals.graphs import is_erased
from normkit.patching.graph import (
    canonical,
    gates,
    lora,
    loss,
    modulation,
    norm_and_rotary,
    norms,
    residual,
    rotary,
    signs,
)
from normkit.patching.graph.lowering import Caution, is_lone_layer_norm, lower, trains_its_tables
from normkit.patching.graph.rewrite import FUSED, REFUSAL, modules_of
from normkit.patching.graph.skipping import EVERY_KIND
from normkit.patching.graph.steps import KIND_OF, STEPS, expression, has_any, total_step

Pattern = Callable[[Node], None]
"""Looks at one node, and rewrites the graph if that node is the one that the pattern starts from."""
SkippedAt = Callable[[Node], frozenset[str]]
"""The kinds of site to leave alone at a node."""

# A rotation is made of products and sums, so it must be found before they are taken for anything else.
SWEEPS: list[tuple[str, list[Pattern]]] = [
    ("lora", [lora.product]),
    ("norm", [norms.norm_call, norms.norm_operator, norms.written_out_norm]),
    ("norm", [norms.after_norm]),
    ("rotary", [rotary.turned_copy, rotary.joined_halves, rotary.assigned_halves]),
    ("rotary", [rotary.complex_product, rotary.matrix_product, rotary.added_in_place, rotary.npu_rotary_mul]),
    ("rotary", [rotary.leading_channels, rotary.rounded_later]),
    ("rotary", [norm_and_rotary.across_cat]),
    ("rotary", [norm_and_rotary.after_norm]),
    ("gate", [gates.product, gates.npu_swiglu]),
    ("gate", [gates.after_norm]),
    ("modulation", [modulation.scale, modulation.shift, norms.after_norm]),
    ("norm", [modulation.offset]),
    ("loss", [loss.cross_entropy_call, loss.gathered]),
    ("loss", [loss.entropy]),
    ("residual", [residual.gated]),
    ("residual", [residual.before_norm]),
]
_SPELLINGS: list[Pattern] = [
    canonical.unread_output,
    canonical.synonym,
    canonical.cast,
    canonical.power,
    canonical.addcmul,
]
_TRAINED_TABLES = "its tables need a gradient, so it also runs unfused; skip=['rotary'] is faster"


class Finding(NamedTuple):
    """A site that was fused, or left, or (with neither of the last two) is one kernel as it is."""

    modules: tuple[str, ...]
    """The ``id`` of each module that was running, the innermost last."""
    what: str
    fused_as: str | None = None
    obstacle: str | None = None


def fuse(graph: Graph, skipped_at: SkippedAt, caution: Caution) -> list[Finding]:
    _sweep(graph, _SPELLINGS, lambda node: skipped_at(node) != EVERY_KIND)
    for kind, patterns in SWEEPS:
        _sweep(graph, [canonical.size_from_source, *patterns], lambda node: kind not in skipped_at(node))  # noqa: B023
    findings = list(_findings(graph, skipped_at))
    _sweep(graph, [canonical.addcmul_again, partial(lower, caution=caution)], lambda _: True)
    return findings


def _sweep(graph: Graph, patterns: list[Pattern], is_open: Callable[[Node], bool]) -> None:
    """Goes through the graph once, and shows each node to the patterns until one replaces it."""
    for node in filter(is_open, list(graph.nodes)):
        for pattern in patterns:
            if not is_erased(node):
                pattern(node)


def _findings(graph: Graph, skipped_at: SkippedAt) -> Iterator[Finding]:
    for node in graph.nodes:
        if node.target in STEPS and trains_its_tables(node):
            yield Finding(modules_of(node), "rotary", obstacle=_TRAINED_TABLES)
        elif node.target in STEPS and node.target is not total_step:
            what = "norm" if has_any(node, "norm") else KIND_OF[node.target]
            yield Finding(modules_of(node), what, None if is_lone_layer_norm(node) else expression(node))
        if FUSED in node.meta:
            yield Finding(modules_of(node), *node.meta[FUSED])
        left = node.meta.pop(REFUSAL, None) or signs.unfused_site(node)
        if left is not None and skipped_at(node).isdisjoint(
            (left[0], "norm") if left[0] == "modulation" else left[:1]
        ):
            yield Finding(modules_of(node), left[0], obstacle=left[1])
