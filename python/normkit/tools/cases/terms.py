"""How large the terms of a result's sums are. Where they cancel, the result's own size is no yardstick."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_GRADIENTS = ("grad", "dy", "grad_softmax")


def _largest(*tensors: Tensor | None, if_absent: float = 1.0) -> float:
    given = (t.detach().cpu() for t in tensors if t is not None and t.numel())
    return float(max((t.nan_to_num(0.0, 0.0, 0.0).abs().max() for t in given), default=if_absent))


def largest_terms(arguments: Mapping[str, Any]) -> dict[str, float]:
    """By the result's name, for those that may cancel. The arguments go by the operators' names."""
    get = arguments.get
    if not any(name in arguments for name in _GRADIENTS):
        return {"mean": max(_largest(get("x")), _largest(get("y"), if_absent=0) * _largest(get("gate")))}
    grad, scale, variance = _largest(*map(get, _GRADIENTS)), get("scale"), get("variance")
    factor = _largest(get("weight"), get("gamma")) * _largest(get("cos"), get("sin"))
    factor *= _largest(None if scale is None else scale + get("scale_offset"))
    rstd = get("rstd") if variance is None else (variance + get("epsilon")).rsqrt()
    if (mean := get("mean")) is not None and (x := get("x")) is not None and rstd is not None and x.numel():
        # x - mean cancels too, and how far the saved mean was rounded is known.
        exact = x.detach().cpu().double().sum_to_size(mean.shape) * (mean.numel() / x.numel())
        grad *= 1 + _largest((mean.cpu() - exact) * rstd.cpu()) / torch.finfo(torch.float32).eps
    # x's gradient is grad * factor * rstd, less two means of terms of that size.
    of_x = grad * factor * _largest(rstd)
    return {
        "pd_x": of_x,
        "pd_y": of_x * _largest(get("gate")),
        "pd_gate": of_x * _largest(get("y")),
        **dict.fromkeys(("pd_scale", "pd_weight", "pd_gamma", "pd_bias"), grad * factor),
        **dict.fromkeys(("pd_shift", "pd_beta", "grad_x", "y"), grad),
    }
