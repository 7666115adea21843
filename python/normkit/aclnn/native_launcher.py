"""Builds, caches and calls native_launcher.cpp, the only code that is compiled against torch."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normkit.aclnn.errors import AclnnError
from normkit.aclnn.package import Attr, Package

SOURCE = Path(__file__).with_suffix(".cpp")
PRIVATE_FORMAT = -1

# One letter an attribute, and the runtime's functions, both as the C++ side reads them.
_KIND_LETTERS = {
    "bool": "i",
    "int": "i",
    "float": "f",
    "str": "s",
    "listBool": "B",
    "listInt": "I",
    "listFloat": "F",
}
_RUNTIME_FUNCTIONS = [
    f"acl{verb}{kind}"
    for verb in ("Create", "Destroy")
    for kind in ("Tensor", "BoolArray", "IntArray", "FloatArray")
]


class CompileFailed(AclnnError):
    """The launcher cannot be built or loaded on this host."""


def find_compiler() -> list[str] | None:
    words = shlex.split(os.environ.get("CXX") or "c++")
    return words if words and shutil.which(words[0]) else None


def compile_flags(torch_npu_root: Path) -> list[str]:
    torch_root = Path(torch.__file__).parent
    includes = [
        torch_root / "include",
        torch_root / "include/torch/csrc/api/include",
        torch_npu_root / "include",
        torch_npu_root / "include/third_party/acl/inc",
    ]
    # torch's headers need C++20 from 2.12. Before that, the compilers that its users have may lack it.
    standard = 20 if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 12) else 17
    return [
        f"-std=c++{standard}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in includes),
    ]


def build() -> Path:
    """The compiled launcher, built once for each version of torch, torch_npu and its source."""
    torch_npu = import_module("torch_npu")
    roots = Path(torch.__file__).parent, Path(torch_npu.__path__[0])
    versions = (
        torch.__version__,
        torch.version.git_version,
        torch_npu.version.git_version,
        torch_npu.__version__,
    )
    key = hashlib.sha256(SOURCE.read_bytes() + repr((versions, platform.machine())).encode()).hexdigest()
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = Path(os.environ.get("NORMKIT_CACHE_DIR") or cache_home / "normkit") / f"launcher-{key[:16]}.so"
    if library.exists():
        return library
    compiler = find_compiler()
    if compiler is None:
        raise CompileFailed("normkit's NPU launcher needs a C++ compiler, and there is none (see CXX)")
    library.parent.mkdir(parents=True, exist_ok=True)
    # The ranks of one job all get here at once.
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            print(
                "normkit: compiling the NPU launcher, once; this takes about half a minute", file=sys.stderr
            )
            partial = library.with_suffix(f".{os.getpid()}")
            links = [*(f"-L{root / 'lib'}" for root in roots), "-lc10", "-ltorch_cpu", "-ltorch_npu"]
            flags = [*compile_flags(roots[1]), "-O1", "-fPIC", "-shared", "-fvisibility=hidden"]
            command = [*compiler, *flags, str(SOURCE), "-o", str(partial), *links]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                raise CompileFailed(f"normkit's NPU launcher did not compile:\n{result.stderr[-2000:]}")
            partial.replace(library)
    return library


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class NativeLauncher:
    """Runs phase one at once and leaves phase two to torch_npu's launch thread, as torch_npu's own ops do."""

    def __init__(self, runtime: ctypes.CDLL, fail: Callable[[int, str], Exception]) -> None:
        try:
            ctypes.CDLL(str(build()))
        except OSError as error:
            raise CompileFailed(f"normkit's NPU launcher cannot be built or loaded: {error}") from error
        self._runtime = [_address(getattr(runtime, name)) for name in _RUNTIME_FUNCTIONS]
        self._fail = fail
        self._launch = torch.ops.normkit_launcher.launch.default
        self._bindings: dict[str, int] = {}

    def _bind(self, package: Package, op_type: str) -> int:
        signature = package.signatures[op_type]
        kinds = "".join(_KIND_LETTERS[kind] for kind in signature.attr_kinds)
        functions = [*map(_address, package.entry_points(op_type)), *self._runtime]
        binding: int = torch.ops.normkit_launcher.bind("aclnn" + op_type, kinds, functions)
        self._bindings[op_type] = binding
        return binding

    def __call__(
        self,
        package: Package,
        op_type: str,
        inputs: Sequence[Tensor | None],
        attrs: Sequence[Attr],
        outputs: Sequence[Tensor | None],
    ) -> int:
        """Returns 0, or PRIVATE_FORMAT without launching if a tensor has one."""
        signature = package.signatures[op_type]
        if signature.attrs[len(attrs) :] == ("views",):
            attrs = [*attrs, []]
        inputs, values, outputs = signature.arrange(inputs, attrs, outputs)  # type: ignore[assignment]
        integers: list[int] = []
        reals: list[float] = []
        texts: list[str] = []
        for kind, value in zip(signature.attr_kinds, values, strict=True):
            if kind == "float":
                reals.append(value)
            elif kind == "str":
                texts.append(value)
            elif kind == "listFloat":
                integers.append(len(value))
                reals += value
            elif kind.startswith("list"):
                integers += (len(value), *map(int, value))
            else:
                integers.append(int(value))
        binding = self._bindings.get(op_type) or self._bind(package, op_type)
        status: int = self._launch(binding, inputs, integers, reals, texts, outputs)
        if status not in (0, PRIVATE_FORMAT):
            raise self._fail(status, f"aclnn{op_type}GetWorkspaceSize")
        return status
