"""Patterns for the glue of a low-rank adapter. No product changes its precision."""

from typing import Any

import torch
from torch.fx import Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.graph.effects import is_undisturbed, narrowest, statements_between
from normkit.patching.graph.nodes import either_order, only_user, operation, unwidened
from normkit.patching.graph.rewrite import Rewrite, refuse
from normkit.patching.graph.steps import is_step, product_step
from normkit.patching.operands import has_kernel

_PRODUCTS = ("linear", "matmul")


def product(node: Node) -> None:
    """The scaled second of two matrix products, or one whose input is cast up for autocast to cast it back.

    >>> fused(lambda x, cos: F.linear(F.linear(x, cos), cos.T) * 0.3)
    ['linear(x * factor)']
    >>> with torch.autocast("cpu"):
    ...     fused(lambda x, cos: F.linear(x.bfloat16().float(), cos))
    ['linear(x)']
    """
    if operation(node) not in _PRODUCTS or node.kwargs:
        return
    x: Any = node.args[0]
    rows, weight, value = map(traced_tensor, (x, node.args[1], node))
    if rows is None or weight is None or value is None or weight.dim() != 2 or not has_kernel(value):
        return
    scaled: Any = only_user(node)
    is_second = (operation(x) in _PRODUCTS or is_step(x, product_step)) and not any(node.args[2:])
    factor = _factor(node, scaled) if is_second and surely(rows.shape[-1] < value.shape[-1]) else None
    if operation(x) == "dropout" and x.args and _is_cast_back(unwidened(x.args[0]), x, node):
        refuse(x, "lora", "its dropout must draw in float32, to keep the stock random stream")
    if factor is not None:
        scaled.prepend(node)
    elif not _is_cast_back(narrowest(x, node), x, node):
        return
    rewrite = Rewrite(node)
    step = rewrite.step(product_step, x=x, factor=factor, others=node.args[1:], call=(node.op, node.target))
    rewrite.commit(step)
    if factor is not None:
        Rewrite(scaled).commit(step)


def _factor(product: Node, scaled: Any) -> Any:
    """The number that the product is multiplied by, if its input can take that."""
    for _, factor in either_order(scaled, "mul"):
        if type(factor) in (int, float) or isinstance(traced_value(factor), torch.SymFloat | torch.SymInt):
            if traced_value(product).dtype == torch.float16:
                refuse(scaled, "lora", "in float16 the narrow side could overflow if it took the factor")
            # The product will be taken where the factor is, so not even autocast may be switched before that.
            elif not statements_between(product, scaled):
                return factor if is_undisturbed([product], product.all_input_nodes, scaled) else None
    return None


def _is_cast_back(source: Node, x: Node, product: Node) -> bool:
    return bool(traced_value(source).dtype == traced_value(product).dtype != traced_value(x).dtype)
