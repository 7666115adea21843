"""The `normkit` command's entry point. It lies outside the package, because importing that imports torch,
which takes seconds: help and mistakes in the options are answered first."""

import os
from pathlib import Path
from runpy import run_path


def main() -> int:
    options = run_path(str(Path(__file__).with_name("normkit") / "tools/cli/options.py"))
    if options["build_parser"]().parse_args().command == "verify":
        # On a busy machine, spinning OpenMP threads make its many small calls ten times slower.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from normkit.tools import cli

    return cli.main()
