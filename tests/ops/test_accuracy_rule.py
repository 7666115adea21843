"""The rule that judges every other test must itself be able to fail."""

import math

import pytest
import torch

from normkit.accuracy import measure_error

EXACT = torch.tensor([1.0, -2.0, 100.0, 0.0], dtype=torch.float64) * 1.001


def with_element(tensor, value, index=0):
    changed = tensor.clone()
    changed[index] = value
    return changed


def test_one_rounding_passes_and_two_fail(dtype):
    rounded = EXACT.to(dtype)
    assert measure_error(rounded, EXACT).passed
    step = max(2 * torch.finfo(dtype).eps, 2e-5)
    assert not measure_error(with_element(rounded, EXACT[2] * (1 + step), 2), EXACT).passed


def test_slack_is_a_share_of_the_largest_element():
    assert measure_error(with_element(EXACT.float(), 0.9e-3, 3), EXACT).passed
    assert not measure_error(with_element(EXACT.float(), 1.1e-3, 3), EXACT).passed


def test_the_error_beyond_rounding_leaves_the_rounding_out():
    assert measure_error(EXACT.bfloat16(), EXACT).beyond_rounding == pytest.approx(0, abs=1e-9)
    error = measure_error(with_element(EXACT.bfloat16(), 2**-11, 3), EXACT)
    assert error.beyond_rounding == pytest.approx(2**-11 / 1.001e-3)


def test_peer_widens_the_bound_fourfold():
    peer = with_element(EXACT.float(), 0.01, 3)
    assert measure_error(with_element(EXACT.float(), 0.039, 3), EXACT, peer).passed
    assert not measure_error(with_element(EXACT.float(), 0.041, 3), EXACT, peer).passed


def test_terms_that_cancel_widen_the_bound_by_four_of_their_epsilons():
    zero = torch.zeros(1, dtype=torch.float64)
    assert not measure_error(torch.tensor([4.7e-4]), zero).passed
    assert measure_error(torch.tensor([4.7e-4]), zero, terms=1000).passed
    assert not measure_error(torch.tensor([4.8e-4]), zero, terms=1000).passed


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_passes_only_where_the_exact_result_is(value):
    spoilt = with_element(EXACT, value)
    assert not measure_error(spoilt.float(), EXACT).passed
    assert not measure_error(spoilt.float(), EXACT, peer=spoilt.float()).passed
    assert not measure_error(EXACT.float(), spoilt).passed
    assert measure_error(spoilt.float(), spoilt).passed
    assert not measure_error(with_element(spoilt.float(), 7.0, 1), spoilt).passed


def test_overflow_of_the_output_type_must_be_the_right_infinity():
    exact = torch.tensor([1e5], dtype=torch.float64)
    verdicts = {
        v: measure_error(torch.tensor([v]).half(), exact).passed for v in (math.inf, -math.inf, 65504)
    }
    assert verdicts == {math.inf: True, -math.inf: False, 65504: False}


def test_shapes_do_not_broadcast():
    assert not measure_error(EXACT.float().unsqueeze(0), EXACT).passed
