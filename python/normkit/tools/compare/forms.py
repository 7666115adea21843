"""Switches a model between its stock form and its patched one, and in the end leaves it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from normkit.patching import PatchReport, patch, unpatch
from normkit.patching.forward import PatchedForward, patched_forward
from normkit.patching.model_loss import LOSS_SETTING, traced_loss
from normkit.patching.scope import Scope


class Forms:
    """Holds the patch that a model has now, so that it can be lifted and put back."""

    def __init__(self, model: nn.Module, report: PatchReport) -> None:
        self.model, self.report = model, report
        modules = [*model.modules(), *filter(None, map(traced_loss, model.modules()))]
        forwards = [forward for forward in map(patched_forward, modules) if forward and forward.active]
        self._own_scopes = {forward: forward.scope for forward in forwards}
        self._trial_scopes = {scope: Scope(self.report, scope.skip) for scope in self._own_scopes.values()}
        self._settings = [
            (vars(module), name, vars(module)[name])
            for module in modules
            for name in (LOSS_SETTING, "train")
            if name in vars(module)
        ]
        self.names = [forward.name for forward in forwards]
        """Of the modules that are traced, each before its parts."""

    def unpatch(self) -> None:
        # The user's report is not to hear of this.
        for forward in self._own_scopes:
            forward.scope = Scope(PatchReport())
        unpatch(self.model)

    def patch(self) -> None:
        self._install({forward: self._trial_scopes[scope] for forward, scope in self._own_scopes.items()})

    def patch_but(self, skips: dict[str, list[str]]) -> None:
        """For each block, by its name, more to skip in it. These runs go into no report."""
        scopes = {}
        for forward, scope in self._own_scopes.items():
            more = next((skips[block] for block in skips if is_within(forward.name, block)), [])
            scopes[forward] = Scope(PatchReport(), (*scope.skip, *more))
        self._install(scopes)

    def restore(self) -> None:
        self._install(self._own_scopes)

    def _install(self, scopes: dict[PatchedForward, Scope]) -> None:
        for forward, scope in scopes.items():
            forward.install(forward.name, scope, forward.in_place)
        for attributes, name, value in self._settings:
            attributes[name] = value


def is_within(site: str, module: str) -> bool:
    return not module or site == module or site.startswith((f"{module}.", f"{module}/", f"{module}#"))


@contextmanager
def both_forms(model: nn.Module) -> Iterator[Forms]:
    """The block starts with the stock form."""
    forms = as_given = Forms(model, PatchReport())
    try:
        if not as_given.names:
            report = patch(model)
            forms = Forms(model, report)
        forms.unpatch()
        yield forms
    finally:
        forms.unpatch()
        as_given.restore()
