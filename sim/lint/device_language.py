"""Refuses kernel code that the simulator's compiler accepts and CANN's device compiler does not.

Needs clang-tidy 23 (`pip install clang-tidy`). Compiler options go after "--".
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

_VARYING = "expr(anyOf(declRefExpr(to(varDecl(unless(isConstexpr())))), memberExpr(), callExpr()))"
_RUNTIME = f"expr(anyOf({_VARYING}, hasDescendant({_VARYING})))"


def main() -> int:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="kernel sources, or folders of them")
    paths = parser.parse_args(sys.argv[1:split]).paths
    sources = [file for path in paths for file in (sorted(path.rglob("*.cpp")) if path.is_dir() else [path])]
    if not sources:
        parser.error("there is no .cpp file in " + ", ".join(map(str, paths)))

    config = (HERE / "device_language.yaml").read_text().replace("$runtime", _RUNTIME)
    tidy = ["clang-tidy", "--quiet", "--experimental-custom-checks", f"--config={config}", *map(str, sources)]
    compiler = ["-std=c++17", "-fno-rtti", "-DASCSIM_LINT", f"-isystem{HERE.parent}/include/ascendc"]
    try:
        done = subprocess.run(
            [*tidy, "--", *compiler, *sys.argv[split + 1 :]], capture_output=True, text=True
        )
    except FileNotFoundError:
        parser.error("clang-tidy is not on the PATH")
    if done.returncode != 0:
        print(done.stdout or done.stderr, end="")
    print(f"device language: {len(sources)} sources {'FAIL' if done.returncode else 'pass'}")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
