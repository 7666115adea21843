"""Calls of the probe operator, and what it must report."""

import torch

FIELDS = (
    "x_bytes extra_bytes flag count gain label bools ints floats last instance_1 ir_1 ir_2 cores ub_bytes"
)
ATTRS = [True, -7, 0.25, "hello", [True, False, True, True], [3, 1, 4], [2.0, 0.5], -8.0]
ATTRS_REPORTED = {
    "flag": 1,
    "count": -7,
    "gain": 0.25,
    "label": 5,
    "bools": 1011,
    "ints": 314,
    "floats": 20.5,
    "last": -8,
}


def named(report):
    return dict(zip(FIELDS.split(), report, strict=False))


def call_probe(run, x, extra=None, attrs=ATTRS):
    """The report by field. It also checks the in-place output, which the kernel adds 5 to."""
    state = torch.arange(8.0, device=x.device)
    report, new_state = torch.empty(16, device=x.device), torch.empty_like(state)
    run("ProbeV2", [x, extra, state], attrs, [report, new_state])
    assert state.tolist() == list(range(8))
    assert new_state.tolist() == list(range(5, 13))
    return named(report.tolist())
