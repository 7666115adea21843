"""The four LayerNorm operators on the CPU row kernels: gamma is their scale, and beta their shift."""

from typing import Any

import torch
from torch import Tensor

from normkit.cpu.library import advise_huge_pages, launch


class _RowLayout:
    """Views that make the normalised axes one last axis and put those that pick gamma's row first."""

    def __init__(self, x: Tensor, begin_norm_axis: int, begin_params_axis: int) -> None:
        self.norm_axis = begin_norm_axis % x.dim()
        self.params_axis = begin_params_axis % x.dim()
        self.row_shape = x.shape[self.norm_axis :]
        self.group_axes = max(self.norm_axis - self.params_axis, 0)
        self.repeats_parameters = self.params_axis > self.norm_axis

    def rows(self, tensor: Tensor) -> Tensor:
        """For a tensor of x's rank, or a masked-off output."""
        if tensor.numel() == 0:
            return tensor
        tensor = tensor.flatten(self.norm_axis)
        if self.group_axes == 0:
            return tensor
        return tensor.permute(*range(self.params_axis, self.norm_axis), *range(self.params_axis), -1)

    def parameter(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.numel() == 0:
            return None
        return (tensor.expand(self.row_shape) if self.repeats_parameters else tensor).flatten(self.group_axes)


def _scale_offset(gamma: Tensor | None) -> float:
    return 1.0 if gamma is None else 0.0


def forward(outputs: tuple[Tensor, ...], *args: Any, gives_rstd: bool) -> None:
    x, gamma, beta, begin_norm_axis, begin_params_axis, epsilon = args[:6]
    advise_huge_pages(outputs[0])
    layout = _RowLayout(x, begin_norm_axis, begin_params_axis)
    x, y, mean, spread = map(layout.rows, (x, *outputs))
    inputs = (x, layout.parameter(gamma), layout.parameter(beta), None, None)
    results = (y, mean, spread, None) if gives_rstd else (y, mean, None, spread)
    launch("NkCpuRowNorm", x.shape, layout.group_axes, epsilon, _scale_offset(gamma), inputs, results)


def backward(outputs: tuple[Tensor, ...], *args: Any) -> None:
    dy, x, rstd, mean, gamma, begin_norm_axis, begin_params_axis, _ = args
    pd_x, *parameter_grads = outputs
    advise_huge_pages(pd_x)
    layout = _RowLayout(x, begin_norm_axis, begin_params_axis)
    dy, x, rstd, mean, pd_x = map(layout.rows, (dy, x, rstd, mean, pd_x))
    sums = parameter_grads
    if layout.repeats_parameters:  # The repeats are added up afterwards, so they stay unrounded until then.
        sums = [x.new_empty(layout.row_shape, dtype=torch.float32) if g.numel() else g for g in sums]
    inputs = (dy, x, rstd, mean, layout.parameter(gamma), None, None)
    results = (pd_x, *map(layout.parameter, sums), None, None)
    launch("NkCpuRowNormGrad", x.shape, layout.group_axes, 0.0, _scale_offset(gamma), inputs, results)
    for grad, repeated in zip(parameter_grads, sums, strict=True):
        if repeated is not grad:
            grad.copy_(repeated.sum_to_size(grad.shape))
