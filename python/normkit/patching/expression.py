"""A norm, and what has been applied to it so far, written down instead of computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from normkit.patching.modulation import norm_and_modulate
from normkit.patching.sites import Ending
from normkit.patching.torch_internals import version_of

Operands = dict[str, Tensor]


@dataclass(frozen=True)
class Site:
    """One norm of one model that is known to be modulated."""

    name: str
    """As ``FluxTransformerBlock.norm2``."""
    caller: str
    """The Python module whose code calls the norm and modulates the result."""
    ending: Ending


@dataclass(frozen=True)
class Expression:
    """``norm(x)``, ``norm(x) * scale`` or ``norm(x) * scale + shift``."""

    site: Site
    norm: str
    eps: float
    stock_norm: Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
    """The module's own forward, given x, weight and bias."""
    operands: Operands
    """x, and those of weight, bias, scale and shift that are present."""
    versions: dict[str, int]
    dtype: torch.dtype
    """The dtype that the stock code gives this expression."""
    grad_enabled: bool
    autocast_dtype: torch.dtype | None

    @property
    def x(self) -> Tensor:
        return self.operands["x"]

    def with_operand(self, name: str, operand: Tensor) -> "Expression":
        return replace(
            self,
            operands={**self.operands, name: operand},
            versions={**self.versions, name: version_of(operand)},
            dtype=torch.promote_types(self.dtype, operand.dtype),
        )

    def of_rows(self, index: Any) -> "Expression":
        """The same norm of a slice of x, which shares x's version."""
        return replace(self, operands={**self.operands, "x": self.x[index]})

    def cast_like(self, source: Tensor) -> "Expression":
        """``.type_as(source)``. Where x is ``source.float()``, read the source and let the copy go."""
        self._check_unchanged()
        narrow = self.with_operand("x", source) if _is_upcast_of(self.x, source) else self
        return replace(narrow, dtype=source.dtype)

    def run_fused(self) -> Tensor:
        self._check_unchanged()
        shift, weight, bias = map(self.operands.get, ("shift", "weight", "bias"))
        scale = self.operands["scale"]  # The caller has added the 1 already.
        return norm_and_modulate(self.x, scale, shift, weight, bias, self.eps, self.norm, 0.0, self.dtype)

    def run_stock(self, stand_ins: Operands | None = None) -> Tensor:
        """What the unpatched code computes, under the autocast that held when the norm was called."""
        self._check_unchanged()
        operands = stand_ins or self.operands
        with torch.autocast(self.x.device.type, self.autocast_dtype, self.autocast_dtype is not None):
            value = self.stock_norm(operands["x"], operands.get("weight"), operands.get("bias"))
            if "scale" in operands:
                value = value * operands["scale"]
            return value + operands["shift"] if "shift" in operands else value

    def _check_unchanged(self) -> None:
        for name, operand in self.operands.items():
            if version_of(operand) != self.versions[name]:
                raise RuntimeError(
                    f"{name} of {self.site.name} was changed in place before the fused norm could read it; "
                    "call normkit.unpatch on the module that does this"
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
