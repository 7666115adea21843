"""The manual's Python samples run, and its links lead somewhere."""

import doctest
import re
import sys
from importlib import import_module

import torch
from manual import BLOCK, PAGES, ROOT, blocks_of, pages_where


def is_runnable(block):
    return block.language == "python" and not block.source


def operands():
    """What the pages' fragments take as given."""
    x, scale, shift = torch.randn(2, 5, 16), torch.randn(2, 16), torch.randn(2, 16)
    leaves = {"x": x, "scale": scale, "shift": shift}
    return {name: leaf.requires_grad_() for name, leaf in leaves.items()} | {"dy": torch.randn(2, 5, 16)}


@pages_where(is_runnable)
def test_python_samples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    samples = [block.code for block in blocks_of(page) if is_runnable(block)]
    if any("diffusers" in code for code in samples):
        # diffusers imports an installed torch_npu, which needs CANN.
        monkeypatch.setitem(sys.modules, "torch_npu", None)
        import_module("diffusers")
    namespace = operands()
    for code in samples:
        if code.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(code, namespace, page.name, str(page), 0)
            assert doctest.DocTestRunner().run(test).failed == 0
        else:
            exec(compile(code, str(page), "exec"), namespace)


@pages_where(lambda block: block.source)
def test_excerpts_are_in_their_files(page):
    for block in blocks_of(page):
        if block.source:
            lines = {line.strip() for line in (ROOT / block.source).read_text().splitlines()}
            missing = [line for line in block.code.splitlines() if line.strip() not in lines | {""}]
            assert not missing, f"not in {block.source}"


@pages_where(lambda block: True)
def test_no_block_escapes_these_checks(page):
    for block in blocks_of(page):
        assert block.source or block.language in ("python", "sh", "text"), block.code


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    reached_from_readme = set()
    for page in PAGES:
        prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to {path}#{anchor}"
            if page.name == "README.md":
                reached_from_readme.add(target)
    assert set(PAGES) - reached_from_readme == {ROOT / "README.md"}
