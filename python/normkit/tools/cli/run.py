"""normkit run: starts a script on the virtual NPU."""

import argparse
import os
import sys
from importlib.util import find_spec

import torch

from normkit.tools import virtual
from normkit.tools.cli import UsageError, common


def run(args: argparse.Namespace) -> int:
    if find_spec("torch_npu") is None:
        # Without --no-deps pip may replace torch, by the exact build that torch-npu asks for.
        release = torch.__version__.partition("+")[0]
        raise UsageError(f"torch-npu is not installed: pip install --no-deps 'torch-npu=={release}.*'")
    if not args.is_module and not os.path.exists(args.script):
        raise UsageError(f"{args.script} does not exist")
    common.require_chip(args.soc)
    environment = virtual.environment(args.soc, args.devices)
    target = ["-m", args.script] if args.is_module else [args.script]
    # A new process, since the dynamic linker has read its search path already.
    os.execve(
        sys.executable, [sys.executable, "-m", "normkit.tools.virtual", *target, *args.arguments], environment
    )
