"""Builds an op project into a .run installer, with the toolkit that ASCEND_HOME_PATH names.

Run as a script it builds normkit's operators, for C and GE users, and prints the installer's path.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class BuildError(RuntimeError):
    """A step of the build failed. Its own output has been printed."""


def cmake_program() -> str:
    try:
        # The program itself. Its launcher on PATH needs the PYTHONPATH that CANN's build must not have.
        from cmake import CMAKE_BIN_DIR

        return str(Path(CMAKE_BIN_DIR) / "cmake")
    except ImportError:
        return "cmake"


def run(command: list[str | Path], environment: dict[str, str]) -> None:
    words = [str(word) for word in command]
    try:
        subprocess.run(words, env=environment, check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"`{' '.join(words)}` failed") from error


def build_with_cmake(
    source: Path, folder: Path, targets: list[str], settings: dict[str, object], environment: dict[str, str]
) -> None:
    jobs = environment.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    environment = {**environment, "CMAKE_BUILD_PARALLEL_LEVEL": jobs}
    settings = {
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_INSTALL_MESSAGE": "NEVER",
        "CMAKE_TARGET_MESSAGES": "OFF",
        **settings,
    }
    # CANN's kernel rules call $(MAKE), so no other generator will do.
    configure = [
        "-G",
        "Unix Makefiles",
        *(f"-D{key}={settings[key]}" for key in settings),
    ]
    run([cmake_program(), "-S", source, "-B", folder, *configure], environment)
    for target in targets:
        run([cmake_program(), "--build", folder, "--target", target], environment)


def is_stand_in(toolkit: Path) -> bool:
    return (toolkit / "lib64/libascsim.so").exists()


def toolkit_environment(toolkit: Path) -> dict[str, str]:
    """CANN's kernel compiler is Python that imports its own packages, numpy and more. pip's isolated build
    hides all of those, by way of PYTHONPATH."""
    environment = {**os.environ, "ASCEND_HOME_PATH": str(toolkit)}
    paths = [path for path in environment.get("PYTHONPATH", "").split(":") if path]
    if any("pip-build-env" in path for path in paths):
        paths = []
        environment.pop("PYTHONNOUSERSITE", None)
    own = [toolkit / "python/site-packages", toolkit / "opp/built-in/op_impl/ai_core/tbe"]
    environment["PYTHONPATH"] = ":".join([*paths, *(str(path) for path in own if path.is_dir())])
    return environment


def build_installer(project: Path, toolkit: Path, folder: Path) -> Path:
    """Returns the .run file, which lies in `folder`."""
    # CANN 9 keeps its CMake package in the first of these, and 8.5 in the second.
    prefixes = [toolkit / "lib64/cmake", toolkit / "compiler/tikcpp/ascendc_kernel_cmake"]
    configs = [path for prefix in prefixes for path in prefix.glob("[Aa][Ss][Cc]*onfig.cmake")]
    configs = [path for path in configs if path.name in ("ASCConfig.cmake", "asc-config.cmake")]
    if not configs:
        raise BuildError(
            f"{toolkit} has no ASC CMake package: a CANN toolkit of version 8.5 or later is needed"
        )
    if not is_stand_in(toolkit):
        # CANN copies the kernel sources once, and would go on compiling that copy.
        shutil.rmtree(folder, ignore_errors=True)
    settings: dict[str, object] = {"ASC_DIR": configs[0].parent, "ASCEND_PYTHON_EXECUTABLE": sys.executable}
    if not is_stand_in(toolkit):
        settings["CMAKE_BUILD_TYPE"] = "Release"
    if units := os.environ.get("ASCEND_COMPUTE_UNIT"):
        settings["ASCEND_COMPUTE_UNIT"] = units.replace(",", ";")
    # The stand-in's `package` builds kernels and host code side by side. CANN's leaves the kernels out.
    targets = ["package"] if is_stand_in(toolkit) else ["binary", "package"]
    build_with_cmake(project, folder, targets, settings, toolkit_environment(toolkit))
    installers = sorted(folder.glob("*.run"), key=lambda path: path.stat().st_mtime)
    if not installers:
        raise BuildError(f"the build left no .run installer in {folder}")
    return installers[-1]


def install(installer: Path, destination: Path) -> None:
    """Replaces `destination`/vendors with the installer's, as plain files that can go into a wheel."""
    with tempfile.TemporaryDirectory() as scratch:
        run([installer, "--quiet", f"--install-path={scratch}"], dict(os.environ))
        if not list(Path(scratch).glob("vendors/*/op_api/lib/libcust_opapi.so")):
            raise BuildError(f"{installer} installed no libcust_opapi.so")
        shutil.rmtree(destination / "vendors", ignore_errors=True)
        for path in Path(scratch).glob("vendors/*/**/*"):
            # set_env.bash names the scratch folder.
            if path.is_file() and path.name != "set_env.bash":
                copy = destination / path.relative_to(scratch)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", nargs="?", type=Path, default=ROOT, help="default: normkit's operators")
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build/installer")
    args = parser.parse_args()
    toolkit = os.environ.get("ASCEND_HOME_PATH")
    if not toolkit:
        sys.exit("ASCEND_HOME_PATH is not set: source the CANN toolkit's set_env.sh first")
    try:
        print(build_installer(args.project.resolve(), Path(toolkit).resolve(), args.build_dir.resolve()))
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
