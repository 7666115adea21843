"""The norm classes that can be patched, and the subclass that a patched norm becomes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from normkit._torch_internals import transforms_active
from normkit.patching.deferred import defer, is_ordinary
from normkit.patching.expression import Expression, Site
from normkit.patching.graph_pass import fuse_current_graph
from normkit.patching.modulation import fits_rows, has_kernel
from normkit.patching.sites import full_name
from normkit.patching.torch_internals import has_global_hooks, has_hooks, version_of


@dataclass(frozen=True)
class _Kind:
    norm: str
    result_dtype: Callable[[Tensor, Tensor | None], torch.dtype]
    """The dtype of the stock module's output, given x and the weight."""


def _layer_norm_dtype(x: Tensor, weight: Tensor | None) -> torch.dtype:
    # torch_npu's autocast runs layer_norm in float32; the CPU's leaves it alone.
    return torch.float32 if not x.is_cpu and torch.is_autocast_enabled(x.device.type) else x.dtype


def _diffusers_rms_dtype(x: Tensor, weight: Tensor | None) -> torch.dtype:
    # On an NPU it calls npu_rms_norm, whose result a float32 weight does not widen.
    return x.dtype if weight is None or (weight.dtype == torch.float32 and not x.is_cpu) else weight.dtype


_KINDS = {
    "torch.nn.modules.normalization.LayerNorm": _Kind("layer", _layer_norm_dtype),
    "normkit.nn.layer_norm.LayerNorm": _Kind("layer", _layer_norm_dtype),
    "diffusers.models.normalization.FP32LayerNorm": _Kind("layer", lambda x, _: x.dtype),
    "diffusers.models.normalization.RMSNorm": _Kind("rms", _diffusers_rms_dtype),
}


class PatchedNorm(nn.Module):
    """Mixed into a norm's class. Parameters, buffers and the class's name stay as they were."""

    normkit_stock_class: type[nn.Module]
    normkit_site: Site | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            fuse_current_graph()
        elif self.normkit_site is not None and len(args) == 1 and not kwargs:
            expression = _write_down(self, self.normkit_site, args[0], sys._getframe(1))
            if expression is not None:
                return defer(expression)
        return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one is made at run time.
        return _new_patched_norm, (self.normkit_stock_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def stock_class(norm: nn.Module) -> type:
    """The norm's class before it was patched."""
    stock: type = vars(type(norm)).get("normkit_stock_class", type(norm))
    return stock


def can_defer(norm: nn.Module) -> bool:
    """Whether what the norm's class computes is known. That of a subclass is not."""
    return full_name(stock_class(norm)) in _KINDS


def can_patch(norm: nn.Module) -> bool:
    return can_defer(norm) or stock_class(norm) is nn.RMSNorm


def patch_norm(norm: Any, site: Site | None) -> None:
    """Without a site the norm stays plain in eager mode, and only asks for the graph pass."""
    norm.__class__ = _patched_class(stock_class(norm))
    norm.normkit_site = site


def unpatch_norm(norm: nn.Module) -> None:
    vars(norm).pop("normkit_site", None)
    norm.__class__ = stock_class(norm)


@cache
def _patched_class(stock: type) -> type[nn.Module]:
    return type(stock.__name__, (PatchedNorm, stock), {"normkit_stock_class": stock, "__module__": __name__})


def _new_patched_norm(stock: type) -> nn.Module:
    return object.__new__(_patched_class(stock))


def _write_down(norm: Any, site: Site, x: Any, frame: FrameType) -> Expression | None:
    """The norm of x as an expression, or None if this call must take the plain path."""
    if not is_ordinary(x) or not has_kernel(x) or transforms_active() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return None
    if has_hooks(norm) or has_global_hooks() or _calling_module(frame) != site.caller:
        return None
    weight, bias = norm.weight, norm.bias
    affine = {name: value for name, value in (("weight", weight), ("bias", bias)) if value is not None}
    if not all(is_ordinary(value) and value.dim() == 1 and fits_rows(value, x) for value in affine.values()):
        return None
    if getattr(norm, "normalized_shape", x.shape[-1:]) != x.shape[-1:]:
        return None
    stock = norm.normkit_stock_class
    kind, device, operands = _KINDS[full_name(stock)], x.device.type, {"x": x, **affine}

    def stock_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
        # The module may hold other parameters by the time that this runs (FSDP, functional_call).
        return stock.forward(SimpleNamespace(**{**vars(norm), "weight": weight, "bias": bias}), x)

    return Expression(
        site=site,
        norm=kind.norm,
        eps=norm.eps,
        stock_norm=stock_norm,
        operands=operands,
        versions={name: version_of(operand) for name, operand in operands.items()},
        dtype=kind.result_dtype(x, weight),
        grad_enabled=torch.is_grad_enabled(),
        autocast_dtype=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
    )


def _calling_module(frame: FrameType | None) -> str | None:
    """Who called the norm. Only the code in the table gets a Deferred: no wrapper, override or user."""
    while frame is not None and frame.f_globals.get("__name__") == nn.Module.__module__:
        frame = frame.f_back
    return None if frame is None else frame.f_globals.get("__name__")
