"""What tracing costs over a run: 50 batches of varied sizes, with evaluation and generation between them.

Each result is checked against the stock model's. After every fifth batch comes an evaluation of other sizes,
and for the language model generation too. The graphs are counted by Dynamo itself.
"""

import argparse
import copy
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from patched_step import MODELS, generate, step  # isort: skip (it must import normkit before torch)

import torch
from torch import nn

import normkit
from normkit.tools.cli.common import print_table

EARLY = 10


def evaluate(model: nn.Module, inputs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return model(**inputs)[0]


def schedule(name: str, batches: int) -> Iterator[tuple[int, Callable[..., Any], dict[str, Any]]]:
    draw = random.Random(0)
    for number in range(1, batches + 1):
        runs = [step] if number % 5 else [step, evaluate, *[generate] * (name == "Qwen3")]
        for run in runs:
            yield number, run, MODELS[name][1](draw.randint(2, 5), draw.randint(6, 48))


def graphs_made() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def seconds_of(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return run(), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--batches", type=int, default=50)
    args, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in args.models:
        stock = MODELS[name][0]()
        report = normkit.patch(model := copy.deepcopy(stock), strict=True)
        early = late = 0
        tracing = []
        for number, run, inputs in schedule(name, args.batches):
            before = graphs_made()
            result, seconds = seconds_of(partial(run, model.train(run is step), inputs))
            torch.testing.assert_close(result, run(stock.train(run is step), inputs), rtol=1e-3, atol=1e-4)
            if made := graphs_made() - before:
                early, late = early + made * (number <= EARLY), late + made * (number > EARLY)
                tracing.append(seconds)
        if not report.fused:
            sys.exit(f"nothing of {name} was fused:\n{report}")
        rows.append([name, str(early), str(late), f"{tracing[0]:.1f}", f"{sum(tracing):.1f}"])
    print_table(
        ["model", f"graphs by batch {EARLY}", "graphs after it", "first step, CPU s", "all tracing, CPU s"],
        rows,
    )


if __name__ == "__main__":
    main()
