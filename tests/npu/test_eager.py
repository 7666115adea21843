from pathlib import Path

import pytest

from virtual_npu import Scenarios

SCENARIOS = Path(__file__).parent / "scenarios"


def eager(launcher, **variables):
    return Scenarios(SCENARIOS / "eager.py", devices=2, EXPECTED_LAUNCHER=launcher, **variables)


PROCESSES = {
    "queue": eager("native", TASK_QUEUE_ENABLE="1"),
    "no_queue": eager("native", TASK_QUEUE_ENABLE="0"),
    "no_compiler": eager(
        "ctypes",
        TASK_QUEUE_ENABLE="1",
        CXX="no-such-compiler",
        NORMKIT_CACHE_DIR="/dev/null/no-cache",
    ),
    "tiling_on_caller": Scenarios(SCENARIOS / "native_path.py", TASK_QUEUE_ENABLE="1"),
    "tiling_in_queue": Scenarios(SCENARIOS / "native_path.py", TASK_QUEUE_ENABLE="2"),
    "host_ops": Scenarios(SCENARIOS / "host_ops.py", soc="Ascend910B3"),
}


@pytest.mark.parametrize(
    ("process", "name"), [(key, name) for key in PROCESSES for name in PROCESSES[key].names]
)
def test_on_the_virtual_npu(process, name):
    PROCESSES[process].check(name)
