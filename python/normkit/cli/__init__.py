"""The `normkit` command.

Each subcommand is a module of this package with ``add_arguments(parser)`` and ``run(args) -> int``.
The first line of its docstring is its help.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

import normkit

COMMANDS = (
    "info",
    "verify",
    "bench",
    "run",
    "profile",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="normkit", description=normkit.__doc__)
    parser.add_argument("--version", action="version", version=f"normkit {normkit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {name: importlib.import_module(f"normkit.cli.{name}") for name in COMMANDS}
    for name, module in modules.items():
        description = module.__doc__ or name
        module.add_arguments(
            commands.add_parser(name, help=description.splitlines()[0], description=description)
        )
    args = parser.parse_args(argv)
    try:
        return int(modules[args.command].run(args))
    except UsageError as error:
        print(f"normkit {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


class UsageError(Exception):
    """A request that cannot be met. It is shown as one line, without a traceback."""
