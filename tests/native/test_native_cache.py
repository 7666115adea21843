"""When the native call path is compiled, and what becomes of a failed build."""

import ctypes
import fcntl
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest

from normkit import native
from normkit.native import build, loading


class Compiler:
    """A script that counts its runs. It writes a real library, or fails."""

    def __init__(self, folder):
        self.program, self._runs, self.broken = folder / "compiler", folder / "runs", folder / "broken"
        self._runs.touch()
        self.program.write_text(
            f"#!/bin/sh\necho run >> {self._runs}\n"
            f"if [ -e {self.broken} ]; then echo 'error: no such header' >&2; exit 1; fi\n"
            'while [ "$1" != -o ]; do shift; done\n'
            f'echo "int answer() {{ return 42; }}" | {shutil.which("cc")} -shared -x c - -o "$2"\n'
        )
        self.program.chmod(0o755)

    @property
    def runs(self):
        return len(self._runs.read_text().split())


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    compiler = Compiler(tmp_path)
    monkeypatch.setenv("CXX", str(compiler.program))
    monkeypatch.setenv("NORMKIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NORMKIT_LAUNCHER", raising=False)
    monkeypatch.setattr(native, "_outcomes", {})
    monkeypatch.setattr(loading, "serve_cpu", lambda path: compiler.served.append(ctypes.CDLL(path).answer()))
    compiler.served = []
    return compiler


def test_a_cpu_call_uses_the_library_once_it_is_there_and_compiles_nothing(compiler, capsys):
    native.load("cpu")
    assert (compiler.runs, compiler.served, capsys.readouterr().err) == (0, [], "")
    assert "normkit build" in native.status("cpu")
    assert native.build_now() == native.build_now()
    assert capsys.readouterr().err.count("compiling") == compiler.runs == 1
    native.load("cpu")
    assert (compiler.served, native.status("cpu")) == ([42], None)


def test_the_variable_forbids_or_demands_it(compiler, monkeypatch):
    monkeypatch.setenv("NORMKIT_LAUNCHER", "fast")
    with pytest.raises(ValueError, match=r"NORMKIT_LAUNCHER.*'fast'"):
        native.load("cpu")
    for launcher, served in (("native", [42]), ("ctypes", [])):
        monkeypatch.setenv("NORMKIT_LAUNCHER", launcher)
        native._outcomes.clear()
        compiler.served.clear()
        native.load("cpu")
        assert compiler.served == served


def test_a_failed_compile_leaves_nothing_behind_and_is_tried_again(compiler, monkeypatch):
    compiler.broken.touch()
    monkeypatch.setenv("NORMKIT_LAUNCHER", "native")
    with pytest.raises(native.CompileFailed, match=r"did not compile:\n.*no such header"):
        native.load("cpu")
    compiler.broken.unlink()
    native.load("cpu")
    assert compiler.served == [42]
    assert sorted(file.suffix for file in build.call_path().path.parent.iterdir()) == [".lock", ".so"]


def test_a_rank_that_waited_for_a_failed_compile_does_not_repeat_it(compiler):
    path = build.call_path().path
    path.parent.mkdir()
    with path.with_suffix(".lock").open("w") as other_rank:
        flock = fcntl.flock
        flock(other_rank, fcntl.LOCK_EX)

        def end_the_other_before_waiting(file, kind):
            if not kind & fcntl.LOCK_NB:
                flock(other_rank, fcntl.LOCK_UN)
            flock(file, kind)

        with (
            mock.patch.object(fcntl, "flock", end_the_other_before_waiting),
            pytest.raises(native.CompileFailed, match="another process"),
        ):
            native.build_now()
    assert compiler.runs == 0


def test_an_npu_call_warns_once_of_a_failed_compile_and_goes_on(compiler, monkeypatch):
    compiler.broken.touch()
    monkeypatch.setattr(native, "_libraries", lambda device: [build.call_path()])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        native.load("npu")
        native.load("npu")
    (warning,) = caught
    assert "no such header" in str(warning.message)
    assert "no such header" in native.status("npu")


def test_no_home_folder_is_needed_if_the_cache_is_named(compiler, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with mock.patch.object(Path, "home", side_effect=RuntimeError("Could not determine home directory.")):
        assert native.build_now()[0].is_file()
        monkeypatch.delenv("NORMKIT_CACHE_DIR")
        native.load("cpu")
        with pytest.raises(native.CompileFailed, match="set NORMKIT_CACHE_DIR"):
            native.build_now()
    monkeypatch.setenv("NORMKIT_CACHE_DIR", "/dev/null/cache")
    with pytest.raises(native.CompileFailed, match="NORMKIT_CACHE_DIR"):
        native.build_now()
