"""npu_op_code_gen: compiles the OpDefs, and writes their aclnn entry points, prototypes and op info."""

import argparse
import ctypes
import hashlib
import json
import keyword
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from op_defs import DTYPES, OpDef, Operand, in_place_names, operands, snake_case, write_files

# Attribute kind: (its aclnn parameter, its name in REG_OP).
ATTR_KINDS = {
    "bool": ("bool", "Bool"),
    "int": ("int64_t", "Int"),
    "float": ("double", "Float"),
    "str": ("char*", "String"),
    "listBool": ("const aclBoolArray*", "ListBool"),
    "listInt": ("const aclIntArray*", "ListInt"),
    "listFloat": ("const aclFloatArray*", "ListFloat"),
}


def compile_op_defs(sources: list[Path], compiler: list[str], toolkit: Path, folder: Path) -> list[OpDef]:
    compile_ = shlex.join([*compiler, "-fPIC", "-fvisibility=hidden", f"-I{toolkit}/include"])
    objects = {f"{path.stem}_{hashlib.sha1(bytes(path)).hexdigest()[:8]}.o": path for path in sources}
    runtime = toolkit / "lib64/libascsim.so"
    rules = [
        f"op_defs.so: {' '.join(objects)}\n\t{compile_} -shared -o $@ $^ {runtime}",
        *(f"{name}: {path} Makefile\n\t{compile_} -MMD -MP -c -o $@ $<" for name, path in objects.items()),
        "-include *.d\n",
    ]
    write_files(folder, {"Makefile": "\n".join(rules)}, "Makefile")
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or os.cpu_count()
    if subprocess.run(["make", "-s", f"-j{jobs}"], cwd=folder).returncode != 0:
        sys.exit("the host sources do not compile")
    library = ctypes.CDLL(str(runtime))
    ctypes.CDLL(str(folder / "op_defs.so"))
    library.ascsim_host_op_defs.restype = library.ascsim_host_tiling_layouts.restype = ctypes.c_char_p
    layouts = json.loads(library.ascsim_host_tiling_layouts())
    ops = json.loads(library.ascsim_host_op_defs())
    return [op | {"tiling_source": tiling_source(op["type"], **layouts)} for op in ops]


def tiling_source(op_type: str, members: list[tuple[str, str]], defaults: list[tuple[str, str]]) -> str:
    """What the kernel sees of BEGIN_TILING_DATA_DEF structs, if the operator has registered one."""
    default = dict(defaults).get(op_type)
    if default is None:
        return ""
    structs: dict[str, str] = {}
    for name, declaration in members:
        structs[name] = f"{structs.get(name, '')}    {declaration};\n"
    definitions = "".join(f"struct alignas(8) {name} {{\n{body}}};\n" for name, body in structs.items())
    return f"#include <cstdint>\n{definitions}using AscsimDefaultTiling = {default};\n"


def faults(op: OpDef) -> Iterator[str]:
    """What would stop CANN's build, or what it would build wrongly."""
    if not op["compute_units"] or not op["outputs"]:
        yield "it needs an output and a call of AICore().AddConfig()"
    for operand in operands(op):
        first = operands(op)[0]
        others = [len(operand["binary_dtypes"]), *operand["format_counts"]]
        lengths = {len(operand["dtypes"]), *filter(None, others)}
        if lengths != {len(first["dtypes"])} or not operand["dtypes"]:
            yield (
                "dtype and format lists pair by position, so they must have one length; "
                f"{first['name']} has {len(first['dtypes'])} dtypes "
                f"and {operand['name']} has {sorted(lengths)}"
            )
    for attr in op["attrs"]:
        # CANN writes a Python function with the attributes as its parameters, and two more of its own.
        if attr["name"] in ("impl_mode", "kernel_name") or keyword.iskeyword(attr["name"]):
            yield f"CANN cannot build an operator with an attribute named {attr['name']}"
        if attr["kind"] not in ATTR_KINDS or (attr["optional"] and attr["default"] is None):
            yield f"the attribute {attr['name']} needs a type, and a default if it is optional"
        elif attr["default"] == []:
            yield f"the attribute {attr['name']} has an empty default, of which CANN would read one element"


