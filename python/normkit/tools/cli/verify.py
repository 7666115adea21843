"""normkit verify: each operator against float64."""

import argparse
from contextlib import nullcontext
from dataclasses import asdict
from itertools import product
from typing import Any

import torch

from normkit import _startup, aclnn
from normkit.backend import BACKENDS, backend_status
from normkit.tools.cases import DTYPES, Case
from normkit.tools.cli import UsageError, common, is_out_of_memory
from normkit.tools.cli.info import describe_machine

Result = dict[str, Any]


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(tensor.cpu().reshape(-1).view(torch.uint8) for tensor in (first, second)))


def check(case: Case, backend: str, dtype: str, shape: tuple[int, ...]) -> Result:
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
        if is_out_of_memory(error):
            raise
        errors, faults = {}, [f"{type(error).__name__}: {error}"]
    measured = {name: asdict(error) for name, error in errors.items()}
    return {**result, "dtype": dtype, "shape": shape, "errors": measured, "faults": faults}


def checks_of(cases: list[Case], args: argparse.Namespace) -> list[tuple[Case, str, tuple[int, ...]]]:
    return [
        (case, dtype, shape)
        for case in cases
        for dtype, shape in product(args.dtype or DTYPES, args.shape or case.verify_shapes)
    ]


def failures(results: list[Result]) -> list[str]:
    return [
        f"{result['op']}/{result['variant']} on {result['backend']} {result['dtype']} "
        f"{common.shape_text(result['shape'])}: {fault}"
        for result in results
        for fault in result["faults"]
    ]


def _summary(results: list[Result]) -> list[str]:
    """Rounding to the output's dtype uses up nearly all of the bound, however exact the arithmetic. What the
    arithmetic adds to that tells how near a miss is."""
    worst = max((e["beyond_rounding"] for result in results for e in result["errors"].values()), default=0.0)
    failed = sum(bool(result["faults"]) for result in results)
    return [str(len(results)), f"{worst:.0%}", f"{failed} FAILED" if failed else "ok"]


def _skipped_backends() -> dict[str, str]:
    """Only the NPU may be missing, and what the install left out. Any other that cannot run has failed."""
    reasons = {"npu": backend_status("npu")} | {name: _startup.left_out(name) for name in BACKENDS}
    return {name: reason for name, reason in reasons.items() if reason}


def _check_all(args: argparse.Namespace, cases: list[Case], backends: list[str]) -> list[Result]:
    jobs = list(product(dict.fromkeys(case.operator.name for case in cases), backends))
    header = ("operator", "backend", "checks", "allowance used", "result")
    table = None if args.json else common.Table(header, jobs)
    progress = common.Progress([1] * len(jobs))
    results = []
    for op, backend in jobs:
        progress.start(f"{op} on {backend}")
        checks = checks_of([case for case in cases if case.operator.name == op], args)
        found = [check(case, backend, dtype, shape) for case, dtype, shape in checks]
        results += found
        if table:
            table.add([op, backend, *_summary(found)])
    common.show_progress("")
    return results


def run(args: argparse.Namespace) -> int:
    cases = common.chosen_cases(args.cases)
    for backend in args.backend or ():
        common.require_backend(backend)
    if args.soc:
        common.require_chip(args.soc)
    skipped = {} if args.backend else _skipped_backends()
    backends = [name for name in dict.fromkeys(args.backend or ("npu", *BACKENDS)) if name not in skipped]
    try:
        machine = describe_machine()
    except ValueError as error:
        raise UsageError(str(error)) from error
    if not args.json:
        print(", ".join(f"{key} {value}" for key, value in machine.items() if isinstance(value, str | int)))
    with aclnn.use_soc(args.soc) if args.soc else nullcontext():
        results = _check_all(args, cases, backends)
    failed = sum(bool(result["faults"]) for result in results)
    if args.json:
        common.print_json({"machine": machine, "passed": not failed, "skipped": skipped, "results": results})
    else:
        for failure in failures(results):
            print(f"FAILED {failure}")
        for name, reason in skipped.items():
            print(f"not checked: {name} ({reason})")
        verdict = f"FAILED: {failed} of" if failed else "PASSED: all"
        print(f"{verdict} {len(results)} checks, on {', '.join(backends)}")
    return 1 if failed else 0
