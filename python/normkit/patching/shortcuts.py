"""Cheaper ways into the operators than ``torch.ops``, for graphs that no compiler will see."""

from typing import Any

from torch.fx import Graph

from normkit.ops.norm_rope import NORM_ROPE
from normkit.ops.row_norm import ROW_NORM


# A graph can call only functions that have names.
def _row_norm(*args: Any, **kwargs: Any) -> Any:
    return ROW_NORM(*args, **kwargs)


def _norm_rope(*args: Any, **kwargs: Any) -> Any:
    return NORM_ROPE(*args, **kwargs)


def take_shortcuts(graph: Graph) -> None:
    for operator, shortcut in ((ROW_NORM, _row_norm), (NORM_ROPE, _norm_rope)):
        for node in graph.nodes:
            if node.target is operator.overload:
                node.target = shortcut
