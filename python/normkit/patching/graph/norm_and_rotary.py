"""Patterns that merge a rotation with the norm before it."""

from operator import add, getitem
from typing import Any

import torch
from torch.fx import Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import set_traced_value, traced_value
from normkit.declarations.norm_rope import MAX_HEAD
from normkit.patching.graph.effects import narrowest
from normkit.patching.graph.nodes import arguments, is_reshape, operation, permutation, same_shape, unwidened
from normkit.patching.graph.rewrite import MODULES, Rewrite
from normkit.patching.graph.steps import has_any, is_step, norm_step, rotary_step


def across_cat(rotary: Node) -> None:
    """``rotary(cat([norm(a), norm(b)]))``: each part turns by its own rows of the tables, before the cat.

    >>> fused(lambda x, y, cos, sin: rotate(torch.cat([F.rms_norm(x, [8]), F.rms_norm(y, [8])]), cos, sin))
    ['rotary(norm(x))', 'rotary(norm(x))']
    """
    cat: Any = rotary.kwargs["x"] if is_step(rotary, rotary_step) else None
    if operation(cat) != "cat" or len(cat.users) > 1:
        return
    parts, axis = arguments(cat, "tensors", "dim")
    value, axis = traced_value(rotary), axis or 0
    if not isinstance(parts, tuple | list) or not isinstance(axis, int) or not value.is_contiguous():
        return
    axis = axis % value.dim() - value.dim()
    norms = [norm_behind(part) for part in parts]
    if axis == -1 or value.dtype != traced_value(cat).dtype or not all(len(views) == 1 for views in norms):
        return
    rewrite, turned = Rewrite(rotary), []
    start: Any = 0
    for part, (norm,) in zip(parts, norms, strict=True):
        tables = {name: rotary.kwargs[name] for name in ("cos", "sin")}
        shape, length = traced_value(tables["cos"]).shape, traced_value(part).shape[axis]
        if len(shape) >= -axis and not surely(shape[axis] == 1):
            length = (
                length if isinstance(length, int) else rewrite.call("size", unwidened(norm.kwargs["x"]), axis)
            )
            end = (
                start + length
                if isinstance(start, int) and isinstance(length, int)
                else rewrite.call(add, start, length)
            )
            rows = (..., slice(start, end), *[slice(None)] * (-axis - 1))
            tables, start = {name: rewrite.call(getitem, table, rows) for name, table in tables.items()}, end
        stock = traced_value(rewrite.call("contiguous", rewrite.cast(part, value.dtype)))
        turned.append(rewrite.step(rotary_step, stock, **{**rotary.kwargs, "x": part, **tables}))
    joined = rewrite.call(torch.cat, turned, axis)
    set_traced_value(joined, value)
    rewrite.finish(joined, "rotary", [cat])


def after_norm(rotary: Node) -> None:
    """``rotary(norm(x))``, where the heads may be split off and the leading axes reordered in between.

    >>> fused(lambda x, cos, sin: rotate(F.rms_norm(x, [8]).unsqueeze(1).transpose(0, 1), cos, sin))
    ['rotary(norm(x))']
    """
    chain = (
        norm_behind(rotary.kwargs["x"])
        if is_step(rotary, rotary_step) and not has_any(rotary, "norm")
        else []
    )
    if not chain:
        return
    norm, *views = chain
    rewrite, heads_axis = Rewrite(rotary), None
    x = narrowest(norm.kwargs["x"], rotary)
    for view in views:
        before, after, order = traced_value(view.args[0]).shape, traced_value(view).shape, permutation(view)
        if order is not None and order[-1] == len(order) - 1:
            heads_axis = None if heads_axis is None else order.index(heads_axis)
        elif order is None and heads_axis is None and same_shape(before[:-1], after[:-2]):
            heads_axis = len(after) - 2
        elif order is not None or heads_axis is not None or not same_shape(before[-1:], after[-1:]):
            rewrite.abandon()
            return
        x = rewrite.repeat(view, x)
    if heads_axis is not None and not surely(traced_value(x).shape[-1] <= MAX_HEAD):
        rewrite.abandon()
        return
    operands = {name: norm.kwargs.get(name) for name in ("norm", "eps", "weight", "bias")}
    step = rewrite.extend(rotary, x=x, heads_axis=heads_axis, **operands)
    step.meta[MODULES] = norm.meta.get(MODULES, {})
    rewrite.finish(step, "norm before a rotary", [norm])


def norm_behind(node: Any) -> list[Node]:
    """A plain norm and then the views that lead from it to the node, if nothing else reads any. Else []."""
    chain = [node]
    while len(chain[0].users) == 1:
        if is_step(chain[0], norm_step):
            views = [link for link in chain if unwidened(link) is link]
            return [] if has_any(chain[0], "scale", "shift") else views
        if unwidened(chain[0]) is chain[0] and not is_reshape(chain[0]) and permutation(chain[0]) is None:
            break
        chain.insert(0, chain[0].args[0])
    return []
