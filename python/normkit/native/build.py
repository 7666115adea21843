"""Compiles the native call path against this host's torch, and caches it. No other code links torch."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

import torch

from normkit._startup import NATIVE
from normkit.aclnn import AclnnError
from normkit.aclnn.package import Package

SOURCES = Path(__file__).parent
HEADERS = NATIVE / "include"
"""Copies of op_graph's descriptions and of the CPU kernels' interface."""

_TORCH = Path(torch.__file__).parent


class CompileFailed(AclnnError):
    """The native call path cannot be built or loaded on this host."""


def find_compiler() -> list[str] | None:
    words = shlex.split(os.environ.get("CXX") or "c++")
    return words if words and shutil.which(words[0]) else None


def compile_flags(torch_npu_root: Path | None = None) -> list[str]:
    includes = [
        _TORCH / "include",
        _TORCH / "include/torch/csrc/api/include",
        Path(sysconfig.get_path("include")),
    ]
    if torch_npu_root is not None:
        includes += (torch_npu_root / "include", torch_npu_root / "include/third_party/acl/inc")
    # torch's headers need C++20 from 2.12. Before that, the compilers that its users have may lack it.
    standard = 20 if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 12) else 17
    return [
        f"-std=c++{standard}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in includes),
    ]


def _cache_folder() -> Path:
    if chosen := os.environ.get("NORMKIT_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normkit"
    except RuntimeError as error:
        raise CompileFailed("there is no home folder to keep it in: set NORMKIT_CACHE_DIR") from error


@dataclass(frozen=True)
class Library:
    source: Path
    headers: Sequence[Path]
    versions: tuple[object, ...]
    """What else the compiled code depends on, besides torch and the host."""
    flags: Sequence[str]
    links: Sequence[str]

    @cached_property
    def path(self) -> Path:
        host = (
            torch.__version__,
            torch.version.git_version,
            torch.compiled_with_cxx11_abi(),
            platform.machine(),
            platform.libc_ver(),
        )
        key = hashlib.sha256(repr((host, self.versions)).encode())
        for file in (self.source, *self.headers):
            key.update(file.read_bytes())
        return _cache_folder() / f"{self.source.stem}-{key.hexdigest()[:16]}.so"

    def compile(self, compiler: list[str]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                # The ranks of one job all get here at once, and must not each repeat a compile that fails.
                fcntl.flock(lock, fcntl.LOCK_SH)
                if not self.path.exists():
                    raise CompileFailed(
                        "another process failed to compile it: `normkit build` says why"
                    ) from None
            if self.path.exists():
                return
            partial = self.path.with_suffix(f".{os.getpid()}")
            shared = [
                "-DNDEBUG",
                "-fPIC",
                "-shared",
                "-fvisibility=hidden",
                f"-I{HEADERS}",
                f"-L{_TORCH}/lib",
            ]
            command = [*compiler, *self.flags, *shared, str(self.source), "-o", str(partial), *self.links]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode != 0:
                reason = result.stderr[-2000:] or f"the compiler's status was {result.returncode}"
                raise CompileFailed(f"{self.source.name} did not compile:\n{reason}")
            # Loading a library that a crash has cut short would kill the process.
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self.path)


def call_path() -> Library:
    rules = sorted(HEADERS.glob("*_rules.h"))
    python = sysconfig.get_config_var("SOABI"), Path(sysconfig.get_path("include"), "Python.h").exists()
    return Library(
        SOURCES / "call_path.cpp",
        [*sorted(SOURCES.glob("*.h")), *sorted(HEADERS.glob("*.h"))],
        python,
        [*compile_flags(), "-O2", *(f"-include{header}" for header in rules)],
        ["-lc10", "-ltorch_cpu", "-ltorch_python"],
    )


def signatures_flag(package: Package) -> str:
    """Gives npu_launch.cpp the type of each operator's aclnn function."""
    entries = []
    for op_type, signature in sorted(package.signatures.items()):
        attrs = [kind[0].upper() + kind[1:] for kind in signature.attr_kinds]
        types = ["Tensor"] * len(signature.inputs) + attrs + ["Tensor"] * len(signature.outputs)
        entries.append(f"NK_SIGNATURE({op_type},{','.join(types)})")
    return f"-DNK_SIGNATURES={''.join(entries)}"


def npu_launch(package: Package) -> Library:
    torch_npu, signatures = import_module("torch_npu"), signatures_flag(package)
    root = Path(torch_npu.__path__[0])
    return Library(
        SOURCES / "npu_launch.cpp",
        [
            SOURCES / "launcher.h",
            *(path for path in sorted(HEADERS.glob("*.h")) if "_rules" not in path.name),
        ],
        (torch_npu.__version__, torch_npu.version.git_version, signatures),
        [*compile_flags(root), "-O1", signatures],
        [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_npu"],
    )


def build(libraries: Sequence[Library]) -> None:
    """Compiles those that are not cached, side by side."""
    missing = [library for library in libraries if not os.path.exists(library.path)]
    if not missing:
        return
    compiler = find_compiler()
    if compiler is None:
        raise CompileFailed("it needs a C++ compiler, and there is none (see CXX)")
    print(
        "normkit: compiling the native call path, once; this takes about a minute",
        file=sys.stderr,
        flush=True,
    )
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda library: library.compile(compiler), missing))
    except OSError as error:
        raise CompileFailed(f"it cannot be kept (see NORMKIT_CACHE_DIR): {error}") from error
