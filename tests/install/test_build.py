"""What the build does on each kind of host. The toolkits and the sources here are small imitations."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from normkit import _cann, _startup
from normkit.aclnn import TOOLKIT

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "cmake"))

import build_host  # noqa: E402

# As CANN's: each kernel is a target that is always out of date, and runs a script of this name.
ASC_CONFIG = """
add_custom_target(binary)
foreach(unit ${ASCEND_COMPUTE_UNIT})
    foreach(op First Second)
        add_custom_target(${op}_${unit} COMMAND ${ASCEND_PYTHON_EXECUTABLE}
            $ENV{ASCEND_HOME_PATH}/ascendc_compile_kernel.py
            --op-type=${op} --src-file=. --compute-unit=${unit})
        add_dependencies(binary ${op}_${unit})
    endforeach()
    add_dependencies(Second_${unit} First_${unit})
endforeach()
add_custom_target(package COMMAND cp $ENV{ASCEND_HOME_PATH}/installer normkit.run)
"""
COMPILE_KERNEL = """
import os, sys
if os.environ.get("FAILING") and os.environ["FAILING"] in sys.argv[1]:
    sys.exit("bisheng was killed")
"""
INSTALLER = """#!/bin/sh
for option; do folder=${option#--install-path=}/vendors/normkit/op_api/lib; done
mkdir -p "$folder" && echo "$@" > "$folder/libcust_opapi.so"
"""
PROJECT = "cmake_minimum_required(VERSION 3.16)\nproject(imitation NONE)\n"
PYPROJECT = '[project]\nname = "imitation"\nversion = "1"\n[tool.setuptools]\npackages = []\n'


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def toolkit_at(folder, version):
    write(folder / "aarch64-linux/ascend_toolkit_install.info", f"innerversion=V1\nversion={version}\n")
    write(folder / "lib64/cmake/asc-config.cmake", ASC_CONFIG)
    write(folder / "ascendc_compile_kernel.py", COMPILE_KERNEL)
    write(folder / "installer", INSTALLER)
    # The stand-in runtime answers with the chip that ASCSIM_SOC names.
    (folder / "lib64/libascendcl.so").symlink_to(TOOLKIT / "lib64/libascendcl.so")
    return folder


@pytest.fixture(autouse=True)
def _plain_host(monkeypatch, tmp_path):
    for name in ("ASCEND_HOME_PATH", "ASCEND_COMPUTE_UNIT", "NORMKIT_BUILD"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(TOOLKIT / "lib64"))


@pytest.fixture
def project(tmp_path):
    """normkit's build scripts around sources whose CPU kernels and simulator do not compile."""
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "cmake", folder / "cmake")
    for name in ("setup.py", "python/normkit/_cann.py"):
        write(folder / name, (ROOT / name).read_text())
    write(folder / "CMakeLists.txt", PROJECT + "find_package(ASC REQUIRED)\n")
    for part in ("op_cpu", "sim"):
        write(folder / part / "CMakeLists.txt", PROJECT + 'message(FATAL_ERROR "this compiler is too old")\n')
    write(folder / "op_kernel/kernel.cpp", "")
    write(folder / "pyproject.toml", PYPROJECT)
    return folder


def build(project, succeeds=True, **variables):
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stderr


def test_the_npu_package_survives_an_old_compiler_and_a_retry_keeps_finished_kernels(
    project, tmp_path, monkeypatch
):
    host = {"ASCEND_HOME_PATH": toolkit_at(tmp_path / "cann", "9.0.0"), "ASCSIM_SOC": "Ascend910_9391"}
    native = project / "python/normkit/_native"
    printed = build(project, succeeds=False, FAILING="Second", **host)
    for text in ("compiling First for ascend910_93", "bisheng was killed", "NORMKIT_BUILD=cpu,sim"):
        assert text in printed
    assert "ascend910b" not in printed
    assert not native.exists()

    printed = build(project, **host)
    assert "compiling First" not in printed
    assert "compiling Second" in printed
    assert "going on without the cpu backend" in printed
    assert sorted(path.name for path in native.iterdir()) == ["include", "left_out.json", "npu"]
    assert _cann.built_with(native / "npu/vendors/normkit") == "9.0.0"
    assert "--force" not in next(native.glob("**/libcust_opapi.so")).read_text()
    monkeypatch.setattr(_startup, "NATIVE", native)
    assert _startup.left_out("npu") is None
    assert "GCC 10 or later" in _startup.left_out("sim")

    write(project / "op_kernel/kernel.cpp", "// changed")
    printed = build(project, NORMKIT_BUILD="npu", **host)
    assert "compiling First" in printed
    assert "too old" not in printed
    assert json.loads((native / "left_out.json").read_text()).keys() == {"cpu", "sim"}


