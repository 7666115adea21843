"""What normkit.patch returns."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn


@dataclass(repr=False)
class PatchReport:
    """What the training steps have run. The patched model keeps it up to date, so read it after a step.

    A training step is a call with gradients on. Until there has been one, this tells of the other calls.
    Norms are named as by ``model.named_modules()``, and other sites as ``blocks.0/residual``. A norm that
    runs as one kernel anyway, with nothing to fuse with it, is left out.
    """

    fused: dict[str, str] = field(default_factory=dict)
    """Each site that has been fused in every step, with the expression that runs as one operator."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Each site that has run unfused in any step, with the reason."""
    advice: str | None = None
    """The next thing to try, if there is one."""
    evaluation: "PatchReport | None" = None
    """The same for the calls without gradients, once there has been one."""
    _trained: bool = field(default=False, compare=False)
    _warned: bool = field(default=False, compare=False)

    @property
    def kinds(self) -> Counter[str]:
        """How many sites run each expression."""
        return Counter(self.fused.values())

    @property
    def has_seen_a_step(self) -> bool:
        return self._trained

    def sections(self, training: bool) -> list["PatchReport"]:
        """Where a call's sites are to be noted."""
        if not training:
            self.evaluation = self.evaluation or PatchReport()
            return [self.evaluation] if self._trained else [self.evaluation, self]
        if not self._trained and self.evaluation is not None:
            self.skipped = {
                name: why for name, why in self.skipped.items() if name not in self.evaluation.skipped
            }
            self.fused, self.advice = {}, self.advice if self.skipped else None
        self._trained = True
        return [self]

    def note(self, name: str, fused_as: str | None, obstacle: str | None, advice: str | None = None) -> None:
        if obstacle is not None:
            self.fused.pop(name, None)
            self.skipped.setdefault(name, obstacle)
            self.advice = advice or self.advice
        elif fused_as is not None and name not in self.skipped:
            self.fused[name] = fused_as

    def forget(self, module: str) -> None:
        """Drop the sites of a module and of all that it holds."""
        for sites in (self.fused, self.skipped):
            for name in [name for name in sites if re.match(re.escape(module) + "($|[./#])", name)]:
                del sites[name]
        if self.evaluation is not None:
            self.evaluation.forget(module)

    def warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"{message}. The report that patch returned lists all such sites."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"the report has no {name!r}; patch changes the model in place")

    def __repr__(self) -> str:
        lines = [f"normkit: {len(self.fused)} sites fused, {len(self.skipped)} skipped"]
        if self.evaluation is not None and not self._trained:
            lines[0] += ", in calls without gradients"
        elif not self._trained:
            lines[0] += ", before any step; a step under torch.compile is not reported"
        for expression, count in self.kinds.most_common():
            names = [name for name, kind in self.fused.items() if kind == expression]
            lines += [f"  fused {expression}: {count}", *(f"    {label}" for label in _folded(names))]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, given in self.skipped.items() if given == reason]
            lines += [f"  skipped {label}: {reason}" for label in _folded(names)]
        return "\n".join([*lines, f"  next: {self.advice}"] if self.advice else lines)


def label_of(name: str) -> str:
    """One label for the same site of all the blocks in a list."""
    return re.sub(r"(?<![^.])\d+(?![^./])", "*", name)


def _folded(names: list[str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(label_of(name), []).append(name)
    return [
        members[0] if len(members) == 1 else f"{label} ({len(members)})" for label, members in groups.items()
    ]
