"""An installed op package (`vendors/<name>`): its signatures, and launches from Python."""

import ctypes
import json
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normkit.aclnn.handles import Handles, dtype_code
from normkit.aclnn.views import Span, as_views
from normkit.declarations import DECLARATIONS

Attr = float | int | bool | str | Sequence[int] | Sequence[float] | torch.dtype | None


def plain_attr(kind: str, value: Attr) -> Any:
    """The value as the CANN operator has it. A dtype is an Int there, and -1 stands for None."""
    if kind == "int" and (value is None or isinstance(value, torch.dtype)):
        return -1 if value is None else dtype_code(value)
    return value


@dataclass(frozen=True)
class Signature:
    op_type: str
    inputs: tuple[str, ...]
    attrs: tuple[str, ...]
    attr_kinds: tuple[str, ...]
    """bool, int, float, str, listBool, listInt or listFloat."""
    outputs: tuple[str, ...]

    @cached_property
    def in_place(self) -> dict[int, int]:
        """Output index to input index, for each output that is named as an input and so overwrites it."""
        return {
            index: self.inputs.index(name) for index, name in enumerate(self.outputs) if name in self.inputs
        }

    def attr_values(self, attrs: Sequence[Attr]) -> list[Any]:
        """As CANN takes them. It refuses an empty list, for which normkit's operators take [-1]."""
        ours = self.op_type in DECLARATIONS
        values = zip(self.attr_kinds, map(plain_attr, self.attr_kinds, attrs), strict=False)
        return [[-1] if ours and kind == "listInt" and value in ([], ()) else value for kind, value in values]

    def arrange(
        self, inputs: Sequence[Tensor | None], attrs: Sequence[Attr], outputs: Sequence[Tensor | None]
    ) -> tuple[Sequence[Tensor | Span | None], list[Any], Sequence[Tensor | None]]:
        """The arguments of the aclnn call. An in-place output starts as a copy of its input and takes that
        input's place, so the caller's input stays as it was. `views` is supplied if it is left off."""
        supplies_views = self.attrs[len(attrs) :] == ("views",) and self.op_type in DECLARATIONS
        given = len(inputs), len(attrs) + supplies_views, len(outputs)
        expected = len(self.inputs), len(self.attrs), len(self.outputs)
        if given != expected:
            raise TypeError(f"{self.op_type} takes {expected} inputs, attributes and outputs, got {given}")
        if self.in_place:
            inputs = list(inputs)
            for output_index, input_index in self.in_place.items():
                output, source = outputs[output_index], inputs[input_index]
                if output is not None and source is not None:
                    inputs[input_index] = output.copy_(source)
            outputs = [output for index, output in enumerate(outputs) if index not in self.in_place]
        values = self.attr_values(attrs)
        if not supplies_views:
            return inputs, values, outputs
        named = dict(zip(self.inputs, inputs, strict=True)), dict(zip(self.attrs, values, strict=False))
        passed, views = as_views(self.op_type, *named)
        return passed, [*values, views], outputs


def _signature(op_type: str, info: dict[str, Any]) -> Signature:
    def names(group: str) -> tuple[str, ...]:
        keys = (f"{group}{index}" for index in range(len(info)))
        return tuple(info[key]["name"] for key in keys if key in info)

    attrs = tuple(info["attr"]["list"].split(",")) if "attr" in info else ()
    kinds = tuple(info["attr_" + name]["type"] for name in attrs)
    return Signature(op_type, names("input"), attrs, kinds, names("output"))


class Package:
    def __init__(self, vendor: Path) -> None:
        self.vendor = vendor
        self.library_path = vendor / "op_api/lib/libcust_opapi.so"
        self._infos = sorted(vendor.glob("op_impl/ai_core/tbe/config/*/aic-*-ops-info.json"))
        self.compute_units = [path.parent.name for path in self._infos]

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        infos = [json.loads(path.read_text()) for path in self._infos]
        return {op_type: _signature(op_type, info[op_type]) for info in infos for op_type in info}

    @cached_property
    def library(self) -> ctypes.CDLL:
        """Opened by its full path: every vendor's library has the same name."""
        return ctypes.CDLL(str(self.library_path), mode=ctypes.RTLD_LOCAL)

    def entry_points(self, op_type: str) -> tuple[Any, Any]:
        """aclnn<op_type>GetWorkspaceSize and aclnn<op_type>."""
        return getattr(self.library, f"aclnn{op_type}GetWorkspaceSize"), getattr(
            self.library, f"aclnn{op_type}"
        )

    def launch(
        self,
        op_type: str,
        arguments: tuple[Sequence[Tensor | None], Sequence[Attr], Sequence[Tensor | None]],
        runtime: ctypes.CDLL,
        device: torch.device,
        stream: Callable[[], int],
        fail: Callable[[int, str], Exception],
    ) -> None:
        """Both phases. ``runtime`` has aclCreateTensor, and ``fail`` makes a status an error."""
        signature = self.signatures[op_type]
        inputs, attrs, outputs = signature.arrange(*arguments)
        prepare, launch = self.entry_points(op_type)
        size, executor = c_uint64(), c_void_p()
        with Handles(runtime) as handles:
            values = map(handles.attr, signature.attr_kinds, attrs)
            operands = *map(handles.tensor, inputs), *values, *map(handles.tensor, outputs)
            if status := prepare(*operands, byref(size), byref(executor)):
                raise fail(status, prepare.__name__)
            workspace = torch.empty(size.value, dtype=torch.uint8, device=device)
            if status := launch(c_void_p(workspace.data_ptr()), size, executor, c_void_p(stream())):
                raise fail(status, launch.__name__)
