"""An operator's host side alone: its OpDef, InferShape, InferDataType and tiling, run on shapes and dtypes.

No memory is involved, so any size can be tried. A refusal is a ValueError with the operator's own text.
"""

import ctypes
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from normkit.aclnn.handles import Handles
from normkit.aclnn.package import Attr
from normkit.aclnn.sim import sim_error, sim_library, sim_package

Spec = tuple[Sequence[int], torch.dtype]
"""A shape and a dtype. For inference, -1 is an unknown dimension and [-2] an unknown rank."""


@dataclass(frozen=True)
class Tiling:
    block_dim: int
    key: int
    schedule_mode: int
    workspace_bytes: int
    """As tiling asked for it, so with the system's part."""
    data: bytes


def op_def(op_type: str) -> dict[str, Any]:
    """`inputs` and `outputs` (name, optional, dtypes), `attrs` (name, kind, optional, default) and
    `compute_units`. Entry i of every `dtypes` is one supported combination."""
    sim_package(op_type)
    definitions: list[dict[str, Any]] = json.loads(sim_library().ascsim_host_op_defs())
    return next(definition for definition in definitions if definition["type"] == op_type)


def _run(
    op_type: str,
    function: str,
    inputs: Sequence[Spec | None],
    attrs: Sequence[Attr],
    outputs: Sequence[Spec | None] | None,
    in_graph: bool,
) -> Any:
    signature = sim_package(op_type).signatures[op_type]
    if outputs is None:
        outputs = [None] * len(signature.outputs)
    if (len(inputs), len(outputs)) != (len(signature.inputs), len(signature.outputs)):
        raise TypeError(f"{op_type} has the inputs {signature.inputs} and the outputs {signature.outputs}")
    if len(attrs) > len(signature.attrs):
        raise TypeError(f"{op_type} has only the attributes {signature.attrs}")
    with Handles(sim_library()) as handles:
        tensors = [None if spec is None else handles.description(*spec) for spec in (*inputs, *outputs)]
        kinds = signature.attr_kinds
        values = map(handles.attr, kinds, signature.attr_values(attrs))
        pointers = [
            ctypes.cast(
                value if isinstance(value, ctypes.c_void_p | ctypes.c_char_p) else ctypes.pointer(value),
                ctypes.c_void_p,
            )
            for value in values
        ]
        defaults = [None] * (len(kinds) - len(attrs))
        arguments = [*tensors[: len(inputs)], *pointers, *defaults, *tensors[len(inputs) :]]
        answer = ctypes.c_char_p()
        status = sim_library().ascsim_host_run(
            op_type.encode(),
            function.encode(),
            ctypes.c_bool(in_graph),
            (ctypes.c_void_p * len(arguments))(*arguments),
            ctypes.byref(answer),
        )
    if status != 0:
        raise sim_error(status, f"{function} of {op_type}")
    return json.loads(answer.value or b"")


def infer_shapes(op_type: str, inputs: Sequence[Spec | None], attrs: Sequence[Attr] = ()) -> list[list[int]]:
    """The output shapes, as GE would get them. Attributes that are left off the end take their defaults."""
    return [output["shape"] for output in _run(op_type, "InferShape", inputs, attrs, None, True)]


def infer_dtypes(
    op_type: str, inputs: Sequence[Spec | None], attrs: Sequence[Attr] = ()
) -> list[torch.dtype | None]:
    """The output dtypes, as GE would get them. None is one that the operator did not set."""
    outputs = _run(op_type, "InferDataType", inputs, attrs, None, True)
    return [getattr(torch, output["dtype"], None) for output in outputs]


def tile(
    op_type: str,
    inputs: Sequence[Spec | None],
    attrs: Sequence[Attr] = (),
    outputs: Sequence[Spec | None] | None = None,
    *,
    in_graph: bool = False,
) -> Tiling:
    """Tiling for the chip that `use_soc` has chosen. The outputs default to the inferred ones.

    In a graph, unlike an aclnn call, an absent optional input shifts the instance index of those after it.
    """
    if outputs is None:
        inferred = zip(
            infer_shapes(op_type, inputs, attrs), infer_dtypes(op_type, inputs, attrs), strict=True
        )
        outputs = [None if dtype is None else (shape, dtype) for shape, dtype in inferred]
    answer = _run(op_type, "Tiling", inputs, attrs, outputs, in_graph)
    return Tiling(**{**answer, "data": bytes(answer["data"])})