def test_an_image_is_built_with_no_driver(project, tmp_path):
    toolkit = toolkit_at(tmp_path / "cann", "9.1.0")
    (toolkit / "lib64/libascendcl.so").unlink()
    build(project, ASCEND_HOME_PATH=toolkit, ASCEND_COMPUTE_UNIT="ascend950", NORMKIT_BUILD="npu")
    assert "--force" in next(project.glob("python/**/libcust_opapi.so")).read_text()


def test_an_old_toolkit_is_refused_before_anything_is_built(project, tmp_path):
    printed = build(project, succeeds=False, ASCEND_HOME_PATH=toolkit_at(tmp_path / "cann", "8.3.RC1"))
    assert "this CANN is 8.3.RC1, and normkit needs 8.5 or later" in printed
    assert not (project / "build").exists()


def test_a_toolkit_that_was_not_sourced_is_no_quiet_cpu_only_install(project, tmp_path):
    write(tmp_path / "Ascend/ascend-toolkit/set_env.sh", "")
    assert "ASCEND_HOME_PATH is not set: `source /" in build(project, succeeds=False)
    # Past that check, and with no NPU package to keep, a part that does not compile is an error.
    assert "needs a C++17 compiler" in build(project, succeeds=False, NORMKIT_BUILD="cpu,sim")


@pytest.mark.parametrize(
    ("parts", "message"), [("gpu", "may list npu, cpu, sim; got gpu"), ("npu", "set_env.sh")]
)
def test_a_part_that_is_asked_for_is_built_or_refused(project, parts, message):
    assert message in build(project, succeeds=False, NORMKIT_BUILD=parts)


@pytest.mark.parametrize(
    ("version", "asked", "soc", "expected"),
    [
        ("8.5.0", "", None, []),
        ("8.5.0", "", "Ascend910B4-1", ["ascend910b"]),
        ("9.0.0", "", "Ascend950PR_9579", ["ascend950"]),
        ("10.0.0", "ascend950,ascend910b", "Ascend310P3", ["ascend950", "ascend910b"]),
        ("8.5.0", "", "Ascend950PR_9579", "this CANN is 8.5.0, and ascend950 needs 9.0 or later"),
        ("9.0.0", "", "Ascend910B", "no kernels for Ascend910B;"),  # a first-generation 910
        ("9.0.0", "ascend310p", None, "no kernels for ascend310p"),
    ],
)
def test_which_chips_are_built_for(tmp_path, monkeypatch, version, asked, soc, expected):
    toolkit = toolkit_at(tmp_path, version)
    monkeypatch.setenv("ASCEND_COMPUTE_UNIT", asked)
    if isinstance(expected, list):
        assert build_host.compute_units(toolkit, soc) == expected
    else:
        with pytest.raises(build_host.BuildError, match=expected):
            build_host.compute_units(toolkit, soc)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 192),
        ({"cpu.max": "max 100000\n"}, 192),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 192),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_jobs_keep_to_a_containers_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192))
    for name, text in files.items():
        write(tmp_path / name, text)
    assert build_host.usable_cpus(tmp_path) == cpus


@pytest.mark.parametrize(
    ("file", "text", "built_with", "problem"),
    [
        ("share/info/runtime/version.info", "Version=8.5.0\nversion_dir=cann\n", "8.5.1", None),
        ("share/info/runtime/version.info", "Version=9.1.0\n", "8.5.0", None),
        ("share/info/runtime/version.info", "Version=8.5.0\n", "9.0.0", "built with the later 9.0.0"),
        (
            "runtime/version.info",
            "Version=7.7.0.1\nversion_dir=8.1.RC1\n",
            "9.0.0",
            "is 8.1.RC1, and normkit",
        ),
        ("x86_64-linux/ascend_toolkit_install.info", "version=8.3.RC2\n", None, "needs 8.5 or later"),
        ("README", "", "9.0.0", None),
    ],
)
def test_the_cann_in_use_is_checked_at_load(tmp_path, monkeypatch, file, text, built_with, problem):
    write(tmp_path / "cann" / file, text)
    if built_with:
        write(tmp_path / _cann.BUILT_WITH, built_with)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    found = _cann.load_problem(tmp_path)
    assert problem in found if problem else found is None


def test_an_old_torch_is_named(monkeypatch):
    monkeypatch.setattr("torch.__version__", type(sys.modules["torch"].__version__)("2.5.1+cpu"))
    with pytest.raises(ImportError, match=r"this torch is 2\.5\.1\+cpu, and normkit needs 2\.6 or later"):
        _startup._require_torch()
