"""The forward of a patched norm, in eager mode."""

import threading
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from normkit import _torch_internals
from normkit._torch_internals import has_global_hooks, has_hooks, hidden_from_dynamo, version_of
from normkit.patching.deferred import defer
from normkit.patching.expression import Expression, Site
from normkit.patching.forward import PatchedForward, is_wrapped
from normkit.patching.operands import is_ordinary
from normkit.patching.recognition import PlainNorm, Recogniser
from normkit.patching.recording import stand_in
from normkit.patching.report import NORM, PatchReport

HAS_HOOKS = "the norm has hooks, which must see its output"
# With NPU_ASD_ENABLE or PERF_DUMP_CONFIG set, torch_npu puts code of its own around Module.__call__.
_MODULE_CALL = (nn.Module.__module__, "torch_npu.utils._step", "torch_npu.asd.asd")
_STOCK, _AT_ONCE, _DEFERRED = "stock", "at once", "deferred"


class _Thread(threading.local):
    may_defer = True
    """False while Dynamo may pick up any frame, since it cannot trace a Deferred."""


thread = _Thread()


class NormForward(PatchedForward):
    """Runs the norm as one operator. At a known site it waits for the modulation, and takes that in too."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.recogniser = Recogniser()

    @hidden_from_dynamo
    def run(self, caller: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = vars(self.module).get("normkit_site")
        repeated = _torch_internals.current_autograd_number()
        if repeated is not None:
            choice = self.choices.made_for(repeated) or _STOCK
        else:
            self.choices.record(choice := self._choose(site, caller))
        if choice == _STOCK or len(args) != 1 or kwargs or not is_ordinary(args[0]) or is_watched():
            return self.stock(*args, **kwargs)
        (x,) = args
        if choice == _AT_ONCE and type(self.module).forward is nn.LayerNorm.forward:
            return self.stock(x)
        plan, tensors = self.recogniser.plan(self.module, x)
        if choice == _DEFERRED and site is not None and plan is not None and plan.plain is not None:
            self.report.note_fused(self.name, site.ending.value)
            return defer(self._write_down(site, plan.plain, x, tensors, repeated is not None))
        if plan is None:
            self.report.note_skipped(
                self.name, f"no kernel computes it for {x.dtype} {list(x.shape)} on {x.device}"
            )
        elif site is None:
            self.report.note_fused(self.name, plan.fused and NORM)
        return self.stock(x) if plan is None or plan.fused is None else plan.fused(x, *tensors.values())

    def _choose(self, site: Site | None, caller: FrameType | None) -> str:
        if not self.active:
            self.remove()
            return _STOCK
        if site is None or not thread.may_defer:
            return _AT_ONCE
        if has_hooks(self.module) or has_global_hooks():
            self._fall_short(HAS_HOOKS)
        elif is_wrapped(self.module):
            self._fall_short(
                "its forward has been wrapped, as for offloading, and must give its output at once"
            )
        elif _calling_module(caller) == site.caller:
            return _DEFERRED
        return _AT_ONCE

    def _fall_short(self, reason: str) -> None:
        self.report.note_skipped(self.name, reason)
        self.report.warn_once(f"normkit cannot fuse the modulation of {self.name}: {reason}")

    def _write_down(
        self, site: Site, norm: PlainNorm, x: Tensor, tensors: dict[str, Tensor], repeats: bool
    ) -> Expression:
        module, device = self.module, "cpu" if x.is_cpu else "npu"
        operands = {"x": x, **{role: tensors[name] for role, name in norm.affine.items()}}

        def stock_norm(given: dict[str, Tensor]) -> Any:
            # The module may hold other parameters by the time that this runs (FSDP, functional_call).
            twin = stand_in(module, {name: given[role] for role, name in norm.affine.items()})
            return type(module).forward(twin, given["x"])

        return Expression(
            site=site,
            norm=norm,
            stock_norm=stock_norm,
            note_skipped=partial(self.report.note_skipped, self.name),
            operands=operands,
            versions={name: version_of(operand) for name, operand in operands.items()},
            dtype=norm.dtype,
            grad_enabled=torch.is_grad_enabled(),
            autocast_dtype=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            must_fuse=repeats and (has_hooks(module) or has_global_hooks()),
        )

    def remove(self) -> None:
        if not self.choices.may_be_repeated():
            vars(self.module).pop("normkit_site", None)
        super().remove()


def is_watched() -> bool:
    """Whether ``torch.jit.trace`` or a torch.func transform is following the call. They need the stock code.

    So do torch.fx and the exporters, which pass no ordinary tensors.
    """
    return torch.jit.is_tracing() or _torch_internals.transforms_active()  # type: ignore[attr-defined,no-untyped-call]


def _calling_module(caller: FrameType | None) -> str | None:
    """Who called the norm. Only the code in the table gets a Deferred: no wrapper, override or user."""
    while caller is not None and caller.f_globals.get("__name__") in _MODULE_CALL:
        caller = caller.f_back
    return None if caller is None else caller.f_globals.get("__name__")


def _new_patched_norm(stock: type[nn.Module]) -> nn.Module:
    """Pickles written by normkit 0.1.0 call this for each patched norm, and then restore its attributes."""
    norm = object.__new__(stock)
    NormForward(norm).install(stock.__name__, PatchReport({}, {}))
    return norm
