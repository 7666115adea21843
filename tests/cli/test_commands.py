"""normkit info, verify and bench."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from normkit import cpu, native
from normkit.backend import BACKENDS
from normkit.tools.benchmark import timing
from normkit.tools.cases import DTYPES
from normkit.tools.cli import bench, common, main, options
from normkit.tools.simulation import DEFAULT_SOC
from support import run_interpreter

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

    with native.paused():
        yield spoil


def test_info(run_json, capsys):
    facts = run_json("info")
    assert facts["backends"]["cpu"] == facts["backends"]["sim"] == {"usable": True, "reason": None}
    assert facts["instruction_sets"][-1] == "baseline"
    assert "ada_layer_norm_grad" in facts["operators"]
    assert main(["info"]) == 0
    assert "backend npu" in capsys.readouterr().out


def test_build_names_its_libraries_or_the_compilers_complaint(capsys, monkeypatch, tmp_path):
    assert main(["build"]) == 0
    assert Path(capsys.readouterr().out.split()[-1]).is_file()
    compiler = tmp_path / "compiler"
    compiler.write_text("#!/bin/sh\necho too old >&2; exit 1")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("NORMKIT_CACHE_DIR", str(tmp_path))
    assert main(["build"]) == 2
    assert "too old" in capsys.readouterr().err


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
    *_, failure, verdict = capsys.readouterr().out.splitlines()
    assert failure.startswith("FAILED ada_layer_norm/plain on cpu bf16 2x8x64: out is off by")
    assert verdict == "FAILED: 1 of 1 checks, on cpu"


def test_verify_does_not_show_rounding_as_a_near_miss_and_ends_with_a_verdict(capsys):
    assert main(["verify", "ada_layer_norm/plain", "--backend=cpu", "--backend=sim", *SMALL]) == 0
    *_, on_cpu, on_sim, verdict = capsys.readouterr().out.splitlines()
    for row in (on_cpu, on_sim):
        assert int(row.split()[3].rstrip("%")) < 10
    assert verdict == "PASSED: all 2 checks, on cpu, sim"


def test_verify_passes_over_what_the_install_left_out(run_json, monkeypatch):
    monkeypatch.setattr("normkit.aclnn.sim_status", lambda: "not built")
    monkeypatch.setattr("normkit._startup.left_out", {"sim": "the compiler was too old"}.get)
    assert run_json("verify", "ada_layer_norm/plain", *SMALL)["skipped"]["sim"] == "the compiler was too old"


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
    read, written = 2048 + 2 * 256, 2048 + 2 * 64
    operands_bytes, charged_bytes = read + written, read + 1.4 * written
    for row, soc, cores in zip(rows, ("Ascend910B1", "Ascend910B3"), (48, 40), strict=True):
        assert (row["soc"], row["launches"], row["unavoidable_bytes"]) == (soc, 3, operands_bytes)
        assert row["floor_micros"] == pytest.approx(0.5 + 0.06 * cores + charged_bytes / 1.44e6, abs=1e-5)
        assert row["micros"] > row["floor_micros"]


def test_bench_prints_tables_from_the_command_line():
    argv = ["bench", "ada_layer_norm/affine", "--backend", "cpu", "--backend", "sim", *SMALL, "--no-compile"]
    done = subprocess.run(
        [sys.executable, "-m", "normkit", *argv], capture_output=True, text=True, check=True
    )
    assert all(
        text in done.stdout for text in ("warm allocator", "vs eager", "not NPU timings", "modelled us")
    )
    assert "1/1: ada_layer_norm/affine 2x8x64 bf16 on cpu" in done.stderr


def test_bench_does_not_time_a_wrong_result(run_json, spoil_cpu_kernel):
    spoil_cpu_kernel(0.5)
    (row,) = run_json("bench", "ada_layer_norm/plain", "--backend", "cpu", *QUICK, status=1)["cpu"]
    assert row["wrong"] == ["out", "x.grad"]
    assert "times" not in row


def test_plain_bench_is_a_headline_set_and_json_is_everything():
    def jobs(*argv):
        return list(bench._jobs(options.build_parser().parse_args(["bench", *argv]), "cpu"))

    assert sorted(job.case.name for job in jobs()) == sorted(bench.HEADLINE)
    assert {job.dtype for job in jobs()} == {"bf16"}
    assert jobs("--all") == jobs("--json")
    assert len(jobs("--all")) > 3 * len(jobs())


def test_bench_prints_each_row_before_it_starts_the_next(monkeypatch, capsys):
    seen, run_job = [], bench._run_job
    monkeypatch.setattr(bench, "_run_job", lambda *args: seen.append(capsys.readouterr()) or run_job(*args))
    assert main(["bench", "ada_layer_norm/plain", "--backend=cpu", "--dtype=fp32", *QUICK]) == 0
    assert "fp32" in seen[1].out
    assert " s left" in seen[1].err


def test_the_time_left_goes_by_the_sizes_of_the_jobs(monkeypatch, capsys):
    clock = iter([0, 10, 100])
    monkeypatch.setattr(common, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = common.Progress([1, 9, 3])
    for name in "abc":
        progress.start(name)
    assert capsys.readouterr().err.splitlines() == [
        "1/3: a",
        "2/3: b, about 2 min left",
        "3/3: c, about 30 s left",
    ]


def test_device_time_leaves_out_a_slow_host(monkeypatch):
    """On an imitated device, which runs each task once it has been issued and the one before it is done."""
    now = SimpleNamespace(host=0.0, device=0.0)

    def issue(host_seconds, device_seconds):
        now.host += host_seconds
        now.device = max(now.device, now.host) + device_seconds

    class Event(SimpleNamespace):
        def record(self):
            self.at = max(now.device, now.host)

        def elapsed_time(self, end):
            return (end.at - self.at) * 1e3

    device = SimpleNamespace(Event=Event, synchronize=lambda: setattr(now, "host", max(now.host, now.device)))
    filler = SimpleNamespace(zero_=lambda: issue(5e-6, 170e-6))
    imitation = SimpleNamespace(get_device_module=lambda _: device, empty=lambda *_, **__: filler)
    monkeypatch.setattr(timing, "torch", imitation)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now.host))
    on_device, on_host = timing.time_on_device({"call": lambda: issue(900e-6, 46e-6)}, 3, "npu")
    assert (on_device["call"].millis, on_host["call"].millis) == pytest.approx((0.046, 0.9))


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
        (["verify", "rms_norm"], "that function runs as row_norm/rms"),
        (["bench", "ada_layer_norm/fast", *QUICK], "choose from ada_layer_norm/plain,"),
        (["verify", "--backend", "npu"], "the npu backend cannot run: no device"),
        (["bench", "--backend", "sim", "--soc", "Ascend9", *QUICK], "Ascend9"),
        (["verify", "--soc", "Ascend9"], "Ascend9"),
        (["report", "--output", "/no/such/folder/report.md"], "cannot write /no/such/folder/report.md"),
        *(
            ([command, "ada_layer_norm/plain", "--shape", "1000000,1000000,3072", *rest], "not enough memory")
            for command, *rest in (["verify"], ["profile"], ["bench", "--allocator=default"])
        ),
    ],
)
def test_impossible_requests_get_one_line(argv, message, capsys, monkeypatch):
    monkeypatch.setattr("normkit.aclnn.npu_status", lambda: "no device")
    assert main(argv) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "option",
    [["--shape", "2,x"], ["--shape", "0,4"], ["--shape", "9999999999,9999999999"], ["--rounds", "0"]],
)
def test_bad_options_are_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *option])
    assert f"got '{option[1]}'" in capsys.readouterr().err


def test_help_does_not_wait_for_torch():
    code = "import sys, _normkit_command; sys.modules['torch'] = None; _normkit_command.main()"
    assert "headline set" in " ".join(run_interpreter("-c", code, "bench", "--help").split())


@pytest.mark.parametrize(("command", "policy"), [("verify", "PASSIVE"), ("bench", "None")])
def test_only_verify_keeps_idle_threads_from_spinning(command, policy):
    code = """
