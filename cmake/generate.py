"""Writes the C++ that follows from the operators' declarations, which is committed. It needs no torch."""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

ROOT = Path(__file__).resolve().parents[1]
# As a package of its own, since `import normkit` imports torch.
sys.path.append(str(ROOT / "python/normkit"))

if TYPE_CHECKING:
    from normkit.declarations import FAMILIES, form
else:
    FAMILIES, form = import_module("declarations").FAMILIES, import_module("declarations.form")

OPERATORS = [declaration for family in FAMILIES.values() for declaration in family]
GE_DTYPES = {"float32": "DT_FLOAT", "float16": "DT_FLOAT16", "bfloat16": "DT_BF16"}
GE_DTYPES |= {"int32": "DT_INT32", "int64": "DT_INT64"}
# For each type of a torch schema: CANN's, and the method of Call and of Description.
TYPES = {
    "bool": ("Bool", "Bool"),
    "int": ("Int", "Int"),
    "float": ("Float", "Float"),
    "str": ("String", "String"),
    "ScalarType?": ("Int", "Int"),
    "int[]": ("ListInt", "Ints"),
    "bool[]": ("ListBool", "Bools"),
}
SYMBOLS = {ast.And: "&&", ast.Or: "||", ast.Eq: "==", ast.NotEq: "!="}


def camel(name: str) -> str:
    return name.title().replace("_", "")


def literal(value: Any) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(literal, value)) + "}"
    if isinstance(value, str):
        return f'"{value}"'
    return "nullptr" if value is None else str(value).lower().replace("e-0", "e-")


def translate(op: form.Declaration, rule: str, is_source: bool = False) -> str:
    """A rule in C++. The value of a source is a tensor of a backward, and not its description."""
    getters = {attribute.name: TYPES[attribute.type][1] for attribute in op.attributes}

    def code(node: ast.expr, is_source: bool = False) -> str:
        match node:
            case ast.Constant(None) if is_source:
                return "Source{}"
            case ast.Constant(value):
                return literal(value)
            case ast.Name(name) if is_source:
                return f'backward.Named("{name}")'
            case ast.Name(name):
                return f'call.{getters[name]}("{name}")' if name in getters else f'call["{name}"]'
            case ast.Call(ast.Name("grad_of" | "came" | "needs" | "widened" as method), [ast.Name(name)]):
                return f'backward.{camel(method)}("{name}")'
            case ast.Call(ast.Name(function), arguments):
                return f"rule::{camel(function)}({', '.join(map(code, arguments))})"
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]):
                return "!" * isinstance(test, ast.Is) + f'call.Given("{name}")'
            case ast.Compare(left, [test], [right]) if type(test) in SYMBOLS:
                return f"{code(left)} {SYMBOLS[type(test)]} {code(right)}"
            case ast.UnaryOp(ast.Not() | ast.USub() as sign, operand):
                return ("!" if isinstance(sign, ast.Not) else "-") + inner(operand)
            case ast.BoolOp(joiner, values):
                return f" {SYMBOLS[type(joiner)]} ".join(
                    code(value) if isinstance(value, ast.Compare) else inner(value) for value in values
                )
            case ast.IfExp(test, body, other):
                return f"{code(test)} ? {code(body, is_source)} : {code(other, is_source)}"
        sys.exit(f"{op.name}: `{ast.unparse(node)}` has no C++ form; call a function of op_graph/rules.h")

    def inner(node: ast.expr) -> str:
        return f"({code(node)})" if isinstance(node, ast.BoolOp | ast.IfExp | ast.Compare) else code(node)

    return code(ast.parse(rule, mode="eval").body, is_source)


def block(head: str, statements: Iterable[str]) -> list[str]:
    return [head + " {", *(f"    {statement}" for statement in statements), "}"]


def when(op: form.Declaration, condition: str, *statements: str) -> list[str]:
    return list(statements) if condition == "True" else block(f"if ({translate(op, condition)})", statements)


def shape_rule(op: form.Declaration) -> Iterator[str]:
    """In the order of the checks in Python."""
    yield f"{translate(op, op.data.shape)};"
    yield from (f"{translate(op, check)};" for check in op.checks)
    for condition in op.conditions:
        demands = {"Given": condition.given, "Absent": condition.absent}
        calls = (
            f'call.Require{key}({literal(names)}, "{condition.words}");'
            for key, names in demands.items()
            if names
        )
        yield from when(op, condition.when, *calls)
    for each in op.inputs:
        statement = f"{translate(op, each.shape)};"
        if not each.is_checked_by_rule:
            statement = f'call.RequireShape("{each.name}", {statement[:-1]}, "{each.must_match}");'
        if each is not op.data:
            yield from when(op, f"{each.name} is not None" if each.optional else "True", statement)
    for output in op.outputs:
        yield from when(op, output.when, f'call.SetShape("{output.name}", {translate(op, output.shape)});')


def view_rule(op: form.Declaration) -> Iterator[str]:
    for each in op.inputs:
        if each.view:
            yield from block(f'if (input == "{each.name}")', [f"return {translate(op, each.view)};"])
    yield "return false;"


