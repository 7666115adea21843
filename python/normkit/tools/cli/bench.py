"""normkit bench: chooses the cases, and prints each result as it comes."""

import argparse
import math
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from normkit.backend import backend_status
from normkit.tools.benchmark.measured import Row, measure
from normkit.tools.benchmark.modelled import model
from normkit.tools.benchmark.timing import keep_freed_memory
from normkit.tools.cases import DTYPES, Case
from normkit.tools.cli import UsageError, common
from normkit.tools.cli.info import describe_machine
from normkit.tools.cli.options import SOCS

# One case for each kind of glue in a transformer block.
HEADLINE = (
    "ada_layer_norm/plain",
    "row_norm/residual",
    "row_norm/gated",
    "row_norm/rms",
    "norm_rope/per-head",
)
_PEERS = {
    "eager": "vs eager",
    "torch_npu": "vs torch_npu",
    "compile": "vs compile",
    "small_pages": "vs small pages",
}
_MEMORY = ("peak MB", "eager's peak", "kept MB", "eager keeps")
_MODELLED = ("chip", "launches", "modelled us", "of floor", "traffic", "workspace MB", "bound by")


class Job(NamedTuple):
    case: Case
    shape: tuple[int, ...]
    dtype: str

    @property
    def label(self) -> list[str]:
        return [self.case.name, common.shape_text(self.shape), self.dtype]


def _is_headline(args: argparse.Namespace) -> bool:
    return not (args.cases or args.all or args.json)


def _jobs(args: argparse.Namespace, backend: str) -> Iterator[Job]:
    cases = common.chosen_cases(args.cases)
    headline = _is_headline(args)
    if headline:
        cases = [case for case in cases if case.name.replace("_grad/", "/") in HEADLINE]
    # A step has the backward in it. The model times each operator by itself.
    if (backend == "cpu" and not args.cases) or (backend == "npu" and headline):
        cases = [case for case in cases if case.step]
    for case in cases:
        shapes = case.step.shapes if case.step and backend != "sim" else case.bench_shapes
        if case.name in args.cases and not shapes:
            shapes = common.chosen_cases([case.operator.name])[0].bench_shapes[:1]
        chosen = slice(1 if headline else None)
        for shape in (args.shape or shapes[chosen]) if shapes else ():
            for dtype in args.dtype or case.bench_dtypes[chosen]:
                yield Job(case, shape, dtype)


def _extra_peers(args: argparse.Namespace, backend: str) -> dict[str, bool]:
    return {
        "compiled": backend == "cpu" and not args.no_compile and not _is_headline(args),
        "small_pages": backend == "cpu" and args.allocator == "default",
    }


def _run_job(args: argparse.Namespace, backend: str, job: Job) -> list[Row]:
    operands = job.case.arguments(job.shape, DTYPES[job.dtype], common.device_of(backend))
    if backend == "sim":
        results = [
            model(job.case, operands, soc) for soc in args.soc or SOCS[: 1 if _is_headline(args) else 2]
        ]
    else:
        with common.on_backend(backend):
            results = [measure(job.case, operands, rounds=args.rounds, **_extra_peers(args, backend))]
    return [{"case": job.case.name, "shape": job.shape, "dtype": job.dtype, **result} for result in results]


def _ratios(row: Row) -> dict[str, float]:
    millis = {name: timing["millis"] for name, timing in row["times"].items()}
    ratios = {title: millis[name] / millis["normkit"] for name, title in _PEERS.items() if name in millis}
    return ratios | ({"of floor": millis["normkit"] / millis["floor"]} if "floor" in millis else {})


def _columns(args: argparse.Namespace, backend: str) -> list[str]:
    if backend == "sim":
        return list(_MODELLED)
    if backend == "npu":
        ratios = ["vs eager", "vs torch_npu", "of floor"]
        return ["timed", "device us", "spread", *ratios, "host us", "eager's host", *_MEMORY]
    extra = _extra_peers(args, backend)
    peers = ["vs eager", *["vs compile"] * extra["compiled"], *["vs small pages"] * extra["small_pages"]]
    return ["timed", "median ms", "spread", *peers, "of floor", *_MEMORY]


