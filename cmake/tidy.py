"""Runs clang-tidy once on each C++ source: with the last build's flags, or those that its test uses."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from normkit._startup import SIM_VENDOR
from normkit.aclnn.package import Package
from normkit.native import build

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
# An offset into the Unified Buffer is 32 bits wide in CANN. The simulator widens it, to see it overflow.
FOR_KERNELS = "--checks=-bugprone-implicit-widening-of-multiplication-result"


def built_sources() -> dict[Path, list[str]]:
    commands: dict[Path, list[str]] = {}
    for project in ("host/op_cpu", "host/sim", "sim"):
        for entry in json.loads((BUILD / project / "compile_commands.json").read_text()):
            source = Path(entry["file"])
            # Kernels and unity builds go through generated files that include them. Others are left out.
            if not source.is_relative_to(BUILD) or source.parent.name in ("kernels", "Unity"):
                commands.setdefault(source, shlex.split(entry["command"]))
    return commands


def other_sources() -> dict[Path, list[str]]:
    """What the tests, the examples and the user's host compile."""
    includes = [ROOT / "sim/include", ROOT / "sim/include/ascendc", ROOT / "op_cpu", BUILD / "sim/autogen"]
    # The macros are those that the probe operator's build defines.
    flags = [
        "-std=c++17",
        *(f"-I{folder}" for folder in includes),
        "-DDTYPE_X=float",
        "-DDTYPE_EXTRA=float",
        "-DPROBE_STEP=5",
    ]
    commands = {
        source: flags
        for folder in ("benchmarks", "examples", "tests")
        for source in (ROOT / folder).glob("**/*.cpp")
    }

    spec = find_spec("torch_npu")
    # The two go together, since nearly all of their time is torch's headers.
    commands[build.SOURCES / "npu_launch.cpp"] = [
        *build.compile_flags(Path(str(spec and spec.origin)).parent),
        f"-I{build.HEADERS}",
        f"-include{build.SOURCES / 'call_path.cpp'}",
        build.signatures_flag(Package(SIM_VENDOR)),
    ]
    return {source: ["c++", *flags, "-c", str(source)] for source, flags in commands.items()}


def is_chosen(source: Path, names: list[Path]) -> bool:
    """A source may be compiled through a generated file that includes it."""
    return any(source.is_relative_to(name) or f'#include "{name}' in source.read_text() for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", type=Path, help="sources or folders; default: all")
    names = [name.resolve() for name in parser.parse_args().names]
    commands = built_sources() | other_sources()
    if names:
        commands = {source: words for source, words in commands.items() if is_chosen(source, names)}
    if not commands:
        parser.error("none of these is compiled; for a header, name a source that includes it")
    database = [
        {"directory": str(BUILD), "file": str(source), "arguments": words}
        for source, words in commands.items()
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        Path(folder, "compile_commands.json").write_text(json.dumps(database))

        def passes(source: Path) -> bool:
            options = [FOR_KERNELS] if source.parent.name in ("kernels", "op_kernel") else []
            command = ["clang-tidy", "--quiet", *options, "-p", folder, str(source)]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                print(result.stdout + result.stderr, end="")
            return result.returncode == 0

        failures = list(pool.map(passes, commands)).count(False)
    print(f"clang-tidy: {len(commands) - failures} of {len(commands)} sources pass")
    sys.exit(failures != 0)


if __name__ == "__main__":
    main()
