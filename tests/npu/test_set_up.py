"""Import order, and what a user is told when something is missing. Each case needs a process of its own."""

import os

import pytest

from normkit._startup import AUTOLOAD, PACKAGE_PATH, SIM_VENDOR
from support import run_interpreter
from virtual_npu import virtual_environment

# No host operators here: only what torch_npu can do with the runtime alone, which is to copy.
NORMALISE = """
def normalise():
    out = normkit.ada_layer_norm(torch.tensor([[1.0, 2, 3, 4]]).npu(), torch.zeros(4).npu())
    return [round(value, 4) for value in out.cpu()[0].tolist()]
"""
NORMALISED = "[-1.3416, -0.4472, 0.4472, 1.3416]"


def run_python(code, environment):
    return run_interpreter("-c", NORMALISE + code, env=environment)


@pytest.mark.long
def test_the_package_is_found_though_imported_late_and_then_dropped_from_the_path():
    code = f"""
import os, torch, torch_npu
torch.ones(2).npu()
import normkit
os.environ["{PACKAGE_PATH}"] = "/another/vendor"
print(normalise(), os.environ["{PACKAGE_PATH}"])
"""
    assert f"{NORMALISED} {SIM_VENDOR}:/another/vendor" in run_python(code, virtual_environment())


START_CANN = """
torch.ones(2).npu()
ctypes.CDLL("libnnopbase.so").aclnnInit(None)  # as CANN's first operator does
"""


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (f"{START_CANN}import normkit", "CANN had started before normkit was imported"),
        (f"import normkit\ndel os.environ['{PACKAGE_PATH}']{START_CANN}", f"{PACKAGE_PATH} was overwritten"),
    ],
    ids=["imported late", "overwritten"],
)
@pytest.mark.long
def test_the_error_says_what_to_set_once_cann_has_read_its_package_path(steps, cause):
    code = f"""
import ctypes, os, torch, torch_npu
{steps}
try:
    normalise()
except RuntimeError as error:
    print(error)
"""
    printed = run_python(code, virtual_environment())
    assert cause in printed
    assert f"{PACKAGE_PATH} must have {SIM_VENDOR}" in printed


# With the host operators, so that the fallback can compute.
FALL_BACK = """
import os, warnings, normkit, torch
from normkit.tools.virtual import host_ops
host_ops.install()
try:
    normalise()
except RuntimeError as error:
    print("strict:", error)
del os.environ["NORMKIT_STRICT"]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(normalise(), normalise())
for warning in caught:
    print("warning:", warning.message)
"""


def assert_falls_back(printed, reason):
    assert f"{NORMALISED} {NORMALISED}" in printed
    for prefix in ("strict", "warning"):
        (line,) = [line for line in printed.splitlines() if line.startswith(f"{prefix}: normkit")]
        assert reason in line


@pytest.mark.long
def test_an_unsupported_chip_is_named():
    printed = run_python(FALL_BACK, virtual_environment(soc="Ascend310P3"))
    assert_falls_back(
        printed, "this NPU is Ascend310P3, and the kernels are built only for ascend910_93, ascend910b"
    )


@pytest.mark.long
def test_a_missing_package_says_how_to_get_it(tmp_path):
    # A toolkit folder that is not the stand-in's, as on a host where normkit was installed before CANN.
    for folder in ("compiler", "runtime"):
        (tmp_path / folder).mkdir()
    printed = run_python(FALL_BACK, virtual_environment(ASCEND_HOME_PATH=str(tmp_path)))
    assert_falls_back(printed, "installed without its NPU kernels. Source the CANN toolkit's set_env.sh")


def test_the_cpu_works_where_torch_npu_is_installed_and_cann_is_not():
    code = f"""
import os, sys
os.environ.pop("{AUTOLOAD}", None)  # set by the development environment, but not by a user's
import normkit, torch
print(normkit.ada_layer_norm(torch.tensor([[3.0, -3]]), torch.zeros(2)).round().tolist())
print(normkit.aclnn.npu_status(), "torch_npu" in sys.modules, "{AUTOLOAD}" in os.environ)
"""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("ASCEND_HOME_PATH", "LD_LIBRARY_PATH")
    }
    values, status = run_python(code, environment).splitlines()
    assert values == "[[1.0, -1.0]]"
    assert status.startswith("torch_npu is installed but CANN is not set up")
    assert status.endswith("False False")
