"""The native call path on NPU tensors. test_scenarios.py runs these with tiling on either thread."""

import ctypes
import os
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import normkit
from both_paths import (
    OPS,
    ROW_CALLS,
    assert_core_limits_are_kept,
    assert_paths_agree,
    assert_spoilt_calls_agree,
    functions,
    python_calls,
    softmaxes,
)
from normkit import native
from normkit.aclnn.npu import npu_package
from normkit.tools.cases import CASES

# Phase one of NkSoftmaxV2, noting its thread. It is C because the queue's thread must not wait for the GIL.
WATCHER = """
#include <pthread.h>
int (*watched)(void*, void*, _Bool, void*, void*, void*);
pthread_t last_thread;
int watch(void* x, void* axes, _Bool widen, void* y, void* size, void* executor) {
    last_thread = pthread_self();
    return watched(x, axes, widen, y, size, executor);
}
"""


def load_with_watcher():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/watcher.so"]
        subprocess.run(command, input=WATCHER, text=True, check=True)
        watcher = ctypes.CDLL(command[-1])
    library, name = npu_package().library, "aclnnNkSoftmaxV2GetWorkspaceSize"
    ctypes.c_void_p.in_dll(watcher, "watched").value = ctypes.cast(library[name], ctypes.c_void_p).value
    with mock.patch.object(library, name, watcher.watch):
        native.load("npu")
    return ctypes.c_ulong.in_dll(watcher, "last_thread")


TILING_THREAD = load_with_watcher()


@contextmanager
def launches():
    seen = []
    with normkit.simulate() as run:
        yield seen
        torch.npu.synchronize()
    seen += [(launch.op, launch.gm_bytes) for launch in run.launches]


def check_tiling_leaves_the_calling_thread_only_at_level_two_and_once_the_operator_has_been_found():
    x = torch.randn(3, 8)
    for on_caller in (True, os.environ["TASK_QUEUE_ENABLE"] != "2"):
        torch.testing.assert_close(OPS.softmax_v2(x.npu()).cpu(), x.softmax(-1))
        assert (TILING_THREAD.value == threading.get_ident()) == on_caller


def check_a_size_beyond_the_kernels_reach_is_refused_at_once_and_the_queue_goes_on():
    x = torch.randn(1, 8)
    OPS.layer_norm_v3(x.npu(), None, None, -1, -1)
    wide = torch.empty(1, 1, dtype=torch.float16, device="npu").expand(1, 2**26 + 1)
    with pytest.raises(ValueError, match=r"at most 2\^26") as refusal:
        OPS.layer_norm_v3(wide, None, None, -1, -1)
    assert str(refusal.value).count("2^26") == 1
    with python_calls() as calls:
        torch.testing.assert_close(normkit.layer_norm(x.npu(), 8).cpu(), torch.layer_norm(x, (8,)))
    assert calls == []


def check_tiling_on_either_thread_sees_the_core_limit_of_the_launchs_stream():
    assert_core_limits_are_kept()


def check_both_paths_make_the_same_launches_and_give_the_same_bits():
    for make_call in (*ROW_CALLS, softmaxes, functions):
        for seed in range(12):
            on_native, on_python = assert_paths_agree(make_call, seed, "npu", launches)
            assert on_native == on_python != [], (make_call.__name__, seed)


def check_a_spoilt_argument_gets_the_python_paths_answer():
    for case in {case.operator.name: case for case in CASES}.values():
        assert_spoilt_calls_agree(case, range(8), "npu")
