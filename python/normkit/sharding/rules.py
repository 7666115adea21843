"""The rules. Each ties its operands' axes to the axes of x, and then all follow one merged mapping."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from normkit.ops.checks import wrap_axis

REPLICATED = -1


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's whole shape, and how it lies on a device mesh."""

    shape: tuple[int, ...]
    mapping: tuple[int, ...]
    """For each axis, the mesh dimension that splits it, or REPLICATED."""
    partial: frozenset[int] = frozenset()
    """The mesh dimensions along which the ranks hold terms of a sum that is yet to be made."""

    def __post_init__(self) -> None:
        if len(self.mapping) != len(self.shape) or any(dim < REPLICATED for dim in self.mapping):
            raise ValueError(
                f"mapping must give a mesh dimension or -1 for each axis of {list(self.shape)}, "
                f"got {list(self.mapping)}"
            )


class Sharding(NamedTuple):
    """How the inputs must lie for each rank to work alone, and how the outputs then lie.

    Both are in the operator's order. An absent operand, and its gradient, is None.
    """

    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec | None, ...]


class _Operand(NamedTuple):
    spec: TensorSpec | None
    ties: dict[int, int]
    """From an axis of the operand to the axis of x that it is split with."""


class _Axes:
    """The axes of x. Normalised ones are never split, and neither is one that an operand broadcasts over."""

    def __init__(self, shape: Sequence[int], normalised: Container[int]) -> None:
        self.shape = tuple(shape)
        self._normalised = normalised

    @classmethod
    def of_rows(cls, x: TensorSpec, begin_norm_axis: int) -> "_Axes":
        rank = len(x.shape)
        return cls(x.shape, range(wrap_axis("begin_norm_axis", begin_norm_axis, rank), rank))

    def leading(self, spec: TensorSpec | None) -> _Operand:
        """Data or statistics: the first axis is x's first."""
        return self._tie(spec, 0, 0)

    def trailing(self, spec: TensorSpec | None) -> _Operand:
        """An operand that broadcasts: the last axis is x's last."""
        return self._tie(spec, len(self.shape) - (len(spec.shape) if spec else 0), 0)

    def modulation(self, spec: TensorSpec | None) -> _Operand:
        """Scale or shift. In ``[B..., H]``, H stands where x has its tokens."""
        return self._tie(spec, 0, 1)

    def shared(self, spec: TensorSpec | None) -> _Operand:
        """An operand of x's rank. An axis of size 1 may stay split if x's has that size, but is not cut."""
        ties = self.leading(spec).ties
        kept = (axis for axis in ties if spec and (spec.shape[axis] != 1 or spec.mapping[axis] != REPLICATED))
        return _Operand(spec, {axis: axis for axis in kept})

    def statistics(self) -> _Operand:
        shape = tuple(1 if axis in self._normalised else size for axis, size in enumerate(self.shape))
        return self.leading(whole(shape))

    def _tie(self, spec: TensorSpec | None, first: int, untied_at_end: int) -> _Operand:
        shape = spec.shape if spec else ()
        if len(shape) > len(self.shape):
            raise ValueError(
                f"an operand must have no more axes than x {list(self.shape)}, got {list(shape)}"
            )
        ties = {}
        for axis, size in enumerate(shape[: len(shape) - untied_at_end]):
            if first + axis not in self._normalised and size == self.shape[first + axis]:
                ties[axis] = first + axis
        return _Operand(spec, ties)


class _Splits:
    """The mesh dimension of each split axis of x.

    Split beats replicated. A mesh dimension that the operands put on two axes stays on the first seen.
    """

    def __init__(self, *operands: _Operand) -> None:
        asked: dict[int, int] = {}
        self._dims: dict[int, int] = {}
        for spec, ties in operands:
            for own_axis, axis in ties.items():
                dim = spec.mapping[own_axis] if spec else REPLICATED
                if dim == REPLICATED:
                    continue
                if asked.setdefault(axis, dim) != dim:
                    raise ValueError(
                        f"axis {axis} must be split over one mesh dimension, got {asked[axis]} and {dim}"
                    )
                if dim not in self._dims.values():
                    self._dims[axis] = dim

    def place(self, *operands: _Operand, summed: bool = False) -> tuple[TensorSpec | None, ...]:
        """A ``summed`` operand sums over the axes of x that it lacks: partial where those are split."""
        specs: list[TensorSpec | None] = []
        for spec, ties in operands:
            if spec is None:
                specs.append(None)
                continue
            mapping = tuple(self._dims.get(ties.get(axis, -1), REPLICATED) for axis in range(len(spec.shape)))
            partial = frozenset(self._dims.values()).difference(mapping) if summed else frozenset()
            specs.append(TensorSpec(spec.shape, mapping, partial))
        return tuple(specs)


