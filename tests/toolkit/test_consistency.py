"""What is generated from the declarations, beside CANN's own headers and names."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from normkit._cann import COMPUTE_UNITS
from normkit._startup import SIM_VENDOR
from normkit.aclnn import host
from normkit.ops import OPERATORS
from normkit.tools.cases import CASES, DTYPES

ROOT = Path(__file__).resolve().parents[2]
HEADERS = sorted(ROOT.glob("op_graph/*_proto.h"))
INCLUDES = "".join(f'#include "{header}"\n' for header in HEADERS)
TORCH_NPU = Path(find_spec("torch_npu").origin).parent


def exported_symbols(library):
    lines = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).splitlines()
    # Weak symbols are the standard library's templates.
    return {line.split()[2] for line in lines if line.split()[1] in "TDB"} - {
        "_init",
        "_fini",
        "_edata",
        "_end",
        "__bss_start",
    }


def test_the_generated_sources_are_current_and_need_no_torch():
    # -S leaves out site-packages.
    subprocess.run([sys.executable, "-I", "-S", ROOT / "cmake/generate.py", "--check"], check=True)


def test_every_operator_has_a_case_and_is_built_for_every_chip():
    assert {case.operator for case in CASES} == set(OPERATORS)
    for operator in OPERATORS:
        assert sorted(host.op_def(operator.op_type)["compute_units"]) == sorted(COMPUTE_UNITS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_fake_kernel_matches_inference(case):
    operator = case.operator
    definition = host.op_def(operator.op_type)
    ports = [*definition["inputs"], *definition["outputs"]]
    combinations = set(zip(*(port["dtypes"] for port in ports if not port["optional"]), strict=True))
    for shape in case.verify_shapes[:2]:
        for dtype in DTYPES.values():
            arguments = case.arguments(shape, dtype, "meta")
            fakes = case.run(arguments)
            tensors, attrs = arguments[: operator.input_count], arguments[operator.input_count :]
            specs = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]
            assert host.infer_shapes(operator.op_type, specs, attrs) == [list(fake.shape) for fake in fakes]
            assert host.infer_dtypes(operator.op_type, specs, attrs) == [fake.dtype for fake in fakes]
            required = [t for t, port in zip((*tensors, *fakes), ports, strict=True) if not port["optional"]]
            assert tuple(str(tensor.dtype).removeprefix("torch.") for tensor in required) in combinations


def test_the_prototypes_compile_with_the_real_operator_reg_h():
    assert (TORCH_NPU / "include/graph/operator_reg.h").is_file()
    uses = "".join(f"static_assert(sizeof(ge::op::{operator.op_type}) > 0);\n" for operator in OPERATORS)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{TORCH_NPU}/include", "-x", "c++", "-"]
    subprocess.run(command, input=INCLUDES + uses, text=True, check=True)


def test_no_op_type_of_ours_is_one_of_canns():
    builders = (TORCH_NPU / "dynamo/torchair/_ge_concrete_graph/auto_generated_ge_raw_ops.py").read_text()
    built_in = set(re.findall(r"REG_OP\((\w+)\)", builders))
    assert {"LayerNorm", "LayerNormV3", "SoftmaxV2"} <= built_in
    assert not built_in & {operator.op_type for operator in OPERATORS}


def test_no_symbol_of_ours_is_one_of_canns():
    ours = set().union(*map(exported_symbols, SIM_VENDOR.glob("**/libcust_*.so")))
    phases = ("", "GetWorkspaceSize")
    assert ours == {f"aclnn{operator.op_type}{phase}" for operator in OPERATORS for phase in phases}
    looked_up = {
        name.decode() for name in re.findall(rb"aclnn\w+", (TORCH_NPU / "lib/libtorch_npu.so").read_bytes())
    }
    assert "aclnnLayerNorm" in looked_up
    assert not ours & looked_up


def test_the_simulated_package_cannot_bind_to_a_real_cann_in_the_same_process():
    needed = subprocess.check_output(
        ["nm", "-DC", "--undefined-only", *SIM_VENDOR.glob("**/*.so")], text=True
    )
    assert "ascsim::host::PrepareCall" in needed
    assert not re.findall(
        r" [Uw] ((?:acl|ge::|gert::|ops::|error_message::|platform_ascendc::|AscendC::).*)", needed
    )
