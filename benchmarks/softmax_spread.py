"""The softmax family's modelled time over a seeded spread of shapes, set beside the memory floor.

Each result is checked first. The times come from the simulator's cycle model; they are not NPU timings.
"""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Callable

from normkit.tools.benchmark.modelled import model
from normkit.tools.cases import DTYPES, select_cases

OPERATORS = ("softmax_v2", "log_softmax_v2", "softmax_grad", "log_softmax_grad")
Draw = Callable[[random.Random, int], tuple[int, ...]]


def _size(rng: random.Random, least: int, most: int) -> int:
    """Of any magnitude. A third are multiples of 8, as a model's sizes often are."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    return max(size // 8 * 8, least) if size >= 8 and rng.random() < 1 / 3 else size


def _last_axis(least: int, most: int) -> Draw:
    def draw(rng: random.Random, elements: int) -> tuple[int, ...]:
        width = _size(rng, least, most)
        return math.ceil(elements / width), width

    return draw


def _other_axis(rng: random.Random, elements: int) -> tuple[int, ...]:
    axis = _size(rng, 2, elements // 4)
    inner = _size(rng, 2, elements // axis)
    return math.ceil(elements / (axis * inner)), axis, inner


# The variant of the cases, the shapes, and the target.
KINDS: dict[str, tuple[str, Draw, float]] = {
    "last axis, 2 to 127": ("last-axis", _last_axis(2, 127), 1.5),
    "last axis, 128 to 1,023": ("last-axis", _last_axis(128, 1023), 1.5),
    "last axis, 1,024 to 49,152": ("last-axis", _last_axis(1024, 49152), 1.5),
    "last axis, longer": ("last-axis", _last_axis(49153, 1 << 22), 3.0),
    "other axis": ("other-axis", _other_axis, 2.0),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20, help="shapes of each kind, for each element size")
    parser.add_argument("--mib", type=int, default=16, help="the least size of each tensor")
    parser.add_argument("--soc", default="Ascend910B1")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    print(
        "| Shapes | Dtypes | Median | Worst | Over the target | The worst case |\n|---|---|--:|--:|--:|---|"
    )
    for kind, (variant, draw, target) in KINDS.items():
        names = [f"{operator}/{variant}" for operator in OPERATORS]
        cases = select_cases(names + ["confusion_softmax_grad/same-shape"] * (variant == "last-axis"))
        for dtypes in (("bf16", "fp16"), ("fp32",)):
            ratios = []
            for index in range(options.samples):
                case, dtype = cases[index % len(cases)], DTYPES[rng.choice(dtypes)]
                shape = draw(rng, (options.mib << 20) // dtype.itemsize)
                name = f"`{case.operator.name}` {' x '.join(map(str, shape))}"
                row = model(case, case.arguments(shape, dtype), options.soc)
                if row["wrong"]:
                    print(f"{name}, {dtype}: {row['wrong']}", file=sys.stderr)
                    return 1
                ratios.append((row["micros"] / row["floor_micros"], name))
            median = statistics.median(ratio for ratio, _ in ratios)
            over = f"{sum(ratio > target for ratio, _ in ratios)} of {len(ratios)} over {target:g}"
            worst, name = max(ratios)
            print(
                f"| {kind} | {', '.join(dtypes)} | {median:.2f} | {worst:.2f} | {over} | {name} |", flush=True
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
