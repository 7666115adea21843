"""Files that earlier releases wrote still open.

patched.pt, from 0.1.0, has a patched model, its state dict, its report, inputs and an output.
exported.pt2 is that model's "plain" part, exported with torch 2.13.
patched_0_2.pt has the like from 0.2.0, with and without tracing, and patched_0_3.pt from 0.3.0.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import normkit

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def stored():
    return torch.load(STORED / "patched.pt", weights_only=False)


def run(model, x, condition):
    return model["plain"](model["scaled"](model["shifted"](x, condition), condition))


def test_a_pickled_model_is_still_patched_and_can_be_copied_and_unpatched(stored, modulations):
    model = stored["model"]
    assert model.load_state_dict(stored["state_dict"]) == ([], [])
    for each in (model, copy.deepcopy(model)):
        torch.testing.assert_close(run(each, *stored["inputs"]), stored["output"])
    assert len(modulations) == 4
    normkit.unpatch(model)
    torch.testing.assert_close(run(model, *stored["inputs"]), stored["output"])
    assert len(modulations) == 4
    assert not [name for module in model.modules() for name in vars(module) if "normkit" in name]


def test_a_pickled_report_can_be_read(stored):
    assert stored["report"].fused == {
        "shifted.norm": "norm(x) * scale + shift",
        "scaled.norm": "norm(x) * scale",
    }
    assert str(stored["report"]).startswith("normkit: 2 sites fused, 3 skipped")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch cannot read a newer one's programs")
def test_an_exported_program_runs(stored):
    x = stored["inputs"][0]
    torch.testing.assert_close(
        torch.export.load(STORED / "exported.pt2").module()(x), stored["model"]["plain"](x)
    )


@pytest.mark.parametrize("form", ["plain", "traced"])
def test_a_model_that_0_2_pickled_is_patched_as_a_new_one_is(form, calls):
    stored = torch.load(STORED / "patched_0_2.pt", weights_only=False)[form]
    model, (x, scale) = stored["model"], stored["inputs"]
    assert stored["report"].fused["head.norm"] == "norm(x) * scale + shift"
    for each in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each["head"](each["body"](x, scale), scale[:, 0]), stored["output"])
    assert len(calls) == 2 * 7
    assert stored["report"].fused["body.blocks.1/residual"] == "x + gate * y"
    normkit.unpatch(model)
    assert not [name for module in model.modules() for name in vars(module) if "normkit" in name]


def test_a_model_that_0_3_pickled_keeps_its_patch_and_what_that_skips(calls):
    stored = torch.load(STORED / "patched_0_3.pt", weights_only=False)
    model, sites = stored["model"], dict(stored["report"].fused)
    stored["report"].fused.clear()
    torch.testing.assert_close(model(*stored["inputs"]), stored["output"])
    assert stored["report"].fused == sites
    assert [call["norm"] for call in calls].count("rms") == 1
