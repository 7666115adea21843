"""Applies a declaration to a call: checks what came, and works out the outputs' shapes and dtypes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from normkit.declarations.form import Attribute, Declaration, Dtype, Output, evaluate
from normkit.ops import checks, rules
from normkit.ops.rules import Operand

Scope = dict[str, Any]
"""The value of each name that a rule may use."""

_FUNCTIONS = vars(rules)


def apply(rule: str, scope: Scope) -> Any:
    return evaluate(rule, _FUNCTIONS, scope)


def scope_of(named: Iterable[tuple[str, Any]]) -> Scope:
    return {
        name: Operand(name, value.shape, value.dtype, getattr(value, "placements", None))
        if isinstance(value, Tensor)
        else value
        for name, value in named
    }


def existing_outputs(declaration: Declaration, scope: Scope) -> list[Output | None]:
    """None for each that is [0]."""
    mask = scope.get("output_mask") or [True] * len(declaration.outputs)
    outputs = zip(declaration.outputs, mask, strict=True)
    return [output if wanted and apply(output.when, scope) else None for output, wanted in outputs]


def allocate(declaration: Declaration, call: Any) -> tuple[Tensor, ...]:
    """Uninitialised contiguous outputs, for a call that passes every check."""
    tensors = call[: len(declaration.inputs)]
    for attribute, value in zip(declaration.attributes, call[len(tensors) :], strict=True):
        _check_attribute(attribute, value)
    integers = [each.name for each in declaration.inputs if each.dtype.fixed not in (None, "float32")]
    checks.check_tensors(dict(zip(call._fields, tensors, strict=False)), integers)
    scope = scope_of(zip(call._fields, call, strict=True))
    _check_shapes(declaration, scope)
    for each, tensor in zip(declaration.inputs, tensors, strict=True):
        if tensor is not None and (expected := _dtype_by(each.dtype, scope)):
            also = "float64" if each.dtype.fixed == "float32" else each.dtype.also
            checks.check_dtype(each.name, tensor, expected, getattr(torch, also) if also else expected)
    real, outputs = checks.compute_dtype(call), []
    for output, exists in zip(declaration.outputs, existing_outputs(declaration, scope), strict=True):
        dtype = real if output.dtype.fixed == "float32" else _dtype_by(output.dtype, scope)
        dtype = dtype or (real if exists else torch.float32)
        # torch_npu's empty_like keeps a private format, which no kernel here can write.
        outputs.append(call[0].new_empty(apply(output.shape, scope) if exists else 0, dtype=dtype))
    return tuple(outputs)


def _check_attribute(attribute: Attribute, value: Any) -> None:
    if attribute.bound:
        checks.check_number(attribute.name, value, attribute.bound)
    elif attribute.choices:
        checks.check_choice(attribute.name, value, attribute.choices)
    elif attribute.default is None and value is not None:
        checks.check_float_dtype(attribute.name, value)
    elif attribute.name == "output_mask" and len(value) != len(attribute.default):
        raise ValueError(f"output_mask must have {len(attribute.default)} entries, got {len(value)}")


def _check_shapes(declaration: Declaration, scope: Scope) -> None:
    data = declaration.data
    for rule in (data.shape, *declaration.checks):
        apply(rule, scope)
    for condition in declaration.conditions:
        if apply(condition.when, scope):
            for name in condition.given:
                if scope[name] is None:
                    raise ValueError(f"{name} must be given {condition.words}, got None")
            checks.check_absent(condition.words, **{name: scope[name] for name in condition.absent})
    for each in declaration.inputs:
        if each is not data and scope[each.name] is not None:
            expected = apply(each.shape, scope)
            if not each.is_checked_by_rule:
                checks.check_shape(each.name, scope[each.name], expected, each.must_match)


def _dtype_by(rule: Dtype, scope: Scope) -> Any:
    """None if the rule leaves it open."""
    if rule.attribute and scope[rule.attribute] is not None:
        return scope[rule.attribute]
    for name in rule.like:
        if scope[name] is not None:
            widens = rule.widened_by and scope[rule.widened_by] and scope[name].dtype == torch.float16
            return torch.float32 if widens else scope[name].dtype
    return rule.fixed and getattr(torch, rule.fixed)
