"""The example of another project's kernel, and the mutation run."""

import re
from pathlib import Path

import pytest
import torch
from mutate_syncs import Workload

from normkit.tools.cases import select_cases
from support import environment_with_dev_programs, run_interpreter

HERE = Path(__file__).parent


def run_script(path):
    return run_interpreter(path, env=environment_with_dev_programs())


@pytest.mark.slow
def test_another_op_project_builds_and_runs():
    output = run_script(HERE.parents[1] / "examples/own_kernel/run.py")
    assert "MySilu matches PyTorch" in output
    # Scalar time depends a little on the host's compiler, so the documented figures need only be close.
    pattern = re.sub(r"\d+(\\\.\d+)?", r"([\\d.]+)", re.escape(output))
    documented = re.search(pattern, (HERE.parents[1] / "docs/simulator.md").read_text()).groups()
    printed = re.fullmatch(pattern, output).groups()
    assert list(map(float, documented)) == pytest.approx(list(map(float, printed)), abs=3)


@pytest.mark.parametrize("kind", ["SetFlag MTE2_V", "WaitFlag V_MTE3", "PipeBarrier V", "SyncAll"])
def test_a_dropped_sync_of_each_kind_becomes_a_fault(kind):
    workload = Workload(select_cases(["ada_layer_norm_grad"])[0], (1, 96, 256), torch.bfloat16)
    reports = (workload.catch(sync) or "" for sync in sorted(workload.find_syncs()) if kind in sync)
    assert any("hazard on core" in report for report in reports)
    assert workload.catch("no_such_file.h:1 PipeBarrier V") is None


def test_a_flag_that_only_primes_a_loop_is_caught_when_removed():
    workload = Workload(select_cases(["ada_layer_norm"])[0], (1, 1, 8), torch.float32)
    partners = workload.find_syncs()
    sets = (sync for sync in sorted(partners) if "SetFlag MTE3_V" in sync)
    priming = next(sync for sync in sets if not workload.catch(sync))
    assert all("WaitFlag MTE3_V" in partner for partner in partners[priming])
    assert re.search("missing (Set|Wait)Flag", workload.catch(priming, outright=True))
