"""Runs a user's program in this process, as Python itself would start it."""

import os
import runpy
import sys


def run_as_main(arguments: list[str], usage: str) -> None:
    """``arguments`` start with a script's path, or with -m and a module's name."""
    if arguments[:1] == ["-m"] and len(arguments) > 1:
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif arguments[:1] in (["-h"], ["--help"]):
        print(f"usage: {usage}")
    elif not arguments or arguments[0].startswith("-"):
        sys.exit(f"usage: {usage}")
    elif not os.path.exists(arguments[0]):
        sys.exit(f"{arguments[0]} does not exist")
    else:
        sys.argv = arguments
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
