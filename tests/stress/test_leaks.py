"""Calls, and refused calls, leave no memory, mapping, file or thread behind."""

import contextlib
import ctypes
import gc
import itertools
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from random_calls import quick_and_wide, small_arguments

import normkit
from normkit.ops import OPERATORS


class MallocInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)

    def bytes_in_use(self):
        mapped, allocated = self.counts[4], self.counts[7]
        return mapped + allocated


def resources():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    return {
        "heap bytes": mallinfo().bytes_in_use(),
        "Python blocks": sys.getallocatedblocks(),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def leaks(calls, count):
    """What `count` calls add, beyond the drift of the allocators' caches, which is the same for any count."""
    allowed = {"heap bytes": 16_384, "Python blocks": 600, "mappings": 8, "files": 0, "threads": 0}

    def growth():
        before = resources()
        for call in itertools.islice(itertools.cycle(calls), count):
            call()
        return {name: amount - before[name] for name, amount in resources().items()}

    # The first round fills caches.
    growth()
    return {name: amount for name, amount in growth().items() if amount > allowed[name]}


def train_step():
    x, scale = torch.ones(2, 3, 8, requires_grad=True), torch.ones(2, 8, requires_grad=True)
    normkit.softmax(normkit.ada_layer_norm(x, scale, scale)).sum().backward()


def refused_call():
    with contextlib.suppress(ValueError):
        normkit.aclnn.run_on_sim("NkLogSoftmaxV2", [torch.ones(2)], [[5]], [torch.empty(2)])


@pytest.mark.parametrize("backend", ["cpu", "sim"], indirect=True)
@quick_and_wide(800, 10_000)
@pytest.mark.long
def test_calls_leak_nothing(backend, count):
    calls = [partial(operator.overload, *small_arguments(operator)) for operator in OPERATORS]
    assert not leaks([*calls, train_step, refused_call], count)


@pytest.mark.long
def test_the_smallest_leak_is_seen():
    assert "heap bytes" in leaks([partial(ctypes.CDLL(None).malloc, 1)], 800)
