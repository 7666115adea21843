"""Writes docs/reference.md from the source. Run it after `make build`, which generates the aclnn headers."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import normkit
from normkit._startup import SIM_VENDOR
from normkit.ops import OPERATORS
from normkit.tools.cli.options import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/reference.md"

INTRODUCTION = """# Reference

`python docs/build_reference.py` writes this page from the source. It covers the [functions](#functions),
[modules](#modules), [sharding rules](#sharding-rules),
[torch ops and aclnn calls](#torch-ops-and-aclnn-calls) and [commands](#commands).
[Settings](settings.md) has the versions and environment variables."""

OPERATORS_INTRODUCTION = """## Torch ops and aclnn calls

Each entry has the torch op, the aclnn function that prepares a launch, and what both compute.

- Statistics are float32 and not differentiable. An output that is masked off or unused has shape `[0]`.
- In `row_norm_grad`, grad_total has x's dtype, y has y_dtype, and shift_shared_axes count from 0.
- In `ada_layer_norm_grad`, dy has out's dtype. From C, pd_gamma and pd_beta may be null.
- The LayerNorm ops take 1 to 8 axes, and `begin_params_axis` may lie on either side of `begin_norm_axis`.
  Unlike CANN's, they always give float32 statistics, tell the gradient its epsilon, and accept empty tensors
  and no gamma or beta. `impl_mode` changes nothing; it is there for callers of CANN's.

Every launch has this form:

```text
aclnnStatus aclnnNk<Name>(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
    aclrtStream stream)
```"""


def wrapped(declaration: str) -> str:
    """Lines break only between parameters."""
    unbreakable = re.sub(r"(?<!,) ", "\0", declaration)
    lines = textwrap.fill(
        unbreakable, 110, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return lines.replace("\0", " ")


def entry(title: str, declarations: list[str], description: str) -> str:
    body = "\n\n".join([*map(wrapped, declarations), description])
    return f"### {title}\n\n```text\n{body}\n```"


def python_entries(module: Any) -> Iterator[str]:
    for name in module.__all__:
        value = getattr(module, name)
        if not callable(value):
            continue
        declaration = f"{module.__name__}.{name}"
        title = f"`{declaration}`"
        # A constructor that is inherited from PyTorch changes with its version.
        if module is normkit.nn and "__init__" not in vars(value):
            declaration += "(...)"
        else:
            parameters = inspect.signature(value).parameters.values()
            declaration += str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
        yield entry(title, [declaration], inspect.cleandoc(value.__doc__).replace("``", "`"))


def operator_entries() -> Iterator[str]:
    for operator in sorted(OPERATORS, key=lambda operator: operator.name):
        header = (SIM_VENDOR / f"op_api/include/aclnn_nk_{operator.name}.h").read_text()
        (prepare,) = re.findall(r"aclnnStatus \w+GetWorkspaceSize\([^)]*\)", header)
        declarations = [
            f"torch.ops.normkit.{operator.name}{operator.declaration.schema}",
            " ".join(prepare.split()).replace("( ", "("),
        ]
        yield entry(f"`{operator.name}`", declarations, inspect.cleandoc(operator.declaration.doc))


def reference() -> str:
    sections = [
        INTRODUCTION,
        "## Functions",
        *python_entries(normkit),
        "## Modules",
        *python_entries(normkit.nn),
        "## Sharding rules",
        *python_entries(normkit.sharding),
        OPERATORS_INTRODUCTION,
        *operator_entries(),
        "## Commands\n\n`normkit <command> --help` lists a command's options.",
        *(entry(f"`normkit {name}`", [], description) for name, (description, _) in COMMANDS.items()),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
