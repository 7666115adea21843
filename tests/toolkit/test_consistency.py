"""Each operator is written down four times: REG_OP, OpDef, the torch schema and the fake kernel."""

import json
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from normkit._cann import COMPUTE_UNITS
from normkit._startup import SIM_VENDOR
from normkit.aclnn import TOOLKIT, host
from normkit.aclnn.package import plain_attr
from normkit.ops import OPERATORS
from normkit.tools.cases import CASES, DTYPES

HEADERS = sorted((Path(__file__).resolve().parents[2] / "op_graph").glob("*_proto.h"))
INCLUDES = "".join(f'#include "{header}"\n' for header in HEADERS)
TORCH_NPU = Path(find_spec("torch_npu").origin).parent
ATTR_KINDS = {
    "float": "float",
    "int": "int",
    "bool": "bool",
    "str": "str",
    "List[int]": "listInt",
    "List[bool]": "listBool",
    "List[float]": "listFloat",
    "Optional[int]": "int",  # ScalarType?
}
# CANN's build adds a parameter named impl_mode itself.
RENAMED = {"impl_mode": "implementation"}

every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


@pytest.fixture(scope="module")
def prototypes(tmp_path_factory):
    """The hand-written REG_OPs, as a compiler reads them."""
    program = tmp_path_factory.mktemp("prototypes") / "print"
    main = """
        extern "C" const char* ascsim_host_prototypes();
        int main() { __builtin_puts(ascsim_host_prototypes()); }
    """
    command = ["c++", "-std=c++17", f"-I{TOOLKIT}/include", "-x", "c++", "-", "-o", program]
    links = [f"-L{TOOLKIT}/lib64", "-lascsim", f"-Wl,-rpath,{TOOLKIT}/lib64"]
    subprocess.run([*command, *links], input=INCLUDES + main, text=True, check=True)
    return {prototype["type"]: prototype for prototype in json.loads(subprocess.check_output(program))}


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


def test_all_four_list_the_same_operators(prototypes):
    types = {operator.op_type for operator in OPERATORS}
    assert set(prototypes) == types == {case.operator.op_type for case in CASES}
    for info in SIM_VENDOR.glob("op_impl/ai_core/tbe/config/*/*.json"):
        assert set(json.loads(info.read_text())) == types


@every_operator
def test_reg_op_matches_the_op_def(operator, prototypes):
    definition, prototype = host.op_def(operator.op_type), prototypes[operator.op_type]

    def ports(op):
        # REG_OP has no optional output.
        inputs = [(port["name"], port["optional"], set(port["dtypes"])) for port in op["inputs"]]
        return inputs, [(port["name"], set(port["dtypes"])) for port in op["outputs"]]

    assert ports(prototype) == ports(definition)
    assert prototype["attrs"] == definition["attrs"]
    assert sorted(definition["compute_units"]) == sorted(COMPUTE_UNITS)


@every_operator
def test_the_torch_schema_matches_the_op_def(operator):
    definition, schema = host.op_def(operator.op_type), operator.overload._schema
    tensors, attrs = schema.arguments[: operator.input_count], schema.arguments[operator.input_count :]
    assert [(tensor.name, str(tensor.type) == "Optional[Tensor]") for tensor in tensors] == [
        (port["name"], port["optional"]) for port in definition["inputs"]
    ]
    assert all(port["auto_contiguous"] for port in definition["inputs"])

    def described(attr):
        kind = ATTR_KINDS[str(attr.type)]
        default = [-1] if attr.default_value == [] else plain_attr(kind, attr.default_value)
        return (
            RENAMED.get(attr.name, attr.name),
            kind,
            float(np.float32(default)) if kind == "float" else default,
        )

    declared = [(attr["name"], attr["kind"], attr["default"]) for attr in definition["attrs"]]
    # The launchers supply `views`.
    assert declared in (
        list(map(described, attrs)),
        [*map(described, attrs), ("views", "listInt", [0] * len(tensors))],
    )
    assert len(schema.returns) == len(definition["outputs"])
    for result, port in zip(schema.returns, definition["outputs"], strict=True):
        assert result.name in ("", port["name"])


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
