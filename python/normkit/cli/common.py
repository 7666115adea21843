"""Options and output that the subcommands share."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from normkit.backend import backend_status, use_backend
from normkit.cases import DTYPES, Case, select_cases
from normkit.cli import UsageError


def parse_shape(text: str) -> tuple[int, ...]:
    try:
        shape = tuple(int(size) for size in text.strip("[]").replace("x", ",").split(","))
    except ValueError:
        shape = ()
    if len(shape) < 2 or len(shape) > 8 or min(shape) < 1:
        raise argparse.ArgumentTypeError(f"expected 2 to 8 positive sizes such as 1,4608,3072, got {text!r}")
    return shape


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_case_options(parser: argparse.ArgumentParser, backends: Sequence[str]) -> None:
    """Options that narrow a run. Each may be repeated, and is None when absent."""
    parser.add_argument("cases", nargs="*", metavar="OP[/VARIANT]", help="default: every operator")
    parser.add_argument("--backend", action="append", choices=backends, help="may be repeated")
    parser.add_argument("--dtype", action="append", choices=list(DTYPES), help="may be repeated")
    parser.add_argument("--shape", action="append", type=parse_shape, help="x's shape, such as 1,4608,3072")


def chosen_cases(names: Sequence[str]) -> list[Case]:
    try:
        return select_cases(names)
    except ValueError as error:
        raise UsageError(str(error)) from error


def require_backend(name: str) -> None:
    if reason := backend_status(name):
        raise UsageError(f"the {name} backend cannot run: {reason}")


def on_backend(name: str) -> AbstractContextManager[None]:
    """`use_backend` that also takes "npu", which the tensors' device chooses."""
    return nullcontext() if name == "npu" else use_backend(name)


def device_of(backend: str) -> str:
    return "npu" if backend == "npu" else "cpu"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def show_progress(text: str) -> None:
    """Say what is running, on stderr: in place on a terminal, else a line each. "" clears it."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json(document: Any) -> None:
    print(json.dumps(_without_non_finite(document), indent=1))


def _without_non_finite(value: Any) -> Any:
    """JSON has no infinity or NaN; they become null."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
