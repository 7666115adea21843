"""Shards any declared operator. Its shape rules tie each operand's axes to those of x."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from normkit.declarations.form import Declaration, words
from normkit.ops.checks import wrap_axis
from normkit.ops.inference import apply, existing_outputs
from normkit.ops.rules import Operand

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


class _Tied(NamedTuple):
    spec: TensorSpec | None
    ties: dict[int, int]
    """From an axis of the operand to the axis of x that it is split with."""


class _Splits:
    """The mesh dimension of each split axis of x.

    Split beats replicated. A mesh dimension that the operands put on two axes stays on the first seen.
    """

    def __init__(self, *operands: _Tied) -> None:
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

    def place(self, *operands: _Tied, summed: bool = False) -> tuple[TensorSpec | None, ...]:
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


def shard(
    declaration: Declaration, given: Mapping[str, Any], wanted: Sequence[TensorSpec | None] | None = None
) -> Sharding:
    """``given`` has the arguments, with a TensorSpec for each tensor. The rest take their defaults.

    With ``wanted``, the splits are those of these outputs, and the inputs' shapes alone count.
    """
    specs = {each.name: given.get(each.name) for each in declaration.inputs}
    scope = {each.name: each.default for each in declaration.attributes} | dict(given)
    scope |= {name: spec and Operand(name, spec.shape) for name, spec in specs.items()}
    if scope[declaration.data.name] is None:
        raise TypeError(f"{declaration.data.name} must be a TensorSpec, got None")
    first = declaration.outputs[0].shape
    full = apply(first, scope) if words(first)[0] == "broadcast" else scope[declaration.data.name].shape
    # PyTorch lets a scalar's one element be an axis.
    unsplit = {wrap_axis("axis", axis, max(len(full), 1)) for axis in apply(str(declaration.unsplit), scope)}
    rules = {each.name: each.shape for each in declaration.inputs}

    def tied(rule: str, spec: TensorSpec | None) -> _Tied:
        while words(rule)[0] == "like":
            rule = rules[words(rule)[1]]
        ties = {} if spec is None else _ties(rule, spec, full, scope)
        return _Tied(spec, {own: axis for own, axis in ties.items() if axis not in unsplit})

    def planned(rule: str) -> TensorSpec:
        shape = tuple(apply(rule, scope))
        whole = TensorSpec(shape, (REPLICATED,) * len(shape))
        return specs[words(rule)[1]] or whole if words(rule)[0] == "like" else whole

    inputs = {name: tied(rules[name], spec) for name, spec in specs.items()}
    if wanted is None:
        existing = existing_outputs(declaration, scope)
        outputs = [tied(each.shape, planned(each.shape)) if each else _Tied(None, {}) for each in existing]
        # Where a gradient disagrees with x, moving it alone is cheaper than moving all that was saved.
        saved = [inputs[name] for name in ("x", "y") if specs.get(name)][:1]
        splits = _Splits(*saved, *inputs.values())
    else:
        outputs = [tied(each.shape, spec) for each, spec in zip(declaration.outputs, wanted, strict=True)]
        splits = _Splits(*outputs)
    return Sharding(splits.place(*inputs.values()), splits.place(*outputs, summed=wanted is None))


def _ties(rule: str, spec: TensorSpec, full: Sequence[int], scope: Mapping[str, Any]) -> dict[int, int]:
    kind, axes = words(rule)[0], range(len(spec.shape))
    if len(axes) > len(full):
        raise ValueError(f"an operand must have no more axes than x {list(full)}, got {list(spec.shape)}")
    starts_as_x = kind in ("statistics", "reduced_from", "tokens", "modulates")
    offset = 0 if starts_as_x else len(full) - len(axes)
    untied: Sequence[int] = ()
    if kind == "modulates":  # In [B..., H], H stands where x has its tokens.
        untied = axes[-1:]
    elif kind == "shared_along":
        untied = scope[words(rule)[2]]
    elif kind in ("shares_rows", "broadcasts_to", "rotates"):  # An axis of 1 may stay split, but is not cut.
        untied = [axis for axis in axes if spec.shape[axis] == 1 and spec.mapping[axis] == REPLICATED]
    return {
        axis: offset + axis for axis in axes if axis not in untied and spec.shape[axis] == full[offset + axis]
    }
