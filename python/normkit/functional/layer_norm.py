"""normkit.layer_norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normkit.functional import arguments, plain
from normkit.ops import checks
from normkit.ops.layer_norm import LAYER_NORM_V3


@plain.scripted_as(plain.layer_norm)
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A drop-in for ``torch.nn.functional.layer_norm``. weight and bias may each have their own dtype."""
    if plain.needs_plain_pytorch(x, weight, bias):
        return plain.layer_norm(x, arguments.as_sizes(normalized_shape), weight, bias, eps)
    if not torch.compiler.is_compiling():
        arguments.explain(layer_norm, locals())
    axes = len(arguments.as_sizes(normalized_shape))
    if x.dim() > checks.MAX_RANK:
        rows = x.flatten(-axes).unsqueeze(0).flatten(0, -2)
        weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
        return layer_norm(rows, rows.shape[-1:], weight, bias, eps).view(x.shape)
    x = arguments.cast("x", x, arguments.autocast_dtype("layer_norm", x))
    return LAYER_NORM_V3(x, _for_operator(weight, x), _for_operator(bias, x), -axes, -axes, eps)[0]


def _for_operator(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """The operator takes parameters of x's dtype or float32."""
    if parameter is None or parameter.dtype == x.dtype:
        return parameter
    return parameter.to(checks.compute_dtype([x]))
