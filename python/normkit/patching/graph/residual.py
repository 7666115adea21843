"""Patterns that find ``x + gate * y``, and merge a residual with the norm that follows it."""

from typing import Any

from torch.fx import Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.graph.effects import is_undisturbed, leaves_the_graph, narrowest
from normkit.patching.graph.nodes import (
    either_order,
    same_shape,
    same_strides,
    unwidened,
    with_narrowing_cast,
)
from normkit.patching.graph.rewrite import Rewrite, erase, refuse
from normkit.patching.graph.rotary import turned_pairs
from normkit.patching.graph.steps import is_step, norm_step, residual_step, total_step
from normkit.patching.operands import fits_rows, has_kernel

_TRANSPOSED = "its result is transposed in memory, and the kernel writes whole rows"


def gated(node: Node) -> None:
    """``x + gate * y``, also computed in float32 and cast back.

    >>> fused(lambda x, y, scale: x + scale * y)
    ['x + gate * y']
    """
    factors = [factor for term in node.all_input_nodes for factor, _ in either_order(term, "mul")]
    # A rotation that has been skipped or refused has this form too.
    if any(turned_pairs(unwidened(factor)) for factor in factors):
        return
    for x, product in either_order(node, "add"):
        for y, gate in either_order(product, "mul"):
            factor = traced_tensor(gate)
            if factor is None or len(product.users) > 1 or not _are_rows_of(node, x, y):
                continue
            if not fits_rows(factor, traced_value(node), whole_rows=False):
                continue
            result = _rounded(node, x)
            if not surely(traced_value(result).stride(-1) == 1):
                refuse(result, "residual", _TRANSPOSED)
                return
            rewrite = Rewrite(result)
            rewrite.finish(rewrite.step(residual_step, x=x, y=y, gate=gate), "residual", [product])
            return


def before_norm(norm: Node) -> None:
    """``norm(x + gate * y)`` or ``norm(x + y)``. The operator gives the sum too.

    >>> fused(lambda x, y: F.layer_norm(x + y, [8]))
    ['norm(x + y)']
    """
    total: Any = (
        narrowest(norm.kwargs["x"], norm) if is_step(norm, norm_step) and "y" not in norm.kwargs else None
    )
    terms = _terms(total)
    if terms is None:
        return
    if not same_strides(traced_value(total), traced_value(norm)):
        if not is_step(total, residual_step):
            refuse(total, "residual", _TRANSPOSED)
        return
    # The sum will be computed where the norm is, so nothing but casts may need it sooner.
    casts = [cast for cast in total.users if unwidened(cast) is total]
    readers = {user for source in (total, *casts) for user in source.users} - {*casts}
    others = [value for name, value in norm.kwargs.items() if name != "x" and isinstance(value, Node)]
    if any(map(leaves_the_graph, (total, *casts))):
        return
    if min(readers) is not norm or any(unwidened(other) is total for other in others):
        return
    if not is_undisturbed([total], [term for term in terms.values() if term is not None], norm):
        return
    rewrite = Rewrite(norm)
    step = rewrite.extend(norm, **terms)
    summed = rewrite.step(total_step, traced_value(total), of=step)
    for cast in casts:
        # A later cast stays where it is, since the sum may be changed in place before it.
        if cast < norm:
            norm.prepend(cast)
    total.replace_all_uses_with(summed)
    rewrite.commit(step)
    erase(total)


def _terms(total: Any) -> dict[str, Any] | None:
    if is_step(total, residual_step):
        return dict(total.kwargs)
    for x, y in either_order(total, "add"):
        if _are_rows_of(total, x, y) and traced_value(x).dtype == traced_value(total).dtype:
            return {"x": x, "y": y}
    return None


def _are_rows_of(total: Node, *terms: Any) -> bool:
    value, tensors = traced_tensor(total), [traced_tensor(term) for term in terms]
    return (
        value is not None
        and value.dim() > 1
        and all(
            tensor is not None and has_kernel(tensor) and same_shape(tensor.shape, value.shape)
            for tensor in (value, *tensors)
        )
    )


def _rounded(total: Node, x: Node) -> Node:
    """The cast of the sum back to x's own dtype, if there is one."""
    cast = with_narrowing_cast(total)
    return cast if traced_value(cast).dtype == traced_value(narrowest(x, cast)).dtype else total
