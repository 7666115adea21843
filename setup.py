"""Builds normkit/_native/: the op package for an NPU, the CPU kernels, and the simulator with its op package.

None of it links Python or torch, so one wheel serves every version of both.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "cmake"))

import build_host  # noqa: E402
import op_package  # noqa: E402
from build_host import BuildError, cann  # noqa: E402

# Fixed places, so that a second build compiles only what has changed.
BUILD = ROOT / "build"
STAGED = BUILD / "native"
# What NORMKIT_BUILD may name, and what each puts in normkit/_native/.
PARTS = {"npu": ["npu"], "cpu": ["libnormkit_cpu.so"], "sim": ["toolkit", "sim"]}
NEEDS_COMPILER = "normkit needs a C++17 compiler with OpenMP, such as GCC 10 or later, and make"


def say(text: str) -> None:
    print(f"normkit: {text}", file=sys.stderr, flush=True)


def asked_parts() -> list[str]:
    asked = os.environ.get("NORMKIT_BUILD", "").replace(",", " ").split()
    if not set(asked) <= set(PARTS):
        raise CompileError(f"NORMKIT_BUILD may list {', '.join(PARTS)}; got {', '.join(asked)}")
    return asked


def build_npu(required: bool) -> bool:
    """Returns whether there is a toolkit to build with."""
    toolkit = build_host.named_toolkit()
    if toolkit is None and (script := build_host.unsourced_set_env()):
        raise BuildError(f"CANN is installed, but ASCEND_HOME_PATH is not set: `source {script}` first")
    if toolkit is None or build_host.is_stand_in(toolkit):
        if required:
            raise BuildError("ASCEND_HOME_PATH names no CANN toolkit: source its set_env.sh first")
        return False
    version = cann.version(toolkit)
    soc = build_host.chip(toolkit)
    units = build_host.compute_units(toolkit, soc)
    say(f"building the NPU kernels for {', '.join(units) or 'Atlas A2 and A3'} with the CANN at {toolkit}")
    installer = op_package.build_installer(ROOT, toolkit, BUILD / "npu", units)
    # From CANN 9.1 the installer loads each library unless forced, and that needs what the library links.
    # Where an image is being built there is no driver to link.
    op_package.install(installer, STAGED / "npu", [] if soc else ["--force"])
    if version:
        (STAGED / "npu/vendors/normkit" / cann.BUILT_WITH).write_text(version)
    return True


def build_cpu() -> None:
    op_package.build_with_cmake(ROOT / "op_cpu", BUILD / "host/op_cpu", ["all"], {}, dict(os.environ))
    STAGED.mkdir(parents=True, exist_ok=True)
    shutil.copy2(BUILD / "host/op_cpu/libnormkit_cpu.so", STAGED)


def build_sim() -> None:
    settings: dict[str, object] = {"CMAKE_INSTALL_PREFIX": STAGED}
    op_package.build_with_cmake(ROOT / "sim", BUILD / "host/sim", ["install"], settings, dict(os.environ))
    installer = op_package.build_installer(ROOT, STAGED / "toolkit", BUILD / "sim", list(cann.COMPUTE_UNITS))
    op_package.install(installer, STAGED / "sim")


def build_parts() -> dict[str, str]:
    """Returns the parts that were left out, each with the reason."""
    asked = asked_parts()
    left_out = {part: "NORMKIT_BUILD did not list it" for part in PARTS if asked and part not in asked}
    try:
        if "npu" not in left_out and not build_npu(required=bool(asked)):
            left_out["npu"] = "there was no CANN toolkit"
    except BuildError as error:
        raise CompileError(
            f"the NPU kernels did not build: {error}. To install without them, set NORMKIT_BUILD=cpu,sim."
        ) from error
    for part, build in (("cpu", build_cpu), ("sim", build_sim)):
        try:
            if part not in left_out:
                build()
        except BuildError as error:
            # An NPU's owner can do without these, and may have a compiler that is too old for them.
            if asked or "npu" in left_out:
                raise CompileError(f"{error}. {NEEDS_COMPILER}.") from error
            left_out[part] = f"it did not compile; {NEEDS_COMPILER}"
            say(f"going on without the {part} backend: {left_out[part]}")
    return left_out


class BuildNative(build_ext):
    def run(self) -> None:
        left_out = build_parts()
        in_place = self.inplace or self.editable_mode
        native = Path(ROOT / "python" if in_place else self.build_lib) / "normkit/_native"
        # Removed rather than overwritten, which would corrupt a library that a running process has mapped.
        shutil.rmtree(native, ignore_errors=True)
        stale = [name for part in left_out for name in PARTS[part]]
        shutil.copytree(STAGED, native, ignore=lambda folder, _: stale if Path(folder) == STAGED else [])
        # The native call path is compiled on the user's host, against these.
        (native / "include").mkdir()
        for header in (*ROOT.glob("op_graph/*.h"), *ROOT.glob("op_cpu/normkit_cpu.h")):
            shutil.copy2(header, native / "include")
        # pip shows nothing of a build that succeeds, so the reasons go where `normkit info` finds them.
        (native / "left_out.json").write_text(json.dumps(left_out))


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=NativeDistribution, cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel})
