"""Installs as a user makes them, outside the checkout. They build what is committed, and need PyPI."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
RANKS = 4
ONE_RANK = """
import sys, torch, normkit
assert normkit.__file__.startswith(sys.argv[1])
x = torch.tensor([[3.0, -3, 3, -3]])
for backend, device in (("cpu", "cpu"), ("sim", "cpu"), ("cpu", "npu")):
    with normkit.use_backend(backend):
        torch.testing.assert_close(normkit.layer_norm(x.to(device), 4, eps=0.0).cpu(), x / 3)
"""


def run(*command, cwd, check=True, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "ASCEND_HOME_PATH")}
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**inherited, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == check, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def git_url(clone):
    return f"git+{clone.as_uri()}"


@pytest.fixture(scope="module")
def sdist(clone):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=clone)
    return next(clone.glob("dist/normkit-*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(clone):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ".", cwd=clone)
    # Nothing may still depend on the place where it was built.
    shutil.rmtree(clone / "build")
    return next(clone.glob("dist/normkit-*.whl"))


def new_environment(folder):
    """Its bin folder. It borrows torch and pip from this environment, which spares gigabytes of download."""
    venv.create(folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_verify_passes_after_installing(source, request, tmp_path):
    programs = new_environment(tmp_path / "an environment")
    run(programs / "python", "-m", "pip", "install", request.getfixturevalue(source), cwd=tmp_path)
    report = run(programs / "normkit", "verify", "--shape=2,5,3,16", "--dtype=bf16", cwd=tmp_path)
    assert all(word in report for word in ("cpu", "sim", "ada_layer_norm_grad", "PASSED"))


def test_the_wheel_has_its_licence_and_is_marked_as_typed(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "normkit/py.typed" in names
    assert any(name.endswith("dist-info/licenses/LICENSE") for name in names)


def test_ranks_start_at_once_from_a_read_only_copy(wheel, tmp_path):
    unpacked, script = tmp_path / "site", tmp_path / "rank.py"
    zipfile.ZipFile(wheel).extractall(unpacked)
    script.write_text(ONE_RANK)
    compiler, compiles = tmp_path / "counting-c++", tmp_path / "compiles"
    compiler.write_text(f'#!/bin/sh\necho compile >> {compiles}\nexec c++ "$@"\n')
    compiler.chmod(0o755)

    def modification_times():
        return {path: path.stat().st_mtime_ns for path in unpacked.rglob("*")}

    def rank(_):
        settings = {
            "NORMKIT_CACHE_DIR": tmp_path / "cache",
            "NORMKIT_STRICT": 1,
            "CXX": compiler,
            "PYTHONDONTWRITEBYTECODE": 1,
        }
        command = sys.executable, "-m", "normkit", "run", script, unpacked
        return run(*command, cwd=tmp_path, PYTHONPATH=unpacked, **settings)

    # Permissions do not bind root, so the files are compared as well.
    before = modification_times()
    run("chmod", "-R", "a-w", unpacked, cwd=tmp_path)
    with ThreadPoolExecutor(RANKS) as pool:
        printed = list(pool.map(rank, range(RANKS)))
    # Each rank says why it waits, and each of the two libraries is compiled once.
    assert all("compiling the native call path" in text for text in printed)
    assert compiles.read_text().split() == ["compile"] * 2
    assert modification_times() == before


def test_a_missing_compiler_is_named(sdist, tmp_path):
    programs = new_environment(tmp_path / "environment")
    (programs / "make").symlink_to(shutil.which("make"))
    command = programs / "python", "-m", "pip", "install", sdist
    assert "normkit needs a C++17 compiler" in run(*command, cwd=tmp_path, check=False, PATH=programs, CXX="")


def test_the_manuals_offline_install_changes_no_other_package(clone, tmp_path):
    pip = new_environment(tmp_path / "environment") / "python", "-m", "pip"
    before = set(run(*pip, "list", "--format=freeze", cwd=tmp_path).splitlines())
    run(*pip, "download", "--dest", "tools", "setuptools>=77", "cmake", cwd=tmp_path)
    offline = "--no-deps", "--no-index", "--find-links", "tools"
    run(*pip, "install", *offline, "-v", clone, cwd=tmp_path, NORMKIT_BUILD="cpu")
    after = set(run(*pip, "list", "--format=freeze", cwd=tmp_path).splitlines())
    assert [line.partition("==")[0] for line in before ^ after] == ["normkit"]
    assert "PASSED" in run(pip[0].with_name("normkit"), "verify", "row_norm", "--dtype=bf16", cwd=tmp_path)