def gradient_rule(op: form.Declaration) -> Iterator[str]:
    yield "[[maybe_unused]] const Call& call = backward.forward;"
    for backward in op.backward:
        attributes, statements = {attribute.name for attribute in backward.operator.attributes}, []
        for name, rule in backward.arguments.items():
            if name not in attributes:
                statements.append(f'backward.Pass("{name}", {translate(op, rule, True)});')
            else:
                value = f'call.Attribute("{rule}")' if rule.isidentifier() else translate(op, rule)
                statements.append(f'backward.gradient.Set("{name}", {value});')
        statements += (
            f'backward.Give("{n}", {translate(op, rule, True)});' for n, rule in backward.gives.items()
        )
        yield from when(op, backward.when, *statements, *["return;"] * (backward.when != "True"))


def dtype_rule(dtype: form.Dtype) -> str:
    steps = [f'.ChosenBy("{dtype.attribute}")'] if dtype.attribute else []
    steps += [f".Like({literal(dtype.like)[1:-1]})"] if dtype.like else []
    steps += [f".Or(Dtype::k{camel(dtype.also)})"] if dtype.also else []
    steps += [f'.WidenedBy("{dtype.widened_by}")'] if dtype.widened_by else []
    start = f"DtypeRule{{Dtype::k{camel(dtype.fixed)}}}" if dtype.fixed else "DtypeRule{}"
    return start + "".join(steps) if any(dtype) else "kAnyFloat"


def description(op: form.Declaration) -> Iterator[str]:
    name, steps = camel(op.name), []
    for kind, operands in (("Input", op.inputs), ("Output", op.outputs)):
        steps += [
            f'{"Optional" * each.optional}{kind}("{each.name}", {dtype_rule(each.dtype)})'
            for each in operands
        ]
    for each in op.attributes:
        if each.name == "output_mask":
            steps.append("OutputMask()")
        elif each.default is None:
            steps.append(f'DtypeAttribute("{each.name}")')
        else:
            bound = f", AttributeRole::k{camel(each.bound.replace(' ', '_'))}" if each.bound else ""
            method, value = ("Choice", each.choices) if each.choices else (TYPES[each.type][1], each.default)
            steps.append(f'{method}("{each.cann_name or each.name}", {literal(value)}{bound})')
    yield from [*block(f"inline void {name}Shapes(Call& call)", shape_rule(op)), ""]
    steps.append(f"Shapes({name}Shapes)")
    if op.has_views:
        yield from [
            *block(f"inline bool {name}Views(const Call& call, std::string_view input)", view_rule(op)),
            "",
        ]
        steps.append(f"Views({name}Views)")
    if op.backward:
        yield from [*block(f"inline void {name}Backward(Backward& backward)", gradient_rule(op)), ""]
        steps.append(f'Gradient("{op.backward[0].operator.op_type}", {name}Backward)')
    steps += [f"ListsMixesOf({literal(op.listed_mixes)})"] if op.listed_mixes else []
    yield f'inline const Operator k{name} = Description("{op.op_type}")'
    yield from (f"    .{step}" + ";" * (step is steps[-1]) for step in steps)
    yield ""


def prototype(op: form.Declaration) -> Iterator[str]:
    def dtypes(dtype: form.Dtype) -> str:
        names = [dtype.also, dtype.fixed] if dtype.fixed else list(GE_DTYPES)[:3]
        return f"TensorType({{{', '.join(GE_DTYPES[name] for name in names if name)}}})"

    yield from (f"// {line}".rstrip() for line in inspect.cleandoc(op.doc).splitlines())
    yield f"REG_OP({op.op_type})"
    yield from (
        f"    .{'OPTIONAL_' * each.optional}INPUT({each.name}, {dtypes(each.dtype)})" for each in op.inputs
    )
    yield from (f"    .OUTPUT({each.name}, {dtypes(each.dtype)})" for each in op.outputs)
    for each in (*op.attributes, *[form.Attribute("views", (0,) * len(op.inputs))] * op.has_views):
        default = {None: -1, (): (-1,)}.get(each.default, each.default)
        yield f"    .ATTR({each.cann_name or each.name}, {TYPES[each.type][0]}, {literal(default)})"
    yield from (f"    .OP_END_FACTORY_REG({op.op_type})", "")


def cpu_operator(op: form.Declaration) -> Iterator[str]:
    name, tensors = camel(op.name), op.tensor_names
    attributes = [each.name for each in op.attributes] or ["none"]
    yield f"struct {name}Tensors {{ NkCpuTensor {', '.join(tensors)}; }};"
    yield f"struct {name}Attributes {{ double {', '.join(attributes)}; }};"
    yield from (
        f"void {name}(Context& context, const {name}Tensors& tensors, const {name}Attributes& attributes);",
        "",
    )


