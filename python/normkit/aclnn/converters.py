"""Graph mode: how torchair turns each torch op into the GE node of the same operator."""

from functools import partial
from importlib import import_module
from typing import Any

from normkit._torch_internals.eager import arguments_of
from normkit.aclnn.npu import npu_package, show_package


def _convert(overload: Any, op_type: str, *args: Any, **kwargs: Any) -> Any:
    ge = import_module("torchair").ge
    show_package()
    signature = npu_package().signatures[op_type]
    # The FX graph leaves out arguments that equal their defaults, and may name the others.
    rest = arguments_of(overload)[len(args) :]
    values = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]

    inputs = dict(zip(signature.inputs, values, strict=False))
    for index in signature.in_place.values():
        # The node overwrites this input, and the torch op must not.
        inputs[signature.inputs[index]] = ge.Clone(values[index])
    if signature.attrs[len(values) - len(inputs) :] == ("views",):
        # GE hands every input over dense, whatever strides it was traced with.
        values.append([0] * len(inputs))
    attrs = {}
    values = signature.attr_values(values[len(inputs) :])
    for name, kind, value in zip(signature.attrs, signature.attr_kinds, values, strict=True):
        if any(
            isinstance(item, ge.Tensor) for item in (value if isinstance(value, list | tuple) else [value])
        ):
            raise TypeError(f"{op_type}'s attribute {name} must be a constant in a GE graph, not a symbol")
        attrs[name] = getattr(ge.attr, kind[0].upper() + kind[1:])(value)
    return ge.custom_op(op_type, inputs=inputs, outputs=list(signature.outputs), attrs=attrs)


def attach_converter(overload: Any, op_type: str) -> None:
    """Do what torchair.register_fx_node_ge_converter does, without importing torchair.

    That import takes 2 s and loads GE, and a user may do it before or after importing normkit, or never.
    """
    converter: Any = partial(_convert, overload, op_type)
    converter.require_meta = False
    overload._ge_converter = converter
