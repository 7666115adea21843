"""Applies a declaration to a call: checks what came, and works out the outputs' shapes and dtypes."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from normkit.declarations.form import Attribute, Declaration, Dtype, Output, evaluate
from normkit.ops import checks, rules
from normkit.ops.rules import Operand

Scope = dict[str, Any]
"""The value of each name that a rule may use."""

_FUNCTIONS = vars(rules)
_Result = TypeVar("_Result")


def apply(rule: str, scope: Scope) -> Any:
    return evaluate(rule, _FUNCTIONS, scope)


def describe(names: Iterable[str], values: Iterable[Any]) -> tuple[Any, ...]:
    """What the rules see of these arguments. It is hashable, unless a size is symbolic."""
    return tuple(
        [
            Operand(name, value.shape, value.dtype, getattr(value, "placements", None))
            if isinstance(value, Tensor)
            else tuple(value)
            if type(value) is list
            else value
            for name, value in zip(names, values, strict=True)
        ]
    )


def remembered(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a pure function of described calls. A model makes the same few over and over."""
    cached = lru_cache(1024)(function)

    def recall(*args: Any) -> _Result:
        try:
            return cached(*args)
        except TypeError:  # A symbolic size has no hash. A refusal comes again.
            pass
        return function(*args)

    return recall


def scope_of(named: Mapping[str, Any]) -> Scope:
    return dict(zip(named, describe(named, named.values()), strict=True))


def existing_outputs(declaration: Declaration, scope: Scope) -> list[Output | None]:
    """None for each that is [0]."""
    mask = scope.get("output_mask") or [True] * len(declaration.outputs)
    outputs = zip(declaration.outputs, mask, strict=True)
    return [output if wanted and apply(output.when, scope) else None for output, wanted in outputs]


def check(declaration: Declaration, scope: Scope, within_limits: bool = True) -> None:
    """``within_limits`` adds the checks of ranks and sizes, which the public functions get around."""
    for attribute in declaration.attributes:
        _check_attribute(attribute, scope[attribute.name])
    for each in declaration.inputs:
        if scope[each.name] is not None and each.dtype.fixed in (None, "float32"):
            checks.check_float_dtype(each.name, scope[each.name].dtype)
    for rule in (declaration.data.shape, *declaration.checks) if within_limits else ():
        apply(rule, scope)
    _check_operands(declaration, scope)


def infer(declaration: Declaration, scope: Scope) -> list[tuple[Any, torch.dtype]]:
    """Each output's shape and dtype, for a call that passes every check."""
    check(declaration, scope)
    real, outputs = checks.compute_dtype(getattr(value, "dtype", value) for value in scope.values()), []
    for output, exists in zip(declaration.outputs, existing_outputs(declaration, scope), strict=True):
        dtype = real if output.dtype.fixed == "float32" else _dtype_by(output.dtype, scope)
        outputs.append((apply(output.shape, scope), dtype or real) if exists else (0, dtype or torch.float32))
    return outputs


def _check_attribute(attribute: Attribute, value: Any) -> None:
    if attribute.bound:
        checks.check_number(attribute.name, value, attribute.bound)
    elif attribute.choices:
        checks.check_choice(attribute.name, value, attribute.choices)
    elif attribute.default is None and value is not None:
        checks.check_float_dtype(attribute.name, value)
    elif attribute.name == "output_mask" and len(value) != len(attribute.default):
        raise ValueError(f"output_mask must have {len(attribute.default)} entries, got {len(value)}")


def _check_operands(declaration: Declaration, scope: Scope) -> None:
    for condition in declaration.conditions:
        if apply(condition.when, scope):
            for name in condition.given:
                if scope[name] is None:
                    raise ValueError(f"{name} must be given {condition.words}, got None")
            checks.check_absent(condition.words, **{name: scope[name] for name in condition.absent})
    data, given = declaration.data, [each for each in declaration.inputs if scope[each.name] is not None]
    for each in given:
        expected = None if each is data else apply(each.shape, scope)
        if expected is not None:
            checks.check_shape(each.name, scope[each.name], expected, each.must_match)
    for each in given:
        if dtype := _dtype_by(each.dtype, scope):
            also = "float64" if each.dtype.fixed == "float32" else each.dtype.also
            checks.check_dtype(each.name, scope[each.name], dtype, getattr(torch, also) if also else dtype)


def _dtype_by(rule: Dtype, scope: Scope) -> Any:
    """None if the rule leaves it open."""
    if rule.attribute and scope[rule.attribute] is not None:
        return scope[rule.attribute]
    for name in rule.like:
        if scope[name] is not None:
            widens = rule.widened_by and scope[rule.widened_by] and scope[name].dtype == torch.float16
            return torch.float32 if widens else scope[name].dtype
    return rule.fixed and getattr(torch, rule.fixed)
