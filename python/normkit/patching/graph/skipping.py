"""What the user has switched off, with ``patch(skip=...)`` or with NORMKIT_DISABLE."""

import glob
import os
import re
from fnmatch import translate
from functools import lru_cache
from typing import NamedTuple

KINDS = ("norm", "modulation", "rotary", "residual", "gate", "lora", "loss")
EVERY_KIND = frozenset(KINDS)


class Skipped(NamedTuple):
    kinds: frozenset[str]
    names: re.Pattern[str] | None
    """Matches the name of a skipped module, and of all that it holds."""

    def has(self, name: str) -> bool:
        return self.names is not None and self.names.match(name) is not None


def skipped_now(skip: tuple[str, ...] = ()) -> Skipped:
    return parse_skip(skip, os.environ.get("NORMKIT_DISABLE", ""))


def disabled_by_name() -> list[str]:
    return _entries_of(os.environ.get("NORMKIT_DISABLE", ""))


def _entries_of(setting: str) -> list[str]:
    return [] if setting in ("0", "1") else setting.replace(",", " ").split()


@lru_cache(maxsize=256)
def parse_skip(skip: tuple[str, ...], setting: str = "") -> Skipped:
    if setting == "1":
        return Skipped(EVERY_KIND, re.compile(""))
    entries = {*skip, *_entries_of(setting)}
    patterns = [translate(entry + within) for entry in entries - EVERY_KIND for within in ("", ".*")]
    return Skipped(EVERY_KIND & entries, re.compile("|".join(patterns)) if patterns else None)


def pattern_of(module: str) -> str:
    """With a letter in brackets, a module that is called "norm" is not taken for that kind of site."""
    return f"[{module[0]}]{glob.escape(module[1:])}" if module else ""
