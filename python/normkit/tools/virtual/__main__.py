"""Runs a script, or `-m module`, in a process that `normkit run` has given the stand-in runtime."""

import sys

from normkit._startup import on_virtual_npu
from normkit.tools.scripts import run_as_main


def main() -> None:
    if not on_virtual_npu():
        sys.exit("use `normkit run script.py`")
    from normkit.tools.virtual import graph_engine, host_ops

    host_ops.install()
    graph_engine.install()
    run_as_main(sys.argv[1:], usage="normkit run script.py")


main()
