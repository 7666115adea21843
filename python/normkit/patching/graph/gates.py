"""Patterns that find ``x * activation(gate)``, and merge it with an RMS norm of x."""

import math
from typing import Any

from torch.fx import Node

from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.graph.effects import leaves_the_graph, written_by
from normkit.patching.graph.nodes import (
    arguments,
    cast_source,
    custom_operation,
    either_order,
    in_order,
    is_last_axis,
    operation,
    same_shape,
    unwidened,
    with_narrowing_cast,
)
from normkit.patching.graph.norm_and_rotary import norm_behind
from normkit.patching.graph.norms import NO_KERNEL
from normkit.patching.graph.pairs import halves_joined_by, pairs_of
from normkit.patching.graph.rewrite import MODULES, Rewrite, refuse
from normkit.patching.graph.steps import gate_step, has_any, is_step, norm_step
from normkit.patching.operands import has_kernel

_GELU_SLOPE = math.sqrt(2 / math.pi)


def product(node: Node) -> None:
    """``x * activation(gate)``. Of two halves the whole is passed, so that their gradients need no cat.

    >>> fused(lambda x, y: F.gelu(y, approximate="tanh") * x)
    ['x * gelu_tanh(gate)']
    >>> fused(lambda x: F.silu(x[..., :4]) * x[..., 4:])
    ['x * silu(gate)']
    """
    for x, activated in either_order(node, "mul"):
        name, gate = activation_of(activated)
        rows, gates = traced_tensor(unwidened(x)), traced_tensor(unwidened(gate))
        # x * sigmoid(x) is an activation itself, and a gate that broadcasts is a scale.
        if rows is None or gates is None or x is gate or not same_shape(rows.shape, gates.shape):
            continue
        # As a scale, the activation shares a layer norm's kernel.
        if is_step(norm := unwidened(x), norm_step) and norm.kwargs["norm"] == "layer":
            return
        if name == "gelu":
            refuse(node, "gate", "no kernel has the exact GELU, only the one with tanh")
        elif not all(map(has_kernel, (rows, gates, traced_value(node)))):
            refuse(node, "gate", NO_KERNEL)
        else:
            operands = {"x": x, "gate": gate}
            for halves in ((gate, x), (x, gate)):
                pairs = pairs_of(*halves)
                if pairs and not pairs.interleaved and not any(map(leaves_the_graph, halves)):
                    operands = {"x": pairs.x, "gate_first": halves[0] is gate}
            rewrite = Rewrite(with_narrowing_cast(node))
            rewrite.finish(rewrite.step(gate_step, activation=name, **operands), "gate", [activated])
        return


def npu_swiglu(node: Node) -> None:
    """``torch_npu.npu_swiglu``, and the cat that packs its input. Its example is among the NPU's tests."""
    if custom_operation(node) == "npu.npu_swiglu":
        both, axis = arguments(node, "input", "dim")
        if is_last_axis(-1 if axis is None else axis, both) and has_kernel(traced_value(both)):
            halves = halves_joined_by(both, interleaved=False) if len(both.users) == 1 else []
            is_packed = halves and same_shape(*(traced_value(half).shape for half in halves))
            operands = {"x": halves[1], "gate": halves[0]} if is_packed else {"x": both}
            rewrite = Rewrite(node)
            rewrite.finish(rewrite.step(gate_step, activation="silu", **operands), "gate")


def after_norm(step: Node) -> None:
    """``rms(x) * weight * activation(gate)``.

    >>> fused(lambda x, y, weight: F.rms_norm(x, [8], weight) * y.sigmoid())
    ['norm(x) * sigmoid(gate)']
    """
    chain = norm_behind(step.kwargs["x"]) if is_step(step, gate_step) and has_any(step, "gate") else []
    if len(chain) == 1 and (norm := chain[0]).kwargs["norm"] == "rms" and not has_any(norm, "bias"):
        rewrite = Rewrite(step)
        new = rewrite.extend(step, **{name: norm.kwargs.get(name) for name in ("x", "norm", "eps", "weight")})
        new.meta[MODULES] = norm.meta.get(MODULES, {})
        rewrite.finish(new, "norm before a gate", [norm])


def activation_of(node: Any) -> tuple[str | None, Any]:
    """The name of the activation that the node computes, maybe with a cast after it, and its input."""
    node = cast_source(node) or node
    name = operation(node)
    if name in ("silu", "sigmoid", "gelu") and not written_by(node):
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name, arguments(node, "input")[0]
    for left, right in either_order(node, "mul"):
        if operation(right) == "sigmoid" and right.args == (left,):
            return "silu", left
        x, tanh = _beside(left, "mul", 0.5), _beside(right, "add", 1)
        cubic = (
            _beside(arguments(tanh, "input")[0], "mul", _GELU_SLOPE) if operation(tanh) == "tanh" else None
        )
        for term, other in either_order(cubic, "add"):
            if term is x and in_order(_beside(other, "mul", 0.044715), "pow") == [(x, 3)]:
                return "gelu_tanh", x
    return None, None


def _beside(node: Any, name: str, number: float) -> Any:
    """The other operand of a sum or product with this number."""
    operands = either_order(node, name)
    return next((x for x, n in operands if isinstance(n, int | float) and math.isclose(n, number)), None)
