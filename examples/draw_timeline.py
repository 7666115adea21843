"""Draws one core's modelled timeline of the AdaLayerNorm backward: the picture in docs/simulator.md."""

import sys

import torch
from matplotlib.figure import Figure

import normkit

PIPES = {"copy-out": "#c2703d", "vector": "#3572a5", "copy-in": "#4a9660", "scalar": "#777777"}


def main(path: str) -> None:
    x = torch.randn(1, 768, 3072, dtype=torch.bfloat16, requires_grad=True)
    scale, shift = (torch.randn(1, 3072, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    with normkit.simulate(trace=True) as run:
        normkit.ada_layer_norm(x, scale, shift).backward(torch.ones_like(x))
    launch = run.launches[-1]

    figure = Figure(figsize=(10, 2.4), layout="constrained")
    axes = figure.subplots()
    for row, (pipe, colour) in enumerate(PIPES.items()):
        spans = [(e.start, e.end - e.start) for e in launch.events if (e.core, e.pipe) == (0, pipe)]
        axes.broken_barh(spans, (row - 0.35, 0.7), facecolor=colour, edgecolor="white", linewidth=0.2)
    axes.set_yticks(range(len(PIPES)), list(PIPES))
    axes.set_xlim(0, launch.core_micros)
    axes.set_xlabel("modelled microseconds after launch")
    axes.set_title(f"{launch.op}, bf16 {list(x.shape)}, core 0 of {launch.soc}", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "timeline.png")
