"""What normkit.patch returns."""

import re
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class PatchReport:
    """The norms that are fused in eager mode, and those that may be modulated but are not.

    Norms are named as by ``model.named_modules()``. Those known not to be modulated are left out.
    """

    fused: dict[str, str]
    """Each fused norm, with the expression that becomes one operator."""
    skipped: dict[str, str]
    """Each skipped norm, with the reason."""

    def __repr__(self) -> str:
        title = f"normkit: {len(self.fused)} norms fused, {len(self.skipped)} skipped"
        return "\n".join([title, *_lines("fused", self.fused), *_lines("skipped", self.skipped)])


def _lines(outcome: str, norms: dict[str, str]) -> list[str]:
    """One line for the same norm of all the blocks in a list."""
    groups: dict[tuple[str, str], str] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for name, detail in norms.items():
        key = re.sub(r"(?<![^.])\d+(?=\.)", "*", name), detail
        counts[key] += 1
        groups[key] = name if counts[key] == 1 else f"{key[0]} ({counts[key]})"
    return [f"  {outcome} {label}: {detail}" for (_, detail), label in groups.items()]
