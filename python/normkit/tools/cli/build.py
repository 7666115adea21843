"""normkit build: compiles and caches the native call path."""

import argparse

from normkit import native
from normkit.tools.cli import UsageError


def run(args: argparse.Namespace) -> int:
    try:
        libraries = native.build_now()
    except native.CompileFailed as error:
        raise UsageError(str(error)) from error
    print("the native call path is ready:", *libraries)
    return 0
