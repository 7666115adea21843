"""The `normkit` command. Each subcommand in options.py has a module here, with ``run(args) -> int``."""

import importlib
import sys
from collections.abc import Sequence

import torch

from normkit.tools.cli.options import build_parser

__all__ = ["UsageError", "build_parser", "is_out_of_memory", "main"]


class UsageError(Exception):
    """A request that cannot be met. It is shown as one line, without a traceback."""


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return int(importlib.import_module(f"normkit.tools.cli.{args.command}").run(args))
    except UsageError as error:
        reason = str(error)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        reason = "there is not enough memory for this shape; choose a smaller one with --shape"
    except KeyboardInterrupt:
        return 130
    print(f"normkit {args.command}: {reason}", file=sys.stderr)
    return 2
