"""The stand-in's empty built-in operators, which are only there to be timed."""

import pytest

from normkit.aclnn import TOOLKIT
from support import run_interpreter
from virtual_npu import virtual_environment

ADDS = """
import torch
x = torch.ones(4).npu()
try:
    print((x + x).cpu())
except RuntimeError as error:
    print(error)
"""


@pytest.mark.long
def test_one_that_runs_fails_and_gives_no_value():
    environment = virtual_environment(TASK_QUEUE_ENABLE="0")
    environment["LD_LIBRARY_PATH"] = f"{TOOLKIT}/timing:{environment['LD_LIBRARY_PATH']}"
    assert "aclnnAdd computes nothing here" in run_interpreter("-c", ADDS, env=environment)


def test_the_toolkits_own_libraries_lack_them():
    assert b"aclnnAddGetWorkspaceSize" in (TOOLKIT / "timing/libopapi.so").read_bytes()
    assert not any(b"aclnnAddGetWorkspaceSize" in path.read_bytes() for path in TOOLKIT.glob("lib64/*.so"))
