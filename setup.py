"""Builds normkit/_native/: the CPU kernels, the stand-in toolkit, and the op package with each toolkit.

None of it links Python or torch, so one wheel serves every version of both.
"""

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

import op_package  # noqa: E402


def build_for_npu(native: Path) -> None:
    shutil.rmtree(native / "npu", ignore_errors=True)
    toolkit = os.environ.get("ASCEND_HOME_PATH")
    if not toolkit or op_package.is_stand_in(Path(toolkit)):
        return
    try:
        op_package.install(
            op_package.build_installer(ROOT, Path(toolkit), ROOT / "build/npu"), native / "npu"
        )
    except op_package.BuildError as error:
        raise CompileError(
            f"the NPU kernels did not build with the CANN toolkit at {toolkit}: {error}. "
            "To install without them, unset ASCEND_HOME_PATH."
        ) from error


class BuildNative(build_ext):
    def run(self) -> None:
        # A fixed place, so that a second build compiles only what has changed.
        staged = ROOT / "build/native"
        settings: dict[str, object] = {"CMAKE_INSTALL_PREFIX": staged}
        try:
            op_package.build_with_cmake(
                ROOT / "cmake", ROOT / "build/host", ["install"], settings, dict(os.environ)
            )
            installer = op_package.build_installer(ROOT, staged / "toolkit", ROOT / "build/sim")
            op_package.install(installer, staged / "sim")
        except op_package.BuildError as error:
            raise CompileError(f"{error}. normkit needs a C++17 compiler with OpenMP, and make.") from error
        build_for_npu(staged)

        in_place = self.inplace or self.editable_mode
        native = Path(ROOT / "python" if in_place else self.build_lib) / "normkit/_native"
        # Removed rather than overwritten, which would corrupt a library that a running process has mapped.
        shutil.rmtree(native, ignore_errors=True)
        shutil.copytree(staged, native)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=NativeDistribution, cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel})
