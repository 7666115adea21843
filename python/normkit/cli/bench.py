"""Time the operators against PyTorch on a CPU or an NPU, or model them on the simulated chip.

Each result is checked against float64 before it is timed, and a wrong one makes the exit status 1.
The default backend is the NPU if there is one, else the CPU. The CPU's default cases are those with
SIMD kernels, timed forward plus backward through autograd; their floor is x.clone() plus x + dy.
--backend sim gives modelled NPU times; their floor is one launch plus the operands' bytes at the
model's memory bandwidth.
"""

import argparse
from collections.abc import Iterator
from statistics import geometric_mean

import normkit
from normkit.backend import backend_status
from normkit.benchmark.measured import Row, measure
from normkit.benchmark.modelled import model
from normkit.benchmark.timing import keep_freed_memory
from normkit.cases import DTYPES, Case
from normkit.cli import UsageError, common
from normkit.cli.info import describe_machine

SOCS = ("Ascend910B1", "Ascend910B3")
_PEERS = {"eager": "vs eager", "compile": "vs compile", "small_pages": "vs small pages"}


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_case_options(parser, ("npu", "cpu", "sim"))
    parser.add_argument("--soc", action="append", help=f"simulated chip (default: {' and '.join(SOCS)})")
    parser.add_argument("--rounds", type=_positive, default=15, help="samples of each (default: %(default)s)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, slow to start")
    parser.add_argument(
        "--allocator",
        choices=("warm", "default"),
        default="warm",
        help="warm (the default) makes glibc keep freed memory, so that page faults do not hide the kernels",
    )
    common.add_json_option(parser)


def _jobs(args: argparse.Namespace, backend: str) -> Iterator[tuple[Case, tuple[int, ...], str]]:
    cases = common.chosen_cases(args.cases)
    if backend == "cpu" and not args.cases:
        cases = [case for case in cases if case.step]
    for case in cases:
        shapes = case.step.shapes if case.step and backend != "sim" else case.bench_shapes
        if case.name in args.cases and not shapes:
            shapes = common.chosen_cases([case.operator.name])[0].bench_shapes[:1]
        for shape in (args.shape or shapes) if shapes else ():
            for dtype in args.dtype or case.bench_dtypes:
                yield case, shape, dtype


def _run_backend(args: argparse.Namespace, backend: str) -> list[Row]:
    jobs = list(_jobs(args, backend))
    rows = []
    for number, (case, shape, dtype) in enumerate(jobs, 1):
        common.show_progress(
            f"{backend} {number}/{len(jobs)}: {case.name} {dtype} {common.shape_text(shape)}"
        )
        operands = case.arguments(shape, DTYPES[dtype], common.device_of(backend))
        if backend == "sim":
            results = [model(case, operands, soc) for soc in args.soc or SOCS]
        else:
            on_cpu = backend == "cpu"
            compiled, small_pages = on_cpu and not args.no_compile, on_cpu and args.allocator == "default"
            with common.on_backend(backend):
                results = [
                    measure(case, operands, rounds=args.rounds, compiled=compiled, small_pages=small_pages)
                ]
        rows += [{"case": case.name, "shape": shape, "dtype": dtype, **result} for result in results]
    common.show_progress("")
    return rows


def _label(row: Row) -> list[str]:
    return [row["case"], common.shape_text(row["shape"]), row["dtype"]]


def _ratios(row: Row) -> dict[str, float]:
    millis = {name: timing["millis"] for name, timing in row["times"].items()}
    ratios = {title: millis[name] / millis["normkit"] for name, title in _PEERS.items() if name in millis}
    return ratios | ({"of floor": millis["normkit"] / millis["floor"]} if "floor" in millis else {})


def _print_measured(rows: list[Row]) -> None:
    ratios = [_ratios(row) for row in rows]
    titles = [title for title in (*_PEERS.values(), "of floor") if any(title in ratio for ratio in ratios)]
    table = []
    for row, ratio in zip(rows, ratios, strict=True):
        ours = row["times"]["normkit"]
        sizes = [
            " / ".join(f"{size / 1e6:.1f}" for size in row.get(key, {}).values())
            for key in ("peak_bytes", "saved_bytes")
        ]
        passes = "fwd+bwd" if row["through"] == "autograd" else "op"
        cells = [f"{ratio[title]:.2f}x" if title in ratio else "" for title in titles]
        table.append([*_label(row), passes, f"{ours['millis']:.3f}", f"{ours['spread']:.0%}", *cells, *sizes])
    means = [f"{geometric_mean(ratio[title] for ratio in ratios if title in ratio):.2f}x" for title in titles]
    table.append(["geometric mean", "", "", "", "", "", *means, "", ""])
    header = ["case", "shape", "dtype", "timed", "median ms", "spread", *titles]
    common.print_table([*header, "peak MB / eager", "saved MB / eager"], table)


def _print_modelled(rows: list[Row]) -> None:
    table = [
        [
            *_label(row),
            row["soc"],
            str(row["launches"]),
            f"{row['micros']:.1f}",
            f"{row['micros'] / row['floor_micros']:.2f}x",
            f"{row['gm_bytes'] / row['unavoidable_bytes']:.2f}x",
            f"{row['workspace_bytes'] / 1e6:.2f}",
            row["bottleneck"],
        ]
        for row in rows
    ]
    header = ["case", "shape", "dtype", "chip", "launches", "modelled us", "of floor", "traffic"]
    common.print_table([*header, "workspace MB", "bound by"], table)


def run(args: argparse.Namespace) -> int:
    backends = args.backend or ["cpu" if backend_status("npu") else "npu"]
    for backend in backends:
        common.require_backend(backend)
    if args.allocator == "warm" and not keep_freed_memory() and "cpu" in backends:
        raise UsageError("this C library cannot be told to keep freed memory; pass --allocator default")
    try:
        machine = describe_machine()
        for soc in args.soc or ():  # Refuse an unknown chip before any work is done.
            with normkit.simulate(soc):
                pass
        results = {backend: _run_backend(args, backend) for backend in backends}
    except ValueError as error:
        raise UsageError(str(error)) from error
    wrong = [(backend, row) for backend, rows in results.items() for row in rows if row["wrong"]]
    if args.json:
        common.print_json({"machine": machine, "allocator": args.allocator, "rounds": args.rounds, **results})
        return 1 if wrong else 0
    titles = {
        "cpu": f"Measured on {machine['cpu']}, {machine['instruction_set']}, {machine['threads']} threads, "
        f"torch {machine['torch']}, {args.allocator} allocator",
        "npu": f"Measured on {machine['npu']}, torch_npu {machine['torch_npu']}",
        "sim": "Modelled by the simulator; these are not NPU timings",
    }
    for backend, rows in results.items():
        if right := [row for row in rows if not row["wrong"]]:
            print(titles[backend])
            (_print_modelled if backend == "sim" else _print_measured)(right)
    for backend, row in wrong:
        print(f"WRONG, so not timed: {' '.join(_label(row))} on {backend}: {', '.join(row['wrong'])}")
    return 1 if wrong else 0