def whole(shape: Sequence[int]) -> TensorSpec:
    return TensorSpec(tuple(shape), (REPLICATED,) * len(shape))


def only(exists: Sequence[bool], sharding: Sharding) -> Sharding:
    """With None for each output that does not exist."""
    outputs = zip(sharding.outputs, exists, strict=True)
    return Sharding(sharding.inputs, tuple(spec if wanted else None for spec, wanted in outputs))


def _forward(inputs: Sequence[_Operand], outputs: Sequence[_Operand]) -> Sharding:
    splits = _Splits(*inputs)
    return Sharding(splits.place(*inputs), splits.place(*outputs))


def _reverse(inputs: Sequence[_Operand], outputs: Sequence[_Operand]) -> Sharding:
    splits = _Splits(*outputs)
    return Sharding(splits.place(*inputs), splits.place(*outputs))


def _gradient(x: _Operand, inputs: Sequence[_Operand], parameters: Sequence[_Operand]) -> Sharding:
    # x comes first: where dy disagrees with it, moving dy alone is cheaper than moving all that was saved.
    splits = _Splits(x, *inputs)
    return Sharding(splits.place(*inputs), splits.place(x) + splits.place(*parameters, summed=True))


def layer_norm(
    x: TensorSpec, gamma: TensorSpec | None = None, beta: TensorSpec | None = None, begin_norm_axis: int = -1
) -> Sharding:
    """The outputs are y, mean, and the variance or rstd."""
    axes = _Axes.of_rows(x, begin_norm_axis)
    inputs = axes.leading(x), axes.trailing(gamma), axes.trailing(beta)
    return _forward(inputs, (inputs[0], axes.statistics(), axes.statistics()))


def layer_norm_reverse(
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None], begin_norm_axis: int = -1
) -> Sharding:
    """From wanted outputs (y, mean, variance) to the inputs (x, gamma, beta), whose shapes alone count."""
    x, gamma, beta = inputs
    axes = _Axes.of_rows(_required_x(x), begin_norm_axis)
    tied = axes.leading(x), axes.trailing(gamma), axes.trailing(beta)
    return _reverse(tied, [axes.leading(output) for output in outputs])


def layer_norm_grad(
    dy: TensorSpec,
    x: TensorSpec,
    variance: TensorSpec,
    mean: TensorSpec,
    gamma: TensorSpec | None = None,
    beta: TensorSpec | None = None,
    begin_norm_axis: int = -1,
) -> Sharding:
    """The outputs are pd_x, pd_gamma and pd_beta. rstd may stand for the variance."""
    axes = _Axes.of_rows(x, begin_norm_axis)
    parameters = axes.trailing(gamma), axes.trailing(beta)
    return _gradient(axes.leading(x), (*map(axes.leading, (dy, x, variance, mean)), *parameters), parameters)


def _ada_inputs(x: TensorSpec, *others: TensorSpec | None) -> tuple[_Axes, tuple[_Operand, ...]]:
    scale, shift, weight, bias = others
    axes = _Axes.of_rows(x, -1)
    return axes, (axes.leading(x), *map(axes.modulation, (scale, shift)), *map(axes.trailing, (weight, bias)))


def ada_layer_norm(
    x: TensorSpec,
    scale: TensorSpec,
    shift: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
) -> Sharding:
    """The outputs are out, mean and rstd. scale and shift are ``[B..., H]``, ``[B..., 1, H]`` or like x."""
    axes, inputs = _ada_inputs(x, scale, shift, weight, bias)
    return _forward(inputs, (inputs[0], axes.statistics(), axes.statistics()))


def ada_layer_norm_reverse(
    inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec | None]
) -> Sharding:
    """From wanted outputs (out, mean, rstd) to the five inputs, whose shapes alone count."""
    axes, tied = _ada_inputs(_required_x(inputs[0]), *inputs[1:])
    return _reverse(tied, [axes.leading(output) for output in outputs])


def ada_layer_norm_grad(
    dy: TensorSpec,
    x: TensorSpec,
    rstd: TensorSpec,
    mean: TensorSpec | None,
    scale: TensorSpec,
    gamma: TensorSpec | None = None,
    beta: TensorSpec | None = None,
) -> Sharding:
    """The outputs are pd_x, pd_scale, pd_shift, pd_gamma and pd_beta."""
    axes, (data, modulation, _, *affine) = _ada_inputs(x, scale, None, gamma, beta)
    inputs = (*map(axes.leading, (dy, x, rstd, mean)), modulation, *affine)
    return _gradient(data, inputs, (modulation, modulation, *affine))


