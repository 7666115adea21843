"""normkit profile: an operator's modelled time, each pipe's load and the bottleneck."""

import argparse
import math
from dataclasses import fields
from itertools import product
from typing import Any

from normkit.tools import simulation
from normkit.tools.cases import DTYPES, Case, unavoidable_bytes
from normkit.tools.cli import UsageError, common
from normkit.tools.simulation import Launch, LineCost


def _cases(names: list[str]) -> list[Case]:
    """An operator's name alone stands for its first variant."""
    return [common.chosen_cases([name])[0] for name in names or ("ada_layer_norm", "ada_layer_norm_grad")]


def _called_from(line: LineCost) -> str:
    """The nearest callers, one for each file: most calls are made by a helper that many lines share."""
    nearest = {site.partition(":")[0]: site for site in reversed((line.site, *line.callers))}
    return " < ".join([site for site in line.callers if site in nearest.values() and site != line.site][:2])


def _print_launch(title: str, launch: Launch, least_bytes: int, lines: int) -> None:
    if launch.op == "Contiguous":
        print(f"{title}: CANN copies a strided input, {launch.micros:.1f} us modelled\n")
        return
    print(f"{title}: {launch.op} on {launch.cores} cores of {launch.soc}")
    after_launch = f"{launch.core_micros:.1f} after launch"
    print(f"{launch.micros:.1f} us modelled ({after_launch}), bound by {launch.bottleneck}")
    print(
        f"{launch.gm_bytes / 1e6:.2f} MB moved ({launch.gm_bytes / least_bytes:.2f} of the operands), "
        f"{launch.workspace_bytes / 1e6:.2f} MB of workspace, "
        f"{launch.ub_bytes / 1024:.0f} KiB of Unified Buffer\n"
    )
    loads = [
        (unit, f"{launch.busy_micros[unit]:7.1f}", f"{load:4.0%} {'#' * round(40 * load)}")
        for unit, load in launch.load.items()
    ]
    common.print_table(("unit", "busy us", "load"), loads)
    costs = [
        (
            line.site,
            line.call,
            line.pipe,
            str(line.calls),
            f"{line.micros:.2f}",
            f"{line.bank_conflict_micros:.2f}",
            _called_from(line),
        )
        for line in launch.lines[: max(lines, 0)]
    ]
    if costs:
        print()
        header = ("line", "call", "pipe", "calls", "us a core", "of it bank conflicts", "called from")
        common.print_table(header, costs)
    print()


def _as_json(launch: Launch) -> dict[str, Any]:
    shown = {item.name: getattr(launch, item.name) for item in fields(launch) if item.repr}
    lines = [line._asdict() for line in launch.lines]
    return {**shown, "load": launch.load, "bottleneck": launch.bottleneck, "lines": lines}


def _list_constants(as_json: bool) -> None:
    constants = simulation.model_constants()
    if as_json:
        common.print_json(constants)
    else:
        common.print_table(("name", "value", "source"), [list(map(str, row.values())) for row in constants])


def _profile(args: argparse.Namespace, cases: list[Case], recording: simulation.Run) -> list[dict[str, Any]]:
    results = []
    for case, dtype in product(cases, args.dtype or ["bf16"]):
        for shape in args.shape or case.bench_shapes[:1]:
            operands = case.arguments(shape, DTYPES[dtype])
            seen = len(recording.launches)
            least_bytes = unavoidable_bytes(operands, case.run(operands))
            if math.isnan(recording.micros):
                raise UsageError(f"{args.soc} has no cycle model, so there is no time to report")
            for launch in recording.launches[seen:]:
                results.append({"case": case.name, "dtype": dtype, "shape": shape, **_as_json(launch)})
                if not args.json:
                    _print_launch(
                        f"{case.name} {dtype} {common.shape_text(shape)}", launch, least_bytes, args.lines
                    )
    return results


def run(args: argparse.Namespace) -> int:
    common.require_backend("sim")
    if args.constants:
        _list_constants(args.json)
        return 0
    cases = _cases(args.cases)
    if args.trace and not args.trace.parent.is_dir():
        raise UsageError(f"cannot write {args.trace}: {args.trace.parent} is not a directory")
    try:
        with simulation.simulate(
            args.soc,
            trace=bool(args.trace),
            constants=dict(args.set or ()),
            timed_alone=args.timed_alone,
            callers=args.lines > 0,
        ) as recording:
            results = _profile(args, cases, recording)
        if args.trace:
            recording.write_trace(args.trace)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from error
    if args.json:
        common.print_json({"modelled": True, "launches": results})
    elif args.trace:
        print(f"wrote {args.trace}; open it at ui.perfetto.dev")
    return 0
