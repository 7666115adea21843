"""Patterns that find a norm over the last axis, with its weight, its bias and its casts."""

import math
from operator import truediv
from typing import Any

import torch
from torch.fx import Node

from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.functional.rms_norm import default_epsilon
from normkit.patching.graph.nodes import (
    arguments,
    cast_source,
    custom_operation,
    either_order,
    in_order,
    is_last_axis,
    operation,
    same_value,
    unwidened,
    widens,
)
from normkit.patching.graph.rewrite import Rewrite, refuse
from normkit.patching.graph.steps import has_any, is_step, norm_step
from normkit.patching.operands import KERNEL_DTYPES, fits_rows, has_kernel

NO_KERNEL = "no kernel takes its operands, as with float64"


def norm_call(node: Node) -> None:
    """``F.layer_norm`` and ``F.rms_norm``.

    >>> fused(lambda x, weight: F.rms_norm(x, [8], weight))
    ['norm(x)']
    """
    if operation(node) == "layer_norm":
        x, shape, weight, bias, eps = arguments(node, "input", "normalized_shape", "weight", "bias", "eps")
        if _is_one_axis(shape):
            _found(
                node, x, "layer", 1e-5 if eps is None else eps, weight=weight, bias=bias, stock_shape=shape
            )
    elif operation(node) == "rms_norm":
        x, shape, weight, eps = arguments(node, "input", "normalized_shape", "weight", "eps")
        if (tensor := traced_tensor(x)) is None or not has_kernel(tensor):
            return
        eps = default_epsilon(tensor.dtype) if eps is None else eps
        if _is_one_axis(shape):
            _found(node, x, "rms", eps, weight=weight)
        elif (
            isinstance(shape, tuple | list)
            and all(type(size) is int for size in shape)
            and tensor.is_contiguous()
        ):
            rewrite = Rewrite(node)
            x, weight = (t and rewrite.call("flatten", t, -len(shape)) for t in (x, weight))
            rows = rewrite.call(torch.rms_norm, x, [math.prod(shape)], weight, eps)
            rewrite.commit(rewrite.call("unflatten", rows, -1, shape))
            norm_call(rows)


def norm_operator(node: Node) -> None:
    """The first result of ``npu_rms_norm``, or of one of normkit's own plain norms.

    >>> fused(lambda x, scale: normkit.rms_norm(x, 8) * scale)
    ['norm(x) * scale']
    """
    call: Any = node.args[0] if operation(node) == "getitem" and node.args[1] == 0 else None
    if custom_operation(call) == "npu.npu_rms_norm":
        x, weight, eps = arguments(call, "input", "gamma", "epsilon")
        _found(node, x, "rms", 1e-6 if eps is None else eps, call, weight=weight)
    elif custom_operation(call) == "normkit.row_norm":
        names = ("x", "y", "gate", "scale", "shift", "weight", "bias", "epsilon", "norm")
        x, *others, weight, bias, eps, norm = arguments(call, *names)
        if not any(others):
            _found(node, x, norm or "layer", 1e-5 if eps is None else eps, call, weight=weight, bias=bias)


def written_out_norm(node: Node) -> None:
    """``x * rsqrt(mean(x ** 2) + eps)``, also as a quotient, and also of ``x - mean(x)``.

    >>> fused(lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6) ** 0.5)
    ['norm(x)']

    With a sum in place of the mean it is the same norm, with another epsilon and a constant weight.

    >>> fused(lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 0.5))
    ['norm(x)']
    """
    spellings = [(rows, root, _argument_of(unwidened(root), "sqrt")) for rows, root in in_order(node, "div")]
    for rows, root in either_order(node, "mul"):
        inverted = _argument_of(_argument_of(unwidened(root), "reciprocal"), "sqrt")
        spellings.append((rows, root, inverted or _argument_of(unwidened(root), "rsqrt")))
    for rows, root, radicand in spellings:
        for moment, eps in either_order(radicand, "add"):
            centred = _before_centring(unwidened(rows))
            if same_value(rows, _squared(_reduced(moment, "mean"))):
                _found(node, centred or rows, "rms" if centred is None else "layer", eps, root)
                return
            if same_value(rows, _squared(_reduced(moment, "sum"))):
                _found(node, rows, "rms", eps, root, is_summed=True)
                return
            if centred is not None and same_value(centred, _reduced(moment, "var")):
                _found(node, centred, "layer", eps, root)
                return


