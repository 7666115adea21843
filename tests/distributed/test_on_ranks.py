"""Reports each multi-rank scenario as a test of its own."""

from functools import cache

import pytest
from process_group import load_scenarios, run_group

MODULES = ["dtensor_scenarios", "loss_scenarios", "sync_batch_norm_scenarios", "training_scenarios"]
SIZES = {name: size for name, (size, _, _) in load_scenarios(MODULES).items()}


@pytest.fixture(scope="module")
def reports_of_group(request, tmp_path_factory):
    chosen = [item.callspec.params["scenario"] for item in request.session.items if item.path == request.path]

    @cache
    def run(size):
        names = [name for name in chosen if SIZES[name] == size]
        return run_group(MODULES, size, names, tmp_path_factory.mktemp("group"))

    return run


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=[pytest.mark.slow] * (size > 2)) for name, size in SIZES.items()]
)
def test_scenario(scenario, reports_of_group):
    reports = reports_of_group(SIZES[scenario]).get(scenario, [])
    if any(reports):
        pytest.fail(next(filter(None, reports)), pytrace=False)
    assert len(reports) == SIZES[scenario], (
        "a rank ended before this scenario did; see the group's first test"
    )
