"""What the user has switched off, with ``patch(skip=...)`` or with NORMKIT_DISABLE."""

import glob
import os
import re
from fnmatch import translate
from functools import lru_cache
from typing import NamedTuple

KINDS = ("norm", "modulation", "rotary", "residual", "gate", "lora", "loss")
EVERY_KIND = frozenset(KINDS)
_SITE = re.compile(rf"(?P<module>.*)/(?P<kind>{'|'.join(KINDS)})(#\d+)?")


class Skipped(NamedTuple):
    kinds: frozenset[str]
    names: re.Pattern[str] | None
    """Matches the name of a skipped module, and of all that it holds."""
    sites: tuple[tuple[re.Pattern[str], str], ...] = ()
    """Modules, each with one kind to skip in it. The report names a site so: ``blocks.0/residual``."""

    def kinds_in(self, name: str) -> frozenset[str]:
        return (
            self.kinds.union(kind for module, kind in self.sites if module.match(name))
            if self.sites
            else self.kinds
        )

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
    sites = {entry: site for entry in entries if (site := _SITE.fullmatch(entry))}
    modules = entries - EVERY_KIND - sites.keys()
    return Skipped(
        EVERY_KIND & entries,
        _within(*modules) if modules else None,
        tuple((_within(site["module"] or "*"), site["kind"]) for site in sites.values()),
    )


def _within(*modules: str) -> re.Pattern[str]:
    return re.compile("|".join(translate(module + part) for module in modules for part in ("", ".*")))


def pattern_of(module: str) -> str:
    """With a letter in brackets, a module that is called "norm" is not taken for that kind of site."""
    return f"[{module[0]}]{glob.escape(module[1:])}" if module else ""
