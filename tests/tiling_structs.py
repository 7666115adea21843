"""The kernels' tiling structs as ctypes, read from their headers so that the two cannot drift apart."""

import ctypes
import math
import re
from functools import cache
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "op_kernel"
SCALARS = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "uint16_t": ctypes.c_uint16,
    "uint8_t": ctypes.c_uint8,
}


@cache
def _headers():
    return re.sub("//.*", "", "".join(path.read_text() for path in KERNELS.glob("*/*tiling*.h")))


@cache
def _ctype(name):
    if name in SCALARS:
        return SCALARS[name]
    if alias := re.search(rf"(?:enum (?:class )?{name} :|using {name} =) (\w+)", _headers()):
        return SCALARS[alias[1]]
    fields = []
    body = re.search(rf"struct {name} {{(.*?)}};", _headers(), re.DOTALL)[1]
    for kind, field, bounds in re.findall(r"(\w+) (\w+)((?:\[\w+\])*);", body):
        ctype = _ctype(kind)
        for bound in reversed(re.findall(r"\w+", bounds)):
            ctype *= int(bound if bound.isdigit() else re.search(rf"{bound} = (\d+)", _headers())[1])
        fields.append((field, ctype))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def read_struct(name, data):
    assert ctypes.sizeof(_ctype(name)) == len(data), f"this is no {name}"
    return _ctype(name).from_buffer_copy(data)


def read_leading_struct(name, data):
    return _ctype(name).from_buffer_copy(data)


def fields_of(struct):
    """For comparing two structs, which ctypes does by identity."""
    values = {field: getattr(struct, field) for field, _ in struct._fields_}
    return {field: list(v) if isinstance(v, ctypes.Array) else v for field, v in values.items()}


def stagings_in(struct):
    """Each Staging that holds anything, at any depth."""
    for field, _ in struct._fields_:
        value = getattr(struct, field)
        if isinstance(value, _ctype("Staging")):
            yield from [value] * (value.slots * value.slotBytes > 0)
        elif isinstance(value, ctypes.Structure):
            yield from stagings_in(value)


def partition_of(tiling):
    """Both tiling structs start with it."""
    return read_leading_struct("RowPartition", tiling.data)


def check_partition(tiling, rows, width):
    """The plan visits each element once."""
    cut = partition_of(tiling)
    assert (math.prod(cut.sizes) * cut.laps, cut.width) == (rows, width)
    assert cut.groups * cut.groupRows * cut.laps == rows
    assert not cut.sharesRuns or cut.grain == cut.sizes[-1]
    assert cut.groupRows % cut.grain == 0
    assert 1 <= cut.parts <= cut.groupRows // cut.grain
    assert 1 <= cut.teams <= cut.groups * cut.parts <= cut.groups + 8 * 72
    assert tiling.block_dim == cut.teams * cut.teamCores
    assert cut.slices == math.ceil(width / cut.sliceWidth)
    assert cut.teamCores == math.ceil(cut.slices / cut.slicesPerCore)
    assert tiling.key % 2 == 1 or tiling.key >= 64 or cut.slices == 1
    assert 1 <= cut.tileInner * cut.tileOuter <= min(cut.bandRows, 255)
    assert cut.tileOuter == 1 or cut.tileInner == cut.grain == cut.sizes[-1]
    assert cut.bandRows % cut.grain == 0
    if cut.teamCores > 1 and cut.firstPass == 0:
        # Every core must reach the SyncAll exactly once.
        assert cut.teams == cut.groups * cut.parts
        assert cut.bandRows >= math.ceil(cut.groupRows / cut.parts)
        assert tiling.schedule_mode == 1
