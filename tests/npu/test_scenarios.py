"""Reports each scenario on the virtual NPU as a test. Those that can share an interpreter do."""

import pytest

from virtual_npu import TESTS, Scenarios

EAGER, FUNCTIONS, GRAPH, HOST_OPS, NATIVE_PATH = (
    TESTS / f"npu/scenarios/{name}.py" for name in ("eager", "functions", "graph", "host_ops", "native_path")
)
PATCHING = TESTS / "patching/npu_scenarios.py"
# torchair and npugraph_ex cannot both be set up in one process.
APART = ("npugraph_ex", "slowly")


def with_two_devices(*paths, launcher="native", queue="1", **settings):
    return Scenarios(*paths, devices=2, EXPECTED_LAUNCHER=launcher, TASK_QUEUE_ENABLE=queue, **settings)


PROCESSES = {
    "queue": with_two_devices(
        EAGER, FUNCTIONS, GRAPH, PATCHING, chosen=lambda name: not name.startswith(APART)
    ),
    "no_queue": with_two_devices(EAGER, TESTS / "npu/scenarios/transferred.py", queue="0"),
    "no_compiler": with_two_devices(
        EAGER, launcher="ctypes", CXX="no-such-compiler", NORMKIT_CACHE_DIR="/dev/null/no-cache"
    ),
    "tiling_on_caller": Scenarios(NATIVE_PATH, HOST_OPS, soc="Ascend910B3", TASK_QUEUE_ENABLE="1"),
    "tiling_in_queue": Scenarios(NATIVE_PATH, TASK_QUEUE_ENABLE="2"),
    "npugraph_ex": Scenarios(PATCHING, chosen=lambda name: name.startswith("npugraph_ex")),
    "transfer": Scenarios(TESTS / "patching/transfer_scenarios.py", chosen=lambda name: "slowly" not in name),
    "slow transfer": Scenarios(
        TESTS / "patching/transfer_scenarios.py", chosen=lambda name: "slowly" in name
    ),
    "slow": Scenarios(PATCHING, chosen=lambda name: name.startswith("slowly")),
}
LONG = ("no_queue", "no_compiler", "tiling_in_queue", "npugraph_ex")


@pytest.mark.parametrize(
    ("process", "name"),
    [
        pytest.param(
            key, name, marks=[pytest.mark.slow] * ("slow" in key) + [pytest.mark.long] * (key in LONG)
        )
        for key, process in PROCESSES.items()
        for name in process.names
    ],
)
def test_on_the_virtual_npu(process, name):
    PROCESSES[process].check(name)
