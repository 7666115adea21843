"""aclnn's argument handles, made through ctypes with whichever runtime is given."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_float, c_int64, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from normkit.aclnn.views import Span

FORMAT_ND = 2
_SCALARS: dict[str, Any] = {"bool": c_bool, "int": c_int64, "float": c_double}
_ARRAYS: dict[str, tuple[str, Any]] = {
    "listBool": ("BoolArray", c_bool),
    "listInt": ("IntArray", c_int64),
    "listFloat": ("FloatArray", c_float),
}


# aclDataType and ge::DataType agree on these.
DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.int8: 2,
    torch.int32: 3,
    torch.uint8: 4,
    torch.int16: 6,
    torch.uint16: 7,
    torch.uint32: 8,
    torch.int64: 9,
    torch.uint64: 10,
    torch.float64: 11,
    torch.bool: 12,
    torch.bfloat16: 27,
}


def dtype_code(dtype: torch.dtype) -> int:
    if dtype not in DTYPE_CODES:
        raise TypeError(f"CANN operators cannot take {dtype}")
    return DTYPE_CODES[dtype]


def _int64s(values: Sequence[int]) -> Any:
    return (c_int64 * len(values))(*values)


class Handles:
    """The handles of one call. Leaving the `with` block destroys them."""

    def __init__(self, runtime: ctypes.CDLL) -> None:
        self._runtime = runtime
        self._made: list[tuple[str, c_void_p]] = []

    def __enter__(self) -> "Handles":
        return self

    def __exit__(self, *exception: object) -> None:
        for kind, handle in self._made:
            getattr(self._runtime, "aclDestroy" + kind)(handle)

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        create = getattr(self._runtime, "aclCreate" + kind)
        create.restype = c_void_p
        handle = c_void_p(create(*arguments))
        if not handle:
            raise MemoryError(f"aclCreate{kind} failed")
        self._made.append((kind, handle))
        return handle

    def tensor(self, operand: Tensor | Span | None) -> c_void_p:
        if operand is None:
            return c_void_p()
        if isinstance(operand, Span):
            tensor, sizes, strides = operand.view, [operand.elements], [1]
        else:
            tensor, sizes, strides = operand, list(operand.shape), list(operand.stride())
        storage = tensor.untyped_storage()
        return self._create(
            "Tensor",
            _int64s(sizes),
            c_uint64(len(sizes)),
            dtype_code(tensor.dtype),
            _int64s(strides),
            c_int64(int(tensor.storage_offset())),
            FORMAT_ND,
            _int64s([storage.nbytes() // tensor.element_size()]),
            c_uint64(1),
            c_void_p(storage.data_ptr()),
        )

    def description(self, shape: Sequence[int], dtype: torch.dtype) -> c_void_p:
        """A tensor with no memory, whose shape may be unknown in part."""
        dims = _int64s(shape), c_uint64(len(shape))
        return self._create("Tensor", *dims, dtype_code(dtype), None, c_int64(0), FORMAT_ND, *dims, None)

    def attr(self, kind: str, value: Any) -> Any:
        if kind in _SCALARS:
            return _SCALARS[kind](value)
        if value is None:
            return c_void_p()
        if kind == "str":
            return c_char_p(value.encode())
        name, element = _ARRAYS[kind]
        return self._create(name, (element * len(value))(*value), c_uint64(len(value)))
