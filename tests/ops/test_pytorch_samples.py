"""The drop-ins take what PyTorch's own tests give its functions and modules."""

import json
from pathlib import Path

import pytest

from support import run_interpreter


@pytest.mark.long
def test_opinfo_and_module_samples_agree_on_cpu_and_sim():
    counts = json.loads(run_interpreter(Path(__file__).with_name("pytorch_samples.py")))
    assert len(counts) == 9
    assert min(counts.values()) >= 16
