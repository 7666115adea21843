"""The `normkit` command's entry point. It lies outside the package, because importing that imports torch,
which takes seconds: help and mistakes in the options are answered first."""

from pathlib import Path
from runpy import run_path


def main() -> int:
    run_path(str(Path(__file__).with_name("normkit") / "cli/options.py"))["build_parser"]().parse_args()
    from normkit import cli

    return cli.main()
