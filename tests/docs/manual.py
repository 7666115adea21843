"""The manual's pages and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(?:<!-- excerpt: (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    source: str
    language: str
    code: str


def blocks_of(page):
    return [Block(*found) for found in BLOCK.findall(page.read_text(encoding="utf-8"))]


def pages_where(wanted):
    pages = [page for page in PAGES if any(map(wanted, blocks_of(page)))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)
