"""The cycle model, simulate() and `normkit profile`. Modelled times do not depend on the machine."""

import json
import math
import threading
from itertools import groupby, pairwise
from pathlib import Path

import pytest
import torch

import normkit
from normkit.kernel_file import KernelFile
from normkit.tools.cli import main
from normkit.tools.simulation import floor_micros, model_constants, record
from support import run_interpreter

ROOT = Path(__file__).parents[2]
CYCLES_PER_MICRO = 1850
V_S, S_V, MTE2_V = 4, 1, 9
VECTOR, LOAD = ("abs", 0, 0, 4096), ("load", 4096, 0, 4096)


def fence(event):
    return [("raise", event, 0), ("wait", event, 0)]


@pytest.fixture
def cycles(run_program):
    """What a program takes beyond the kernel's own set-up and the code that interprets it."""

    def measure(steps, constants=None, **options):
        with normkit.simulate(
            constants={"basic_block_cycles": 0, "code_fetch_cycles": 0} | (constants or {})
        ) as run:
            run_program(steps, floats=4096, **options)
            run_program(steps, floats=4096, **options | {"rounds": 0})
        return (run.launches[0].micros - run.launches[1].micros) * CYCLES_PER_MICRO

    return measure


def forward(rows=8, width=256):
    return normkit.ada_layer_norm(torch.ones(1, rows, width), torch.ones(1, width))


@pytest.mark.long
def test_the_model_is_within_15_percent_of_silicon_and_the_docs_say_by_how_much():
    table, summary = run_interpreter(ROOT / "benchmarks/calibration/run.py").split("\n\n")
    assert table.count("\n") == 33
    assert summary in (ROOT / "docs/cycle-model.md").read_text()


def test_pipes_overlap_unless_a_flag_chains_them(cycles):
    load, vector = cycles([LOAD]), cycles([VECTOR])
    assert vector == pytest.approx(64 + 22, abs=10)
    assert load == pytest.approx((16384 / (0.35 * 220) + 162) * 1.85, abs=10)
    assert cycles([LOAD, VECTOR]) == pytest.approx(load)
    assert cycles([LOAD, *fence(MTE2_V), VECTOR]) == pytest.approx(load + vector, abs=15)


def test_a_full_queue_stalls_the_other_pipes(cycles):
    steps = [*[VECTOR, ("V",)] * 100, LOAD]
    alone = cycles(steps[:-1])
    assert cycles(steps, {"run_ahead_instructions": 2}) > alone + 500
    assert cycles(steps, {"run_ahead_instructions": 200}) == pytest.approx(alone)


def test_a_part_of_the_fixed_cost_overlaps_but_never_across_a_barrier(cycles):
    apart = [("abs", 64 * row, 64 * row, 64) for row in range(100)]
    chained = [step for one in apart for step in (one, ("V",))]
    assert cycles(apart) == pytest.approx(100 * 15, abs=20)
    assert cycles(chained) == pytest.approx(100 * 23, abs=10)


def test_assumed_latencies_count_once_for_each_use(cycles):
    trip = [VECTOR, *fence(V_S), ("get", 0), *fence(S_V)]
    slower = cycles(trip, {"scalar_flag_cycles": 130}, rounds=10) - cycles(trip, rounds=10)
    assert slower == pytest.approx(10 * 2 * 100)
    barrier = {"steps": [("SyncAll",)], "rounds": 3, "cores": 48}
    assert cycles(constants={"sync_all_ns": 3000}, **barrier) - cycles(**barrier) == pytest.approx(
        3 * 2 * 1850
    )


def test_memory_does_not_grow_with_the_instruction_count(run_program):
    def peak_kib(rounds):
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak from the present size
        with normkit.simulate() as run:
            steps = [
                ("load", 0, 0, 8),
                *fence(MTE2_V),
                ("abs", 8, 0, 8),
                ("ALL",),
                ("store", 0, 8, 8),
                ("SyncAll",),
            ]
            run_program(steps, rounds=rounds, cores=2)
        assert run.launches[0].instructions > 6 * rounds
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    short = peak_kib(1000)
    assert peak_kib(100_000) - short < 2048


