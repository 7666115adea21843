"""Runs clang-tidy once on each C++ source of the last build, with the flags that it was compiled with."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build"


def main() -> None:
    commands: dict[str, dict[str, str]] = {}
    for project in ("host", "sim"):
        for command in json.loads((BUILD / project / "compile_commands.json").read_text()):
            source = Path(command["file"])
            # A kernel is compiled through a generated file that includes it. Other such files are left out.
            if not source.is_relative_to(BUILD) or source.parent.name == "kernels":
                commands.setdefault(command["file"], command)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))

        def passes(source: str) -> bool:
            result = subprocess.run(
                ["clang-tidy", "--quiet", "-p", folder, source], capture_output=True, text=True
            )
            if result.returncode != 0:
                print(result.stdout + result.stderr, end="")
            return result.returncode == 0

        failures = list(pool.map(passes, commands)).count(False)
    print(f"clang-tidy: {len(commands) - failures} of {len(commands)} sources pass")
    sys.exit(failures != 0)


if __name__ == "__main__":
    main()
