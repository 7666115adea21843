"""Patterns that add ``* scale`` and ``+ shift`` to a norm. A sandwich, ``x + gate * norm(y)``, is one too."""

from typing import Any

from torch.fx import Node

from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.graph.effects import can_read_behind, is_undisturbed
from normkit.patching.graph.nodes import either_order, operation, unwidened
from normkit.patching.graph.rewrite import Rewrite, refuse
from normkit.patching.graph.steps import has_any, is_step, norm_step
from normkit.patching.operands import fits_rows, keeps_whole_rows


def scale(node: Node) -> None:
    """``norm * scale`` or ``norm[rows] * scale``. A norm that is modulated twice is computed twice.

    >>> fused(lambda x, scale: F.layer_norm(x, [8])[:, 1:] * scale)
    ['norm(x) * scale']
    """
    for normed, factor in either_order(node, "mul"):
        rows = unwidened(normed)
        norm = unwidened(rows.args[0]) if _slices_rows(rows) else rows
        multiplier = traced_tensor(factor)
        if not is_step(norm, norm_step) or has_any(norm, "scale", "shift") or multiplier is None:
            continue
        if not fits_rows(multiplier, traced_value(rows)):
            refuse(
                node,
                "modulation",
                "its scale needs the norm's last axis, and the norm's size or 1 on the others",
            )
            continue
        rewrite = Rewrite(node)
        x = norm.kwargs["x"] if rows is norm else rewrite.repeat(rows, norm.kwargs["x"])
        step = rewrite.extend(norm, x=x, scale=factor)
        rewrite.finish(step, "modulation", [] if _is_only_scaled(norm) else [norm])
        return


def shift(node: Node) -> None:
    """``norm + shift``, with or without a scale.

    >>> fused(lambda x, scale, shift: torch.addcmul(shift, F.layer_norm(x, [8]), scale))
    ['norm(x) * scale + shift']
    """
    for normed, term in either_order(node, "add"):
        norm, addend = unwidened(normed), traced_tensor(term)
        if not is_step(norm, norm_step) or has_any(norm, "shift") or addend is None:
            continue
        # A sum with a norm that lives on is a residual, as in a post-norm block.
        if len(norm.users) == 1 and fits_rows(addend, traced_value(norm)):
            rewrite = Rewrite(node)
            rewrite.finish(rewrite.extend(norm, shift=term), "shift", [norm])
            return


def offset(step: Node) -> None:
    """The 1 of ``1 + scale``, or of Gemma's ``1 + weight``. The kernel adds it in float32.

    >>> fused(lambda x, weight: F.rms_norm(x, [8]) * (1 + weight))
    ['norm(x) * scale']
    """
    if not is_step(step, norm_step):
        return
    name = "scale" if has_any(step, "scale", "bias") else "weight"
    views: list[Node] = []
    total: Any = unwidened(step.kwargs.get(name))
    while operation(total) in ("getitem", "unsqueeze") and traced_tensor(total.args[0]) is not None:
        views.append(total)
        total = total.args[0]
    for term, number in either_order(total, "add"):
        tensor = traced_tensor(term)
        if type(number) not in (int, float) or tensor is None or tensor.dtype != traced_value(total).dtype:
            continue
        if can_read_behind(total, term, step) and is_undisturbed([total, *views], [term], step):
            rewrite = Rewrite(step)
            for view in reversed(views):
                term = rewrite.repeat(view, term)
            rewrite.commit(rewrite.extend(step, **{name: None} | {"scale": term, "offset": float(number)}))
            return


def _slices_rows(node: Any) -> bool:
    whole = traced_tensor(node.args[0]) if operation(node) == "getitem" else None
    if whole is None:
        return False
    index = node.args[1]
    return keeps_whole_rows(index if isinstance(index, tuple) else (index,), whole)


def _is_only_scaled(norm: Node) -> bool:
    """Whether every reader multiplies the norm, or some of its rows, by a scale."""

    def scales(reader: Node) -> bool:
        if _slices_rows(reader) or unwidened(reader) is norm:
            return _is_only_scaled(reader)
        factors = [
            traced_tensor(other) for one, other in either_order(reader, "mul") if one is norm is not other
        ]
        return any(factor is not None and fits_rows(factor, traced_value(norm)) for factor in factors)

    return all(map(scales, norm.users))
