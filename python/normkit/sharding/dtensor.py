"""Gives DTensor the sharding rules.

DTensor may split one axis over several mesh dimensions, which a mapping cannot say. No rule relates one mesh
dimension to another, so each is ruled on as a mesh of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, _op_schema
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard

from normkit.ops import OPERATORS, Operator
from normkit.sharding import rules
from normkit.sharding.rules import REPLICATED, Sharding, TensorSpec

# Takes all of an op's arguments, with a TensorSpec for each tensor. None is an output of shape [0].
OpRule = Callable[..., Sharding]

# PlacementStrategy is its name in torch 2.7.
_OpSpec: Any = vars(_op_schema).get("OpSpec") or vars(_op_schema)["PlacementStrategy"]


def _masked(sharding: Sharding, output_mask: Sequence[bool]) -> Sharding:
    outputs = zip(sharding.outputs, output_mask, strict=True)
    return Sharding(sharding.inputs, tuple(spec if wanted else None for spec, wanted in outputs))


def _ada_layer_norm(*args: Any) -> Sharding:
    *tensors, _, norm, _, _ = args
    return _masked(rules.ada_layer_norm(*tensors), (True, norm == "layer", True))


def _ada_layer_norm_grad(*args: Any) -> Sharding:
    *tensors, _, output_mask = args
    return _masked(rules.ada_layer_norm_grad(*tensors), output_mask)


def _layer_norm(*args: Any) -> Sharding:
    return rules.layer_norm(*args[:4])


def _layer_norm_grad(*args: Any) -> Sharding:
    dy, x, spread, mean, gamma, begin_norm_axis, begin_params_axis, *_, output_mask = args
    beta = rules.whole(x.shape[begin_params_axis:])
    inputs, outputs = rules.layer_norm_grad(dy, x, spread, mean, gamma, beta, begin_norm_axis)
    return _masked(Sharding(inputs[:-1], outputs), output_mask)


def _softmax(x: TensorSpec, axes: Sequence[int], *_: bool) -> Sharding:
    return rules.softmax(x, *axes)


def _softmax_grad(y: TensorSpec, dy: TensorSpec, axes: Sequence[int]) -> Sharding:
    return rules.softmax_grad(y, dy, *axes)


def _gradient_first(dy: TensorSpec, y: TensorSpec, axes: Sequence[int] = ()) -> Sharding:
    inputs, outputs = _softmax_grad(y, dy, axes)
    return Sharding(inputs[::-1], outputs)


OP_RULES: dict[str, OpRule] = {
    "ada_layer_norm": _ada_layer_norm,
    "ada_layer_norm_grad": _ada_layer_norm_grad,
    "layer_norm": _layer_norm,
    "layer_norm_v3": _layer_norm,
    "layer_norm_grad": _layer_norm_grad,
    "layer_norm_grad_v3": _layer_norm_grad,
    "softmax_v2": _softmax,
    "log_softmax_v2": _softmax,
    "softmax_grad": _softmax_grad,
    "log_softmax_grad": _gradient_first,
    "confusion_softmax_grad": _gradient_first,
}


def _on_mesh_dim(spec: DTensorSpec, mesh_dim: int) -> TensorSpec:
    placement = spec.placements[mesh_dim]
    split_axis = placement.dim if isinstance(placement, Shard | _StridedShard) else None
    return TensorSpec(
        tuple(spec.shape), tuple(0 if axis == split_axis else REPLICATED for axis in range(spec.ndim))
    )


def _placement(spec: TensorSpec | None, split_like: Placement | None) -> Placement:
    if spec is None or 0 not in spec.mapping:
        return Partial() if spec is not None and spec.partial else Replicate()
    axis = spec.mapping.index(0)
    if isinstance(split_like, _StridedShard):
        return _StridedShard(axis, split_factor=split_like.split_factor)
    return Shard(axis)


def _rule_on(rule: OpRule, args: Sequence[Any], mesh_dim: int) -> list[Placement]:
    """The placement of each input that is given, then of each output."""
    seen = [_on_mesh_dim(arg, mesh_dim) if isinstance(arg, DTensorSpec) else arg for arg in args]
    inputs, outputs = rule(*seen)
    given = [(arg, old, new) for arg, old, new in zip(args, seen, inputs, strict=False) if new is not None]
    # A split may be strided, as after a reshape. All must then be cut as an input that keeps its split is.
    kept = (arg.placements[mesh_dim] for arg, old, new in given if 0 in new.mapping and old == new)
    split_like = next(kept, None)
    return [_placement(spec, split_like) for spec in (*(new for _, _, new in given), *outputs)]


def _strategy(operator: Operator, schema: _op_schema.OpSchema) -> _op_schema.OpStrategy:
    args = [
        arg.strategies[0].output_spec if isinstance(arg, _op_schema.OpStrategy) else arg
        for arg in (*schema.args_schema, *operator.defaults[len(schema.args_schema) :])
    ]
    given = [arg for arg in args if isinstance(arg, DTensorSpec)]
    mesh = given[0].mesh
    for spec in given:
        if spec.mesh != mesh:
            raise ValueError(
                f"the tensors of {operator.name} must share one mesh, got {mesh} and {spec.mesh}"
            )
    by_mesh_dim = [_rule_on(OP_RULES[operator.name], args, mesh_dim) for mesh_dim in range(mesh.ndim)]
    specs = [DTensorSpec(mesh, placements) for placements in zip(*by_mesh_dim, strict=True)]
    inputs, outputs = specs[: len(given)], specs[len(given) :]
    choice = _OpSpec(output_specs=tuple(outputs) if len(outputs) > 1 else outputs[0], input_specs=inputs)
    return _op_schema.OpStrategy([choice])


def register_strategies() -> None:
    # The public register_sharding drops any strategy that leaves a rank an empty shard, and gathers instead.
    propagator = DTensor._op_dispatcher.sharding_propagator
    for operator in OPERATORS:
        if operator.name in OP_RULES:
            # Decisions are cached by every argument: it matters which tensors are absent, and the masks do.
            cache_key = _op_schema.RuntimeSchemaInfo(static_argnum=0)
            propagator.register_op_strategy(operator.overload, partial(_strategy, operator), cache_key)
