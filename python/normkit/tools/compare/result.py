"""What normkit.compare returns, and how that is printed."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import torch

from normkit.patching.report import PatchReport, label_of
from normkit.tools.compare.costs import Costs, Launch

_LARGEST = 8


@dataclass(repr=False)
class Comparison:
    stock: Costs
    patched: Costs
    report: PatchReport
    device: torch.device | None
    """Where the times were measured. None if they are modelled."""
    agrees: bool | None = None
    site: str | None = None
    """Where the two steps first part, by its name in the report."""
    explanation: str = "Nothing was computed, so the loss and gradients were not compared."

    def __repr__(self) -> str:
        method = f"measured on {self.device}" if self.device else "modelled for an Ascend 910B"
        rows = [["", "stock", "patched", "change"]]
        for label, name, unit in (
            ("time, ms", "seconds", 1e-3),
            ("peak memory, MB", "peak_bytes", 1e6),
            ("moved, MB", "bytes_moved", 1e6),
            ("launches", "launches", 1),
        ):
            stock, patched = getattr(self.stock, name), getattr(self.patched, name)
            change = f"{patched / stock - 1:+.1%}" if stock else ""
            rows.append([label, _number(stock / unit), _number(patched / unit), change])
        sites = (
            f"Sites fused: {len(self.report.fused)}. Skipped, as .report says: {len(self.report.skipped)}."
        )
        heading = f"normkit.compare: times are {method}, and the rest is counted."
        return "\n".join(
            [heading, *_table(rows), self.explanation, sites, "", *_table(_largest(self.patched))]
        )


def _largest(costs: Costs) -> list[list[str]]:
    """The same module of all the blocks in a list is one row. So are all products, and all attention."""
    groups: dict[str, list[Launch]] = defaultdict(list)
    for launch in costs.each_launch:
        module = label_of(launch.module) or "(the model itself, or outside it)"
        groups[module if launch.kind == "other" else f"(all {launch.kind})"].append(launch)
    total = sum(launch.seconds for launch in costs.each_launch)
    rows = []
    for label, launches in groups.items():
        seconds = Counter[str]()
        for launch in launches:
            seconds[launch.operator] += launch.seconds  # type: ignore[assignment]
        moved = _number(sum(launch.bytes_moved for launch in launches) / 1e6)
        if launches[0].kind == "other":
            label += ": " + ", ".join(name for name, _ in seconds.most_common(2))
            label += f" and {len(seconds) - 2} more" if len(seconds) > 2 else ""
        rows.append((seconds.total(), [label, f"{seconds.total() / total:.1%}", moved]))
    return [
        ["The largest costs left", "time", "moved, MB"],
        *(row for _, row in sorted(rows, reverse=True)[:_LARGEST]),
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
