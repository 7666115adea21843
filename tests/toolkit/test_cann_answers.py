"""The stand-in against CANN's own aclnn runtime, on the calls of odd_calls.py.

CANN's answers are those of its open sources at 8.5.0 and 9.1.0, which agree, on the simulated device.
"""

import json
from pathlib import Path

from normkit._startup import SIM_VENDOR
from support import run_interpreter
from virtual_npu import virtual_environment

NULL, INVALID, RUNTIME, TILING, INNER_NULL = 161001, 161002, 361001, 561002, 561103
# A call that succeeds is answered by its launches, each as its number of cores.
RUNS, NO_LAUNCH = ["all"], []
PREPARED = []  # Phase one succeeded, and phase two was not tried.

AS_CANN = {
    "a valid call": RUNS,
    "a null input": NULL,
    "a null optional input": RUNS,
    "a null output": NULL,
    "a null place for the executor": NULL,
    "a null string": RUNS,
    "an empty string": TILING,
    "a null list": RUNS,
    "an empty list": INNER_NULL,
    "an empty list, and empty tensors": INNER_NULL,
    "no rows": NO_LAUNCH,
    "no rows in the input alone": TILING,
    "no rows in the outputs alone": NO_LAUNCH,
    "no rows, and a wrong dtype": INVALID,
    "an empty optional input": TILING,
    "a wrong dtype": INVALID,
    "a wrong dtype for an optional input": TILING,
    "a wrong dtype for an output": INVALID,
    "a wrong shape for an output": TILING,
    "the format NCL": RUNS,
    "the format NCHW": RUNS,
    "the format NHWC": RUNS,
    "the format NDHWC": INVALID,
    "the format NCDHW": RUNS,
    "a private format": INVALID,
    "no axes": TILING,
    "9 axes": TILING,
    "a strided input": RUNS,
    "a strided input, after a dense one": RUNS * 2,
    "a strided input, twice": RUNS * 2,
    "a null executor": NULL,
    "a null workspace": NULL,
    "a null workspace of no bytes": INVALID,
    "a short workspace": INVALID,
    "a short workspace, and a strided input": INVALID,
    "a long workspace, and a strided input": RUNS,
    "a second try after a short workspace": RUNS,
    "two executors of one call": RUNS * 2,
    "a tensor destroyed before the launch": RUNS,
    "a thread with no device": RUNTIME,
    "a limit of 4 cores": [4],
    "a limit on a stream that the thread has not named": RUNS,
    "a limit between two calls": ["all", 4],
    "a limit between the phases": RUNS,
    "a limit on the device": [6],
    "a limit of no cores": TILING,
    "a package that is not on the path": NULL,
}
# CANN's answer, and the stand-in's refusal.
STRICTER = {
    "a null place for the size": (PREPARED, NULL),
    "an input with no address": (PREPARED, NULL),
    "a private format for an optional input": (PREPARED, INVALID),
    "26 axes": (TILING, INVALID),
    "a negative size": (TILING, INVALID),
    "a negative offset": (PREPARED, INVALID),
    "too little storage": (PREPARED, INVALID),
    "a strided output": (PREPARED, INVALID),
    "an executor used twice": (RUNS * 2, INVALID),
}


def test_the_stand_in_answers_as_cann_does_or_refuses():
    environment = virtual_environment(ASCEND_CUSTOM_OPP_PATH=str(SIM_VENDOR))
    answers = json.loads(run_interpreter(Path(__file__).with_name("odd_calls.py"), env=environment))
    assert answers == AS_CANN | {name: refusal for name, (_, refusal) in STRICTER.items()}
