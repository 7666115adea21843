"""What normkit.patch returns."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass, field

NORM = "norm(x)"


@dataclass(repr=False)
class PatchReport:
    """What is fused and what is not. The patched model keeps it up to date, so read it after a step.

    Norms are named as by ``model.named_modules()``, and other sites as ``blocks.0/residual``. A norm that
    runs as one kernel anyway, with nothing known to fuse with it, is left out.
    """

    fused: dict[str, str]
    """Each fused site, with the expression that runs as one operator."""
    skipped: dict[str, str]
    """Each site that is not fused, with the reason."""
    advice: str | None = None
    """The next thing to try, if there is one."""
    _warned: bool = field(default=False, compare=False)

    @property
    def kinds(self) -> Counter[str]:
        """How many sites run each expression."""
        return Counter(self.fused.values())

    def note_fused(self, name: str, expression: str | None) -> None:
        """With no expression, the site needs no fusing."""
        if expression is None:
            self.fused.pop(name, None)
        else:
            self.fused[name] = expression
            self.skipped.pop(name, None)

    def note_skipped(self, name: str, reason: str) -> None:
        self.fused.pop(name, None)
        self.skipped[name] = reason

    def forget(self, name: str) -> None:
        self.fused.pop(name, None)
        self.skipped.pop(name, None)

    def warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{message}. The report that patch returned lists all such sites.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __repr__(self) -> str:
        lines = [f"normkit: {len(self.fused)} sites fused, {len(self.skipped)} skipped"]
        for expression, count in self.kinds.most_common():
            names = [name for name, kind in self.fused.items() if kind == expression]
            lines += [f"  fused {expression}: {count}", *(f"    {label}" for label in _folded(names))]
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, given in self.skipped.items() if given == reason]
            lines += [f"  skipped {label}: {reason}" for label in _folded(names)]
        return "\n".join([*lines, f"  next: {self.advice}"] if self.advice else lines)


def _folded(names: list[str]) -> list[str]:
    """One label for the same site of all the blocks in a list."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<![^.])\d+(?![^./])", "*", name), []).append(name)
    return [
        members[0] if len(members) == 1 else f"{label} ({len(members)})" for label, members in groups.items()
    ]
