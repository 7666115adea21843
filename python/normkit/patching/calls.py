"""One call of a patched module: whether it is traced, and what cuts it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from normkit._torch_internals import MISSING, dynamo
from normkit._torch_internals.eager import current_autograd_number, hidden_from_dynamo, is_followed
from normkit._torch_internals.modules import descendants, forwards_or_cuts
from normkit.functional.rms_norm import rms_norm
from normkit.patching import blocks
from normkit.patching.choice_log import ChoiceLog
from normkit.patching.frames import Call, Layout
from normkit.patching.graph.fusion import Finding
from normkit.patching.graph.skipping import skipped_now
from normkit.patching.operands import KERNEL_DEVICES, has_kernel, is_kept_anyway, is_ordinary
from normkit.patching.report import PatchReport
from normkit.patching.running import watch_input
from normkit.patching.scope import OFF, Scope

_DIRECT = "direct"


class TracedCalls:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.active, self.name, self.scope = module, True, "", Scope(PatchReport())
        self.in_place = False
        """Whether code around it, in the same block, may change a tensor in place."""
        self.choices = ChoiceLog()
        self.shown: set[object] = set()
        """The outcomes that the report has been told of."""

    def remove(self) -> None:
        self.active = False

    @hidden_from_dynamo
    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """``function(module, *args, **kwargs)``, once."""
        try:
            if MISSING:
                raise AttributeError(f"it lacks torch.{MISSING[0]}")
            if (repeated := current_autograd_number()) is None:
                self.choices.record(choice := self._choose(function, args, kwargs))
            else:
                choice = self.choices.made_for(repeated)
            call = Call(self, choice, args, kwargs) if type(choice) is Layout else None
        except AttributeError as error:
            choice = call = self._fall_back(f"normkit cannot trace with torch {torch.__version__}: {error}")
        if call is None:
            return self._rms_norm(*args) if choice is _DIRECT else function(self.module, *args, **kwargs)
        result = call.run(function, args, kwargs)
        if (outcome := (torch.is_grad_enabled(), *call.graphs)) not in self.shown:
            self.scope.note_call(self.module, self.name, call)
            self.shown.add(outcome)
        if call.obstacle is not None:
            self._fall_back(call.obstacle)
        return result

    def _choose(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """This depends on the call and the model as it is now. None stands for the stock code."""
        if not self.active:
            self.remove()
            return None
        module, skipped, stock = (
            self.module,
            skipped_now(self.scope.skip),
            getattr(function, "__wrapped__", None),
        )
        # An exporter or a torch.func transform needs the stock code, and torch's layer norm is one kernel.
        if stock is nn.LayerNorm.forward or is_followed() or skipped.has(self.name):
            return None
        for given in (*args, *kwargs.values()):
            if isinstance(given, Proxy | Tensor) and not (
                is_ordinary(given) and (given.is_cpu or given.device.type in KERNEL_DEVICES)
            ):
                kind = type(given).__name__
                is_exported = isinstance(given, Proxy) or kind.startswith(("Fake", "Functional"))
                return None if is_exported else self._fall_back(f"no kernel takes a {kind} on {given.device}")
        if stock is nn.RMSNorm.forward and len(args) == 1 and is_ordinary(args[0]) and has_kernel(args[0]):
            shape: Any = module.normalized_shape
            is_wanted = "norm" not in skipped.kinds_in(self.name)
            return _DIRECT if is_wanted and args[0].shape[-len(shape) :] == shape else None
        if dynamo.is_dynamo_off():
            return self._fall_back(OFF)
        if dynamo.has_own_dynamo(function):
            return self._fall_back(
                "its forward has a decorator of torch.compiler's, which decides how it runs"
            )
        parts = forwards_or_cuts(module)
        if skipped.names is not None:
            left = {part for name, part in module.named_modules(prefix=self.name) if skipped.has(name)}
            pairs = zip(descendants(module), parts, strict=True)
            parts = tuple(None if part in left else kind for part, kind in pairs)
        paths = [path for path, _ in module.named_modules()] if skipped.sites else ()
        sites = tuple((path, skipped.kinds_in(blocks.join(self.name, path))) for path in paths)
        layout = Layout(type(module), parts, module.training, skipped.kinds, sites, self.in_place)
        if self.scope.failures and (reason := Call(self, layout, args, kwargs).exhausted()):
            return self._fall_back(reason)
        return layout

    def _rms_norm(self, x: Tensor) -> Tensor:
        """The maths of ``torch.nn.RMSNorm`` is known, so it needs no Dynamo."""
        norm: Any = self.module
        if torch.is_grad_enabled() and (x.is_inference() or self.in_place):
            x = x.clone()
        result = rms_norm(
            x, norm.normalized_shape, norm.weight, None if norm.eps is None else float(norm.eps)
        )
        self._note(Finding((), "norm", "norm(x)"))
        return result if is_kept_anyway(x) else watch_input(result, x, self.name)

    def _fall_back(self, reason: str) -> Any:
        """Chooses the stock code for the module's own lines. Its parts are still traced, one by one."""
        self._note(Finding((), "norm", obstacle=reason))
        return None

    def _note(self, finding: Finding) -> None:
        if (outcome := (torch.is_grad_enabled(), finding)) not in self.shown:
            self.shown.add(outcome)
            if blocks.holds_a_norm(self.module) or self.name.endswith("loss"):
                self.scope.note(self.module, self.name, [("", finding)])