def aclnn_files(op: OpDef) -> dict[str, str]:
    in_place = in_place_names(op)

    def tensor(operand: Operand, suffix: str = "") -> str:
        return f"{operand['name']}{'Ref' if operand['name'] in in_place else suffix}"

    inputs = [tensor(operand) for operand in op["inputs"]]
    outputs = [tensor(operand, "Out") for operand in op["outputs"]]
    parameters = [f"{'' if name in outputs else 'const '}aclTensor* {name}" for name in inputs]
    attrs = []
    for attr in op["attrs"]:
        c_type = ATTR_KINDS[attr["kind"]][0]
        parameters.append(f"{c_type} {attr['name']}")
        attrs.append(attr["name"] if c_type.endswith("*") else "&" + attr["name"])
    parameters += [f"const aclTensor* {name}" for name in outputs if name not in inputs]
    parameters += ["uint64_t* workspaceSize", "aclOpExecutor** executor"]

    name, stem = op["type"], "aclnn_" + snake_case(op["type"])
    prepare = f"aclnnStatus aclnn{name}GetWorkspaceSize(\n    " + ",\n    ".join(parameters) + ")"
    launch = (
        f"aclnnStatus aclnn{name}(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, "
        "aclrtStream stream)"
    )
    groups = ", ".join("{" + ", ".join(group) + "}" for group in (inputs, attrs, outputs))
    return {
        f"{stem}.h": f'#pragma once\n\n#include "aclnn/acl_meta.h"\n\nextern "C" {{\n'
        f"ACL_FUNC_VISIBILITY {prepare};\nACL_FUNC_VISIBILITY {launch};\n}}\n",
        f"{stem}.cpp": f'#include "{stem}.h"\n\n#include "ascsim/aclnn_call.h"\n\n'
        f"using namespace ascsim::host;\n\n"
        f'{prepare} {{\n    return PrepareCall("{name}", {groups}, workspaceSize, executor);\n}}\n\n'
        f"{launch} {{\n    return LaunchCall(workspace, workspaceSize, executor, stream);\n}}\n",
    }


def prototype(op: OpDef) -> str:
    def port(macro: str, operand: Operand) -> str:
        dtypes = ", ".join(dict.fromkeys(DTYPES[dtype][0] for dtype in operand["dtypes"]))
        return f"{macro}({operand['name']}, TensorType({{{dtypes}}}))"

    lines = [f"REG_OP({op['type']})"]
    lines += [port("OPTIONAL_INPUT" if input_["optional"] else "INPUT", input_) for input_ in op["inputs"]]
    lines += [port("OUTPUT", output) for output in op["outputs"]]  # REG_OP has no optional output
    for attr in op["attrs"]:
        declared = f"{attr['name']}, {ATTR_KINDS[attr['kind']][1]}"
        default = json.dumps(attr["default"])
        if isinstance(attr["default"], list):
            default = "{" + default[1:-1] + "}"
        lines.append(f"ATTR({declared}, {default})" if attr["optional"] else f"REQUIRED_ATTR({declared})")
    return "\n    .".join([*lines, f"OP_END_FACTORY_REG({op['type']})\n"])


def op_info(op: OpDef) -> dict[str, Any]:
    """The part of CANN's aic-<chip>-ops-info.json that describes the signature."""

    def presence(item: dict[str, Any]) -> str:
        return "optional" if item["optional"] else "required"

    info: dict[str, Any] = {}
    for group in ("input", "output"):
        for index, operand in enumerate(op[group + "s"]):
            dtypes = ",".join(operand["dtypes"])
            info[f"{group}{index}"] = {
                "name": operand["name"],
                "dtype": dtypes,
                "paramType": presence(operand),
            }
    if op["attrs"]:
        info["attr"] = {"list": ",".join(attr["name"] for attr in op["attrs"])}
    for attr in op["attrs"]:
        info["attr_" + attr["name"]] = {"type": attr["kind"], "paramType": presence(attr)}
    return info


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toolkit", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--compiler", action="append", required=True, help="one word of the command")
    parser.add_argument("--source", action="append", type=Path, required=True)
    parser.add_argument("--units", nargs="+", required=True)
    args = parser.parse_args()

    ops = compile_op_defs(args.source, args.compiler, args.toolkit, args.out / "op_defs")
    if not ops:
        sys.exit("no source of npu_op_code_gen has an OP_ADD")
    if found := [f"{op['type']}: {fault}" for op in ops for fault in faults(op)]:
        sys.exit("\n".join(found))
    files = {"op_proto.cc": '#include "op_proto.h"\n'}
    for op in ops:
        op["compute_units"] = [unit for unit in op["compute_units"] if unit in args.units]
        files |= aclnn_files(op)
    prototypes = "\n".join(map(prototype, ops))
    files["op_proto.h"] = (
        f'#pragma once\n\n#include "graph/operator_reg.h"\n\nnamespace ge {{\n{prototypes}}}\n'
    )
    files["op_defs.json"] = json.dumps(ops)
    for unit in args.units:
        infos = {op["type"]: op_info(op) for op in ops if unit in op["compute_units"]}
        files[f"aic-{unit}-ops-info.json"] = json.dumps(infos, indent=1)
    write_files(args.out, files, "aclnn_*")


if __name__ == "__main__":
    main()
