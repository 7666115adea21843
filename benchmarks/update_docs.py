"""Runs the benchmarks, and rewrites their tables and plots in docs/performance.md."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from normkit.cases.ada_layer_norm import MODEL_SHAPES, OTHER_SHAPES

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/performance.md"
RESULTS = ROOT / "build/benchmarks"
SHAPE_NAMES = {shape: name for name, shape in (MODEL_SHAPES | OTHER_SHAPES).items()}
GROUPS = {
    "ada_layer_norm/plain": "`ada_layer_norm`",
    "ada_layer_norm/affine": "`ada_layer_norm` with weight and bias",
    "layer_norm_v3/affine": "`layer_norm` with weight and bias",
}

Row = dict[str, Any]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def shape_name(row: Row) -> str:
    return SHAPE_NAMES.get(tuple(row["shape"]), str(row["shape"]))


def on_model_shapes(rows: list[Row], case: str) -> list[Row]:
    return [row for row in rows if row["case"] == case and shape_name(row) in MODEL_SHAPES]


def ratio(row: Row, slower: str, faster: str = "normkit") -> float:
    return float(row["times"][slower]["millis"] / row["times"][faster]["millis"])


def measured_on(report: Row) -> str:
    machine = report["machine"]
    return (
        f"Measured on {machine['cpu']} with {machine['threads']} threads and {machine['instruction_set']}, "
        f"torch {machine['torch']}."
    )


def mean_ratios(rows: list[Row], pairs: Sequence[tuple[str, str]], with_range: bool = False) -> list[str]:
    cells = []
    for pair in pairs:
        ratios = [ratio(row, *pair) for row in rows if set(pair) <= row["times"].keys()]
        extent = f" ({min(ratios):.2f} to {max(ratios):.2f})" if with_range and ratios else ""
        cells.append(f"{geometric_mean(ratios):.2f}{extent}" if ratios else "")
    return cells


def plot(name: str, panels: dict[str, dict[str, list[float]]], label: str, columns: Sequence[str]) -> None:
    """Grouped bars: a panel for each title, a bar for each series in each column."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "normkit", "font.size": 9}):
        figure = Figure(figsize=(9, 3), layout="constrained")
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, series) in zip(all_axes, panels.items(), strict=True):
            width = 0.8 / len(series)
            for place, (who, values) in enumerate(series.items()):
                places = [column - 0.4 + (place + 0.5) * width for column in range(len(columns))]
                colour = {"floor": "#bbbbbb", "normkit": "#0072b2", "torch.compile": "#e69f00"}.get(
                    who, "#d55e00"
                )
                axes.bar(places, values, width, label=who, color=colour)
            axes.set_xticks(range(len(columns)), columns)
            axes.set_title(title)
            axes.spines[["top", "right"]].set_visible(False)
        all_axes[0].set_ylabel(label)
        all_axes[0].legend(frameon=False, loc="upper left")
        figure.savefig(ROOT / "docs/images" / name, metadata={"Date": None, "Creator": None})


def cpu_sections(report: Row) -> dict[str, str]:
    rows = report["cpu"]
    pairs = [("eager", "normkit"), ("compile", "normkit"), ("normkit", "floor")]
    titles = ["Speed-up over eager", "Speed-up over `torch.compile`", "Time / floor"]
    summary = (
        [name, *mean_ratios(on_model_shapes(rows, case), pairs, True)] for case, name in GROUPS.items()
    )
    details = (
        [
            row["case"],
            shape_name(row),
            row["dtype"],
            f"{ours['millis']:.2f}",
            f"{ours['spread']:.0%}",
            *mean_ratios([row], pairs),
        ]
        for row in rows
        for ours in [row["times"]["normkit"]]
    )
    sizes = (
        [
            row["case"],
            shape_name(row),
            *(f"{size / 1e6:.0f}" for key in ("saved_bytes", "peak_bytes") for size in row[key].values()),
        ]
        for row in rows
        if row["dtype"] == "bf16" and (shape_name(row) == "Flux" or row["case"].endswith("fp32-scale"))
    )
    plain = on_model_shapes(rows, "ada_layer_norm/plain")
    series = {"floor": "floor", "normkit": "normkit", "compile": "torch.compile", "eager": "eager"}
    panels = {
        f"ada_layer_norm on the CPU, {dtype}": {
            name: [row["times"][key]["millis"] for row in plain if row["dtype"] == dtype]
            for key, name in series.items()
        }
        for dtype in ("bf16", "fp32")
    }
    plot("cpu-time.svg", panels, "forward + backward, ms", list(MODEL_SHAPES))
    return {
        "cpu-summary": f"{measured_on(report)}\n\n{table(['Function', *titles], summary)}",
        "cpu-details": table(["Case", "Shape", "Dtype", "Median ms", "Spread", *titles], details),
        "memory": table(
            ["Case", "Shape", "Saved, normkit", "Saved, eager", "Peak, normkit", "Peak, eager"], sizes
        ),
    }


