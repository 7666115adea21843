"""Decides which kernel binaries an op package needs, and writes a source file for each.

CANN compiles one binary for each combination of the required operands' dtypes, and takes the dtypes of the
optional ones from the first entry that has it. DataTypeForBinQuery hands a combination to another's binary.
So does this. Binaries that agree on every dtype macro that the kernel's sources mention would be the same
code, and are compiled once. No other dtype macro is defined, so a mention that the scan misses is a compile
error and never a wrong type.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from op_defs import DTYPES, OpDef, in_place_names, operands, snake_case, write_files


def included_files(source: Path, folders: list[Path]) -> set[Path]:
    """The source, and every file of the project that it includes."""
    found, pending = set(), [source.resolve()]
    while pending:
        path = pending.pop()
        if path not in found and path.is_file():
            found.add(path)
            for name in re.findall(r'#\s*include\s*["<](.+?)[">]', path.read_text(errors="replace")):
                pending += [(folder / name).resolve() for folder in (path.parent, *folders)]
    return found


def dtype_macros(op: OpDef, combination: int) -> dict[str, str]:
    macros = {}
    for index, operand in enumerate(operands(op)):
        in_place_output = index >= len(op["inputs"]) and operand["name"] in in_place_names(op)
        name = operand["name"].upper() + ("_REF" if in_place_output else "")
        macros[f"ORIG_DTYPE_{name}"], macros[f"DTYPE_{name}"] = DTYPES[operand["dtypes"][combination]]
        macros[f"FORMAT_{name}"] = "FORMAT_ND"
    return macros


def serving_combinations(op: OpDef) -> list[int]:
    """For each combination, the one whose binary serves it: its own, unless it names another that exists."""
    declared = zip(*(operand["dtypes"] for operand in operands(op)), strict=True)
    wanted = zip(*(operand["binary_dtypes"] or operand["dtypes"] for operand in operands(op)), strict=True)
    numbers = {dtypes: number for number, dtypes in enumerate(declared)}
    return [numbers.get(dtypes, number) for number, dtypes in enumerate(wanted)]


def entry_source(op: OpDef, kernel: Path, macros: dict[str, str]) -> str:
    addresses = ", ".join(f"addresses[{index}]" for index in range(len(operands(op)) + 2))
    return (
        "".join(f"#define {name} {value}\n" for name, value in macros.items())
        + str(op["tiling_source"])
        + f'#include "{kernel}"  // NOLINT\n\n'
        + 'extern "C" __attribute__((visibility("default")))\n'
        + "void ascsim_kernel_entry(uint8_t* const* addresses) {  // NOLINT\n"
        + f"    {snake_case(op['type'])}({addresses});\n}}\n"
    )


def settings_for(op: OpDef, settings: list[str]) -> list[str]:
    """The values of the `OpType=value` settings that apply, the operator's own last."""
    pairs = [setting.split("=", 1) for setting in settings]
    return [value for wanted in ("ALL", op["type"]) for op_type, value in pairs if op_type == wanted]


def kernel_file(op: OpDef, base: Path, settings: list[str]) -> Path:
    path = base / ["", *settings_for(op, settings)][-1]
    if path.is_dir():
        path /= snake_case(op["type"]) + ".cpp"
    if not path.is_file():
        sys.exit(f"{op['type']} has no kernel: {path} does not exist")
    return path.resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generated", type=Path, required=True)
    parser.add_argument("--base", type=Path, required=True)
    parser.add_argument("--file", action="append", default=[], help="OpType=path under the base")
    parser.add_argument("--option", action="append", default=[], help="OpType=compiler option")
    args = parser.parse_args()

    files: dict[str, str] = {}
    index: list[str] = []
    cmake = ["set(binaries)", "set(scanned_sources)"]
    for op in json.loads((args.generated / "op_defs.json").read_text()):
        if not op["compute_units"]:
            continue
        kernel = kernel_file(op, args.base, args.file)
        options = settings_for(op, args.option)
        sources = included_files(kernel, [Path(option[2:]) for option in options if option.startswith("-I")])
        text = " ".join([*options, *(path.read_text(errors="replace") for path in sources)])
        mentioned = set(re.findall(r"\w+", text))
        cmake += [f'list(APPEND scanned_sources "{path}")' for path in sorted(sources)]

        first_combinations: dict[str, int] = {}
        required = [operand["dtypes"] for operand in operands(op) if not operand["optional"]]
        for combination, *dtypes in zip(serving_combinations(op), *required, strict=True):
            first_combinations.setdefault(",".join(dtypes), combination)

        names: dict[str, str] = {}
        for key, combination in first_combinations.items():
            macros = {
                name: value for name, value in dtype_macros(op, combination).items() if name in mentioned
            }
            source = entry_source(op, kernel, macros)
            if source not in names:
                name = names[source] = f"{snake_case(op['type'])}_{len(names)}"
                files[name + ".cpp"] = source
                cmake += [f"list(APPEND binaries {name})", f"set(options_{name} [=[{';'.join(options)}]=])"]
            index.append(f"{op['type']} {','.join(op['compute_units'])} {key} lib{names[source]}.so")

    files["binaries.txt"] = "\n".join([*index, ""])
    files["binaries.cmake"] = "\n".join([*cmake, ""])
    write_files(args.generated / "kernels", files, "*.cpp")


if __name__ == "__main__":
    main()
