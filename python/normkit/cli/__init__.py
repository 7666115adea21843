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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="normkit", description=normkit.__doc__)
    parser.add_argument("--version", action="version", version=f"normkit {normkit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"normkit.cli.{name}")
        description = module.__doc__ or name
        command = commands.add_parser(name, help=description.splitlines()[0], description=description)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return int(args.run_command(args))
    except UsageError as error:
        print(f"normkit {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


class UsageError(Exception):
    """A request that cannot be met. It is shown as one line, without a traceback."""
