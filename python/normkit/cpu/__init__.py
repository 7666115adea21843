"""The cpu backend: bindings of the SIMD kernels in op_cpu/."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from normkit.cpu import ada_layer_norm, layer_norm


def _backward_from_variance(outputs: tuple[Tensor, ...], *args: Any) -> None:
    dy, x, variance, *middle, epsilon, output_mask = args
    layer_norm.backward(outputs, dy, x, (variance + epsilon).rsqrt(), *middle, output_mask)


_KERNELS: dict[str, Callable[..., None]] = {
    "NkAdaLayerNorm": ada_layer_norm.forward,
    "NkAdaLayerNormGrad": ada_layer_norm.backward,
    "NkLayerNorm": partial(layer_norm.forward, gives_rstd=False),
    "NkLayerNormV3": partial(layer_norm.forward, gives_rstd=True),
    "NkLayerNormGrad": _backward_from_variance,
    "NkLayerNormGradV3": layer_norm.backward,
}


def has_kernel(op_type: str) -> bool:
    return op_type in _KERNELS


def run(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Sequence[Any], outputs: Sequence[Tensor]
) -> None:
    """Fill the outputs. The arguments are the operator's own, already checked."""
    _KERNELS[op_type](tuple(outputs), *inputs, *attrs)
