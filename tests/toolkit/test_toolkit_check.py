"""`make toolkit-check`, on a made-up toolkit whose compiler and runtime are the stand-in's."""

import importlib
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from normkit.aclnn import TOOLKIT

ROOT = Path(__file__).resolve().parents[2]


def library(path, soname, on_load):
    path.parent.mkdir(parents=True, exist_ok=True)
    source = "#include <stdio.h>\n#include <stdlib.h>\n"
    source += f"__attribute__((constructor)) static void load() {{ {on_load} }}"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "cmake")
    script = importlib.import_module("toolkit_check")
    toolkit = tmp_path / "cann"
    for name in script.REPLACEMENTS:
        library(toolkit / "lib64" / name, name, 'puts("no chip"); exit(1);')
    (toolkit / "include").symlink_to(TOOLKIT / "include")
    monkeypatch.setattr(script, "ROOT", tmp_path)
    # The package that `make build` has built, since building it again would take minutes.
    monkeypatch.setattr(script.op_package, "build_installer", lambda *_: ROOT / "build/sim/normkit.run")
    variables = {
        "ASCEND_HOME_PATH": str(toolkit),
        "LD_LIBRARY_PATH": str(TOOLKIT / "lib64"),
        # CANN's libascendcl links these two, and the stand-in's does not.
        "CXX": f"c++ -L{TOOLKIT}/lib64 -Wl,--no-as-needed -lruntime -lascend_hal",
    }
    with mock.patch.dict(os.environ, variables):
        yield script


def add_simulator(script, folder, on_load=""):
    for name, file in script.REPLACEMENTS.items():
        library(script.ROOT / "cann" / folder / file, name, f'fopen("{file}.log", "w"); {on_load}')


@pytest.mark.parametrize("layout", [0, 1])
def test_the_example_runs_with_the_simulator_in_place_of_the_driver(script, layout, capfd):
    add_simulator(script, script.SIMULATOR_FOLDERS[layout])
    script.main()
    printed = capfd.readouterr()
    assert printed.out.count("PASSED") == 2
    assert "as expected" in printed.err
    assert len(list(script.ROOT.glob("build/toolkit-check/example/*_camodel.so.log"))) == 2


def test_each_failure_is_named(script, capfd):
    with pytest.raises(SystemExit, match=r"FAILED: .* has no A2 simulator"):
        script.main()
    add_simulator(script, script.SIMULATOR_FOLDERS[0], "exit(1);")
    with pytest.raises(SystemExit, match=r"FAILED: `.*/ada_layer_norm` failed"):
        script.main()
    assert "right values" not in capfd.readouterr().out
    os.environ["ASCEND_HOME_PATH"] = str(TOOLKIT)
    with pytest.raises(SystemExit, match="names no CANN toolkit"):
        script.main()
