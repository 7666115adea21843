import pytest
import torch
from hypothesis import HealthCheck, settings

import normkit
from normkit.backend import BACKENDS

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
