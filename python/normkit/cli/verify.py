"""Check each operator against float64 on every backend that can run here.

An output passes within one rounding of its dtype plus 1e-5 of its magnitude, or within four times the
error of PyTorch in float32. Each call runs twice and must give the same bits. The exit status is 1 if
anything fails.
"""

import argparse
from dataclasses import asdict
from itertools import groupby, product
from typing import Any

import torch

from normkit.backend import BACKENDS, backend_status
from normkit.cases import DTYPES, Case
from normkit.cli import UsageError, common
from normkit.cli.info import describe_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_case_options(parser, ("npu", *BACKENDS))
    common.add_json_option(parser)


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(tensor.cpu().reshape(-1).view(torch.uint8) for tensor in (first, second)))


def _check(case: Case, backend: str, dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    result = {"op": case.operator.name, "variant": case.variant, "backend": backend}
    try:
        args = case.arguments(shape, DTYPES[dtype], common.device_of(backend))
        with common.on_backend(backend):
            outputs, again = case.run(args), case.run(args)
        errors = case.errors(args, outputs)
        faults = [f"{name} is off by {e.largest:.3g}" for name, e in errors.items() if not e.passed]
        if not all(map(_same_bits, outputs, again)):
            faults.append("a second run gave other bits")
    except (RuntimeError, ValueError, TypeError) as error:  # One refusal must not hide the other results.
        errors, faults = {}, [f"{type(error).__name__}: {error}"]
    measured = {name: asdict(error) for name, error in errors.items()}
    return {**result, "dtype": dtype, "shape": shape, "errors": measured, "faults": faults}


def _print_summary(results: list[dict[str, Any]]) -> None:
    rows = []
    for (op, backend), group in groupby(results, lambda result: (result["op"], result["backend"])):
        checks = list(group)
        worst = max((e["of_bound"] for check in checks for e in check["errors"].values()), default=0.0)
        failed = sum(bool(check["faults"]) for check in checks)
        rows.append((op, backend, str(len(checks)), f"{worst:.2f}", f"{failed} FAILED" if failed else "ok"))
    common.print_table(("operator", "backend", "checks", "worst error / bound", "result"), rows)
    for result in results:
        for fault in result["faults"]:
            where = f"{result['backend']} {result['dtype']} {common.shape_text(result['shape'])}"
            print(f"FAILED {result['op']}/{result['variant']} on {where}: {fault}")


def run(args: argparse.Namespace) -> int:
    cases = common.chosen_cases(args.cases)
    for backend in args.backend or ():
        common.require_backend(backend)
    # Only the NPU may be missing. Every install has the other backends, so one that cannot run has failed.
    no_npu = None if args.backend else backend_status("npu")
    skipped = {"npu": no_npu} if no_npu else {}
    backends = [name for name in dict.fromkeys(args.backend or ("npu", *BACKENDS)) if name not in skipped]
    try:
        machine = describe_machine()
    except ValueError as error:
        raise UsageError(str(error)) from error
    results = []
    for op, backend in product(dict.fromkeys(case.operator.name for case in cases), backends):
        common.show_progress(f"checking {op} on {backend}")
        results += [
            _check(case, backend, dtype, shape)
            for case in cases
            if case.operator.name == op
            for dtype, shape in product(args.dtype or DTYPES, args.shape or case.verify_shapes)
        ]
    common.show_progress("")
    passed = not any(result["faults"] for result in results)
    if args.json:
        common.print_json({"machine": machine, "passed": passed, "skipped": skipped, "results": results})
    else:
        print(", ".join(f"{key} {value}" for key, value in machine.items() if isinstance(value, str | int)))
        _print_summary(results)
        for name, reason in skipped.items():
            print(f"not checked: {name} ({reason})")
    return 0 if passed else 1
