"""The manual agrees with the source, and each Chinese page with its English one."""

import re
from runpy import run_path
from types import SimpleNamespace

import pytest
import torch
from manual import BLOCK, PAGES, ROOT, blocks_of
from torch.nn import functional

import normkit
from normkit.tools.virtual.npu_formulas import FORMULAS

DOCS = ROOT / "docs"


def text_of(page):
    return page.read_text(encoding="utf-8")


def source():
    """The product's code, with each string that is written in pieces joined up."""
    folders = ("python", "cmake", "op_cpu", "op_graph", "op_host", "sim")
    paths = [path for name in folders for path in (ROOT / name).rglob("*") if "_native" not in path.parts]
    code = [path for path in (ROOT / "setup.py", *paths) if path.suffix in (".py", ".cpp", ".h")]
    return re.sub(r'"\n\s*f?"', "", "".join(map(text_of, code)))


def test_the_reference_is_current():
    built = run_path(str(DOCS / "build_reference.py"))["reference"]()
    assert text_of(DOCS / "reference.md") == built, "run python docs/build_reference.py"


def test_the_settings_list_every_variable_of_our_own():
    name = r"((?:NORMKIT|ASCSIM)_[A-Z_]+)"
    read = re.findall(rf'(?:environ\.get|getenv)\("{name}"', source())
    assert set(re.findall(rf"^\| `{name}`", text_of(DOCS / "settings.md"), re.MULTILINE)) == set(read)


def test_each_message_and_status_is_in_the_source():
    first_cells = re.findall(r"^\| ([^|]*)\|", text_of(DOCS / "troubleshooting.md"), re.MULTILINE)
    quoted = [quote for cell in first_cells for quote in re.findall(r"`([^`]+)`", cell)]
    assert quoted
    code = source()
    assert [quote for quote in quoted if not all(part.strip() in code for part in quote.split("..."))] == []


def test_each_replacement_gives_what_torch_npus_operator_does():
    def rms(x, gamma, epsilon=1e-6):
        return FORMULAS["npu_rms_norm"](x, gamma, epsilon)

    def add_layer_norm(x, y, gamma, beta, epsilon=1e-5, additional_output=False):
        out = functional.layer_norm(x + y, gamma.shape, gamma, beta, epsilon)
        return out, x + y if additional_output else None

    stock = SimpleNamespace(
        npu_rms_norm=rms,
        npu_gemma_rms_norm=lambda x, gamma: rms(x, 1 + gamma),
        npu_add_rms_norm=lambda x, y, gamma: (rms(x + y, gamma)[0], x + y),
        npu_add_layer_norm=add_layer_norm,
        npu_rotary_mul=FORMULAS["npu_rotary_mul"],
        npu_swiglu=FORMULAS["npu_swiglu"],
        torch=torch,
    )
    # x and y are so small that a wrong epsilon shows.
    x, y = 1e-3 * torch.randn(2, 2, 5, 3, 16)
    (gamma, beta), (cos, sin) = torch.randn(2, 16), torch.randn(2, 1, 5, 1, 16)
    names = {"x": x, "y": y, "gamma": gamma, "beta": beta, "cos": cos, "sin": sin}
    names |= {"gate": torch.randn_like(x), "up": torch.randn_like(x)}
    rows = re.findall(r"^\| `(npu_[^`]+)` \| `([^`]+)`", text_of(DOCS / "from-torch-npu.md"), re.MULTILINE)
    assert len(rows) == 10
    for theirs, ours in rows:
        torch.testing.assert_close(eval(ours, vars(normkit) | names), eval(theirs, vars(stock) | names))


@pytest.mark.parametrize("chinese", [page for page in PAGES if ".zh" in page.name], ids=lambda p: p.name)
def test_a_chinese_page_has_the_english_ones_code_links_and_figures(chinese):
    def content(page):
        code = [re.sub(r"\s*#.*", "", block.code) for block in blocks_of(page)]
        prose = BLOCK.sub("", text_of(page))
        links = {link.replace(".zh", "") for link in re.findall(r"\]\(([^)#]+)", prose)}
        return code, links, set(re.findall(r"`[^`]+`|\d+\.\d+", prose))

    assert content(chinese) == content(chinese.with_name(chinese.name.replace(".zh", "")))
