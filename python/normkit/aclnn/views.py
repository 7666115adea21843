"""Fills the `views` attribute, through which a kernel reads strided inputs where they lie.

op_graph/views.h has the format. The operators' view rules there refuse any other view than those chosen here.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Span(NamedTuple):
    """The contiguous memory from a view's first element to its last, which is passed in the view's place."""

    view: Tensor

    @property
    def elements(self) -> int:
        axes = zip(self.view.shape, self.view.stride(), strict=True)
        return 1 + sum((size - 1) * stride for size, stride in axes)


def _last_stride(tensor: Tensor) -> int:
    return 1 if tensor.dim() == 0 or tensor.shape[-1] == 1 else tensor.stride(-1)


def _reads_in_place(name: str, arguments: Mapping[str, Any]) -> bool:
    tensor = arguments[name]
    if name in ("cos", "sin") and _last_stride(arguments["cos"]) == _last_stride(arguments["sin"]) == 2:
        return True
    spans_heads = name in ("x", "grad") and arguments.get("across_heads") and tensor.dim() >= 2
    if spans_heads and tensor.shape[-2] != 1 and tensor.stride(-2) != tensor.shape[-1]:
        return False
    return name not in ("mean", "rstd") and _last_stride(tensor) == 1


def as_views(
    inputs: Mapping[str, Tensor | None], attrs: Mapping[str, Any]
) -> tuple[list[Tensor | Span | None], list[int]]:
    """The inputs to pass, and `views`. CANN copies a strided input that is left as it is."""
    arguments = {**inputs, **attrs}
    passed: list[Tensor | Span | None] = []
    views: list[int] = []
    for name, tensor in inputs.items():
        if tensor is None or tensor.is_contiguous() or not _reads_in_place(name, arguments):
            passed.append(tensor)
            views.append(0)
        else:
            passed.append(Span(tensor))
            views += (tensor.dim(), *tensor.shape, *tensor.stride())
    return passed, views