def allocator_sections(report: Row) -> dict[str, str]:
    rows = on_model_shapes(report["cpu"], "ada_layer_norm/plain")
    pairs = [("eager", "normkit"), ("eager", "small_pages"), ("normkit", "floor"), ("small_pages", "floor")]
    cells = (
        [dtype, *mean_ratios([row for row in rows if row["dtype"] == dtype], pairs)]
        for dtype in dict.fromkeys(row["dtype"] for row in rows)
    )
    header = [
        "Dtype",
        "Speed-up over eager",
        "The same, no huge pages",
        "Time / floor",
        "The same, no huge pages",
    ]
    return {"allocator": table(header, cells)}


def scaling_sections(report: Row) -> dict[str, str]:
    small, large = (report["times"][name]["millis"] for name in ("small", "large"))
    return {
        "scaling": f"bf16 {report['shape']} takes {small:.1f} ms, and {report['factor']} times the rows take "
        f"{large:.0f} ms: {large / small:.1f} times as long."
    }


def sim_sections(report: Row) -> dict[str, str]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in report["sim"]:
        groups.setdefault((row["case"], shape_name(row)), []).append(row)

    def line(rows: list[Row]) -> list[str]:
        on_b1 = {row["dtype"]: row for row in rows if row["soc"] == "Ascend910B1"}
        of_floor = [
            " / ".join(f"{row['micros'] / row['floor_micros']:.2f}" for row in rows if row["soc"] == soc)
            for soc in ("Ascend910B1", "Ascend910B3")
        ]
        traffic = max(row["gm_bytes"] / row["unavoidable_bytes"] for row in rows if row["dtype"] == "bf16")
        workspace = max(row["workspace_bytes"] for row in rows) / 1e6
        micros = " / ".join(f"{row['micros']:.0f}" for row in on_b1.values())
        return [micros, *of_floor, f"{traffic:.2f}", f"{workspace:.1f}"]

    def bars(case: str) -> dict[str, list[float]]:
        rows = [
            row
            for row in on_model_shapes(report["sim"], case)
            if (row["dtype"], row["soc"]) == ("bf16", "Ascend910B1")
        ]
        return {"floor": [row["floor_micros"] for row in rows], "normkit": [row["micros"] for row in rows]}

    panels = {
        f"{op} on 910B1, bf16 (modelled)": bars(f"{op}/plain")
        for op in ("ada_layer_norm", "ada_layer_norm_grad")
    }
    plot("npu-model.svg", panels, "modelled µs", list(MODEL_SHAPES))
    header = ["Case", "Shape", "910B1, µs", "910B1 / floor", "910B3 / floor", "Traffic", "Workspace, MB"]
    ordered = sorted(groups, key=lambda key: key[0])
    return {"sim": table(header, ([*key, *line(groups[key])] for key in ordered))}


BENCH = ("-m", "normkit", "bench", "--json")
DEFAULT_ALLOCATOR = ("ada_layer_norm/plain", "--backend=cpu", "--allocator=default", "--no-compile")
RUNS: dict[str, tuple[Sequence[str], Callable[[Row], dict[str, str]]]] = {
    "cpu": ((*BENCH, "--backend", "cpu"), cpu_sections),
    "allocator": ((*BENCH, *DEFAULT_ALLOCATOR, "--dtype=bf16", "--dtype=fp32"), allocator_sections),
    "scaling": ((str(ROOT / "benchmarks/cpu_scaling.py"),), scaling_sections),
    "sim": ((*BENCH, "--backend", "sim"), sim_sections),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)} (default: all)")
    parser.add_argument(
        "--reuse", action="store_true", help="read the JSON of the last run in build/benchmarks"
    )
    args = parser.parse_args()
    if unknown := set(args.runs) - RUNS.keys():
        parser.error(f"no run is called {', '.join(sorted(unknown))}; choose from {', '.join(RUNS)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in args.runs or RUNS:
        command, make_sections = RUNS[name]
        result = RESULTS / f"{name}.json"
        if not args.reuse:
            result.write_bytes(
                subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, check=True).stdout
            )
        page = PAGE.read_text()
        for section, text in make_sections(json.loads(result.read_text())).items():
            before, rest = page.split(f"<!-- {section} -->")
            page = f"{before}<!-- {section} -->\n{text}\n{rest[rest.index('<!-- end -->') :]}"
        PAGE.write_text(page)


if __name__ == "__main__":
    main()
