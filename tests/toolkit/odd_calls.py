"""Makes odd aclnn calls, as a C program would, and prints each one's answer as JSON.

It uses whichever libascendcl and libnnopbase are on the library path, and the package that
ASCEND_CUSTOM_OPP_PATH names. Each call has a process of its own, since some crash CANN.
"""

import ctypes
import json
import math
import os
import threading
from ctypes import byref, c_bool, c_double, c_int64, c_uint64, c_void_p

FLOAT32, FLOAT16, INT16 = 0, 1, 6
NCHW, NHWC, ND, FRACTAL_NZ, NCL = 0, 1, 2, 29, 47
VECTOR_CORES = 1
X, SCALE, STATISTIC = (2, 500, 64), (2, 64), (2, 500, 1)

acl, runtime, chip = map(ctypes.CDLL, ("libascendcl.so", "libnnopbase.so", "libascsim.so"))
package = ctypes.CDLL(os.environ["ASCEND_CUSTOM_OPP_PATH"] + "/op_api/lib/libcust_opapi.so")
runtime.aclCreateTensor.restype = runtime.aclCreateIntArray.restype = c_void_p
chip.ascsim_take_launches.restype = ctypes.c_char_p
stream = c_void_p()


def int64s(values):
    return None if values is None else (c_int64 * len(values))(*values), c_uint64(len(values or ()))


def allocate(size):
    memory = c_void_p()
    assert acl.aclrtMalloc(byref(memory), c_uint64(size), 0) == 0
    return memory


def tensor(shape, dtype=FLOAT32, strides=None, offset=0, layout=ND, storage=1 << 18, has_memory=True):
    memory = allocate(storage * 4) if has_memory else None
    if has_memory:
        ctypes.memset(memory, 0, storage * 4)
    view = *int64s(shape), dtype, int64s(strides)[0], c_int64(offset)
    return c_void_p(runtime.aclCreateTensor(*view, layout, *int64s([storage]), memory))


class Refused(Exception):
    pass


def check(status):
    if status != 0:
        raise Refused(status)


class Call:
    """Phase one of NkAdaLayerNorm, with some arguments replaced."""

    name = "aclnnNkAdaLayerNorm"

    def __init__(self, **changes):
        self.size, self.executor = c_uint64(), c_void_p()
        self.arguments = {
            **self.valid(),
            "size": byref(self.size),
            "executor": byref(self.executor),
            **changes,
        }
        check(package[self.name + "GetWorkspaceSize"](*self.arguments.values()))

    def valid(self):
        inputs = {
            "x": tensor(X),
            "scale": tensor(SCALE),
            "shift": tensor(SCALE),
            "weight": None,
            "bias": None,
        }
        attributes = {"eps": c_double(1e-6), "norm": b"layer", "offset": c_double(1), "dtype": c_int64(-1)}
        outputs = {"out": tensor(X), "mean": tensor(STATISTIC), "rstd": tensor(STATISTIC)}
        return inputs | attributes | outputs

    def launch(self, extra=0, **changes):
        size = self.size.value + extra
        valid = {"workspace": allocate(size or 1), "size": c_uint64(size), "executor": self.executor}
        check(package[self.name](*(valid | changes).values(), stream))
        return self


class SoftmaxCall(Call):
    name = "aclnnNkSoftmaxV2"

    def valid(self):
        return {"x": tensor(X), "axes": axes(-1), "widen": c_bool(False), "y": tensor(X)}


def axes(*values):
    return c_void_p(runtime.aclCreateIntArray(*int64s(values)))


def outputs(*leading):
    shapes = {"out": (*leading, X[-1]), "mean": (*leading, 1), "rstd": (*leading, 1)}
    return {name: tensor(shape) for name, shape in shapes.items()}


def strided_x():
    return tensor(X, strides=(64000, 128, 2))


def after_a_short_workspace():
    call = Call()
    try:
        call.launch(extra=-1)
    except Refused:
        call.launch()


def after_destroying(**changes):
    call = Call(**changes)
    runtime.aclDestroyTensor(call.arguments["x"])
    call.launch()


def with_no_device():
    answers = []
    thread = threading.Thread(target=lambda: answers.append(status_of(Call)))
    thread.start()
    thread.join()
    check(answers[0])


def limit(cores, named=True):
    check(acl.aclrtSetStreamResLimit(stream, VECTOR_CORES, cores))
    if named:
        check(acl.aclrtUseStreamResInCurrentThread(stream))


