"""Gives DTensor the sharding rules.

DTensor may split one axis over several mesh dimensions, which a mapping cannot say. No rule relates one mesh
dimension to another, so each is ruled on as a mesh of its own.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from normkit._torch_internals.eager import dtensor_internals
from normkit.ops import OPERATORS, Operator
from normkit.sharding.propagation import REPLICATED, TensorSpec, shard

_DTENSOR = dtensor_internals()


def _on_mesh_dim(spec: Any, mesh_dim: int) -> TensorSpec:
    placement = spec.placements[mesh_dim]
    split_axis = placement.dim if isinstance(placement, (Shard, _DTENSOR.StridedShard)) else None
    return TensorSpec(
        tuple(spec.shape), tuple(0 if axis == split_axis else REPLICATED for axis in range(spec.ndim))
    )


def _placement(spec: TensorSpec | None, split_like: Any) -> Placement:
    if spec is None or 0 not in spec.mapping:
        return Partial() if spec is not None and spec.partial else Replicate()
    axis = spec.mapping.index(0)
    if isinstance(split_like, _DTENSOR.StridedShard):
        strided: Placement = _DTENSOR.StridedShard(axis, split_factor=split_like.split_factor)
        return strided
    return Shard(axis)


def _rule_on(operator: Operator, args: Sequence[Any], mesh_dim: int) -> list[Placement]:
    """The placement of each input that is given, then of each output."""
    seen = [_on_mesh_dim(arg, mesh_dim) if isinstance(arg, _DTENSOR.Spec) else arg for arg in args]
    inputs, outputs = shard(operator.declaration, dict(zip(operator.names, seen, strict=False)))
    given = [(arg, old, new) for arg, old, new in zip(args, seen, inputs, strict=False) if new is not None]
    # A split may be strided, as after a reshape. All must then be cut as an input that keeps its split is.
    kept = (arg.placements[mesh_dim] for arg, old, new in given if 0 in new.mapping and old == new)
    split_like = next(kept, None)
    return [_placement(spec, split_like) for spec in (*(new for _, _, new in given), *outputs)]


def _strategy(operator: Operator, schema: Any) -> Any:
    args = [
        arg.strategies[0].output_spec if isinstance(arg, _DTENSOR.OpStrategy) else arg
        for arg in schema.args_schema
    ]
    given = [arg for arg in args if isinstance(arg, _DTENSOR.Spec)]
    mesh = given[0].mesh
    for spec in given:
        if spec.mesh != mesh:
            raise ValueError(
                f"the tensors of {operator.name} must share one mesh, got {mesh} and {spec.mesh}"
            )
    by_mesh_dim = [_rule_on(operator, args, mesh_dim) for mesh_dim in range(mesh.ndim)]
    specs = [_DTENSOR.Spec(mesh, placements) for placements in zip(*by_mesh_dim, strict=True)]
    inputs, outputs = specs[: len(given)], specs[len(given) :]
    choice = _DTENSOR.OpSpec(
        output_specs=tuple(outputs) if len(outputs) > 1 else outputs[0], input_specs=inputs
    )
    return _DTENSOR.OpStrategy([choice])


def register_strategies() -> None:
    for operator in OPERATORS:
        if operator.declaration.unsplit:
            # Decisions are cached by every argument: it matters which tensors are absent, and the masks do.
            cache_key = _DTENSOR.RuntimeSchemaInfo(static_argnum=0)
            _DTENSOR.register_op_strategy(operator.overload, partial(_strategy, operator), cache_key)
