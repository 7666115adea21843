"""Fills the `views` attribute, through which a kernel reads strided inputs where they lie.

op_graph/views.h has the format. Tiling applies the same declared rules, and refuses any other view.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from normkit.declarations import DECLARATIONS
from normkit.declarations.form import evaluate


class Span(NamedTuple):
    """The contiguous memory from a view's first element to its last, which is passed in the view's place."""

    view: Tensor

    @property
    def elements(self) -> int:
        axes = zip(self.view.shape, self.view.stride(), strict=True)
        return 1 + sum((size - 1) * stride for size, stride in axes)


def _last_stride(tensor: Tensor) -> int:
    return 1 if tensor.dim() == 0 or tensor.shape[-1] == 1 else tensor.stride(-1)


def _dense_heads(x: Tensor, across_heads: bool) -> bool:
    joined = not across_heads or x.dim() < 2 or x.shape[-2] == 1 or x.stride(-2) == x.shape[-1]
    return joined and _last_stride(x) == 1


_RULES = {
    "dense_rows": lambda x: _last_stride(x) == 1,
    "dense_heads": _dense_heads,
    "complex_parts": lambda cos, sin: _last_stride(cos) == _last_stride(sin) == 2,
}


def as_views(
    op_type: str, inputs: Mapping[str, Tensor | None], attrs: Mapping[str, Any]
) -> tuple[list[Tensor | Span | None], list[int]]:
    """The inputs to pass, and `views`. CANN copies a strided input that is left as it is."""
    arguments = {**inputs, **attrs}
    passed: list[Tensor | Span | None] = []
    views: list[int] = []
    for declared, tensor in zip(DECLARATIONS[op_type].inputs, inputs.values(), strict=True):
        if (
            tensor is None
            or tensor.is_contiguous()
            or not evaluate(declared.view or "False", _RULES, arguments)
        ):
            passed.append(tensor)
            views.append(0)
        else:
            passed.append(Span(tensor))
            views += (tensor.dim(), *tensor.shape, *tensor.stride())
    return passed, views