CALLS = {
    "a valid call": lambda: Call().launch(),
    "a null input": lambda: Call(x=None),
    "a null optional input": lambda: Call(shift=None).launch(),
    "a null output": lambda: Call(out=None),
    "a null place for the size": lambda: Call(size=None),
    "a null place for the executor": lambda: Call(executor=None),
    "an input with no address": lambda: Call(x=tensor(X, has_memory=False)),
    "a null string": lambda: Call(norm=None).launch(),
    "an empty string": lambda: Call(norm=b""),
    "a null list": lambda: SoftmaxCall(axes=None).launch(),
    "an empty list": lambda: SoftmaxCall(axes=axes()),
    "an empty list, and empty tensors": lambda: SoftmaxCall(x=tensor([0]), axes=axes(), y=tensor([0])),
    "no rows": lambda: Call(x=tensor((2, 0, 64)), **outputs(2, 0)).launch(),
    "no rows in the input alone": lambda: Call(x=tensor((2, 0, 64))),
    "no rows in the outputs alone": lambda: Call(**outputs(2, 0)).launch(),
    "no rows, and a wrong dtype": lambda: Call(x=tensor((2, 0, 64), INT16), **outputs(2, 0)),
    "an empty optional input": lambda: Call(shift=tensor([0])),
    "a wrong dtype": lambda: Call(x=tensor(X, INT16)),
    "a wrong dtype for an optional input": lambda: Call(shift=tensor(SCALE, INT16)),
    "a wrong dtype for an output": lambda: Call(mean=tensor(STATISTIC, FLOAT16)),
    "a wrong shape for an output": lambda: Call(out=tensor(SCALE)),
    "the format NCL": lambda: Call(x=tensor(X, layout=NCL)).launch(),
    "the format NCHW": lambda: Call(x=tensor(X, layout=NCHW)).launch(),
    "the format NHWC": lambda: Call(x=tensor(X, layout=NHWC)).launch(),
    "the format NDHWC": lambda: Call(x=tensor(X, layout=27)).launch(),
    "the format NCDHW": lambda: Call(x=tensor(X, layout=30)).launch(),
    "a private format": lambda: Call(x=tensor(X, layout=FRACTAL_NZ)),
    "a private format for an optional input": lambda: Call(shift=tensor(SCALE, layout=FRACTAL_NZ)),
    "no axes": lambda: SoftmaxCall(x=tensor([]), y=tensor([])).launch(),
    "9 axes": lambda: Call(x=tensor((1,) * 6 + X)),
    "26 axes": lambda: Call(x=tensor((1,) * 23 + X)),
    "a negative size": lambda: Call(x=tensor((2, -1, 64))),
    "a negative offset": lambda: Call(x=tensor(X, offset=-1)),
    "too little storage": lambda: Call(x=tensor(X, storage=math.prod(X) - 1)),
    "a strided input": lambda: Call(x=strided_x()).launch(),
    "a strided input, after a dense one": lambda: (Call().launch(), Call(x=strided_x()).launch()),
    "a strided input, twice": lambda: [Call(x=strided_x()).launch() for _ in range(2)],
    "a strided output": lambda: Call(out=strided_x()),
    "a null executor": lambda: Call().launch(executor=None),
    "a null workspace": lambda: Call().launch(workspace=None),
    "a null workspace of no bytes": lambda: Call().launch(workspace=None, size=c_uint64(0)),
    "a short workspace": lambda: Call().launch(extra=-1),
    "a short workspace, and a strided input": lambda: Call(x=strided_x()).launch(extra=-1),
    "a long workspace, and a strided input": lambda: Call(x=strided_x()).launch(extra=512),
    "a second try after a short workspace": after_a_short_workspace,
    "an executor used twice": lambda: Call().launch().launch(),
    "two executors of one call": lambda: [call.launch() for call in (Call(), Call())],
    "a tensor destroyed before the launch": after_destroying,
    "a thread with no device": with_no_device,
    "a limit of 4 cores": lambda: (limit(4), Call().launch()),
    "a limit on a stream that the thread has not named": lambda: (limit(4, named=False), Call().launch()),
    "a limit between two calls": lambda: (Call().launch(), limit(4), Call().launch()),
    "a limit between the phases": lambda: [call.launch() for call in [Call()] if not limit(4)],
    "a limit on the device": lambda: (check(acl.aclrtSetDeviceResLimit(0, VECTOR_CORES, 6)), Call().launch()),
    "a limit of no cores": lambda: (limit(0), Call()),
    "a package that is not on the path": lambda: (os.environ.pop("ASCEND_CUSTOM_OPP_PATH"), Call()),
}


def status_of(call):
    try:
        call()
    except Refused as refusal:
        return refusal.args[0]
    return 0


def answer_to(call):
    """The status of a refusal. Otherwise the cores of each launch, with "all" for over 20."""
    chip.ascsim_configure(b"record=1")
    check(acl.aclrtSetDevice(0))
    check(acl.aclrtCreateStream(byref(stream)))
    status = status_of(call)
    launches = [launch for launch in json.loads(chip.ascsim_take_launches()) if launch["op"] != "Contiguous"]
    return status or ["all" if launch["cores"] > 20 else launch["cores"] for launch in launches]


def in_own_process(call):
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            os.write(writer, json.dumps(answer_to(call)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        printed = answer.read()
    return "crash" if os.WIFSIGNALED(os.wait()[1]) else json.loads(printed)


if __name__ == "__main__":
    print(json.dumps({name: in_own_process(call) for name, call in CALLS.items()}))