def _measured_cells(row: Row) -> dict[str, str]:
    ours = row["times"]["normkit"]
    sizes = [size for key in ("peak_bytes", "saved_bytes") for size in row.get(key, {}).values()]
    host = row.get("host_times", {})
    return {
        "timed": "fwd+bwd" if row["through"] == "autograd" else "op",
        "median ms": f"{ours['millis']:.3f}",
        "device us": f"{ours['millis'] * 1e3:.1f}",
        "spread": f"{ours['spread']:.0%}",
        **{title: f"{ratio:.2f}x" for title, ratio in _ratios(row).items()},
        **{title: f"{size / 1e6:.1f}" for title, size in zip(_MEMORY, sizes, strict=False)},
        **{
            title: f"{host[name]['millis'] * 1e3:.1f}"
            for name, title in (("normkit", "host us"), ("eager", "eager's host"))
            if host
        },
    }


def _modelled_cells(row: Row) -> dict[str, str]:
    cells = (
        row["soc"],
        str(row["launches"]),
        f"{row['micros']:.1f}",
        f"{row['micros'] / row['floor_micros']:.2f}x",
        f"{row['gm_bytes'] / row['unavoidable_bytes']:.2f}x",
        f"{row['workspace_bytes'] / 1e6:.2f}",
        row["bottleneck"],
    )
    return dict(zip(_MODELLED, cells, strict=True))


def _mean_cells(rows: list[Row]) -> dict[str, str]:
    ratios = [_ratios(row) for row in rows if "times" in row]
    titles = {title for ratio in ratios for title in ratio}
    return {title: f"{geometric_mean(r[title] for r in ratios if title in r):.2f}x" for title in titles}


def _title(backend: str, machine: dict[str, Any], allocator: str) -> str:
    return {
        "cpu": f"Measured on {machine['cpu']}, {machine['instruction_set']}, {machine['threads']} threads, "
        f"torch {machine['torch']}, {allocator} allocator",
        "npu": f"Measured on {machine['npu']}, torch_npu {machine['torch_npu']}",
        "sim": "Modelled by the simulator; these are not NPU timings",
    }[backend]


def _run_backend(args: argparse.Namespace, backend: str, machine: dict[str, Any]) -> list[Row]:
    jobs, columns = list(_jobs(args, backend)), _columns(args, backend)
    table = None
    if not args.json:
        print(_title(backend, machine, args.allocator))
        widest = ["geometric mean", "", "", SOCS[0] if backend == "sim" else "fwd+bwd"]
        table = common.Table(["case", "shape", "dtype", *columns], [widest, *(job.label for job in jobs)])

    def show(label: list[str], cells: dict[str, str]) -> None:
        if table:
            table.add([*label, *(cells.get(column, "") for column in columns)])

    progress = common.Progress([math.prod(job.shape) for job in jobs])
    rows: list[Row] = []
    for job in jobs:
        progress.start(f"{' '.join(job.label)} on {backend}")
        for row in _run_job(args, backend, job):
            rows.append(row)
            if row["wrong"]:
                show(job.label, {columns[0]: f"WRONG, so not timed: {', '.join(row['wrong'])}"})
            else:
                show(job.label, _modelled_cells(row) if backend == "sim" else _measured_cells(row))
    if means := _mean_cells(rows):
        show(["geometric mean", "", ""], means)
    common.show_progress("")
    return rows


def run(args: argparse.Namespace) -> int:
    backends = args.backend or ["cpu" if backend_status("npu") else "npu"]
    for backend in backends:
        common.require_backend(backend)
    for soc in args.soc or ():
        common.require_chip(soc)
    if args.allocator == "warm" and not keep_freed_memory() and "cpu" in backends:
        raise UsageError("this C library cannot be told to keep freed memory; pass --allocator default")
    try:
        machine = describe_machine()
        results = {backend: _run_backend(args, backend, machine) for backend in backends}
    except ValueError as error:
        raise UsageError(str(error)) from error
    if args.json:
        common.print_json({"machine": machine, "allocator": args.allocator, "rounds": args.rounds, **results})
    elif _is_headline(args):
        print("This was the headline set. Name an operator for all its shapes and dtypes, or pass --all.")
    return 1 if any(row["wrong"] for rows in results.values() for row in rows) else 0
