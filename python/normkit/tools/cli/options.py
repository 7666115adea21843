"""The options and help of every subcommand. It is read before torch is imported, so it imports no normkit."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DTYPES = ("bf16", "fp16", "fp32")
SOCS = ("Ascend910B1", "Ascend910B3")

VERIFY = """Check each operator against float64 on every backend that can run here.

An output passes within one rounding of its dtype, plus an allowance for the arithmetic: 1e-5 of its
magnitude, or four times the error of PyTorch in float32. Each call runs twice and must give the same bits.
The exit status is 1 if anything fails."""

BENCH = """Time the operators against PyTorch on a CPU or an NPU, or model them on the simulated chip.

With no operator named it runs a headline set, of about a minute. Each result is checked against float64
before it is timed, and a wrong one makes the exit status 1. The default backend is the NPU if there is one,
else the CPU. The norms are timed forward plus backward through autograd; their floor is a copy and an add
of as many bytes, and "kept" is what autograd keeps for the backward. On an NPU the device's time, from
events, and the host's time to issue the call are apart.
--backend sim gives modelled NPU times; their floor is one launch plus the time that memory takes to
read the inputs and write the outputs."""

REPORT = """Check and time every operator on this NPU, and write one file to attach to a bug report.

It holds the versions, the chip, each operator's verdict, and its measured time beside the modelled time and
torch_npu's. Each operator runs in its own process under a time limit, so a hang or a device fault costs only
its own row. User names, host names and folders are left out. With no usable NPU it says why, and checks the
CPU. The exit status is 1 if anything fails."""

BUILD = """Compile the native call path for this torch now, and cache it.

The first call on an NPU does this by itself. Calls on the CPU use it only once it is cached."""

RUN = """Run an unchanged torch_npu script on a virtual NPU, with no NPU and no CANN.

normkit's operators go through their tiling and Ascend C kernels on the simulator, and PyTorch's other
operators are computed on the host. Anything else fails with an error. It needs the torch-npu package."""

PROFILE = """Model an operator on the simulated chip: its time, each pipe's load and the bottleneck.

Every time is modelled; none is an NPU's. With --trace, open the file at ui.perfetto.dev."""


def _shape(text: str) -> tuple[int, ...]:
    try:
        shape = tuple(int(size) for size in text.strip("[]").replace("x", ",").split(","))
    except ValueError:
        shape = ()
    if len(shape) < 2 or len(shape) > 8 or min(shape) < 1:
        raise argparse.ArgumentTypeError(f"expected 2 to 8 positive sizes such as 1,4608,3072, got {text!r}")
    if math.prod(shape) > 2**56:
        raise argparse.ArgumentTypeError(f"expected a shape that a memory could hold, got {text!r}")
    return shape


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _constant(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected NAME=NUMBER such as sync_all_ns=2000, got {text!r}"
        ) from None


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *ignored: Any, **also_ignored: Any) -> None:
        from normkit import __version__

        print(f"normkit {__version__}")
        parser.exit()


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_cases(parser: argparse.ArgumentParser, default: str, backends: Sequence[str] = ()) -> None:
    """Options that narrow a run. Each may be repeated, and is None when absent."""
    parser.add_argument("cases", nargs="*", metavar="OP[/VARIANT]", help=f"default: {default}")
    if backends:
        parser.add_argument("--backend", action="append", choices=backends, help="may be repeated")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="may be repeated")
    parser.add_argument("--shape", action="append", type=_shape, help="x's shape, such as 1,4608,3072")


def _add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=_positive, default=15, help="samples of each (default: %(default)s)")


def _verify(parser: argparse.ArgumentParser) -> None:
    _add_cases(parser, "every operator", ("npu", "cpu", "sim", "reference"))
    parser.add_argument("--soc", help=f"the sim backend's chip (default: {SOCS[0]})")
    _add_json(parser)


def _bench(parser: argparse.ArgumentParser) -> None:
    _add_cases(parser, "the headline set", ("npu", "cpu", "sim"))
    parser.add_argument(
        "--all", action="store_true", help="every case, shape and dtype, as --json has; this takes long"
    )
    parser.add_argument("--soc", action="append", help=f"simulated chip (default: {' and '.join(SOCS)})")
    _add_rounds(parser)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, as the headline set does"
    )
    parser.add_argument(
        "--allocator",
        choices=("warm", "default"),
        default="warm",
        help="warm (the default) makes glibc keep freed memory, so that page faults do not hide the kernels",
    )
    _add_json(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    _add_cases(parser, "every operator")
    parser.add_argument(
        "--output", "-o", type=Path, default=Path("normkit-report.md"), help="default: %(default)s"
    )
    parser.add_argument(
        "--timeout", type=_positive, default=300, metavar="SECONDS", help="for each operator (default: 300)"
    )
    _add_rounds(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--soc", default=SOCS[0], help="the chip to simulate (default: %(default)s)")
    parser.add_argument(
        "--devices", type=int, default=1, choices=range(1, 17), metavar="N", help="default: 1"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def _profile(parser: argparse.ArgumentParser) -> None:
    _add_cases(parser, "ada_layer_norm and its gradient, in bf16")
    parser.add_argument("--soc", default=SOCS[0], help="default: %(default)s")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a timeline for Perfetto")
    parser.add_argument("--lines", type=int, default=8, metavar="N", help="show the N costliest source lines")
    parser.add_argument(
        "--set", action="append", type=_constant, metavar="NAME=NUMBER", help="change a model constant"
    )
    parser.add_argument(
        "--timed-alone",
        action="store_true",
        help="leave out the writes that L2 still holds at the end, as a profiler's timing of one kernel does",
    )
    parser.add_argument("--constants", action="store_true", help="list the model's constants and stop")
    _add_json(parser)


COMMANDS = {
    "info": ("Show versions, this machine, and which backends can run.", _add_json),
    "verify": (VERIFY, _verify),
    "bench": (BENCH, _bench),
    "report": (REPORT, _report),
    "build": (BUILD, lambda parser: None),
    "run": (RUN, _run),
    "profile": (PROFILE, _profile),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="normkit", description="Fused normalisation operators for Ascend NPUs, used from PyTorch."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show normkit's version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (description, add_options) in COMMANDS.items():
        add_options(commands.add_parser(name, help=description.splitlines()[0], description=description))
    return parser
