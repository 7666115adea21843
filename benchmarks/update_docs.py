"""Runs the benchmarks, and rewrites docs/performance.md's figures and the JSON files beside it."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from normkit.tools.benchmark.modelled import model_unchecked
from normkit.tools.cases import CASES, DTYPES
from normkit.tools.cli.options import SOCS

DOCS = Path(__file__).resolve().parents[1] / "docs"
GREY, BLUE, ORANGE, RED = "#bbbbbb", "#0072b2", "#e69f00", "#d55e00"

Row = dict[str, Any]


class Headline(NamedTuple):
    name: str
    forward: str
    backward: str
    shape: list[int]
    step: str | None = None
    """The case that trains through the function, if it is not ``forward``."""


TOKENS, HEADS = [1, 4608, 3072], [1, 4608, 24, 128]
ROW_FUNCTIONS = (
    Headline("ada_layer_norm", "row_norm/ada", "row_norm_grad/ada", TOKENS, "ada_layer_norm/plain"),
    Headline("layer_norm", "row_norm/layer", "row_norm_grad/layer", TOKENS, "layer_norm_v3/affine"),
    Headline("rms_norm", "row_norm/rms", "row_norm_grad/rms", HEADS),
    Headline("residual_norm", "row_norm/residual", "row_norm_grad/residual", TOKENS),
    Headline("gated_residual", "row_norm/gated", "row_norm_grad/gated", TOKENS),
    Headline("norm_rope", "norm_rope/per-head", "norm_rope_grad/per-head", HEADS),
    Headline("gated_activation", "gated_norm/silu", "gated_norm_grad/silu", [2048, 12288]),
    Headline("gated_rms_norm", "gated_norm/rms", "gated_norm_grad/rms", [4096, 32, 128]),
)
HEADLINES = (
    *ROW_FUNCTIONS,
    Headline("softmax", "softmax_v2/last-axis", "softmax_grad/last-axis", [16, 512, 1024]),
    Headline("token_log_probs", "token_log_probs/plain", "token_log_probs_grad/plain", [1, 512, 151936]),
)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---" if title in ("Function", "Shape of x") else "--:" for title in header]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def draw_bars(axes: Axes, series: dict[tuple[str, str], list[float]], names: Sequence[str]) -> None:
    """A group for each name, with a bar for each label and colour."""
    height = 0.8 / len(series)
    for place, ((label, colour), values) in enumerate(series.items()):
        places = [group - 0.4 + (place + 0.5) * height for group in range(len(names))]
        axes.barh(places, values, height, label=label, color=colour)
    axes.set_yticks(range(len(names)), names)


def save(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].invert_yaxis()
    figure.legend(*figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside right upper")
    figure.savefig(DOCS / "images" / name, metadata={"Date": None, "Creator": None})


def run_modelled() -> list[Row]:
    rows = (
        {"case": case.name, "shape": list(shape), "dtype": dtype}
        | model_unchecked(case, shape, DTYPES[dtype], soc)
        for case in CASES
        for shape in case.bench_shapes
        for dtype in case.bench_dtypes
        for soc in SOCS
    )
    return [{key: round(v, 2) if isinstance(v, float) else v for key, v in row.items()} for row in rows]


def of_floor(row: Row) -> float:
    return float(row["micros"] / row["floor_micros"])


def plot_every_case(rows: list[Row]) -> None:
    families = {
        "row_norm": ("row_norm/",),
        "row_norm_grad": ("row_norm_grad/",),
        "norm_rope": ("norm_rope/",),
        "norm_rope_grad": ("norm_rope_grad/",),
        "gated_norm ops": ("gated_norm",),
        "(ada_)layer_norm ops, with copies": ("ada_layer_norm", "layer_norm"),
        "softmax ops": ("softmax", "log_softmax", "confusion_softmax"),
        "token_log_probs ops": ("token_log_probs",),
        "sync_batch_norm ops": ("sync_batch_norm",),
    }
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    for soc, colour, shift in zip(SOCS, (BLUE, ORANGE), (-0.15, 0.15), strict=True):
        points = [
            (of_floor(row), place + shift)
            for place, prefixes in enumerate(families.values())
            for row in rows
            if (row["soc"], row["dtype"]) == (soc, "bf16") and row["case"].startswith(prefixes)
        ]
        axes.plot(*zip(*points, strict=True), "|", markersize=7, label=soc, color=colour)
    axes.axvline(1, color=GREY)
    axes.set_yticks(range(len(families)), list(families))
    axes.set_xlabel("modelled time / floor, for each bf16 case")
    save(figure, "npu-cases.svg")


def show_modelled(rows: list[Row]) -> str:
    def find(case: str, shape: list[int]) -> Row:
        wanted = {"case": case, "shape": shape, "dtype": "bf16", "soc": SOCS[0]}
        return next(row for row in rows if all(row[key] == value for key, value in wanted.items()))

    pairs = [(find(line.forward, line.shape), find(line.backward, line.shape)) for line in HEADLINES]
    figure = Figure(figsize=(9, 3), layout="constrained")
    for side, axes in enumerate(figure.subplots(1, 2, sharex=True, sharey=True)):
        series = {
            label: [pair[side][key] for pair in pairs]
            for key, label in (("floor_micros", ("floor", GREY)), ("micros", ("normkit", BLUE)))
        }
        draw_bars(axes, series, [line.name for line in HEADLINES])
        axes.set_xlabel(f"{('forward', 'backward')[side]}, modelled µs")
    save(figure, "npu-model.svg")
    plot_every_case(rows)
    cells = (
        [
            f"`{line.name}`",
            str(line.shape),
            *(c for row in pair for c in (f"{row['micros']:.0f}", f"{of_floor(row):.2f}")),
        ]
        for line, pair in zip(HEADLINES, pairs, strict=True)
    )
    return table(
        ["Function", "Shape of x", "Forward, µs", "Forward / floor", "Backward, µs", "Backward / floor"],
        cells,
    )


def bench_on_cpu(*options: str) -> list[Row]:
    command = [sys.executable, "-m", "normkit", "bench", "--backend=cpu", "--dtype=bf16", "--json", *options]
    report = json.loads(subprocess.check_output(command))
    machine = {key: report["machine"][key] for key in ("cpu", "threads", "instruction_set", "torch")}
    return [row | machine for row in report["cpu"]]


def run_measured() -> list[Row]:
    """A row for each of ROW_FUNCTIONS, then all shapes of norm_rope and of the softmax operators."""
    rows = []
    for line in ROW_FUNCTIONS:
        rows += bench_on_cpu(line.step or line.forward, f"--shape={','.join(map(str, line.shape))}")
    softmaxes = "softmax_v2", "softmax_grad", "log_softmax_v2", "log_softmax_grad"
    return rows + bench_on_cpu("norm_rope", *softmaxes, "--no-compile")


def show_measured(all_rows: list[Row]) -> str:
    rows, others = all_rows[: len(ROW_FUNCTIONS)], all_rows[len(ROW_FUNCTIONS) :]
    contenders = {
        "floor": ("floor", GREY),
        "normkit": ("normkit", BLUE),
        "compile": ("torch.compile", ORANGE),
        "eager": ("eager", RED),
    }
    millis = {who: [row["times"].get(who, {"millis": 0})["millis"] for row in rows] for who in contenders}
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    draw_bars(
        axes,
        {contenders[who]: values for who, values in millis.items()},
        [line.name for line in ROW_FUNCTIONS],
    )
    axes.set_xlabel("forward + backward in bf16, measured ms")
    save(figure, "cpu-time.svg")

    def extent(ratios: list[float]) -> str:
        return f"{min(ratios):.1f} to {max(ratios):.1f}"

    def ratios(above: str, below: str, chosen: list[Row] = rows) -> list[float]:
        times = (row["times"] for row in chosen)
        return [t[above]["millis"] / t[below]["millis"] for t in times if above in t and below in t]

    peaks = extent([row["peak_bytes"]["eager"] / row["peak_bytes"]["normkit"] for row in rows])
    ropes = ratios("normkit", "floor", others)
    softmaxes = ratios("eager", "normkit", [row for row in others if "softmax" in row["case"]])
    return (
        "Measured on {cpu} with {threads} threads and {instruction_set}, torch {torch}.\n".format(**rows[0])
        + f"normkit takes {extent(ratios('normkit', 'floor'))} times the floor.\n"
        + f"It is {extent(ratios('eager', 'normkit'))} times as fast as eager PyTorch, "
        + f"and {extent(ratios('compile', 'normkit'))} times as fast as `torch.compile`.\n"
        + f"Eager PyTorch's peak memory is {peaks} times normkit's.\n"
        + f"Over its {len(ropes)} benchmark shapes, `norm_rope` takes {geometric_mean(ropes):.2f} times the "
        + "floor, as a geometric mean.\n"
        + f"The softmax operators, each alone, are {extent(softmaxes)} times as fast as PyTorch's.\n"
        + "The two functions call PyTorch's where it is right, since a small call then costs less."
    )


PARTS: dict[str, tuple[Callable[[], list[Row]], Callable[[list[Row]], str]]] = {
    "modelled": (run_modelled, show_modelled),
    "measured": (run_measured, show_measured),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="default: both")
    parser.add_argument("--reuse", action="store_true", help="only redraw, from the JSON files")
    args = parser.parse_args()
    for part in [args.part] if args.part else PARTS:
        run, show = PARTS[part]
        raw, page = DOCS / f"{part}-times.json", DOCS / "performance.md"
        if not args.reuse:
            raw.write_text("[\n" + ",\n".join(map(json.dumps, run())) + "\n]\n")
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "normkit", "font.size": 9}):
            text = show(json.loads(raw.read_text()))
        before, rest = page.read_text(encoding="utf-8").split(f"<!-- {part} -->")
        page.write_text(
            f"{before}<!-- {part} -->\n{text}\n{rest[rest.index('<!-- end -->') :]}", encoding="utf-8"
        )


if __name__ == "__main__":
    main()
