"""normkit report: runs each operator in a process of its own, and writes what came of it as Markdown.

This process never touches the device, so that nothing there can stop it.
"""

import argparse
import getpass
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from normkit._startup import on_virtual_npu
from normkit.tools.cli import UsageError, common

Found = dict[str, Any]

_SETTINGS = ("TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING", "NPU_ASD_ENABLE", "NORMKIT_LAUNCHER")
_SHOWN_FAILURES = 5
_SHOWN_OUTPUT = 2000
_COMPILE_SECONDS = 600


def anonymous(text: str) -> str:
    """Without this user's and host's names, network addresses, and folders, which often name a person."""
    names = {os.environ.get("SUDO_USER"), platform.node(), platform.node().partition(".")[0]}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    text = re.sub(r"/(home|Users)/[^\s/]+", "/home/...", text)
    text = re.sub(r"(?<![\w.])/(?:[^\s/:'\"]+/)+", ".../", text)
    text = re.sub(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?!\w|\.\w)", "<address>", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text


def _in_own_process(backend: str, options: dict[str, Any], seconds: int) -> Found:
    """What the worker found; with "ended" and "output" if it did not finish."""
    runner = ["-m", "normkit.tools.virtual"] if on_virtual_npu() else []
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "result.json"), Path(folder, "log")
        arguments = ["-m", "normkit.tools.cli.report_worker", str(result), backend, json.dumps(options)]
        # A file and not a pipe, which a process stuck in the driver would hold open.
        with log.open("wb") as output:
            worker = subprocess.Popen(
                [sys.executable, *runner, *arguments], stdout=output, stderr=output, start_new_session=True
            )
        try:
            status = worker.wait(seconds)
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            ended = f"crashed ({how})" if status else None
        except subprocess.TimeoutExpired:
            ended = f"timed out after {seconds} s"
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if worker.returncode is None:
                    os.killpg(worker.pid, signal.SIGKILL)
                    worker.wait(10)
        found: Found = json.loads(result.read_text()) if result.exists() else {}
        if ended:
            # Names go before the text is cut, which could leave half of one.
            found |= {"ended": ended, "output": anonymous(log.read_text(errors="replace"))[-_SHOWN_OUTPUT:]}
        return found


def _verdict(found: Found) -> str:
    return str(found.get("ended") or ("FAILED" if found["failures"] else "ok"))


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _details(title: str, found: Found) -> list[str]:
    lines = [anonymous(failure) for failure in found.get("failures", [])[:_SHOWN_FAILURES]]
    if "ended" in found:
        lines += [f"{found['ended']} while {found.get('doing', 'starting')}", found["output"]]
    return [f"## {title}", "\n".join(["```text", *lines, "```"])] if lines else []


def _machine_section(found: Found) -> list[str]:
    facts = {key: value for key, value in found.get("machine", {}).items() if key != "cann_home"}
    facts |= {"system": f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}"}
    facts |= {name: os.environ.get(name) for name in _SETTINGS}
    rows = [[key, str(value)] for key, value in facts.items() if isinstance(value, str | int)]
    parts = [_table(["", "This machine"], rows)]
    if found.get("no_npu"):
        parts.append(f"**No NPU was checked:** {anonymous(found['no_npu'])}. These results are the CPU's.")
    elif on_virtual_npu():
        parts.append("**This NPU is virtual.** Its measured times are the simulator's own running times.")
    if "no_native_path" in found:
        parts += _details("The native call path", {"failures": [found["no_native_path"]]})
    return parts + _details("Examining the machine", found)


def _markdown(machine: Found, backend: str, operators: dict[str, Found]) -> str:
    times = {"normkit": "measured us", "eager": "PyTorch us"}
    if backend == "npu":
        times = {
            "normkit": "measured us",
            "modelled": "modelled us",
            "eager": "torch_npu us",
            "host": "host us",
        }
    rows = [
        [
            name,
            _verdict(found),
            str(found.get("checks", 0)),
            found.get("timed", ""),
            *("" if found.get(key) is None else f"{found[key]:.1f}" for key in times),
        ]
        for name, found in operators.items()
    ]
    parts = ["# normkit report", *_machine_section(machine), "## Operators"]
    parts.append(_table(["operator", "verdict", "checks", "timed", *times.values()], rows))
    parts += [part for name, found in operators.items() for part in _details(name, found)]
    return "\n\n".join(parts) + "\n"


def run(args: argparse.Namespace) -> int:
    cases = common.chosen_cases(args.cases)
    if args.output.is_dir() or not os.access(args.output.parent, os.W_OK):
        raise UsageError(f"cannot write {args.output}")
    common.show_progress("examining this machine")
    machine = _in_own_process("machine", {}, args.timeout + _COMPILE_SECONDS)
    backend = "cpu" if machine.get("no_npu") else "npu"
    # If the device does not even start, no operator has anything to add.
    names = list(dict.fromkeys(case.operator.name for case in cases)) if "machine" in machine else []
    operators: dict[str, Found] = {}
    args.output.write_text(_markdown(machine, backend, operators))
    table = common.Table(["operator", f"on {backend}"], [[name] for name in names])
    progress = common.Progress([1] * len(names))
    for name in names:
        progress.start(name)
        chosen = [case.name for case in cases if case.operator.name == name]
        options = {"cases": chosen, "dtype": args.dtype, "shape": args.shape, "rounds": args.rounds}
        operators[name] = _in_own_process(backend, options, args.timeout)
        table.add([name, _verdict(operators[name])])
        args.output.write_text(_markdown(machine, backend, operators))  # so that an interrupt loses nothing
    passed = "ended" not in machine and all(_verdict(found) == "ok" for found in operators.values())
    if machine.get("no_npu"):
        print(f"not checked: npu ({machine['no_npu']})")
    print(f"{'PASSED' if passed else 'FAILED'}; wrote {args.output}")
    return 0 if passed else 1