import os, sys, unittest.mock, _normkit_command
os.environ.pop("OMP_WAIT_POLICY", None)
sys.modules["normkit.tools"] = unittest.mock.Mock()
_normkit_command.main()
print(os.environ.get("OMP_WAIT_POLICY"))
"""
    assert run_interpreter("-c", code, command).strip() == policy


def test_the_options_offer_what_the_package_has():
    """They cannot import it."""
    assert tuple(DTYPES) == options.DTYPES
    assert options.SOCS[0] == DEFAULT_SOC
    options.build_parser().parse_args(["verify", *(f"--backend={name}" for name in BACKENDS)])


def test_profile_names_the_lines_that_call_the_helpers(capsys):
    assert main(["profile", "softmax_v2", "--shape=64,640", "--timed-alone"]) == 0
    copies = [row for row in capsys.readouterr().out.splitlines() if "DataCopyPad" in row]
    assert copies
    assert all(re.fullmatch(r"global_array\.h:\d+ .*  \w+\.h:\d+ < \w+\.(h|cpp):\d+", row) for row in copies)


def test_profile_gives_a_copy_one_line(capsys):
    assert main(["profile", "ada_layer_norm", "--shape=2,8,64"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("CANN copies a strided input"), printed.count("bound by")) == (2, 1)
