"""The stand-in toolkit, on an op project of the tests' own."""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from probe_calls import ATTRS, ATTRS_REPORTED, call_probe, named

from normkit import aclnn
from normkit.aclnn import host
from normkit.aclnn.handles import Handles
from normkit.aclnn.sim import sim_package
from virtual_npu import Scenarios

HERE = Path(__file__).parent
X = torch.ones(3)


def build_package(project, toolkit, folder):
    command = [sys.executable, HERE.parents[1] / "cmake/op_package.py", project, "--build-dir", folder]
    environment = {**os.environ, "ASCEND_HOME_PATH": str(toolkit), "ASCEND_COMPUTE_UNIT": "ascend910b"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def install(project, toolkit, folder):
    built = build_package(HERE / project, toolkit, folder / "build")
    assert built.returncode == 0, built.stderr
    subprocess.run([built.stdout.strip(), f"--install-path={folder}"], check=True)
    aclnn.load_sim_package(folder / "vendors" / project)
    return folder / "vendors" / project


@pytest.fixture(scope="module")
def vendor(tmp_path_factory, cann_like_toolkit):
    return install("probe", cann_like_toolkit, tmp_path_factory.mktemp("probe"))


@pytest.fixture
def probe(vendor):
    return lambda *args, **kwargs: call_probe(aclnn.run_on_sim, *args, **kwargs)


def with_label(label):
    return [*ATTRS[:3], label, *ATTRS[4:]]


def tiling_report(inputs, attrs, **options):
    tiling = host.tile("ProbeV2", inputs, attrs, [([16], torch.float32), inputs[2]], **options)
    return named(struct.unpack_from("16f", tiling.data))


def test_every_kind_of_attribute_reaches_tiling(probe):
    assert ATTRS_REPORTED.items() <= probe(X).items()


def test_a_call_is_tiled_once_and_another_attribute_or_shape_anew(probe):
    last_tiling_micros = aclnn.sim_library().ascsim_host_last_tiling_micros
    last_tiling_micros.restype = ctypes.c_double
    first = probe(X)
    others = [False, 9, 0.5, "bye", [True, False], [3, 1, 5], [2.0, 1.5], 1.0]
    for index, other in enumerate(others):
        assert probe(X, attrs=[*ATTRS[:index], other, *ATTRS[index + 1 :]]) != first
    assert [probe(X, torch.ones(size))["ir_1"] for size in (2, 5)] == [2, 5]
    before = last_tiling_micros()
    assert (probe(X), last_tiling_micros()) == (first, before)


def test_attributes_that_are_left_out_take_their_defaults(vendor):
    inputs = [([3], torch.float32), None, ([8], torch.float32)]
    defaults = {"count": -3, "gain": 0.5, "label": 4, "bools": 10, "ints": 42, "floats": 1.5, "last": 2}
    assert defaults.items() <= tiling_report(inputs, [False]).items()
    with pytest.raises(ValueError, match="required attribute flag"):
        tiling_report(inputs, [])


def test_a_binary_serves_every_dtype_of_an_optional_operand_as_in_cann(probe, vendor):
    assert [probe(X.to(dtype))["x_bytes"] for dtype in (torch.float32, torch.float16)] == [4, 2]
    assert [probe(X, extra)["extra_bytes"] for extra in (None, X.half(), X.float())] == [0, 2, 2]
    # 12 combinations, 6 of the required operands, and 3 that the kernel's macros can tell apart.
    assert len(host.op_def("ProbeV2")["inputs"][0]["dtypes"]) == 12
    kernels = vendor / "op_impl/ai_core/tbe/kernel/ascsim"
    assert len((kernels / "binaries.txt").read_text().splitlines()) == 6
    assert len(list(kernels.glob("*.so"))) == 3


@pytest.mark.parametrize(("in_graph", "instance_1"), [(False, -1), (True, 8)])
def test_an_absent_input_shifts_instance_indices_only_in_a_graph(vendor, in_graph, instance_1):
    report = tiling_report([([3], torch.float32), None, ([8], torch.float32)], [True], in_graph=in_graph)
    assert (report["instance_1"], report["ir_1"], report["ir_2"]) == (instance_1, -1, 8)


def test_with_no_range_function_unknown_sizes_are_tried_at_zero_as_in_ge(vendor):
    def infer(shape):
        return host.infer_shapes("ProbeV2", [(shape, torch.float32), None, ([8], torch.float32)], [True])

    assert infer([3]) == infer([-2])
    with pytest.raises(ValueError, match="InferShape at the least sizes refused"):
        infer([-1])


def test_tiling_sees_the_chosen_chip(probe):
    with aclnn.use_soc("Ascend910B3"):
        assert probe(X)["cores"] == 40
    assert (probe(X)["cores"], probe(X)["ub_bytes"]) == (48, 192 * 1024 - 256)
    with pytest.raises(ValueError, match=r"Ascend310.*Ascend910B1"), aclnn.use_soc("Ascend310"):
        pass


def test_a_chip_that_the_package_was_not_built_for_is_refused(probe):
    with (
        aclnn.use_soc("Ascend910_9391"),
        pytest.raises(aclnn.AclnnError, match="not built for Ascend910_9391"),
    ):
        probe(X)


@pytest.mark.parametrize(
    ("x", "attrs", "error", "text"),
    [
        (X, with_label("refuse"), ValueError, "561002: EU0007: ProbeV2 was told to refuse"),
        (X, with_label("overrun"), aclnn.KernelFault, r"probe\.cpp:\d+: bounds on core 0"),
        (X, [*ATTRS[:5], [], *ATTRS[6:]], aclnn.AclnnError, "561103: .* ints is an empty list"),
        (X.long(), ATTRS, ValueError, "no dtype combination with x int64, state float32"),
        (torch.ones(6)[::2], ATTRS, ValueError, "x must be contiguous"),
        (X.to(torch.complex64), ATTRS, TypeError, "complex64"),
        (X, ATTRS[:-1], TypeError, r"takes \(3, 8, 2\)"),
    ],
)
def test_a_failure_says_why_and_leaves_the_runtime_usable(probe, x, attrs, error, text):
    with pytest.raises(error, match=text):
        probe(x, attrs=attrs)
    assert probe(X)["x_bytes"] == 4


def test_an_unknown_operator_or_package_is_named(tmp_path):
    with pytest.raises(aclnn.AclnnError, match="no operator Missing"):
        aclnn.run_on_sim("Missing", [X], [], [X])
    with pytest.raises(aclnn.AclnnError, match="not an op package"):
        aclnn.load_sim_package(tmp_path)


def test_nothing_runs_when_every_output_is_empty(vendor):
    empty = torch.empty(0)
    aclnn.run_on_sim("ProbeV2", [X, None, empty], with_label("refuse"), [empty, empty])
    with pytest.raises(ValueError, match="told to refuse"):
        aclnn.run_on_sim("ProbeV2", [X, None, empty], with_label("refuse"), [torch.empty(16), empty])


def test_a_c_callers_mistakes_are_codes(vendor):
    prepare, launch = sim_package("ProbeV2").entry_points("ProbeV2")
    size, executor = ctypes.c_uint64(), ctypes.c_void_p()
    state, report = torch.zeros(8), torch.zeros(16)
    with Handles(aclnn.sim_library()) as handles:
        attrs = list(map(handles.attr, sim_package("ProbeV2").signatures["ProbeV2"].attr_kinds, ATTRS))

        def phase_one(x):
            tensors = x, None, handles.tensor(state)
            return prepare(
                *tensors, *attrs, handles.tensor(report), ctypes.byref(size), ctypes.byref(executor)
            )

        assert phase_one(None) == 161001
        assert phase_one(handles.description([3], torch.float32)) == 161001
        assert phase_one(handles.tensor(X)) == 0
    assert launch(None, ctypes.c_uint64(0), executor, None) == 161002
    assert launch(None, size, None, None) == 161001
    reasons = aclnn.sim_library().ascsim_host_take_errors().decode().splitlines()
    assert reasons == [
        "ProbeV2: the required input x is null",
        "ProbeV2: x has elements but no address",
        f"ProbeV2 needs a workspace of {size.value} bytes, got 0",
        "the executor is null",
    ]


@pytest.mark.long
def test_the_launchers_and_the_converter_serve_any_package(vendor):
    scenarios = Scenarios(
        HERE / "probe_on_npu.py", PROBE_VENDOR=str(vendor), ASCEND_CUSTOM_OPP_PATH=str(vendor)
    )
    for name in scenarios.names:
        scenarios.check(name)


def test_tiling_macros_and_shared_binaries(tmp_path, cann_like_toolkit):
    """The kernel tells what it was given in a failed assertion."""
    assert len(list(install("tutorial", cann_like_toolkit, tmp_path).rglob("ascsim/*.so"))) == 2
    for dtype, built_for in ((torch.float32, 1), (torch.int8, 1), (torch.int16, 2)):
        with pytest.raises(aclnn.KernelFault, match=f"1 -6 0.500000 3, built for {built_for} bytes"):
            aclnn.run_on_sim("EchoTiling", [X.to(dtype)], [], [torch.empty(1)])


def test_an_op_def_that_cann_would_reject_stops_the_build(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(bad CXX)\nfind_package(ASC REQUIRED)\n"
        "npu_op_package(bad TYPE RUN)\n"
        "npu_op_code_gen(SRC bad.cpp PACKAGE bad OUT_DIR ${ASCEND_AUTOGEN_PATH})\n"
    )
    (tmp_path / "bad.cpp").write_text("""
#include "register/op_def_registry.h"
struct Bad : ops::OpDef {
    explicit Bad(const char* name) : OpDef(name) {
        Input("x").DataType({ge::DT_FLOAT, ge::DT_BF16});
        Output("y").DataType({ge::DT_FLOAT});
        Attr("impl_mode").String();
        Attr("axes").AttrType(ops::OPTIONAL).ListInt({});
        AICore().AddConfig("ascend910b");
    }
};
OP_ADD(Bad);
""")
    built = build_package(tmp_path, aclnn.TOOLKIT, tmp_path / "build")
    assert built.returncode != 0
    assert "x has 2 dtypes and y has [1]" in built.stderr
    assert "attribute named impl_mode" in built.stderr
    assert "axes has an empty default" in built.stderr
