"""Runs a script, or `-m module`, in a process that `normkit run` has given the stand-in runtime."""

import os
import runpy
import sys

from normkit._startup import on_virtual_npu


def main() -> None:
    if not on_virtual_npu() or len(sys.argv) < 2:
        sys.exit("use `normkit run script.py`")
    from normkit.tools.virtual import graph_engine, host_ops

    host_ops.install()
    graph_engine.install()
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


main()
