"""One process of `normkit report`. It saves what it has after each stage, since the next may crash or hang.

Its arguments are the file for the result, the backend or "machine", and the command's options as JSON.
"""

import argparse
import faulthandler
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from normkit import aclnn, native
from normkit.backend import backend_status
from normkit.tools.benchmark.measured import measure
from normkit.tools.cases import DTYPES, Case
from normkit.tools.cli import common, verify
from normkit.tools.cli.info import describe_machine
from normkit.tools.simulation import simulate

Findings = Iterator[dict[str, Any]]


def examine_machine() -> Findings:
    yield {"machine": describe_machine(), "no_npu": backend_status("npu")}
    if backend_status("npu") is None:
        try:
            native.load("npu")  # now, so that it does not count against the first operator's time limit
        except aclnn.AclnnError as error:
            yield {"no_native_path": str(error)}


def _modelled_micros(case: Case, shape: tuple[int, ...], dtype: torch.dtype) -> float | None:
    """On this very chip, timed as the measurement is. None if the simulator has no model of it."""
    if backend_status("sim"):
        return None
    operands = case.arguments(shape, dtype)
    try:
        with simulate(torch.get_device_module("npu").get_device_name(), timed_alone=True) as run:
            case.run(operands)
    except ValueError:
        return None
    return None if math.isnan(run.micros) else run.micros


def examine_operator(backend: str, args: argparse.Namespace) -> Findings:
    cases = common.chosen_cases(args.cases)
    results = []
    for case, dtype, shape in verify.checks_of(cases, args):
        yield {"doing": f"checking {case.name} {dtype} {common.shape_text(shape)}"}
        results.append(verify.check(case, backend, dtype, shape))
        yield {"checks": len(results), "failures": verify.failures(results)}
        if not results[-1]["errors"]:
            break  # The call raised, and torch_npu's results mean nothing after a device fault.
    if verify.failures(results):
        return

    case = replace(cases[0], step=None)  # the bare operator, which is what the model times
    shape = tuple((args.shape or case.bench_shapes or case.verify_shapes)[0])
    dtype = (args.dtype or case.bench_dtypes)[0]
    timed = f"{case.variant} {dtype} {common.shape_text(shape)}"
    yield {"doing": f"timing {timed}", "timed": timed}
    with common.on_backend(backend):
        operands = case.arguments(shape, DTYPES[dtype], common.device_of(backend))
        row = measure(case, operands, rounds=args.rounds, compiled=False, small_pages=False)
    if row["wrong"]:
        yield {"failures": [f"{timed}: wrong {', '.join(row['wrong'])}"]}
        return
    yield {name: row["times"][name]["millis"] * 1e3 for name in ("normkit", "eager")}
    if backend == "npu":
        yield {"host": row["host_times"]["normkit"]["millis"] * 1e3, "doing": f"modelling {timed}"}
        yield {"modelled": _modelled_micros(case, shape, DTYPES[dtype])}


def main(file: str, backend: str, options: str) -> None:
    faulthandler.enable(all_threads=False)
    args = argparse.Namespace(**json.loads(options))
    found: dict[str, Any] = {}
    partial = Path(file + ".partial")
    for news in examine_machine() if backend == "machine" else examine_operator(backend, args):
        found |= news
        partial.write_text(json.dumps(found))
        partial.replace(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
