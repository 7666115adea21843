"""Helpers and output that the subcommands share."""

import json
import math
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from typing import Any

from normkit.aclnn import use_soc
from normkit.backend import backend_status, use_backend
from normkit.tools.cases import Case, select_cases
from normkit.tools.cli import UsageError


def chosen_cases(names: Sequence[str]) -> list[Case]:
    try:
        return select_cases(names)
    except ValueError as error:
        raise UsageError(str(error)) from error


def require_chip(soc: str) -> None:
    """Refuses a chip that the simulator does not have, before any work is done."""
    require_backend("sim")
    try:
        with use_soc(soc):
            pass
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


class Progress:
    """Shows each job as it starts, and the time left at the pace so far."""

    def __init__(self, sizes: Sequence[float]) -> None:
        self._sizes = sizes
        self._started = 0
        self._since = time.monotonic()

    def start(self, name: str) -> None:
        done, to_do = sum(self._sizes[: self._started]), sum(self._sizes[self._started :])
        self._started += 1
        left = ""
        if done:
            seconds = (time.monotonic() - self._since) * to_do / done
            left = f", about {seconds / 60:.0f} min left" if seconds > 90 else f", about {seconds:.0f} s left"
        show_progress(f"{self._started}/{len(self._sizes)}: {name}{left}")


class Table:
    """Prints each row at once. The columns fit the header and `examples`, which may be partial rows."""

    def __init__(self, header: Sequence[str], examples: Sequence[Sequence[str]]) -> None:
        self._widths = [max(map(len, column)) for column in zip_longest(header, *examples, fillvalue="")]
        self.add(header)

    def add(self, row: Sequence[str]) -> None:
        show_progress("")
        print("  ".join(map(str.ljust, row, self._widths)).rstrip(), flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(header, rows)
    for row in rows:
        table.add(row)


def print_json(document: Any) -> None:
    print(json.dumps(_without_non_finite(document), indent=1))


def _without_non_finite(value: Any) -> Any:
    """JSON has no infinity or NaN; they become null."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
