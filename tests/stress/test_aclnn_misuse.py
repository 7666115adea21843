"""What a C caller can get wrong, at every aclnn entry point: each mistake is a status and a reason."""

import math
from ctypes import byref, c_int64, c_uint64, c_void_p
from dataclasses import dataclass, replace

import pytest
import torch
from random_calls import each_operator, small_arguments

from normkit import aclnn
from normkit.aclnn import host
from normkit.aclnn.handles import Handles, dtype_code
from normkit.aclnn.sim import sim_package

NULL_PARAMETER, INVALID_PARAMETER, TILING_REFUSED = 161001, 161002, 561002
ND, FRACTAL_NZ = 2, 29
pytestmark = each_operator


@dataclass(frozen=True)
class View:
    """The arguments of aclCreateTensor. Without strides it is contiguous."""

    shape: tuple
    dtype: int
    address: int
    storage: int
    strides: tuple | None = None
    offset: int = 0
    format: int = ND

    def create(self, library):
        def int64s(values):
            return None if values is None else (c_int64 * len(values))(*values)

        library.aclCreateTensor.restype = c_void_p
        view = int64s(self.shape), c_uint64(len(self.shape)), self.dtype, int64s(self.strides)
        storage = int64s([self.storage]), c_uint64(1), c_void_p(self.address)
        return c_void_p(library.aclCreateTensor(*view, c_int64(self.offset), self.format, *storage))


class Call:
    """A valid call, to be made with some of its arguments replaced."""

    def __init__(self, operator):
        args, package = small_arguments(operator), sim_package(operator.op_type)
        self.signature, self.count = package.signatures[operator.op_type], operator.input_count
        self.prepare, self.launch = package.entry_points(operator.op_type)
        self.attrs = self.signature.attr_values(args[self.count :])
        self.attrs += [[0] * self.count] * (self.signature.attrs[-1:] == ("views",))
        tensors = (*args[: self.count], *operator.allocate(*args))
        # The memory is twice as long as the tensor, so a wrong shape gets past the runtime to tiling.
        self.memory = [None if t is None else t.flatten().repeat(2) for t in tensors]
        self.views = [
            None if t is None else View(tuple(t.shape), dtype_code(t.dtype), held.data_ptr(), held.numel())
            for t, held in zip(tensors, self.memory, strict=True)
        ]
        self.size, self.executor = c_uint64(), c_void_p()

    def with_elements(self):
        return [(index, view) for index, view in enumerate(self.views) if view and math.prod(view.shape)]

    def phase_one(self, views=None, attrs=None, results=None):
        library = aclnn.sim_library()
        views = [(views or {}).get(index, view) for index, view in enumerate(self.views)]
        tensors = [view and view.create(library) for view in views]
        values = [(attrs or {}).get(index, attr) for index, attr in enumerate(self.attrs)]
        with Handles(library) as handles:
            status = self.prepare(
                *tensors[: self.count],
                *map(handles.attr, self.signature.attr_kinds, values),
                *tensors[self.count :],
                *(results or (byref(self.size), byref(self.executor))),
            )
        for tensor in tensors:
            library.aclDestroyTensor(tensor)
        return status

    def assert_refused(self, what, **changes):
        status = self.phase_one(**changes)
        reason = aclnn.sim_library().ascsim_host_take_errors()
        assert status in (NULL_PARAMETER, INVALID_PARAMETER, TILING_REFUSED), f"{what}: {changes}"
        assert reason, what

    def assert_runs(self, **changes):
        assert self.phase_one(**changes) == 0
        workspace = torch.empty(self.size.value, dtype=torch.uint8)
        assert self.launch(c_void_p(workspace.data_ptr()), self.size, self.executor, None) == 0


@pytest.fixture
def call(operator):
    call = Call(operator)
    yield call
    call.assert_runs()