def after_norm(node: Node) -> None:
    """A cast that rounds a norm, or its weight or its bias applied by hand.

    >>> fused(lambda x, weight: F.rms_norm(x, [8]) * weight + weight.cos())
    ['norm(x)']
    """
    if is_step(norm := unwidened(cast_source(node)), norm_step) and not widens(node):
        rewrite = Rewrite(node)
        rewrite.finish(rewrite.extend(norm), "cast", [norm])
        return
    for name, operator, later in (("weight", "mul", ("bias",)), ("bias", "add", ())):
        for normed, vector in either_order(node, operator):
            norm = unwidened(normed)
            is_open = is_step(norm, norm_step) and not has_any(norm, name, *later, "scale", "shift")
            if is_open and _is_vector_for(vector, norm):
                rewrite = Rewrite(node)
                rewrite.finish(rewrite.extend(norm, **{name: vector}), name, [norm])
                return


def _found(
    result: Node, x: Any, norm: str, eps: Any, *absorbed: Node, is_summed: bool = False, **operands: Any
) -> None:
    rows, value = traced_tensor(x), traced_tensor(result)
    vectors = [operands[name] for name in ("weight", "bias") if operands.get(name) is not None]
    has_rows = rows is not None and value is not None and has_kernel(rows) and value.dtype in KERNEL_DTYPES
    if not has_rows or not all(_is_vector_for(vector, x) for vector in vectors):
        refuse(result, "norm", NO_KERNEL)
    elif isinstance(traced_value(eps), torch.SymFloat | torch.SymInt) or (
        isinstance(eps, float | int) and 0 <= eps < math.inf
    ):
        rewrite = Rewrite(result)
        if is_summed:
            width = max(int(traced_value(x).shape[-1]), 1)
            eps = rewrite.call(truediv, eps, width) if isinstance(eps, Node) else eps / width
            weight = rewrite.call("new_full", unwidened(x), [width], width**-0.5, dtype=torch.float32)
            operands = {"weight": weight}
        rewrite.finish(rewrite.step(norm_step, x=x, norm=norm, eps=eps, **operands), "norm", absorbed)
    else:
        refuse(result, "norm", "its epsilon is not a number from zero up")


def _is_one_axis(shape: object) -> bool:
    shape = traced_value(shape) if isinstance(shape, Node) else shape
    return isinstance(shape, tuple | list) and len(shape) == 1


def _is_vector_for(vector: object, x: Node) -> bool:
    tensor = traced_tensor(vector)
    return tensor is not None and tensor.dim() == 1 and fits_rows(tensor, traced_value(x))


def _squared(node: Any) -> Any:
    """x, if the node is its square. In 16 bits that has kept its spelling."""
    bases = [base for base, exponent in in_order(node, "pow") if exponent == 2]
    bases += filter(None, [_argument_of(node, "square")])
    return next(
        iter(bases or [base for base, other in in_order(node, "mul") if same_value(base, other)]), None
    )


def _argument_of(node: Any, name: str) -> Any:
    return node.args[0] if operation(node) == name and len(node.args) == 1 and not node.kwargs else None


def _reduced(node: Any, name: str) -> Any:
    """x, if the node is its "mean", "sum" or "var" without correction, over a last axis that is kept."""
    if operation(node) != name:
        return None
    if name != "var":
        x, axis, keepdim = arguments(node, "input", "dim", "keepdim")
    else:
        x, axis, unbiased, keepdim = arguments(node, "input", "dim", "unbiased", "keepdim")
        if unbiased is not False and node.kwargs.get("correction") != 0:
            return None
    return x if keepdim is True and is_last_axis(axis, x) else None


def _before_centring(node: Any) -> Node | None:
    """x, if the node is ``x - mean(x)``."""
    return next((x for x, mean in in_order(node, "sub") if same_value(x, _reduced(mean, "mean"))), None)
