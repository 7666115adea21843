"""Run an unchanged torch_npu script on a virtual NPU, with no NPU and no CANN.

normkit's operators go through their tiling and Ascend C kernels on the simulator, and PyTorch's other
operators are computed on the host. Anything else fails with an error. It needs the torch-npu package.
"""

import argparse
import os
import sys
from importlib.util import find_spec

from normkit import aclnn, virtual
from normkit.cli import UsageError, common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--soc", default="Ascend910B1", help="the chip to simulate (default: %(default)s)")
    parser.add_argument(
        "--devices", type=int, default=1, choices=range(1, 17), metavar="N", help="default: 1"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def run(args: argparse.Namespace) -> int:
    if find_spec("torch_npu") is None:
        raise UsageError("torch-npu is not installed; install the release of it that matches your torch")
    if not args.is_module and not os.path.exists(args.script):
        raise UsageError(f"{args.script} does not exist")
    common.require_backend("sim")
    try:
        with aclnn.use_soc(args.soc):
            environment = virtual.environment(args.soc, args.devices)
    except ValueError as error:
        raise UsageError(str(error)) from error
    target = ["-m", args.script] if args.is_module else [args.script]
    # A new process, since the dynamic linker has read its search path already.
    os.execve(
        sys.executable, [sys.executable, "-m", "normkit.virtual", *target, *args.arguments], environment
    )
