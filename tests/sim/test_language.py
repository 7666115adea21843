"""Kernel code that CANN's compiler would refuse is refused here, by the lint or by the headers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from normkit.kernel_file import KernelFile
from support import environment_with_dev_programs

LINT = Path(__file__).parents[2] / "sim/lint/device_language.py"

PRELUDE = """#include "kernel_operator.h"
using namespace AscendC;
extern "C" float expf(float);
namespace std { template <class T> struct vector {}; template <class T> T min(T a, T b) { return a; } }
inline int OnHost(int n) { return n; }
__aicore__ inline int OnDevice(int n) { return n; }
template <class T> __aicore__ inline T Halved(T n) { return n / 2; }
constexpr uint32_t kLanes = 64;
"""
PARAMETERS = (
    "float f, uint32_t u, int32_t i, bfloat16_t b, GM_ADDR gm, GlobalTensor<float> g, "
    "LocalTensor<float> t, LocalTensor<bfloat16_t> tb"
)

# (what the report says, a faulty statement, its repaired twin)
RULES = [
    ("custom-double", "f = f * 100.0;", "f = f * 100.0F;"),
    ("custom-double", "f = 1.0 / i;", "f = 1.0 / 3;"),
    ("custom-double", "double d = f;", "float d = 0.5;"),
    ("custom-unsigned-float", "f = 1.0F / u;", "f = 1.0F / kLanes;"),
    ("custom-unsigned-float", "f = static_cast<float>(Halved(u));", "f = static_cast<float>(Halved(i));"),
    ("custom-unsigned-float", "u = static_cast<uint32_t>(f);", "u = static_cast<int32_t>(f);"),
    ("custom-unsigned-float", "u *= 0.5F;", "i *= 0.5F;"),
    ("custom-unsigned-float", "half h = u;", "half h = i;"),
    ("custom-bfloat16-cast", "b = static_cast<bfloat16_t>(f);", "b = ToBfloat16(f); b = bfloat16_t(0);"),
    ("custom-type-word", "int half = i / 2;", "int middle = i / 2;"),
    ("cannot convert", "f = static_cast<float>(b);", "f = ToFloat(b);"),
    ("custom-host-library", "f = expf(f);", "Exp(t, t, 1);"),
    ("custom-host-library", "f = __builtin_logf(f);", "f = likely(i > 0) ? sqrt(f) : f;"),
    ("custom-host-library", "i = std::min(i, 1);", "i = std::is_same<half, float>::value;"),
    ("custom-host-library", "std::vector<int> v;", "int v[4];"),
    ("custom-host-library", "__builtin_memcpy(&f, &i, 4);", "struct A { int v[4]; } a{}, c{}; a = c;"),
    ("custom-host-function", "i = OnHost(i);", "i = OnDevice(i);"),
    ("custom-run-time-support", "int* p = new int;", "int* p = &i;"),
    ("custom-run-time-support", "struct A { virtual void F(); };", "struct A { void F(); };"),
    (
        "narrow",
        "Add(t, t, t, 64, 1, {1, 1, 1, 8, u, 8});",
        "Add(t, t, t, 64, 1, {1, 1, 1, 8, uint8_t(u), 8});",
    ),
    (
        "not allowed",
        "g.SetGlobalBuffer(reinterpret_cast<float*>(gm));",
        "g.SetGlobalBuffer((__gm__ float*)gm);",
    ),
    ("Cast bfloat16_t to float", "Add(tb, tb, tb, 8);", "Duplicate(tb, b, 8);"),
    ("no matching function", "Muls(t, t, 2.0, 8);", "Muls(t, t, 2.0F, 8);"),
    (
        "vector cores only",
        "KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);",
        "KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);",
    ),
    ("PIPE_S", "PipeBarrier<PIPE_S>();", "PipeBarrier<PIPE_ALL>();"),
    ("TILING_KEY_IS takes a number", "TILING_KEY_IS(kLanes);", "TILING_KEY_IS(64);"),
]


def lint(*paths):
    command = [sys.executable, LINT, *paths]
    return subprocess.run(command, capture_output=True, text=True, env=environment_with_dev_programs())


def write(path, statements):
    functions = (f"__aicore__ inline void F{n}({PARAMETERS}) {{ {s} }}\n" for n, s in enumerate(statements))
    path.write_text(PRELUDE + "".join(functions))
    return path


def test_each_fault_is_reported_at_its_line(tmp_path):
    # An error hides the warnings of its file, so those rules get a file each.
    groups = [[rule for rule in RULES if rule[0].startswith("custom")]]
    groups += [[rule] for rule in RULES if rule not in groups[0]]
    done = lint(
        *(write(tmp_path / f"k{n}.cpp", [rule[1] for rule in group]) for n, group in enumerate(groups))
    )
    assert done.returncode != 0
    reports = re.split(r"\n(?=\S+ error: )", done.stdout)
    for n, group in enumerate(groups):
        for line, (words, faulty, _) in enumerate(group, PRELUDE.count("\n") + 1):
            assert any(f"k{n}.cpp:{line}:" in report and words in report for report in reports), faulty


def test_the_repaired_twins_pass(tmp_path):
    done = lint(write(tmp_path / "twins.cpp", [rule[2] for rule in RULES]))
    assert (done.returncode, done.stdout) == (0, "device language: 1 sources pass\n")


def test_headers_templates_and_recursion_are_seen(tmp_path):
    (tmp_path / "inner.h").write_text("template <class T> __aicore__ float Widen(T n) { return n; }\n")
    (tmp_path / "kernel.cpp").write_text(
        '#include <cfloat>\n#include "kernel_operator.h"\n#include "inner.h"\n'
        "__aicore__ float Again(uint32_t n) { return n > 1 ? Again(n - 1) : Widen(n); }\n"
    )
    report = lint(tmp_path).stdout
    assert re.search(r"inner.h:1:.*custom-unsigned-float", report)
    assert re.search(r"kernel.cpp:1:.*cfloat not allowed", report)
    assert re.search(r"kernel.cpp:4:.*misc-no-recursion", report)


def test_a_cast_that_the_simulator_lacks_is_a_compile_error_only_if_the_kernel_calls_it(tmp_path):
    source = tmp_path / "kernel.cpp"
    source.write_text("""
        #include "kernel_operator.h"
        using namespace AscendC;
        __aicore__ inline void Quantise() {
            Cast(LocalTensor<int8_t>(), LocalTensor<half>(), RoundMode::CAST_TRUNC, 8);
        }
        extern "C" __global__ __aicore__ void Kernel() { BODY; }""")
    KernelFile(source, ["-DBODY="])
    with pytest.raises(ValueError, match=r"(?s)does not compile.*kernel.cpp:5.*casts only between"):
        KernelFile(source, ["-DBODY=Quantise()"])


def test_a_kernel_file_says_what_is_wrong_with_it(tmp_path, machine):
    with pytest.raises(ValueError, match=r"(?s)does not compile.*Cast bfloat16_t to float"):
        KernelFile(write(tmp_path / "kernel.cpp", ["Add(tb, tb, tb, 8);"]))
    with pytest.raises(ValueError, match='no extern "C" function Missing'):
        machine.launch("Missing", {}, {})
    with pytest.raises(ValueError, match="before must be a contiguous CPU tensor"):
        machine.launch("Execute", {"before": torch.ones(2, 2).T}, {})
