"""Runs an unchanged script, or `-m module`, with normkit.auto imported."""

import sys

from normkit.tools.scripts import run_as_main

run_as_main(sys.argv[1:], usage="python -m normkit.auto (script.py | -m module) [arguments]")