@pytest.mark.parametrize(
    ("soc", "cores"),
    [
        *((f"Ascend910B{n}", 48 if n < 3 else 40) for n in range(1, 5)),
        ("Ascend910_9391", 48),
        ("Ascend910_9372", 40),
    ],
)
def test_a_launch_reports_its_chip_and_its_traffic(soc, cores):
    with normkit.simulate(soc) as run:
        out = forward(rows=4800, width=1024)
    (launch,) = run.launches
    assert (launch.op, launch.soc, launch.cores) == ("NkRowNorm", soc, cores)
    assert 1 <= launch.gm_bytes / (2 * out.nbytes) < 1.05
    assert launch.micros == pytest.approx(launch.core_micros + 0.5 + 0.06 * cores)
    assert launch.core_micros > launch.busy_micros["memory"] > 2 * out.nbytes / 1.6e6


def test_blocks_nest_and_hear_other_threads():
    with normkit.simulate("Ascend910B3", constants={"launch_ns": 1e6}) as outer:
        forward()
        with normkit.simulate() as inner:
            thread = threading.Thread(target=forward)
            thread.start()
            thread.join()
        forward()
    with normkit.use_backend("sim"):
        forward()
    assert [launch.soc[-2:] for launch in outer.launches] == ["B3", "B1", "B3"]
    assert inner.launches == outer.launches[1:2]
    assert outer.launches[0] == outer.launches[2]
    assert inner.launches[0].bottleneck != outer.launches[0].bottleneck == "launch"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"soc": "Ascend310P3"}, "Ascend910B1"),
        ({"constants": {"launch_us": 1}}, "launch_us.*launch_ns"),
        ({"constants": {"launch_ns": -1}}, "launch_ns must be"),
        ({"constants": {"hbm_scale": 0}}, "hbm_scale must be"),
    ],
)
def test_bad_settings_are_refused_and_leave_no_trace(options, words):
    with normkit.simulate() as run:
        forward()
        with pytest.raises(ValueError, match=words), normkit.simulate(**options):
            pass
        forward()
    assert run.launches[0] == run.launches[1]


def test_a_trace_must_be_asked_for(tmp_path):
    with normkit.simulate() as run:
        forward()
    assert run.launches[0].events == ()
    with pytest.raises(ValueError, match="trace=True"):
        run.write_trace(tmp_path / "trace.json")


