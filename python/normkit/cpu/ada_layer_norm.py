"""The two AdaLayerNorm operators on the CPU row kernels."""

from typing import Any

from torch import Tensor

from normkit.cpu.library import advise_huge_pages, launch


def _group_axes(x: Tensor, scale: Tensor) -> int:
    """How many of x's leading axes pick the row of scale."""
    return x.dim() - 1 if scale.shape == x.shape else x.dim() - 2


def forward(outputs: tuple[Tensor, ...], *args: Any) -> None:
    x, scale, _, _, _, epsilon, _, scale_offset, _ = args
    advise_huge_pages(outputs[0])
    launch("NkCpuRowNorm", x.shape, _group_axes(x, scale), epsilon, scale_offset, args[:5], (*outputs, None))


def backward(outputs: tuple[Tensor, ...], *args: Any) -> None:
    _, x, _, _, scale, _, _, scale_offset, _ = args
    for output in outputs[:3]:
        advise_huge_pages(output)
    launch("NkCpuRowNormGrad", x.shape, _group_axes(x, scale), 0.0, scale_offset, args[:7], outputs)
