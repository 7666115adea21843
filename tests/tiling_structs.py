"""The kernels' tiling structs as ctypes, read from their headers so that the two cannot drift apart."""

import ctypes
import re
from functools import cache
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "op_kernel"
SCALARS = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "uint8_t": ctypes.c_uint8,
}


@cache
def _headers():
    return re.sub("//.*", "", "".join(path.read_text() for path in KERNELS.glob("*/*tiling*.h")))


@cache
def _ctype(name):
    if name in SCALARS:
        return SCALARS[name]
    if enum := re.search(rf"enum class {name} : (\w+)", _headers()):
        return SCALARS[enum[1]]
    fields = []
    body = re.search(rf"struct {name} {{(.*?)}};", _headers(), re.DOTALL)[1]
    for kind, field, bound in re.findall(r"(\w+) (\w+)(?:\[(\w+)\])?;", body):
        length = bound and int(re.search(rf"{bound} = (\d+)", _headers())[1])
        fields.append((field, _ctype(kind) * length if bound else _ctype(kind)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def read_struct(name, data):
    assert ctypes.sizeof(_ctype(name)) == len(data), f"this is no {name}"
    return _ctype(name).from_buffer_copy(data)


def read_leading_struct(name, data):
    return _ctype(name).from_buffer_copy(data)


def fields_of(struct):
    """For comparing two structs, which ctypes does by identity."""
    return {field: getattr(struct, field) for field, _ in struct._fields_}


def stagings_in(struct):
    """Each Staging that holds anything, at any depth."""
    for field, _ in struct._fields_:
        value = getattr(struct, field)
        if isinstance(value, _ctype("Staging")):
            yield from [value] * (value.slots * value.slotBytes > 0)
        elif isinstance(value, ctypes.Structure):
            yield from stagings_in(value)
