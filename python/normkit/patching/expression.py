"""A norm, and what has been applied to it so far, written down instead of computed."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._torch_internals import version_of
from normkit.ops.row_norm import ROW_NORM
from normkit.patching.recognition import PlainNorm
from normkit.patching.sites import Ending

Operands = dict[str, Tensor]


@dataclass(frozen=True)
class Site:
    """One norm of one model that is known to be modulated."""

    name: str
    """As ``FluxTransformerBlock.norm2``."""
    caller: str
    """The Python module whose code calls the norm and modulates the result."""
    ending: Ending


class Expression(NamedTuple):
    """``norm(x)``, ``norm(x) * scale`` or ``norm(x) * scale + shift``."""

    site: Site
    norm: PlainNorm
    stock_norm: Callable[[Operands], Tensor]
    """The module's own forward."""
    note_skipped: Callable[[str], None]
    operands: Operands
    """x, and those of weight, bias, scale and shift that are present."""
    versions: dict[str, int]
    dtype: torch.dtype
    """The dtype that the stock code gives this expression."""
    grad_enabled: bool
    autocast_dtype: torch.dtype | None
    must_fuse: bool
    """In a recomputation: the first run was fused, so this one is too, even if a new hook reads the norm."""

    @property
    def x(self) -> Tensor:
        return self.operands["x"]

    def with_operand(self, name: str, operand: Tensor) -> "Expression":
        return self._replace(
            operands={**self.operands, name: operand},
            versions={**self.versions, name: version_of(operand)},
            dtype=torch.promote_types(self.dtype, operand.dtype),
        )

    def of_rows(self, index: Any) -> "Expression":
        """The same norm of a slice of x, which shares x's version."""
        return self._replace(operands={**self.operands, "x": self.x[index]})

    def cast_like(self, source: Tensor) -> "Expression":
        """``.type_as(source)``. Where x is ``source.float()``, read the source and let the copy go."""
        self._check_unchanged()
        narrow = self.with_operand("x", source) if _is_upcast_of(self.x, source) else self
        return narrow._replace(dtype=source.dtype)

    def run_fused(self) -> Tensor:
        self._check_unchanged()
        x, get = self.x, self.operands.get
        scale, shift = _with_rank_of(x, get("scale")), _with_rank_of(x, get("shift"))
        # The caller has added the 1 to scale already.
        options = self.norm.eps, self.norm.norm, 0.0, self.dtype
        out: Tensor = ROW_NORM(x, None, None, scale, shift, get("weight"), get("bias"), *options)[0]
        return out

    def run_stock(self, stand_ins: Operands | None = None) -> Tensor:
        """What the unpatched code computes, under the autocast that held when the norm was called."""
        self._check_unchanged()
        operands = stand_ins or self.operands
        with torch.autocast(self.x.device.type, self.autocast_dtype, self.autocast_dtype is not None):
            value = self.stock_norm(operands)
            if "scale" in operands:
                value = value * operands["scale"]
            return value + operands["shift"] if "shift" in operands else value

    def note_unfused(self) -> None:
        reason = "its output was used in an unexpected way"
        self.note_skipped(reason)
        warnings.warn(f"normkit left {self.site.name} unfused: {reason}", RuntimeWarning, stacklevel=1)

    def _check_unchanged(self) -> None:
        for name, operand in self.operands.items():
            if version_of(operand) != self.versions[name]:
                raise RuntimeError(
                    f"{name} of {self.site.name} was changed in place before the fused norm could read it; "
                    "call normkit.unpatch on the module that does this"
                )


def _with_rank_of(x: Tensor, operand: Tensor | None) -> Tensor | None:
    return (
        operand
        if operand is None or operand.dim() == x.dim()
        else operand[(None,) * (x.dim() - operand.dim())]
    )


def _is_upcast_of(x: Tensor, source: Tensor) -> bool:
    """Read from the autograd graph, which exists just when the copy would be kept for backward."""
    cast = x.grad_fn
    if cast is None or cast.name() != "ToCopyBackward0" or not source.requires_grad:
        return False
    if x.dtype != torch.float32 or x.device != source.device:
        return False
    origin, output_number = cast.next_functions[0]
    if source.grad_fn is None:
        return getattr(origin, "variable", None) is source
    return origin is source.grad_fn and output_number == source.output_nr