def row_entry(op: form.Declaration, kernel: form.RowKernel) -> tuple[list[str], list[str]]:
    """The includes and the function."""
    is_gradient = any(other.backward[0].operator is op for other in OPERATORS if other.backward)
    way, tiling, rows = (
        ("backward", "RowGradTiling", "plan.rows") if is_gradient else ("forward", "RowTiling", "plan")
    )
    body = ["KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);", f"REGISTER_TILING_DEFAULT(nk::{tiling});"]
    body += ["GET_TILING_DATA(plan, tiling);", f"nk::Operands operands({rows}, workspace);"]
    for name in op.tensor_names:
        stem = name.removeprefix("pd_")
        for role in {"rstd": ("spread",), **kernel.roles}.get(stem, (stem,)):
            body.append(f"operands.Bind(nk::k{'Grad' * (stem != name)}{camel(role)}, {name});")
    body += ["AscendC::TPipe pipe;", f"const nk::UnifiedBuffer ub(pipe, {rows}.totalBytes);"]
    body += [f"nk::RepeatParameters({rows}, operands, ub);"] * kernel.repeats_parameters
    for key in kernel.keys:
        body.append(f"{'} else ' * (key != kernel.keys[0])}if (TILING_KEY_IS({key})) {{")
        body.append(f"    nk::Run{camel(way)}<{key}>(plan, operands, ub);")
    parameters = ", ".join(f"GM_ADDR\0{name}" for name in (*op.tensor_names, "workspace", "tiling"))
    includes = [f"row_norm/{way}.h", *["row_norm/repeated_parameters.h"] * kernel.repeats_parameters]
    return includes, block(f'extern "C" __global__ __aicore__ void nk_{op.name}({parameters})', [*body, "}"])


def source(
    about: str, includes: Iterable[str], namespace: str, lines: Iterable[str], pragma: bool = True
) -> str:
    def wrapped(line: str) -> str:
        indent = " " * (len(line) - len(line.lstrip()) + 8)
        unbreakable = re.sub(r'"[^"]*"', lambda text: text[0].replace(" ", "\0"), line)
        filled = textwrap.fill(unbreakable, 110, subsequent_indent=indent, break_on_hyphens=False)
        return line if line.startswith("//") else filled.replace("\0", " ")

    head = [f"// {line}" for line in textwrap.wrap(about, 107)]
    head += ["// Generated by cmake/generate.py from python/normkit/declarations/.", "// clang-format off"]
    head += [*["#pragma once"] * pragma, "", *(f'#include "{name}"' for name in includes), ""]
    if namespace:
        lines = [f"namespace {namespace} {{", "", *lines, f"}}  // namespace {namespace}"]
    return "\n".join([*head, *map(wrapped, lines), ""])


def files() -> Iterator[tuple[str, str]]:
    for family, ops in FAMILIES.items():
        types = ", ".join(op.op_type for op in ops)
        about = f"The prototypes of {types}, for programs that build GE graphs by hand."
        about += " A graph leaves `views` at its default." * any(op.has_views for op in ops)
        lines = [line for op in ops for line in prototype(op)]
        yield f"op_graph/{family}_proto.h", source(about, ["graph/operator_reg.h"], "ge", lines)
        lines = [line for op in ops for line in description(op)]
        about = f"The descriptions of {types}."
        yield f"op_graph/{family}_rules.h", source(about, ["backward.h", "rules.h"], "nk", lines)

    about = "InferDataType of every operator. Each output's rule stands beside its name in the *_rules.h."
    includes = ["infer_data_types.h", *(f"{family}_rules.h" for family in FAMILIES)]
    lines = [
        f"IMPL_OP({op.op_type}).InferDataType(nk::InferDataTypes<nk::k{camel(op.name)}>);" for op in OPERATORS
    ]
    yield "op_graph/infer_data_types.cpp", source(about, includes, "ops", [*lines, ""], pragma=False)

    for op in OPERATORS:
        if op.row_kernel:
            includes, lines = row_entry(op, op.row_kernel)
            yield (
                f"op_kernel/nk_{op.name}.cpp",
                source(f"The entry of {op.op_type}.", includes, "", lines, False),
            )

    on_cpu = [op for op in OPERATORS if op.cpu_kernel]
    lines = [line for op in on_cpu for line in cpu_operator(op)]
    lines += [
        "#define NK_CPU_OPERATORS(each) \\",
        *(f"    each({camel(op.name)}) \\" for op in on_cpu),
        "",
        "",
    ]
    about = "The operators that have a CPU kernel. Each throws if memory or threads run out."
    yield "op_cpu/operators.h", source(about, ["context.h"], "normkit", lines)


def misnamed_entries() -> Iterator[str]:
    """CANN hands a kernel its operands by position."""
    for op in OPERATORS:
        path = ROOT / f"op_kernel/nk_{op.name}.cpp"
        expected = [*op.tensor_names, "workspace", "tiling"]
        found = re.findall(r"GM_ADDR\s+(\w+)", path.read_text()) if path.exists() else []
        if [re.sub("([A-Z])", r"_\1", name).lower() for name in found] != expected and not op.row_kernel:
            yield f"{path.relative_to(ROOT)} must take {', '.join(expected)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    check, faults = parser.parse_args().check, list(misnamed_entries())
    for name, text in files():
        path = ROOT / name
        if path.exists() and path.read_text() == text:
            continue
        if check:
            faults.append(f"{name} is stale: run `python cmake/generate.py`")
        else:
            path.write_text(text)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
