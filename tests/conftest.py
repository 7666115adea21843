import ctypes
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import normkit
from normkit.backend import BACKENDS

TESTS = Path(__file__).resolve().parent
# The folders whose files start processes or compilers, the slowest first.
SLOW_FOLDERS = ("npu", "distributed", "docs", "patching", "toolkit", "cli", "cpu", "install")

# The native call path is compiled once for all the tests, and never into the user's cache.
os.environ.setdefault("NORMKIT_CACHE_DIR", str(TESTS.parent / "build/launcher"))
# Inductor would spend most of its time on its vector headers, which have nothing to do with normkit.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")

# torch_npu polls between the shortest of sleeps, which costs a tenth of a process's time.
# Child processes inherit the slack that makes those sleeps longer.
PR_SET_TIMERSLACK = 29
ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(1_000_000))  # nanoseconds

# The ordinary suite makes the same draws every time. `--hypothesis-profile nightly` makes more, and new ones.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("nightly", settings.get_profile("seeded"), derandomize=False, max_examples=250)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Long files go first, so that no worker is left alone with one at the end."""
    places = {TESTS / folder: place for place, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent, len(places)))
    # Otherwise each full collection walks all that torch, diffusers and the tests have imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test on each backend for CPU tensors."""
    with normkit.use_backend(request.param):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param
