"""Runs code on the virtual NPU. That takes a process of its own, and some five seconds to start one."""

import gc
import json
import re
import runpy
import sys
import traceback
from functools import cached_property
from pathlib import Path

import pytest

from normkit.tools import virtual
from support import run_interpreter

TESTS = Path(__file__).resolve().parent
RESULTS, SKIPPED = "scenario results: ", "skipped: "


def virtual_environment(soc=None, devices=None, **variables):
    environment = virtual.environment(soc, devices)
    environment["PYTHONPATH"] = ":".join(filter(None, [str(TESTS), environment.get("PYTHONPATH")]))
    return {**environment, "NORMKIT_STRICT": "1", **variables}


def run_on_virtual_npu(*command, **settings):
    """`normkit run <command>`, which must succeed. Returns what it printed.

    `settings` are soc, devices and environment variables. Falling back to the reference is an error.
    """
    return run_interpreter(
        "-m", "normkit.tools.virtual", *command, env=virtual_environment(**settings), timeout=600
    )


class Scenarios:
    """The `check_*` functions of some files, run in order in one process when the first result is asked for.

    `chosen` picks among their names, and `settings` are as for run_on_virtual_npu.
    """

    def __init__(self, *paths, chosen=bool, **settings):
        self._names_in = {
            str(path): list(filter(chosen, re.findall(r"^def check_(\w+)", path.read_text(), re.MULTILINE)))
            for path in paths
        }
        self.names = [name for names in self._names_in.values() for name in names]
        assert len(set(self.names)) == len(self.names), "two files have a scenario of one name"
        self._settings = settings

    @cached_property
    def _failures(self):
        try:
            output = run_on_virtual_npu(__file__, json.dumps(self._names_in), **self._settings)
        except AssertionError as crash:
            return dict.fromkeys(self.names, str(crash))
        return json.loads(output.rpartition(RESULTS)[2].splitlines()[0])

    def check(self, name):
        failure = self._failures[name]
        if failure and failure.startswith(SKIPPED):
            pytest.skip(failure.removeprefix(SKIPPED))
        assert failure is None, failure


def _run_scenarios(names_in):
    failures = {}
    for path, names in names_in.items():
        sys.path.insert(0, str(Path(path).parent))
        functions = runpy.run_path(path)
        gc.freeze()  # as in conftest.py
        for name in names:
            failures[name] = None
            try:
                functions["check_" + name]()
            except pytest.skip.Exception as skip:
                failures[name] = SKIPPED + skip.msg
            except BaseException:  # pytest.raises fails with one that is not an Exception.
                failures[name] = traceback.format_exc()
    print(RESULTS + json.dumps(failures))


if __name__ == "__main__":
    _run_scenarios(json.loads(sys.argv[1]))