def row_norm(
    x: TensorSpec,
    y: TensorSpec | None = None,
    gate: TensorSpec | None = None,
    scale: TensorSpec | None = None,
    shift: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    norm: str = "layer",
) -> Sharding:
    """The outputs are out, total, mean and rstd. Without a norm, the last axis may stay split too."""
    axes = _Axes(x.shape, ()) if norm == "none" else _Axes.of_rows(x, -1)
    data, statistics = axes.leading(x), axes.statistics()
    inputs = (
        data,
        axes.leading(y),
        *map(axes.shared, (gate, scale, shift)),
        *map(axes.trailing, (weight, bias)),
    )
    exists = norm != "none", y is not None, norm == "layer", norm != "none"
    return only(exists, _forward(inputs, (data, data, statistics, statistics)))


def row_norm_grad(
    grad: TensorSpec,
    grad_total: TensorSpec | None = None,
    x: TensorSpec | None = None,
    rstd: TensorSpec | None = None,
    mean: TensorSpec | None = None,
    y: TensorSpec | None = None,
    gate: TensorSpec | None = None,
    scale: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    shift_shared_axes: Container[int] = (),
) -> Sharding:
    """The outputs are pd_x, pd_y, pd_gate, pd_scale, pd_shift, pd_weight and pd_bias."""
    axes = _Axes(grad.shape, ()) if x is None else _Axes.of_rows(x, -1)
    data, affine = axes.leading(x or y or grad), (axes.trailing(weight), axes.trailing(bias))
    shift = whole([1 if axis in shift_shared_axes else size for axis, size in enumerate(grad.shape)])
    pd_shift = _Operand(shift, {axis: axis for axis in data.ties if axis not in shift_shared_axes})
    inputs = (
        *map(axes.leading, (grad, grad_total, x, rstd, mean, y)),
        axes.shared(gate),
        axes.shared(scale),
        *affine,
    )
    return _gradient(
        data, inputs, (data, axes.shared(gate if y else None), axes.shared(scale), pd_shift, *affine)
    )


def norm_rope(
    x: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    across_heads: bool = False,
) -> Sharding:
    """The outputs are out, mean and rstd. Tables are split with their tokens. Heads stay split too, unless
    the norm runs across them."""
    axes = _Axes.of_rows(x, -1 - across_heads)
    inputs = axes.leading(x), axes.shared(cos), axes.shared(sin), axes.trailing(weight), axes.trailing(bias)
    return _forward(inputs, (inputs[0], axes.statistics(), axes.statistics()))


def norm_rope_grad(
    grad: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    x: TensorSpec | None = None,
    rstd: TensorSpec | None = None,
    mean: TensorSpec | None = None,
    weight: TensorSpec | None = None,
    across_heads: bool = False,
) -> Sharding:
    """The outputs are pd_x, pd_weight and pd_bias."""
    axes = _Axes.of_rows(grad, -1 - across_heads)
    bias = whole([math.prod(grad.shape[-1 - across_heads :])])
    inputs = axes.leading(grad), axes.shared(cos), axes.shared(sin), *map(axes.leading, (x, rstd, mean))
    parameters = axes.trailing(weight), axes.trailing(bias)
    return _gradient(axes.leading(x or grad), (*inputs, parameters[0]), parameters)


def _softmax_axes(shape: Sequence[int], axis: int) -> _Axes:
    # PyTorch lets a scalar's one element be an axis.
    return _Axes(shape, {wrap_axis("axis", axis, max(len(shape), 1))})


def softmax(x: TensorSpec, axis: int = -1) -> Sharding:
    """For softmax and log-softmax. Axes after ``axis`` stay split too."""
    data = [_softmax_axes(x.shape, axis).leading(x)]
    return _forward(data, data)


def softmax_reverse(y: TensorSpec, axis: int = -1) -> Sharding:
    """From the wanted output to the input, which lies as it does."""
    return softmax(y, axis)


def softmax_grad(y: TensorSpec, dy: TensorSpec, axis: int = -1) -> Sharding:
    """For all three gradient operators, from the forward's output and its gradient. They may broadcast."""
    rank = max(len(y.shape), len(dy.shape))
    padded = ((1,) * (rank - len(spec.shape)) + tuple(spec.shape) for spec in (y, dy))
    axes = _softmax_axes(
        [second if first == 1 else first for first, second in zip(*padded, strict=True)], axis
    )
    return _forward((axes.trailing(y), axes.trailing(dy)), [axes.leading(whole(axes.shape))])


def _required_x(x: TensorSpec | None) -> TensorSpec:
    if x is None:
        raise TypeError("x must be a TensorSpec, got None")
    return x
