"""Recognising the pairs of channels that a rotation turns, from the views that pick them out."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from normkit._torch_internals.eager import surely
from normkit._torch_internals.graphs import traced_tensor, traced_value
from normkit.patching.graph.nodes import (
    arguments,
    is_last_axis,
    is_reshape,
    operation,
    same_memory,
    same_shape,
    unwidened,
)

_SELECTIONS = ("getitem", "unbind", "chunk", "split", "tensor_split", "narrow", "select")


class Pairs(NamedTuple):
    x: Node
    interleaved: bool
    """Whether channel 2i goes with 2i + 1. If not, channel i goes with i + D / 2."""


def pairs_of(first: Any, second: Any) -> Pairs | None:
    """The tensor whose pairs have these first and second halves.

    The views can be spelt in many ways, so their strides and offsets decide.
    """
    first, second = unwidened(first), unwidened(second)
    for interleaved in (True, False):
        x = whole_of(first, second, interleaved)
        if x is not None and same_shape(traced_value(first).shape, traced_value(second).shape):
            return Pairs(x, interleaved)
    return None


def whole_of(first: Any, rest: Any, interleaved: bool = False) -> Node | None:
    """The tensor whose channels are those of ``first`` and then those of ``rest``, or of each in turn."""
    one, other = traced_tensor(first), traced_tensor(rest)
    if one is None or other is None or not one.dim() or not other.dim():
        return None
    start, step = (1, 2) if interleaved else (one.shape[-1], 1)
    for x in _viewed(first):
        whole = traced_tensor(x)
        if whole is None or not same_shape(whole.shape, (*one.shape[:-1], one.shape[-1] + other.shape[-1])):
            continue
        is_shared = x in _viewed(rest) and surely(whole.stride(-1) > 0)
        if is_shared and _is_channels(one, whole, 0, step) and _is_channels(other, whole, start, step):
            return x
    return None


def halves_joined_by(node: Any, interleaved: bool) -> list[Any]:
    """The first and second halves that a ``stack`` (if interleaved) or a ``cat`` puts together, or []."""
    if operation(node) != ("stack" if interleaved else "cat"):
        return []
    parts, axis = arguments(node, "tensors", "dim")
    return (
        list(parts)
        if isinstance(parts, tuple | list) and len(parts) == 2 and is_last_axis(axis, node)
        else []
    )


def before_pairing(node: Any, axes: int) -> Node | None:
    """x, if the node only splits x's last axis into this many, the last of them a pair."""
    node = unwidened(node)
    if not is_reshape(node):
        return None
    shape, x = traced_value(node).shape, node.args[0]
    split = (
        len(shape) >= axes
        and surely(shape[-1] == 2)
        and same_shape(shape[:-axes], traced_value(x).shape[:-1])
    )
    return x if split else None


def _viewed(node: Any) -> list[Node]:
    """The node and all that it is a view of."""
    chain = [node]
    while is_reshape(chain[-1]) or (operation(chain[-1]) in _SELECTIONS and chain[-1].args):
        chain.append(chain[-1].args[0])
    return chain


def _is_channels(part: Tensor, whole: Tensor, start: Any, step: int) -> bool:
    """Whether the part is some of the whole's channels, from ``start`` on in such steps."""
    if not same_memory(part, whole) or not same_shape(whole.shape[:-1], part.shape[:-1]):
        return False
    pitch = whole.stride(-1)
    if not surely(part.storage_offset() == whole.storage_offset() + start * pitch):
        return False
    strides = zip(part.shape, part.stride(), (*whole.stride()[:-1], step * pitch), strict=True)
    return all(surely(size == 1) or surely(stride == expected) for size, stride, expected in strides)
