"""normkit info, verify and bench."""

import json
import math
import subprocess
import sys

import pytest
import torch

from normkit import cpu
from normkit.benchmark import timing
from normkit.cli import main

SMALL = ["--shape", "2,8,64", "--dtype", "bf16"]
# The warm allocator would stay on for the rest of the test process.
QUICK = [*SMALL, "--rounds", "2", "--no-compile", "--allocator", "default"]


@pytest.fixture
def run_json(capsys):
    def run(*argv, status=0):
        assert main([*argv, "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def spoil_cpu_kernel(monkeypatch):
    def spoil(value):
        launch = cpu.run

        def spoilt(*args):
            launch(*args)
            args[-1][0].view(-1)[-1] += value

        monkeypatch.setattr(cpu, "run", spoilt)

    return spoil


def test_info(run_json, capsys):
    facts = run_json("info")
    assert facts["backends"]["cpu"] == facts["backends"]["sim"] == {"usable": True, "reason": None}
    assert facts["instruction_sets"][-1] == "baseline"
    assert "ada_layer_norm_grad" in facts["operators"]
    assert main(["info"]) == 0
    assert "backend npu" in capsys.readouterr().out


def test_verify_checks_each_backend(run_json):
    report = run_json("verify", "ada_layer_norm_grad/rms", *SMALL)
    assert report["passed"]
    assert report["machine"]["torch"] == torch.__version__
    backends = {result["backend"] for result in report["results"]}
    assert backends | set(report["skipped"]) == {"npu", "cpu", "sim", "reference"}
    assert all(0 < result["errors"]["pd_x"]["of_bound"] <= 1 for result in report["results"])


@pytest.mark.parametrize("value", [0.5, math.nan])
def test_verify_fails_on_a_wrong_result(run_json, spoil_cpu_kernel, capsys, value):
    spoil_cpu_kernel(value)
    argv = ["verify", "ada_layer_norm/plain", "--backend", "cpu", *SMALL]
    assert not run_json(*argv, status=1)["passed"]
    assert main(argv) == 1
    assert "FAILED ada_layer_norm/plain on cpu bf16 2x8x64: out is off by" in capsys.readouterr().out


def test_verify_fails_without_the_simulator(run_json, monkeypatch):
    monkeypatch.setattr("normkit.aclnn.sim_status", lambda: "not built")
    assert not run_json("verify", "ada_layer_norm/plain", *SMALL, status=1)["passed"]


def test_bench_measures_steps_and_bare_operators(run_json):
    step, bare = run_json(
        "bench", "ada_layer_norm/plain", "layer_norm_grad/plain", "--backend", "cpu", *QUICK
    )["cpu"]
    assert step["times"].keys() == {"normkit", "eager", "floor", "small_pages"}
    x_bytes, statistics_bytes, scale_bytes = 2 * 8 * 64 * 2, 2 * 16 * 4, 2 * 64 * 2
    assert step["saved_bytes"]["normkit"] == x_bytes + statistics_bytes + scale_bytes
    assert step["saved_bytes"]["eager"] > 2 * x_bytes
    assert 2 * x_bytes < step["peak_bytes"]["normkit"] < step["peak_bytes"]["eager"]
    assert (bare["case"], bare["through"]) == ("layer_norm_grad/plain", "operator")


def test_bench_models_both_chips(run_json):
    rows = run_json("bench", "ada_layer_norm/plain", "--backend", "sim", *QUICK)["sim"]
    operands_bytes = 2 * 2048 + 2 * 256 + 2 * 64
    for row, soc, bytes_per_micro in zip(rows, ("Ascend910B1", "Ascend910B3"), (1.53e6, 1.6e6), strict=True):
        assert (row["soc"], row["launches"], row["unavoidable_bytes"]) == (soc, 3, operands_bytes)
        assert row["floor_micros"] == pytest.approx(6 + operands_bytes / bytes_per_micro, abs=1e-5)
        assert row["micros"] > row["floor_micros"]


def test_bench_prints_tables_from_the_command_line():
    argv = ["bench", "ada_layer_norm/affine", "--backend", "cpu", "--backend", "sim", *SMALL, "--no-compile"]
    done = subprocess.run(
        [sys.executable, "-m", "normkit", *argv], capture_output=True, text=True, check=True
    )
    assert all(
        text in done.stdout for text in ("warm allocator", "vs eager", "not NPU timings", "modelled us")
    )
    assert "cpu 1/1: ada_layer_norm/affine" in done.stderr


def test_bench_does_not_time_a_wrong_result(run_json, spoil_cpu_kernel):
    spoil_cpu_kernel(0.5)
    (row,) = run_json("bench", "ada_layer_norm/plain", "--backend", "cpu", *QUICK, status=1)["cpu"]
    assert row["wrong"] == ["out", "x.grad"]
    assert "times" not in row


def test_timing_gives_medians_of_interleaved_rounds(monkeypatch):
    now, order = [0.0], []
    costs = {"steady": iter([1] * 7), "erratic": iter([9, 9, 1, 2, 100, 3, 4])}

    def contender(name):
        order.append(name)
        now[0] += next(costs[name])

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    timings = timing.time_interleaved({name: lambda name=name: contender(name) for name in costs}, rounds=5)
    assert timings == {"steady": timing.Timing(1e3, 0), "erratic": timing.Timing(3e3, 2 / 3)}
    assert all(set(order[i : i + 2]) == set(costs) for i in range(4, 14, 2))


# The ranks are those of the usual tables of the sign test, two-sided at 5%.
@pytest.mark.parametrize(
    ("rounds", "low", "high"), [(5, 0, math.inf), (6, 1, 6), (9, 2, 8), (15, 4, 12), (20, 6, 15)]
)
def test_paired_ratios_have_the_sign_tests_interval(rounds, low, high):
    drift = [2.0**round_ for round_ in range(rounds)]
    slower = [ratio * base for ratio, base in zip(range(rounds, 0, -1), drift, strict=True)]
    assert timing.paired_ratio(slower, drift) == ((rounds + 1) / 2, low, high)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["verify", "norm"], "no case is called 'norm'; choose from ada_layer_norm,"),
        (["bench", "ada_layer_norm/fast", *QUICK], "choose from ada_layer_norm/plain,"),
        (["verify", "--backend", "npu"], "the npu backend cannot run: no device"),
        (["bench", "--backend", "sim", "--soc", "Ascend9", *QUICK], "Ascend9"),
    ],
)
def test_impossible_requests_get_one_line(argv, message, capsys, monkeypatch):
    monkeypatch.setattr("normkit.aclnn.npu_status", lambda: "no device")
    assert main(argv) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", [["--shape", "2,x"], ["--shape", "0,4"], ["--rounds", "0"]])
def test_bad_options_are_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *option])
    assert f"got '{option[1]}'" in capsys.readouterr().err
