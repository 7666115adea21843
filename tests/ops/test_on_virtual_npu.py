from pathlib import Path

import pytest

from virtual_npu import Scenarios

SCENARIOS = Scenarios(Path(__file__).with_name("npu_scenarios.py"))


@pytest.mark.parametrize("name", SCENARIOS.names)
def test_on_the_virtual_npu(name):
    SCENARIOS.check(name)
