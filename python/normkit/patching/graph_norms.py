"""Recognising a norm in a Dynamo graph, from its result backwards."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from normkit.patching.graph_nodes import (
    arguments,
    cast_source,
    custom_operation,
    either_order,
    exact_casts,
    operation,
)
from normkit.patching.modulation import fits_rows, has_kernel, keeps_whole_rows
from normkit.patching.torch_internals import traced_tensor, traced_value


@dataclass
class Norm:
    """``(norm(x) * weight + bias)[rows]``, with any casts in between."""

    x: Node
    kind: str
    eps: Any
    weight: Node | None = None
    bias: Node | None = None
    rows: Node | None = None
    """The node that slices the result, if one does."""
    nodes: list[Node] = field(default_factory=list)
    """The nodes that compute it."""


def find_norm(node: object) -> Norm | None:
    """The norm whose result this node is."""
    if not isinstance(node, Node) or traced_tensor(node) is None:
        return None
    norm = _norm_call(node) or _written_out_rms(node) or _step_after_norm(node)
    if norm is None or not _suits_the_operator(norm):
        return None
    norm.nodes.append(node)
    return norm


def _norm_call(node: Node) -> Norm | None:
    name = operation(node)
    if name == "layer_norm":
        x, shape, weight, bias, eps = arguments(node, "input", "normalized_shape", "weight", "bias", "eps")
        return Norm(x, "layer", 1e-5 if eps is None else eps, weight, bias) if _is_one_axis(shape) else None
    if name == "rms_norm":
        x, shape, weight, eps = arguments(node, "input", "normalized_shape", "weight", "eps")
        # For 16-bit inputs, the default epsilon depends on the version of PyTorch.
        if eps is None and getattr(traced_tensor(x), "dtype", None) == torch.float32:
            eps = torch.finfo(torch.float32).eps
        return Norm(x, "rms", eps, weight) if _is_one_axis(shape) else None
    if name != "getitem" or not isinstance(call := node.args[0], Node) or node.args[1] != 0:
        return None
    if custom_operation(call) == "npu.npu_rms_norm":
        x, weight, eps = arguments(call, "input", "gamma", "epsilon")
        return Norm(x, "rms", eps, weight, nodes=_with_unread_outputs(call))
    if custom_operation(call) == "normkit.layer_norm_v3":
        x, weight, bias, axis, _, eps = arguments(
            call, "x", "gamma", "beta", "begin_norm_axis", "begin_params_axis", "epsilon"
        )
        return Norm(x, "layer", eps, weight, bias, nodes=_with_unread_outputs(call)) if axis == -1 else None
    return None


def _with_unread_outputs(call: Node) -> list[Node]:
    return [call, *(output for output in call.users if not output.users)]


def _is_one_axis(shape: object) -> bool:
    shape = traced_value(shape) if isinstance(shape, Node) else shape
    return isinstance(shape, tuple | list) and len(shape) == 1


def _written_out_rms(node: Node) -> Norm | None:
    """``x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)``."""
    for x, rsqrt in either_order(node, "mul"):
        if operation(rsqrt) != "rsqrt" or len(rsqrt.args) != 1:
            continue
        for mean, eps in either_order(rsqrt.args[0], "add"):
            if operation(mean) != "mean" or "dtype" in mean.kwargs:
                continue
            square, axis, keepdim = arguments(mean, "input", "dim", "keepdim")
            squared = _base_of_square(square)
            if keepdim is not True or axis not in (-1, (-1,), [-1]) or squared is None:
                continue
            x_casts, squared_casts = exact_casts(x), exact_casts(squared)
            if x_casts[-1] is squared_casts[-1]:
                own_casts = [cast for cast in squared_casts[:-1] if list(cast.users) == [square]]
                return Norm(x, "rms", eps, nodes=[*own_casts, square, mean, rsqrt.args[0], rsqrt])
    return None


def _base_of_square(node: Any) -> Any:
    name = operation(node)
    if name not in ("square", "pow", "mul") or node.kwargs:
        return None
    base, *rest = node.args
    return base if rest == {"square": [], "pow": [2], "mul": [base]}[name] else None


def _step_after_norm(node: Node) -> Norm | None:
    """A cast, a slice of the rows, or the norm's weight or bias applied by hand."""
    if (source := cast_source(node)) is not None:
        return find_norm(source)
    if operation(node) == "getitem" and _slices_rows(node):
        norm = find_norm(node.args[0])
        if norm is not None and norm.rows is None:
            norm.rows = node
            return norm
    for normed, weight in either_order(node, "mul"):
        if _is_vector(weight) and (norm := find_norm(normed)) and norm.weight is None and norm.bias is None:
            norm.weight = weight
            return norm
    for normed, bias in either_order(node, "add"):
        if _is_vector(bias) and (norm := find_norm(normed)) and norm.bias is None:
            norm.bias = bias
            return norm
    return None


def _slices_rows(getitem: Node) -> bool:
    whole, index = traced_tensor(getitem.args[0]), getitem.args[1]
    return whole is not None and keeps_whole_rows(index if isinstance(index, tuple) else (index,), whole)


def _is_vector(node: object) -> bool:
    tensor = traced_tensor(node)
    return tensor is not None and tensor.dim() == 1


def _suits_the_operator(norm: Norm) -> bool:
    x = traced_tensor(norm.x)
    if x is None or not has_kernel(x):
        return False
    if not (isinstance(traced_value(norm.eps), torch.SymFloat) or _is_usable_epsilon(norm.eps)):
        return False
    affine = [node for node in (norm.weight, norm.bias) if node is not None]
    return all(_is_vector(node) and fits_rows(traced_value(node), x) for node in affine)


def _is_usable_epsilon(eps: object) -> bool:
    return isinstance(eps, float | int) and 0 <= eps < float("inf")
