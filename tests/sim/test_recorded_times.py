"""Every benchmark case keeps the modelled time that docs/modelled-times.json records."""

import json
from pathlib import Path

import pytest
import torch

from normkit.tools.benchmark.modelled import model, model_unchecked
from normkit.tools.cases import CASES, DTYPES

RECORDED = json.loads((Path(__file__).parents[2] / "docs/modelled-times.json").read_text())
ADVICE = "if the change is meant, run: python benchmarks/update_docs.py modelled"


def by_name(case):
    return case.name


@pytest.mark.parametrize("case", [case for case in CASES if case.bench_shapes], ids=by_name)
@pytest.mark.parametrize("soc", ["Ascend910B1", pytest.param("Ascend910B3", marks=pytest.mark.slow)])
def test_times_are_within_3_percent_of_the_record(case, soc):
    recorded = {
        (tuple(row["shape"]), row["dtype"]): row["micros"]
        for row in RECORDED
        if (row["case"], row["soc"]) == (case.name, soc)
    }
    found = {
        (shape, dtype): model_unchecked(case, shape, DTYPES[dtype], soc)["micros"]
        for shape in case.bench_shapes
        for dtype in case.bench_dtypes
    }
    assert found == pytest.approx(recorded, rel=0.03), ADVICE


def test_the_record_has_no_other_case():
    assert {row["case"] for row in RECORDED} == {case.name for case in CASES if case.bench_shapes}, ADVICE


# In the loss's masked cases the targets' values decide what is read.
@pytest.mark.parametrize("case", [case for case in CASES if case.variant != "masked"], ids=by_name)
def test_leaving_out_the_values_changes_no_figure(case):
    shape = case.verify_shapes[0]
    checked = model(case, case.arguments(shape, torch.bfloat16), "Ascend910B1")
    assert not checked.pop("wrong")
    assert model_unchecked(case, shape, torch.bfloat16, "Ascend910B1") == checked
