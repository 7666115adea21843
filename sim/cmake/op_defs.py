"""What the two generators share: OpDefs as the runtime describes them, and CANN's naming rules."""

import re
from pathlib import Path
from typing import Any

OpDef = dict[str, Any]
Operand = dict[str, Any]

# Op info spelling: (ge::DataType, the type in kernel code).
DTYPES = {
    "float32": ("DT_FLOAT", "float"),
    "float16": ("DT_FLOAT16", "half"),
    "bfloat16": ("DT_BF16", "bfloat16_t"),
    "double": ("DT_DOUBLE", "double"),
    "bool": ("DT_BOOL", "bool"),
    **{
        f"{sign}int{bits}": (f"DT_{sign.upper()}INT{bits}", f"{sign}int{bits}_t")
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}


def snake_case(op_type: str) -> str:
    """The kernel's entry symbol and default file name: foo_norm_v2 for FooNormV2."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", op_type).lower()


def operands(op: OpDef) -> list[Operand]:
    return [*op["inputs"], *op["outputs"]]


def in_place_names(op: OpDef) -> set[str]:
    """An output that is named as an input is that input's memory."""
    return {input_["name"] for input_ in op["inputs"]} & {output["name"] for output in op["outputs"]}


def write_files(folder: Path, files: dict[str, str], stale_pattern: str) -> None:
    """Unchanged files keep their times, so that nothing is compiled again."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob(stale_pattern):
        if path.name not in files:
            path.unlink()
    for name, text in files.items():
        path = folder / name
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
