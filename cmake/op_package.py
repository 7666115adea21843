"""Builds an op project into a .run installer, with the toolkit that ASCEND_HOME_PATH names.

Run as a script it builds normkit's operators, for C and GE users, and prints the installer's path.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from build_host import ROOT, BuildError, cann, compute_units, is_stand_in, named_toolkit, usable_cpus

# CANN compiles each kernel again at every build. Its build runs this in place of Python, so that an operator
# that is done stays done. The script's first three options name the operator, its source and the chip.
# The Python is the one on PATH, because CANN's kernel compiler uses that one whatever it is told.
RESUMING_PYTHON = """#!/bin/sh
case $1 in */ascendc_compile_kernel.py) ;; *) exec python3 "$@" ;; esac
mark={marks}/$(echo "$2 $3 $4" | cksum | tr ' ' -)
[ -e "$mark" ] && exit
echo "normkit: compiling ${{2#*=}} for ${{4#*=}}" >&2
python3 "$@" && touch "$mark"
"""


def cmake_program() -> str:
    try:
        # The program itself. Its launcher on PATH needs the PYTHONPATH that CANN's build must not have.
        from cmake import CMAKE_BIN_DIR

        return str(Path(CMAKE_BIN_DIR) / "cmake")
    except ImportError:
        return "cmake"


def run(command: list[str | Path], environment: dict[str, str], folder: Path | None = None) -> None:
    words = [str(word) for word in command]
    try:
        subprocess.run(words, env=environment, cwd=folder, check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"`{' '.join(words)}` failed") from error


def build_with_cmake(
    source: Path, folder: Path, targets: list[str], settings: dict[str, object], environment: dict[str, str]
) -> None:
    jobs = environment.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(usable_cpus())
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


def toolkit_environment(toolkit: Path) -> dict[str, str]:
    """CANN's kernel compiler finds its own Python packages through PYTHONPATH, which pip's isolated build
    replaces."""
    environment = {**os.environ, "ASCEND_HOME_PATH": str(toolkit)}
    paths = [path for path in environment.get("PYTHONPATH", "").split(":") if path]
    if any("pip-build-env" in path for path in paths):
        paths = []
        environment.pop("PYTHONNOUSERSITE", None)
    own = [toolkit / "python/site-packages", toolkit / "opp/built-in/op_impl/ai_core/tbe"]
    environment["PYTHONPATH"] = ":".join([*paths, *(str(path) for path in own if path.is_dir())])
    return environment


def fingerprint(project: Path, toolkit: Path, units: Sequence[str]) -> str:
    """Of all that a project's build depends on."""
    sources = [project / "CMakeLists.txt", *sorted(project.glob("op_*/**/*"))]
    contents = [(str(path), path.read_bytes()) for path in sources if path.is_file()]
    tools = str(toolkit), cann.version(toolkit), os.environ.get("CXX"), os.environ.get("CXXFLAGS")
    return hashlib.sha256(repr((contents, tools, list(units))).encode()).hexdigest()


def resume_or_clear(folder: Path, wanted: str) -> Path:
    """Keeps what an earlier attempt at the same build has finished. Returns the Python for CANN's build."""
    marks = folder / f"done-{wanted}"
    if not marks.exists():
        # CANN copies the kernel sources once, and would go on compiling that copy.
        shutil.rmtree(folder, ignore_errors=True)
        marks.mkdir(parents=True)
    python = folder / "resuming-python"
    python.write_text(RESUMING_PYTHON.format(marks=shlex.quote(str(marks))))
    python.chmod(0o755)
    return python


def build_installer(project: Path, toolkit: Path, folder: Path, units: Sequence[str]) -> Path:
    """Returns the .run file, which lies in `folder`. With no `units`, the project chooses its chips."""
    # CANN 9 keeps its CMake package in the first of these, and 8.5 in the second.
    prefixes = [toolkit / "lib64/cmake", toolkit / "compiler/tikcpp/ascendc_kernel_cmake"]
    configs = [path for prefix in prefixes for path in prefix.glob("[Aa][Ss][Cc]*onfig.cmake")]
    configs = [path for path in configs if path.name in ("ASCConfig.cmake", "asc-config.cmake")]
    if not configs:
        raise BuildError(f"{toolkit} has no ASC CMake package, as a CANN toolkit has from {cann.OLDEST}")
    settings: dict[str, object] = {"ASC_DIR": configs[0].parent, "ASCEND_PYTHON_EXECUTABLE": sys.executable}
    if not is_stand_in(toolkit):
        settings["ASCEND_PYTHON_EXECUTABLE"] = resume_or_clear(folder, fingerprint(project, toolkit, units))
        settings["CMAKE_BUILD_TYPE"] = "Release"
    if units:
        settings["ASCEND_COMPUTE_UNIT"] = ";".join(units)
    # The stand-in's `package` builds kernels and host code side by side. CANN's leaves the kernels out.
    targets = ["package"] if is_stand_in(toolkit) else ["binary", "package"]
    build_with_cmake(project, folder, targets, settings, toolkit_environment(toolkit))
    installers = sorted(folder.glob("*.run"), key=lambda path: path.stat().st_mtime)
    if not installers:
        raise BuildError(f"the build left no .run installer in {folder}")
    return installers[-1]


def install(installer: Path, destination: Path, options: Sequence[str] = ()) -> None:
    """Replaces `destination`/vendors with the installer's, as plain files that can go into a wheel."""
    with tempfile.TemporaryDirectory() as scratch:
        run([installer, "--quiet", *options, f"--install-path={scratch}"], dict(os.environ))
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
    try:
        toolkit = named_toolkit()
        if not toolkit:
            sys.exit("ASCEND_HOME_PATH is not set: source the CANN toolkit's set_env.sh first")
        print(
            build_installer(args.project.resolve(), toolkit, args.build_dir.resolve(), compute_units(toolkit))
        )
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