def test_profile_prints_loads_and_writes_a_trace(tmp_path, capsys):
    path = tmp_path / "trace.json"
    command = ["profile", "ada_layer_norm_grad", "--shape", "1,200,640"]
    assert main([*command, "--trace", str(path)]) == 0
    text = capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    (launch,) = json.loads(capsys.readouterr().out)["launches"]
    assert f"{launch['micros']:.1f} us modelled" in text
    assert f"bound by {launch['bottleneck']}" in text
    assert all(unit in text for unit in ("scalar", "vector", "copy-in", "copy-out", "memory"))

    events = json.loads(path.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = sorted(
        (e["tid"], round(e["ts"] * 1000), round(e["dur"] * 1000))
        for e in events
        if "args" in e and e["ph"] == "X"
    )
    assert len(slices) == launch["instructions"]
    busiest = 0
    for track, group in groupby(slices, lambda item: item[0]):
        spans = [item[1:] for item in group]
        assert all(start + length <= later for (start, length), (later, _) in pairwise(spans))
        busiest = max(busiest, sum(length for _, length in spans) * (names[track] == "vector"))
    assert busiest / 1000 == pytest.approx(launch["busy_micros"]["vector"], rel=0.02)


@pytest.mark.parametrize(
    "arguments",
    [["no_such_op"], ["--soc", "H100"], ["--set", "speed=1"], ["--trace", "/no/such/folder/t.json"]],
)
def test_profile_refuses_bad_requests_in_one_line(arguments, capsys):
    assert main(["profile", *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_every_constant_names_a_source_that_the_docs_explain():
    page = (ROOT / "docs/cycle-model.md").read_text()
    for constant in model_constants():
        key = constant["source"].split()[0].strip(":;,")
        assert constant["name"] == "hbm_scale" or f"| {key} |" in page, constant


def test_each_copy_of_a_strided_input_is_a_launch():
    x, both = torch.ones(2, 64, 512), torch.ones(2, 64, 1024)
    with normkit.simulate() as run:
        torch.ops.normkit.ada_layer_norm(x, both[..., :512], both[:, :1, 512:].expand_as(x))
    sliced, expanded, kernel = run.launches
    assert (sliced.op, expanded.op, kernel.op) == ("Contiguous", "Contiguous", "NkAdaLayerNorm")
    assert (sliced.gm_bytes, expanded.gm_bytes) == (2 * x.nbytes, x.nbytes + x.nbytes // 64)
    assert sliced.workspace_bytes == expanded.workspace_bytes == x.nbytes
    assert sliced.micros == pytest.approx(floor_micros(x.nbytes, x.nbytes), abs=0.3)


@pytest.mark.parametrize(("soc", "cores"), [("Ascend950PR_9579", 56), ("Ascend950PR_9599", 72)])
def test_the_950_reports_no_time(soc, cores):
    with normkit.simulate(soc, trace=True) as run:
        forward(rows=10 * 56 * 72, width=64)
    (launch,) = run.launches
    assert (launch.cores, launch.bottleneck, launch.lines, launch.events) == (cores, "unknown", (), ())
    assert all(map(math.isnan, (run.micros, launch.core_micros, *launch.busy_micros.values())))


def test_the_kernel_s_blocks_cost_time_and_the_stand_in_s_code_does_not(tmp_path):
    source = tmp_path / "loop.cpp"
    source.write_text("""
        #include "kernel_operator.h"
        using namespace AscendC;
        __aicore__ inline void Step(const LocalTensor<float>& data) {
            Duplicate(data[64], 1.0F, 64);
            PipeBarrier<PIPE_V>();
            Add(data, data[64], data[64], 64, 1, BinaryRepeatParams());
            PipeBarrier<PIPE_V>();
        }
        extern "C" __global__ __aicore__ void Loop(GM_ADDR, GM_ADDR tiling) {
            for (int left = *tiling; left > 0; --left) Step(LocalTensor<float>(TPosition::VECCALC, 0, 128));
        }""")
    kernel = KernelFile(source)
    with normkit.simulate(constants={"basic_block_cycles": 1000, "code_fetch_cycles": 0}) as run:
        for rounds in (100, 200):
            kernel.launch("Loop", {}, {}, tiling=bytes([rounds]))
    blocks = (run.launches[1].micros - run.launches[0].micros) * CYCLES_PER_MICRO / 1000 / 100
    assert 1 <= blocks < 2.1  # the loop's body, and with some compilers its test


def test_only_a_burst_that_splits_a_block_pays_for_it():
    def extra_ns(width):
        micros = []
        for cost in (0, 10_000):
            with normkit.simulate(constants={"unaligned_burst_ns": cost, "code_fetch_cycles": 0}) as run:
                normkit.softmax(torch.ones(1, width))
            micros.append(run.micros)
        return (micros[1] - micros[0]) * 1000

    assert extra_ns(1032) == 0
    assert extra_ns(1031) == pytest.approx(2 * 10_000, rel=0.05)


def test_a_kernel_timed_alone_leaves_its_writes_in_l2():
    with normkit.simulate() as in_a_step:
        out = forward(rows=960, width=1024)
    with normkit.simulate(timed_alone=True) as alone:
        forward(rows=960, width=1024)
    saved = in_a_step.launches[0].busy_micros["memory"] - alone.launches[0].busy_micros["memory"]
    assert saved == pytest.approx(1.4 * out.nbytes / 1.44e6, rel=0.05)
    assert in_a_step.launches[0].busy_micros["scalar"] == pytest.approx(
        alone.launches[0].busy_micros["scalar"]
    )


@pytest.mark.parametrize("timed_alone", [False, True])
@pytest.mark.parametrize("soc", ["Ascend910B1", "Ascend910B4"])
def test_the_floor_charges_memory_as_a_kernel_is_charged(soc, timed_alone):
    x = torch.empty(48 * 1024, 1024)
    with record(soc, {"timing_only": 1, "timed_alone": int(timed_alone)}) as run:
        normkit.softmax(x)
        streaming = floor_micros(x.nbytes, x.nbytes, soc) - floor_micros(0, 0, soc)
    assert run.launches[0].busy_micros["memory"] == pytest.approx(streaming, rel=0.01)


def test_the_floor_needs_a_chip_with_a_model():
    assert math.isnan(floor_micros(1, 1, "Ascend950PR_9579"))
    with pytest.raises(ValueError, match="unknown chip"):
        floor_micros(1, 1, "H100")


def test_lines_can_name_their_callers():
    with normkit.simulate(callers=True) as run:
        normkit.softmax(torch.ones(2, 1024))
    (line,) = (line for line in run.launches[0].lines if line.call == "Exp")
    assert line.callers[0].startswith("formulas.h:")
    assert any(caller.startswith("nk_softmax_v2.cpp:") for caller in line.callers)
