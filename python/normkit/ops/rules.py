"""The functions that the declarations' rules call, for sizes that may be symbolic.

op_graph/rules.h has the same for C++.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from normkit._torch_internals.eager import holds, surely
from normkit.ops.checks import MAX_RANK, same_sizes, wrap_axis

Shape = Sequence[int]


class Operand(NamedTuple):
    """What a rule sees of a tensor."""

    name: str
    shape: Shape
    dtype: Any = None
    placements: Sequence[Any] | None = None
    """A DTensor's."""


def fits_into(shape: Shape, full: Shape) -> bool:
    """Whether the two have one rank, and each size is the full one or 1."""
    return len(shape) == len(full) and all(
        surely(a == 1) or holds(a == b) for a, b in zip(shape, full, strict=True)
    )


def _refusal(operand: Operand, expected: str) -> ValueError:
    return ValueError(f"{operand.name} {expected}, got {list(operand.shape)}")


# ---- Shapes


def like(x: Operand) -> Shape:
    return x.shape


def common(x: Operand, other: Operand) -> Shape:
    """The shape of both. In a graph, each may know a part of it."""
    return x.shape


def width(x: Operand, axes: int = 1) -> Shape:
    """That of a weight which spans the last axes, as one axis."""
    return (math.prod(x.shape[-axes:]),)


def tokens(x: Operand) -> Shape:
    return x.shape[:-1]


def reduced_from(x: Operand, axis: int) -> Shape:
    return (*x.shape[:axis], *[1] * len(x.shape[axis:]))


def statistics(x: Operand, axes: int = 1) -> Shape:
    return reduced_from(x, -axes)


def sizes_from(x: Operand, axis: int) -> Shape:
    return x.shape[axis:]


def size_of_axis(x: Operand, axis: int) -> Shape:
    return (x.shape[axis],)


def shared_along(x: Operand, axes: Sequence[int]) -> Shape:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def gated(x: Operand, gate: Operand | None) -> Shape:
    """That of x, or of half of it if its rows hold the gate too."""
    if gate is None and not holds(x.shape[-1] % 2 == 0):
        raise _refusal(x, "must have an even last size to hold its gate too")
    return (*x.shape[:-1], x.shape[-1] // 2) if gate is None else x.shape


def broadcast(first: Operand, second: Operand) -> Shape:
    try:
        return tuple(torch.broadcast_shapes(first.shape, second.shape))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise _refusal(second, f"must broadcast with {first.name} {list(first.shape)}") from None


# ---- Checks of an input


def has_axes(x: Operand, least: int, most: int = MAX_RANK) -> None:
    if not least <= len(x.shape) <= most:
        raise _refusal(x, f"must have {least} to {most} axes")


def shares_rows(operand: Operand, x: Operand) -> None:
    if not (fits_into(operand.shape, x.shape) and holds(operand.shape[-1] == x.shape[-1])):
        raise _refusal(operand, f"must be {list(x.shape)} with 1 on any axis but the last, to match {x.name}")


def broadcasts_to(operand: Operand, x: Operand) -> None:
    if not fits_into(operand.shape, x.shape):
        raise _refusal(operand, f"must be {list(x.shape)} with 1 on any axis, to match {x.name}")


def broadcasts_with(operand: Operand, other: Operand) -> None:
    has_axes(operand, 1)
    broadcast(other, operand)


def modulates(scale: Operand, x: Operand) -> None:
    """It has a row for each sample, with or without an axis of tokens, or a row for each token."""
    *batch, _, last = full = list(x.shape)
    per_sample, with_token_axis = [*batch, last], [*batch, 1, last]
    if len(scale.shape) != len(full):
        expected = per_sample
    else:
        expected = with_token_axis if surely(scale.shape[-2] == 1) else full
    if not same_sizes(scale.shape, expected):
        raise _refusal(scale, f"must be {per_sample}, {with_token_axis} or {full} to match {x.name}")


def rotates(table: Operand, x: Operand, rotary_dim: int) -> None:
    """It has an entry for each channel of x that turns, or for each pair."""
    *rows, head = x.shape
    turned = head if rotary_dim == -1 else rotary_dim
    if turned % 2 or not min(2, head) <= turned <= head:
        raise ValueError(
            f"rotary_dim must be even and from 2 to the {head} channels of {x.name}, got {turned}"
        )
    if not (
        len(table.shape) == len(x.shape)
        and fits_into(table.shape[:-1], rows)
        and (table.shape[-1] == turned or table.shape[-1] == turned // 2)
    ):
        raise _refusal(
            table,
            f"must be {[*rows, turned]} or {[*rows, turned // 2]}, with 1 on any axis but the last, "
            f"to match {x.name} and rotary_dim",
        )


def ranks_by_channels(x: Operand) -> None:
    if len(x.shape) != 2:
        raise _refusal(x, "must be [ranks, channels]")


def per_channel(vector: Operand, data: Operand) -> None:
    if len(vector.shape) != len(data.shape):
        fits = len(vector.shape) == 1 and same_sizes(vector.shape, data.shape[1:2])
    else:
        varying = [axis for axis, size in enumerate(vector.shape) if not surely(size == 1)]
        channels = slice(varying[0], varying[-1] + 1) if varying else slice(0)
        fits = same_sizes(vector.shape[channels], data.shape[channels])
    if not fits:
        raise _refusal(
            vector,
            f"must be as long as axis 1 of {data.name} {list(data.shape)}, or have that shape "
            "with 1 on the axes before and after the channels",
        )


# ---- Other checks


def narrow_heads(x: Operand, most: int) -> None:
    if x.shape[-1] > most:
        raise _refusal(x, f"may have at most {most} channels in a head")


def an_axis(name: str, axis: int, x: Operand) -> None:
    wrap_axis(name, axis, len(x.shape))


def one_axis(name: str, axes: Sequence[int], x: Operand) -> None:
    """As in CANN, an empty list means the last axis."""
    if len(axes) > 1:
        raise ValueError(f"{name} must hold one axis, got {list(axes)}")
    an_axis(name, axes[0] if axes else -1, x)


def leading_axes(name: str, axes: Sequence[int], x: Operand) -> None:
    if not all(0 <= axis < len(x.shape) - 1 for axis in axes):
        raise ValueError(
            f"{name} must count from 0 and leave out the last axis of {x.name} {list(x.shape)}, "
            f"got {list(axes)}"
        )


# ---- For a backward


def dtype(x: Operand | None) -> Any:
    return None if x is None else x.dtype


def shared_axes(operand: Operand | None, x: Operand) -> list[int]:
    """The axes along which x's rows share a row of the operand, so that its gradient is a sum over them."""
    if operand is None:
        return []
    # A DTensor may split an axis of size 1, which leaves a rank no row. The gradient must lie as it does.
    split = [getattr(placement, "dim", None) for placement in operand.placements or ()]
    axes = [axis for axis, size in enumerate(operand.shape[:-1]) if surely(size == 1)]
    return [axis for axis in axes if not (axis in split and surely(x.shape[axis] == 1))]


def is_unshared(operand: Operand | None, x: Operand) -> bool:
    """Whether that sum changes nothing."""
    return operand is not None and all(
        operand.placements is None and surely(x.shape[axis] == 1) for axis in shared_axes(operand, x)
    )


# ---- For sharding, which C++ does not do


def axes_from(x: Operand, begin_norm_axis: int) -> Sequence[int]:
    return range(wrap_axis("begin_norm_axis", begin_norm_axis, len(x.shape)), len(x.shape))