def test_null_arguments(operator, call):
    definition = host.op_def(operator.op_type)
    ports = (*definition["inputs"], *definition["outputs"])
    for index, view in call.with_elements():
        if not ports[index]["optional"]:
            call.assert_refused("a null tensor", views={index: None})
        elif index >= call.count:
            call.assert_runs(views={index: None})
        call.assert_refused("a null address", views={index: replace(view, address=0)})
    call.assert_refused("a null size", results=(None, byref(call.executor)))
    call.assert_refused("a null executor", results=(byref(call.size), None))


MISMATCHES = {
    "a longer last axis": lambda view: replace(view, shape=(*view.shape[:-1], view.shape[-1] + 1)),
    "one more axis": lambda view: replace(view, shape=(*view.shape, 2)),
    "a negative size": lambda view: replace(view, shape=(*view.shape[:-1], -1)),
    "a negative stride": lambda view: replace(view, strides=(-1,) * len(view.shape)),
    "a negative offset": lambda view: replace(view, offset=-1),
    "int16": lambda view: replace(view, dtype=dtype_code(torch.int16)),
    "no such dtype": lambda view: replace(view, dtype=31),
    "a private format": lambda view: replace(view, format=FRACTAL_NZ),
    "too little storage": lambda view: replace(view, storage=math.prod(view.shape) - 1),
    "9 axes": lambda view: replace(view, shape=(1,) * (9 - len(view.shape)) + view.shape),
    "99 axes": lambda view: replace(view, shape=(1,) * (99 - len(view.shape)) + view.shape),
    "2^62 elements": lambda view: replace(view, shape=(1 << 62,), strides=(0,)),
    "a count that wraps to 0": lambda view: replace(view, shape=(1 << 32, 1 << 32)),
    "a repeated count that wraps to 0": lambda view: replace(view, shape=(1 << 32, 1 << 32), strides=(0, 0)),
    "strides that wrap": lambda view: replace(view, strides=((1 << 63) - 1,) * len(view.shape)),
    "an offset that wraps": lambda view: replace(view, offset=(1 << 63) - 1),
}


def test_mismatched_and_oversized_tensors(call):
    for what, spoil in MISMATCHES.items():
        for index, view in call.with_elements():
            # No other operand of the loss's forward has the classes.
            if (what, index, call.signature.outputs[0]) != ("a longer last axis", 0, "log_probs"):
                call.assert_refused(what, views={index: spoil(view)})


def test_tensors_that_agree_on_a_size_past_the_limit(call):
    def widened(view, width):
        shape = tuple(width if size == call.views[0].shape[-1] else size for size in view.shape)
        return replace(view, shape=shape, storage=(1 << 63) - 1)

    for width in ((1 << 48) + 1, 1 << 62):
        call.assert_refused(
            width, views={index: widened(view, width) for index, view in call.with_elements()}
        )


WRONG_ATTRS = {
    "float": [math.nan, math.inf, 1e300],
    "int": [99, -99, (1 << 63) - 1, -(1 << 63)],
    "str": ["", "x" * 5000, "%s%n"],
    "listInt": [[99], [-(1 << 63)], [0] * 5000],
    "listBool": [[True] * 5000],
    "bool": [],
}


def test_wrong_attributes(call):
    for index, name in enumerate(call.signature.attrs):
        # Any scale_offset has a meaning: it is one more operand of the arithmetic. So has any ignore_index.
        for value in WRONG_ATTRS[call.signature.attr_kinds[index]] * (
            name not in ("scale_offset", "ignore_index")
        ):
            call.assert_refused(name, attrs={index: value})


def test_a_missing_or_short_workspace(call):
    for address, short, status in ((None, 0, NULL_PARAMETER), (byref(c_int64()), 1, INVALID_PARAMETER)):
        assert call.phase_one() == 0
        size = c_uint64(call.size.value - short)
        assert call.launch(address, size, call.executor, None) == status
        assert b"workspace" in aclnn.sim_library().ascsim_host_take_errors()
