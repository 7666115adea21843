from pathlib import Path

import pytest

from virtual_npu import Scenarios

GRAPH = Scenarios(Path(__file__).parent / "scenarios/graph.py")


@pytest.mark.parametrize("name", GRAPH.names)
def test_under_torchair(name):
    GRAPH.check(name)
